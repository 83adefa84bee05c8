import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from sklearn import metrics
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

from tests.data import classes, mixed_frame
from tests.lightning.common import in_two_processes
from tests.online.streams import (
    collinear_rows,
    excess_risk,
    gaussian_rows,
    labelled_rows,
    rows_with_a_late_column,
)
from torchhdr import StochasticNewtonRegressor
from torchhdr.lightning import DebiasedRegression, NewtonModel, Rows, TableDataModule
from torchhdr.lightning.__main__ import main
from torchhdr.lightning.batches import load_rows

ROOT = Path(__file__).parents[2]


def loader(x, y, batch_size=200):
    return load_rows(Rows(torch.from_numpy(x), torch.from_numpy(y)), batch_size, shuffle=False)


def make_trainer(max_epochs=1, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    return Trainer(max_epochs=max_epochs, **{"accelerator": "cpu", "devices": 1} | quiet | options)


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("blocks", [False, True])
def test_a_stream_that_can_be_read_once_gives_the_coefficients(blocks, device):
    x, y = gaussian_rows(40_000, blocks=blocks)
    once = (batch for batch in loader(1000 + 50 * x, y))
    model = DebiasedRegression()
    make_trainer(accelerator=device.type).fit(model, DataLoader(Stream(once), batch_size=None))
    assert model.linear.statistics.moments.n_rows == 40_000
    assert excess_risk(50 * model.linear.coefficients()[0].cpu()) < 2e-3


@pytest.mark.parametrize(("tails", "sized"), [(None, True), (2.5, False)])
def test_many_epochs_on_collinear_rows_do_not_diverge(tails, sized):
    data, model = loader(*collinear_rows(300, tails=tails), 100), DebiasedRegression()
    make_trainer(150).fit(model, data if sized else DataLoader(Stream(data), batch_size=None))
    coefficients = model.linear.coefficients()[0]
    assert model.table_size == 300
    assert coefficients.norm() < 1.5
    assert coefficients.sum().item() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("make", [DebiasedRegression, lambda: NewtonModel("regression")])
def test_resumed_run_ends_as_an_unbroken_one(make, tmp_path):
    x, y = gaussian_rows(800)
    data, trainer = loader(x, np.c_[y, -y]), make_trainer()
    unbroken, resumed = make(), make()
    make_trainer(2, precision="bf16-mixed").fit(unbroken, data, data)
    trainer.fit(make(), data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    make_trainer(2).fit(resumed, data, ckpt_path=tmp_path / "a.ckpt", weights_only=True)
    assert_close(resumed.predict(x), unbroken.predict(x))
    scores = make_trainer().test(resumed, data, verbose=False)[0]
    error = metrics.root_mean_squared_error(y, resumed.predict(x)[:, 0])
    assert scores["test_rmse"] == pytest.approx(error, 1e-5)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_newton_takes_its_task_and_categories_from_a_table(n_classes, tmp_path, device):
    frame, y = mixed_frame(1500)
    labels = classes(y, n_classes)
    data = TableDataModule(frame.assign(y=labels), "y", categorical=["plot"], val_fraction=0.1)
    model, trainer = NewtonModel(), make_trainer(accelerator=device.type)
    trainer.fit(model, data)
    assert trainer.callback_metrics["val_accuracy"] > 0.8
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = NewtonModel.load_from_checkpoint(tmp_path / "a.ckpt", "cpu", weights_only=True)
    assert_close(loaded.predict(frame), torch.cat(trainer.predict(model, data)))
    assert metrics.log_loss(labels, loaded.predict(frame)) < 0.4


def train_one_rank(folder):
    """Both sizes are odd, so that the ranks' last batches differ."""
    x, y = gaussian_rows(3001)
    runs = {
        "debiased": (DebiasedRegression(), (x, y)),
        "linear": (NewtonModel("regression"), gaussian_rows(3001, missing=0)),
        "softmax": (NewtonModel("multiclass", n_classes=3), labelled_rows(3101, 3)[:2]),
    }
    results = {}
    for name, (model, rows) in runs.items():
        trainer = make_trainer(devices=2, strategy="ddp")
        trainer.fit(model, loader(*rows, 100), loader(*rows, 100))
        results[name] = model.predict(rows[0]), model.state_dict()
    return results


@pytest.mark.slow
def test_two_processes_share_the_rows_and_end_with_one_model(tmp_path):
    first, second = in_two_processes(train_one_rank, tmp_path)
    assert_close(first, second, atol=0, rtol=0)

    model = DebiasedRegression()
    model.load_state_dict(first["debiased"][1])
    assert model.linear.statistics.moments.n_rows == 3001
    assert excess_risk(model.linear.coefficients()[0]) < 0.5  # after 16 steps; from 2.1
    x, y = gaussian_rows(3001, missing=0)
    assert_close(first["linear"][0].numpy(), StochasticNewtonRegressor().fit(x, y).predict(x))
    assert abs(first["softmax"][0].numpy() - labelled_rows(3101, 3)[2]).mean() < 0.03


@pytest.mark.parametrize(
    ("name", "cls"), [("debiased", DebiasedRegression), ("newton", NewtonModel)]
)
def test_config_trains_and_reloads(name, cls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["torchhdr"])
    frame, y = mixed_frame()
    frame.assign(y=y).to_csv("table.csv", index=False)
    options = ["--data.table=table.csv", "--data.target=y", "--data.categorical=[plot]"]
    options += ["--trainer.max_steps=60", "--trainer.accelerator=cpu"]
    fitted = main(["fit", f"--config={ROOT}/configs/{name}.yaml", *options])
    checkpoint = fitted.trainer.checkpoint_callback.best_model_path
    prediction = cls.load_from_checkpoint(checkpoint, weights_only=True).predict(frame)
    assert torch.equal(prediction, fitted.model.predict(frame))
    assert metrics.r2_score(y, prediction.numpy()) > 0.8


def test_mistakes_are_named():
    x, y = gaussian_rows(50)
    weighted = [Rows(torch.from_numpy(x), torch.from_numpy(y), weight=torch.ones(50))]
    for model, data, message in [
        (DebiasedRegression(), loader(np.c_[x, y * np.nan], y), r"\[4\] were never observed"),
        (NewtonModel("regression"), loader(np.c_[x, y * np.nan], y), r"\[4\] were never observed"),
        (DebiasedRegression(), loader(x, y * np.nan), "NaN or infinity"),
        (DebiasedRegression(), DataLoader(weighted, batch_size=None), "no weights"),
        (NewtonModel(), loader(x, y), "Give NewtonModel a task"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_trainer().fit(model, data)


def test_example_plots_a_risk_that_keeps_falling(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "risk.png")])
    risks = runpy.run_path(str(ROOT / "examples" / "excess_risk.py"))["risks"]
    assert (tmp_path / "risk.png").read_bytes().startswith(b"\x89PNG")
    assert risks["debiased SGD"][-1] < risks["mean imputation, then least squares"][-1] / 50


def test_a_column_that_becomes_common_does_not_make_the_steps_diverge(device):
    model = DebiasedRegression()
    make_trainer(accelerator=device.type).fit(model, loader(*rows_with_a_late_column(40_000)))
    assert model.linear.coefficients()[0][0].tolist() == pytest.approx([1] * 4, abs=0.35)
