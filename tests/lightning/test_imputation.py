import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.data import mixed_frame
from tests.lightning.common import SMALL, make_trainer
from torchhdr import SinkhornLayer
from torchhdr.impute.masks import mcar
from torchhdr.lightning import SinkhornImputation, TableDataModule, TreeMLP

_GENERATOR = torch.Generator().manual_seed(0)
Y = torch.randn(400, 1, generator=_GENERATOR)
TRUTH = torch.cat([Y, -Y, Y.abs(), Y.abs()], 1) + 0.1 * torch.randn(400, 4, generator=_GENERATOR)
X = TRUTH.masked_fill(mcar(TRUTH, 0.2), torch.nan)


def loader(*tensors):
    return DataLoader(TensorDataset(*tensors), batch_size=100)


def reload(trainer, folder, cls=SinkhornImputation, **modules):
    trainer.save_checkpoint(folder / "a.ckpt")
    return cls.load_from_checkpoint(folder / "a.ckpt", "cpu", weights_only=True, **modules)


def test_trains_alone_without_targets(tmp_path, device):
    model, trainer = SinkhornImputation(), make_trainer(20, accelerator=device.type)
    trainer.fit(model, loader(X[:300]), loader(X[300:]))
    refilled, z, hidden = model.layer.refill_hidden(
        X[300:], generator=torch.Generator().manual_seed(0)
    )
    error = (refilled - z)[hidden].square().mean().sqrt().item()
    assert trainer.callback_metrics["val_rmse"].item() == pytest.approx(error, 0.05)
    filled = torch.cat(trainer.predict(model, loader(X[300:])))
    untrained = SinkhornLayer(4).fit(X[:300], n_steps=0)(X[300:])
    assert (filled - TRUTH[300:]).norm() < (untrained - TRUTH[300:]).norm()
    assert torch.equal(reload(trainer, tmp_path)(X), model.cpu()(X))


def test_trains_jointly_with_a_downstream_module(tmp_path):
    model = SinkhornImputation(nn.Linear(8, 1), nn.MSELoss(), append_mask=True, learning_rate=0.03)
    trainer = make_trainer(20)
    trainer.fit(model, loader(X[:300], Y[:300]))
    loss = trainer.test(model, loader(X[300:], Y[300:]), verbose=False)[0]["test_loss"]
    assert loss == pytest.approx((model(X[300:]) - Y[300:]).square().mean().item(), 1e-4)
    assert loss < 0.15
    assert torch.equal(reload(trainer, tmp_path, downstream=nn.Linear(8, 1))(X), model(X))


def test_table_categories_are_filled_with_codes():
    model, data = SinkhornImputation(), TableDataModule(mixed_frame()[0])
    make_trainer(1).fit(model, data)
    filled = torch.cat(make_trainer().predict(model, data))
    assert set(filled[:, 1].tolist()) == set(range(6))


def test_tree_mlp_fits_its_imputation_layer_first(tmp_path):
    model, trainer = TreeMLP("regression", input_module=SinkhornLayer(4), **SMALL), make_trainer(8)
    trainer.fit(model, loader(X, Y))
    assert model.input_module.fitted
    assert (model.predict(X) - Y).square().mean() < 0.15
    reloaded = reload(trainer, tmp_path, TreeMLP, input_module=SinkhornLayer(4))
    assert torch.equal(reloaded.predict(X), model.predict(X))


def test_tree_mlp_tells_its_imputation_layer_of_a_tables_categories():
    frame, y = mixed_frame()
    model = TreeMLP(input_module=SinkhornLayer(3), **SMALL)
    make_trainer(1).fit(model, TableDataModule(frame.assign(y=y), "y"))
    assert set(model.input_module(model.encode(frame))[:, 1].tolist()) == set(range(6))
    assert model.network.codes.categorical.tolist() == [1]


@pytest.mark.parametrize("inside_tree_mlp", [False, True])
def test_resumed_run_keeps_its_bank(inside_tree_mlp, tmp_path, monkeypatch):
    def build():
        if inside_tree_mlp:
            return TreeMLP("regression", input_module=SinkhornLayer(4), **SMALL)
        return SinkhornImputation()

    first, resumed, trainer = build(), build(), make_trainer(1)
    trainer.fit(first, loader(X, Y))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    monkeypatch.setattr(SinkhornLayer, "fit", None)
    trainer = make_trainer(2)
    trainer.fit(resumed, loader(X, Y), ckpt_path=tmp_path / "a.ckpt", weights_only=True)
    layers = [model.input_module if inside_tree_mlp else model.layer for model in (first, resumed)]
    assert trainer.global_step == 8
    assert torch.equal(layers[0].bank_ids, layers[1].bank_ids)
    assert not torch.equal(layers[0](X), layers[1](X))


@pytest.mark.parametrize(
    "criterion", [nn.MSELoss(), lambda out, y: (out[:, 0] - y).square().mean()]
)
def test_a_column_of_outputs_meets_a_vector_of_targets_row_by_row(criterion):
    x, y, head = torch.randn(40, 3), torch.randn(40), nn.Linear(3, 1)
    module = SinkhornImputation(head, criterion, imputation_weight=0)
    module.layer = SinkhornLayer(3).fit(x, n_steps=0)
    torch.testing.assert_close(module.training_step((x, y)), (head(x)[:, 0] - y).square().mean())
