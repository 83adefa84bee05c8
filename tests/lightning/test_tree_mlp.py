import numpy as np
import pytest
import torch
import xgboost as xgb
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from sklearn import metrics
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from tests.data import as_categories, classes, mixed_frame, numeric_table
from tests.lightning.common import SMALL, make_trainer
from torchhdr.lightning import TableDataModule, TreeMLP, graphs, tree_mlp

X, Y = (torch.tensor(array).float() for array in numeric_table(400, missing=0.05))


def loader(x=X, y=Y, shuffle=False):
    return DataLoader(TensorDataset(x, y), batch_size=50, shuffle=shuffle)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_metrics_match_scikit_learn(n_classes, device):
    y = torch.from_numpy(classes(Y.numpy(), n_classes)) if n_classes else Y
    model = TreeMLP({0: "regression", 2: "binary", 3: "multiclass"}[n_classes], **SMALL)
    trainer = make_trainer(15, accelerator=device.type)
    trainer.fit(model, loader(X[:290], y[:290], shuffle=True))
    test, y = loader(X[290:], y[290:]), y[290:]
    scores = trainer.test(model, test, verbose=False)[0]
    prediction = torch.cat(trainer.predict(model, test))
    if n_classes:
        assert scores["test_loss"] == pytest.approx(metrics.log_loss(y, prediction), 1e-4)
        assert scores["test_accuracy"] == pytest.approx((prediction.argmax(1) == y).float().mean())
        assert scores["test_accuracy"] > 0.65
    else:
        assert scores["test_rmse"] == pytest.approx(metrics.root_mean_squared_error(y, prediction))
        assert scores["test_rmse"] < 0.8 * y.std()
    if n_classes == 2:
        assert scores["test_auc"] == pytest.approx(metrics.roc_auc_score(y, prediction[:, 1]))


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        SMALL | {"depth": np.int64(3), "categorical": np.array([], int)},
        SMALL | {"forest": xgb.XGBRegressor(n_estimators=4).fit(X, Y), "patience": None},
        {"recipe": "dense", "width": 32},
        {"recipe": "random", "width": 32},
    ],
    ids=["ensemble", "fitted forest", "dense", "random"],
)
def test_last_checkpoint_reloads_as_the_trained_model(tmp_path, options, weights_only):
    model, checkpoints = (
        TreeMLP("regression", **options),
        ModelCheckpoint(tmp_path, save_weights_only=weights_only),
    )
    make_trainer(checkpoints=checkpoints).fit(model, loader())
    reloaded = TreeMLP.load_from_checkpoint(checkpoints.best_model_path, weights_only=True)
    assert torch.equal(reloaded.predict(X), model.predict(X))


def test_stops_early_and_ends_on_its_best_epoch(tmp_path):
    noise, losses = torch.randn(400), []
    record = LambdaCallback(
        on_validation_end=lambda trainer, _: losses.append(
            float(trainer.callback_metrics["val_loss"])
        )
    )
    model, checkpoints = TreeMLP("regression", patience=1, **SMALL), ModelCheckpoint(tmp_path)
    trainer = make_trainer(100, checkpoints, [record], num_sanity_val_steps=0)
    validation = loader(X[300:], noise[300:])
    trainer.fit(model, loader(X[:300], noise[:300]), validation)
    assert np.argmin(losses) + 1 < len(losses) < 30
    for final in (model, TreeMLP.load_from_checkpoint(checkpoints.best_model_path)):
        loss = make_trainer().validate(final, validation, verbose=False)[0]["val_loss"]
        assert loss == pytest.approx(min(losses))


def test_held_out_rows_stop_training_on_noise():
    trainer = make_trainer(100)
    trainer.fit(
        TreeMLP("regression", patience=1, **SMALL), loader(y=torch.randn(400), shuffle=True)
    )
    assert trainer.current_epoch < 30
    assert trainer.callback_metrics["val_loss"] > 0.9


def test_rows_that_a_fitted_forest_may_have_seen_decide_nothing():
    model = TreeMLP("regression", forest=xgb.XGBRegressor(n_estimators=4).fit(X, Y), **SMALL)
    with pytest.raises(ValueError, match="none can decide when to stop"):
        make_trainer(None).fit(model, loader())
    trainer = make_trainer()
    trainer.fit(model, loader())
    assert "val_loss" not in trainer.callback_metrics


def test_resumed_run_grows_no_trees_and_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    options = SMALL | {"dropout": 0.0}
    unbroken, resumed = TreeMLP("regression", **options), TreeMLP("regression", **options)
    make_trainer(4, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)).fit(unbroken, loader())
    monkeypatch.delattr(xgb, "train")
    make_trainer(4).fit(resumed, loader(), ckpt_path=tmp_path / "epoch=1.ckpt", weights_only=True)
    assert_close(resumed.predict(X), unbroken.predict(X))


def test_second_fit_goes_on_from_the_first():
    model = TreeMLP("regression", **SMALL)
    make_trainer(10).fit(model, loader())
    centres, error = model.network.trees.centre.clone(), (model.predict(X) - Y).square().mean()
    make_trainer(1).fit(model, loader(X[:200], Y[:200]))
    assert torch.equal(model.network.trees.centre, centres)
    assert (model.predict(X) - Y).square().mean() < 1.5 * error


def test_input_module_feeds_the_trees_and_trains(tmp_path):
    x, projection = X.nan_to_num(0.0), nn.Linear(4, 6)
    before = projection.weight.clone()
    model, trainer = TreeMLP("regression", input_module=projection, **SMALL), make_trainer()
    trainer.fit(model, loader(x))
    assert model.network.n_features == 6
    assert not torch.equal(projection.weight, before)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    reloaded = TreeMLP.load_from_checkpoint(tmp_path / "a.ckpt", input_module=nn.Linear(4, 6))
    assert torch.equal(reloaded.predict(x), model.predict(x))


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_other_precisions_train(precision):
    model = TreeMLP("regression", **SMALL)
    make_trainer(10, precision=precision, gradient_clip_val=5).fit(model, loader())
    assert (model.predict(X) - Y).square().mean() < 0.6 * Y.var()


def test_new_table_is_coded_as_the_training_table_was(tmp_path):
    frame, y = mixed_frame()
    frame["grade"] = np.array(["low", "mid", "top"])[classes(y, 3)]
    frame.to_csv(tmp_path / "all.csv", index=False)
    model, trainer = TreeMLP(**SMALL), make_trainer()
    trainer.fit(model, TableDataModule(tmp_path / "all.csv", "grade", val_fraction=0.1))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert model.target.classes == ("low", "mid", "top")

    few = frame[frame.wood == "yew"].iloc[:, ::-1].drop(columns="grade")
    for fresh, path in [
        (TreeMLP.load_from_checkpoint(tmp_path / "a.ckpt"), None),
        (TreeMLP(**SMALL), tmp_path / "a.ckpt"),
    ]:
        batches = make_trainer().predict(fresh, TableDataModule(few, "grade"), ckpt_path=path)
        assert_close(torch.cat(batches), model.predict(frame)[frame.wood.eq("yew").tolist()])


def test_table_is_coded_as_the_fitted_forest_expects():
    frame, y = mixed_frame()
    seen = as_categories(frame).iloc[:, ::-1]
    seen["wood"] = seen.wood.cat.reorder_categories(seen.wood.cat.categories[::-1])
    forest = xgb.XGBRegressor(n_estimators=4, enable_categorical=True).fit(seen, y)
    model = TreeMLP(forest=forest, **SMALL)
    make_trainer().fit(model, TableDataModule(frame.assign(y=y), "y", val_fraction=0.2))
    assert [column.name for column in model.schema.columns] == list(seen.columns)
    assert model.schema.columns[1].levels == tuple(seen.wood.cat.categories)


def halve_rates(trainer, _):
    for group in trainer.optimizers[0].param_groups:
        group["lr"] /= 2


def negate_a_gradient(trainer, module):
    module.network.hidden_weight.grad.neg_()


def freeze(trainer, module):
    module.network.leaf_weight.requires_grad_(False)


class Penalized(TreeMLP):
    def training_step(self, batch):
        self.kept = super().training_step(batch)
        return 0.1 * self.kept + self.network.hidden_weight.square().mean()


def hooked(**hooks):
    return {"callbacks": [LambdaCallback(**hooks)]}


WAYS_TO_STEP = {
    "plain": (TreeMLP, {}, 7),
    "clipped": (TreeMLP, {"gradient_clip_val": 1e-4}, 7),
    "accumulated": (TreeMLP, {"accumulate_grad_batches": 2}, 7),
    "gradient hook": (TreeMLP, hooked(on_after_backward=negate_a_gradient), 7),
    "changing rate": (TreeMLP, hooked(on_train_epoch_end=halve_rates), 5),
    "frozen later": (TreeMLP, hooked(on_train_epoch_end=freeze), 5),
    "subclass": (Penalized, {}, 7),
}


@pytest.mark.parametrize("way", WAYS_TO_STEP)
def test_graphs_are_replayed_and_change_nothing(way, monkeypatch, device):
    """Without a GPU, this checks the wiring around a stand-in for the capture."""
    (cls, options, n_replays), capture, replays = WAYS_TO_STEP[way], graphs.capture, []

    def spy(work):
        replay = capture(work) if device.type == "cuda" else work
        return lambda: replays.append(work) or replay()

    monkeypatch.setattr(graphs, "capture", spy)
    if device.type == "cpu":
        monkeypatch.setattr(tree_mlp, "can_replay", lambda _: True)
    predictions = []
    for cuda_graphs in (True, False):
        model = cls("regression", dropout=0.0, patience=None, cuda_graphs=cuda_graphs, **SMALL)
        trainer = make_trainer(3, accelerator=device.type, **options)
        trainer.fit(model, loader(X[:120], Y[:120]))
        assert trainer.global_step == 3 * -(-3 // trainer.accumulate_grad_batches)
        predictions.append(model.predict(X))
    assert len(replays) == n_replays
    assert_close(*predictions, atol=1e-3, rtol=0)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="Give TreeMLP a task"):
        make_trainer().fit(TreeMLP(), loader())
    with pytest.raises(ValueError, match=r"\['n_members'\] cannot be set with recipe='dense'"):
        TreeMLP("regression", recipe="dense", n_members=2)
    with pytest.raises(TypeError, match="pair of tensors"):
        make_trainer().fit(TreeMLP("regression"), DataLoader(TensorDataset(X, Y, Y), 50))


def test_a_validation_loader_alone_decides_however_rarely_it_runs():
    trainer = make_trainer(1, check_val_every_n_epoch=2, num_sanity_val_steps=0)
    trainer.fit(TreeMLP("regression", **SMALL), loader(), loader())
    assert "val_loss" not in trainer.callback_metrics


def test_fitted_forest_is_mixed_in_and_lives_in_the_checkpoint(tmp_path):
    forest = xgb.XGBRegressor(n_estimators=30, max_depth=3).fit(X[:300], Y[:300])
    model, saver = TreeMLP("regression", forest=forest, **SMALL), ModelCheckpoint(tmp_path)
    trainer = make_trainer(6, saver)
    trainer.fit(model, loader(X[:300], Y[:300]), loader(X[300:], Y[300:]))
    alone, own = model.eval().network(X[300:]).mean(1)[:, 0].detach(), forest.predict(X[300:])
    reloaded = TreeMLP.load_from_checkpoint(saver.best_model_path, weights_only=True)
    errors = [
        metrics.mean_squared_error(Y[300:], p) for p in (reloaded.predict(X[300:]), alone, own)
    ]
    assert errors[0] <= min(errors[1:]) + 1e-6


def test_deep_forest_starts_the_dense_recipe(tmp_path):
    model = TreeMLP(
        "regression", recipe="dense", forest="deep_forest", width=256, learning_rate=1e-3
    )
    trainer = make_trainer(10)
    trainer.fit(model, loader())
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    prediction = TreeMLP.load_from_checkpoint(tmp_path / "a.ckpt").predict(X)
    assert (prediction - Y).square().mean() < 0.7 * Y.var()
    with pytest.raises(ValueError, match="needs recipe='dense'"):
        TreeMLP("regression", forest="deep_forest")
