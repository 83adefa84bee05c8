"""Two real processes, seeded apart. Row counts are odd, so that the sampler repeats a row."""

import os

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from tests.data import numeric_table
from tests.lightning.common import SMALL, in_two_processes, loader, make_trainer
from torchhdr.lightning import SinkhornImputation, SMPCalibration, TableDataModule, TreeMLP

pytestmark = pytest.mark.slow

X, Y = (torch.tensor(array).float() for array in numeric_table(601, missing=0.05))
LABELS = (Y > 0).long()
TRAIN, HELD_OUT = loader(X[:400], LABELS[:400]), loader(X[400:], LABELS[400:])


def stream(folder):
    return TableDataModule(folder / "table.parquet", "y", stream=True, batch_size=30)


def train_all(folder):
    seed, results = int(os.environ["LOCAL_RANK"]), {}
    trees = TreeMLP("binary", seed=seed, **SMALL)
    frozen = TreeMLP().requires_grad_(False)
    for name, model, n_epochs, data, test in [
        ("trees", trees, 15, TRAIN, HELD_OUT),
        ("calibration", SMPCalibration(frozen), 1, HELD_OUT, HELD_OUT),
        ("imputation", SinkhornImputation(seed=seed), 2, TRAIN, HELD_OUT),
        ("stream", TreeMLP(seed=seed, **SMALL), 3, stream(folder), stream(folder)),
    ]:
        trainer = make_trainer(n_epochs, devices=2, strategy="ddp")
        trainer.fit(model, data)
        frozen.load_state_dict(trees.state_dict())
        n_steps = trainer.fit_loop.total_batch_idx + 1
        scores = trainer.test(model, test, verbose=False)[0]
        results[name] = {"state": model.state_dict(), "n_steps": n_steps, "scores": scores}
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    frame = pd.DataFrame(X.numpy(), columns=list("abcd")).assign(y=Y.masked_fill(Y > 2, torch.nan))
    frame.to_parquet(folder / "table.parquet", row_group_size=100)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return in_two_processes(train_all, folder)


def loaded(model, result):
    model.load_state_dict(result["state"])
    return model


def test_ranks_hold_the_same_trees_banks_and_scores(ranks):
    assert_close(*ranks, atol=0, rtol=0, equal_nan=True)


def test_rows_are_shared_out(ranks, folder):
    steps = {name: result["n_steps"] for name, result in ranks[0].items()}
    n_streamed = stream(folder).train_dataloader().dataset.n_rows
    expected = {"trees": 60, "calibration": 3, "imputation": 8, "stream": 3 * -(-n_streamed // 60)}
    assert steps == expected
    assert ranks[0]["trees"]["scores"]["test_auc"] > 0.8


def test_metrics_agree_with_one_process(ranks, folder):
    for name, data in (("trees", HELD_OUT), ("stream", stream(folder))):
        scores = make_trainer().test(loaded(TreeMLP(), ranks[0][name]), data, verbose=False)[0]
        assert ranks[0][name]["scores"] == pytest.approx(scores, 1e-4)
    # Which cells are hidden depends on the batches.
    imputer = loaded(SinkhornImputation(), ranks[0]["imputation"])
    scores = make_trainer().test(imputer, HELD_OUT, verbose=False)[0]
    assert ranks[0]["imputation"]["scores"] == pytest.approx(scores, 0.2)


def test_calibration_gathers_every_row_once(ranks):
    model = SMPCalibration(loaded(TreeMLP(), ranks[0]["trees"]))
    make_trainer().fit(model, HELD_OUT)
    scores = make_trainer().test(model, HELD_OUT, verbose=False)[0]
    assert ranks[0]["calibration"]["scores"] == pytest.approx(scores, 1e-4)
