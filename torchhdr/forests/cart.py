"""Forests that scikit-learn grows."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchhdr.core.scaling import observed_moments
from torchhdr.trees.forest import Forest
from torchhdr.trees.readers import read_forest

_NARROW = 1e-3  # a range of which scikit-learn's absolute resolution, 1e-7, is a real share


def standardize(y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give standard scores, means and deviations: scikit-learn's stopping rules are absolute."""
    moments = observed_moments(torch.tensor(y, device="cpu"))
    mean, deviation = (moment.numpy() for moment in moments)
    return (y - mean) / deviation, mean, deviation


def column_factors(x: np.ndarray) -> np.ndarray:
    """Give powers of two that widen narrow columns, which scikit-learn would take for constant."""
    width = np.fmax.reduce(x) - np.fmin.reduce(x)
    exponent = np.frexp(np.where(width < _NARROW, width, 0))[1]
    return np.asarray(np.ldexp(1.0, (-exponent).clip(max=100)))


def undo_factors(forest: Forest, factors: np.ndarray) -> Forest:
    """Give the forest for ``x``, from one that was grown on ``x * factors``."""
    return replace(forest, threshold=forest.threshold / factors[forest.feature])


def fit_and_read(model: Any, x: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> Forest:
    """Fit one of scikit-learn's forests on torch's threads; ``y`` is ``(n_rows, n_targets)``."""
    model.set_params(n_jobs=torch.get_num_threads())
    factors = column_factors(x)
    model.fit(x * factors, y[:, 0] if y.shape[1] == 1 else y, sample_weight=weight)
    return undo_factors(read_forest(model), factors)
