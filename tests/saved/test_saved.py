"""Files that an earlier torchhdr wrote, with its own predictions. Never write them again."""

from pathlib import Path

import numpy as np
import pandas as pd

import torchhdr
from torchhdr.lightning import TreeMLP

HERE = Path(__file__).parent
ROWS = pd.read_csv(HERE / "expected.csv")


def test_models_without_a_calibrator_or_stressed_numbers_predict_as_they_did():
    predictions = {
        "regressor": torchhdr.load(HERE / "regressor.safetensors").predict(ROWS),
        "classifier": torchhdr.load(HERE / "classifier.safetensors").predict_proba(ROWS)[:, 1],
        "checkpoint": TreeMLP.load_from_checkpoint(HERE / "tree_mlp.ckpt", "cpu").predict(ROWS),
    }
    for name, values in predictions.items():
        np.testing.assert_allclose(values, ROWS[name], atol=1e-5)
