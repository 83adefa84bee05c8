"""Files that an earlier torchhdr wrote must load, and answer as they did."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightning.pytorch import LightningModule

import torchhdr
from tests.saved.kinds import FOLDER, KINDS
from torchhdr import lightning


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.path.name)
def test_file_answers_as_it_did(kind):
    record = json.loads(kind.record.read_text())
    answers = kind.ask(kind.path, pd.DataFrame(record["rows"]))
    for answer, expected in zip(answers, map(np.array, record["answers"]), strict=True):
        # Another processor rounds float32 otherwise.
        assert (abs(np.asarray(answer) - expected) <= 1e-4 * abs(expected).max(0) + 1e-7).all()


def test_no_file_is_forgotten_and_every_lightning_module_has_one():
    assert set(FOLDER.iterdir()) == {path for kind in KINDS for path in (kind.path, kind.record)}
    modules = [n for n in lightning.__all__ if issubclass(getattr(lightning, n), LightningModule)]
    assert {path.stem for path in FOLDER.glob("*.ckpt")} == set(modules)


def test_models_without_a_calibrator_or_stressed_numbers_predict_as_they_did():
    early = Path(__file__).parent / "early"
    rows = pd.read_csv(early / "expected.csv")
    module = lightning.TreeMLP.load_from_checkpoint(early / "tree_mlp.ckpt", "cpu")
    predictions = {
        "regressor": torchhdr.load(early / "regressor.safetensors").predict(rows),
        "classifier": torchhdr.load(early / "classifier.safetensors").predict_proba(rows)[:, 1],
        "checkpoint": module.predict(rows),
    }
    for name, values in predictions.items():
        np.testing.assert_allclose(values, rows[name], atol=1e-5)
