"""Prediction intervals from the sizes of held-out errors."""

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

_N_QUANTILES = 512


def check_coverage(coverage: float) -> None:
    """Raise unless ``coverage`` is a probability."""
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must lie strictly between 0 and 1; got {coverage!r}.")


def student_quantile(coverage: float, degrees_of_freedom: float) -> float:
    """Give the half-width that holds this share of Student's law, or at infinity the normal's."""
    return float(stdtrit(degrees_of_freedom, (1 + coverage) / 2))


def _levels(n_rows: int) -> np.ndarray:
    # A new error is below the k-th of n with probability k / (n + 1). Tails get more knots.
    return 1 - np.geomspace(n_rows, 1, _N_QUANTILES) / (n_rows + 1)


def summarize_errors(errors: Tensor) -> Tensor:
    """Reduce sizes ``(n_rows, n_targets)`` to a fixed number of quantiles of each column."""
    ordered = errors.sort(0).values
    rank = torch.from_numpy(_levels(len(errors)) * (len(errors) + 1) - 1).to(errors)
    below = rank.floor().long().clamp(0, len(errors) - 1)
    above = (below + 1).clamp(max=len(errors) - 1)
    return ordered[below].lerp(ordered[above], (rank - below)[:, None])


def error_quantile(summary: Tensor, n_rows: int, coverage: float) -> Tensor:
    """Give each column's size that a new error stays below with this probability.

    Beyond the errors that were seen, the tail is taken to be Student's.
    """
    levels = _levels(n_rows)
    known = float(np.clip(coverage, levels[0], levels[-1]))
    columns = [np.interp(known, levels, column) for column in summary.T.numpy(force=True)]
    stretch = student_quantile(coverage, n_rows) / student_quantile(known, n_rows)
    return stretch * summary.new_tensor(columns)
