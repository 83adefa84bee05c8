"""Forests that scikit-learn grows."""

from typing import Any

import numpy as np
import torch

from torchhdr.trees.forest import Forest
from torchhdr.trees.readers import read_forest


def standardize(y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give standard scores, means and deviations: scikit-learn's stopping rules are absolute."""
    mean, deviation = y.mean(0), y.std(0)
    deviation = np.where(deviation > 0, deviation, 1.0)
    return (y - mean) / deviation, mean, deviation


def fit_and_read(model: Any, x: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> Forest:
    """Fit one of scikit-learn's forests on torch's threads; ``y`` is ``(n_rows, n_targets)``."""
    model.set_params(n_jobs=torch.get_num_threads())
    return read_forest(model.fit(x, y[:, 0] if y.shape[1] == 1 else y, sample_weight=weight))
