"""Prediction intervals from the sizes of held-out errors."""

from typing import Self

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from torchhdr.core.checks import check_shares
from torchhdr.core.fitted import FixedDtypeModule, StatefulModule

_N_QUANTILES = 512
_MIN_ROWS_PER_BIN, _MAX_BINS = 80, 16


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


class ErrorBands(FixedDtypeModule, StatefulModule):
    """Intervals around any model's predictions, wider where its held-out errors were larger.

    Errors are divided by their typical size at that prediction, as in normalized split
    conformal prediction. Predictions and errors are ``(n_rows, n_targets)``.
    """

    _settings = ("n_rows",)
    centres: Tensor  # (n_targets, n_bins), of bins of the predictions
    sizes: Tensor  # the mean error in each
    summary: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.n_rows = 0
        self.register_empty("centres", "sizes", "summary", dtype=torch.float64)

    def fit(self, predictions: Tensor, errors: Tensor) -> Self:
        """Fit on rows that the model never saw."""
        predictions, errors = predictions.double(), errors.double().abs()
        ordered, order = predictions.sort(0)
        n_bins = min(_MAX_BINS, max(1, len(errors) // _MIN_ROWS_PER_BIN))
        self.centres, sizes = (
            torch.stack([part.mean(0) for part in values.tensor_split(n_bins)], 1)
            for values in (ordered, errors.gather(0, order))
        )
        # A bin without errors must not make a band without width.
        self.sizes = sizes.maximum(sizes.mean(1, keepdim=True) / 20).clamp(min=1e-300)
        self.summary, self.n_rows = summarize_errors(errors / self._size(predictions)), len(errors)
        return self

    def _size(self, predictions: Tensor) -> Tensor:
        tables = (t.numpy(force=True) for t in (predictions.T, self.centres, self.sizes))
        sizes = [np.interp(*table) for table in zip(*tables, strict=True)]
        return torch.from_numpy(np.stack(sizes, 1)).to(self.sizes)

    def forward(self, predictions: Tensor, coverage: float) -> Tensor:
        """Give the half-widths."""
        check_shares(coverage=coverage)
        return self._size(predictions) * error_quantile(self.summary, self.n_rows, coverage)
