"""Scoring an imputation against the truth.

Each metric is called as ``metric(filled, truth, mask)`` on tensors ``(n_rows, n_features)``,
with ``mask`` true where a cell was filled. Standardize first if columns are to count alike.
"""

from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric
from torchmetrics.utilities import dim_zero_cat


def _check(filled: Tensor, truth: Tensor, mask: Tensor) -> None:
    if not filled.shape == truth.shape == mask.shape or mask.dtype != torch.bool:
        raise ValueError(
            "filled, truth and a boolean mask must have one shape; got "
            f"{tuple(filled.shape)}, {tuple(truth.shape)} and {tuple(mask.shape)} of {mask.dtype}."
        )


class ImputationMAE(MeanAbsoluteError):
    """The mean absolute error over the filled cells."""

    def update(self, filled: Tensor, truth: Tensor, mask: Tensor) -> None:  # type: ignore[override]
        _check(filled, truth, mask)
        super().update(filled[mask], truth[mask])


class ImputationRMSE(MeanSquaredError):
    """The root mean squared error over the filled cells."""

    def __init__(self, **options: Any) -> None:
        super().__init__(squared=False, **options)

    def update(self, filled: Tensor, truth: Tensor, mask: Tensor) -> None:  # type: ignore[override]
        _check(filled, truth, mask)
        super().update(filled[mask], truth[mask])


class ImputationWasserstein(Metric):
    """Exact transport between the filled and the true versions of the incomplete rows.

    The cost is half the squared distance, and no root is taken, as in Muzellec et al. (2020).

    Args:
        max_rows: Beyond this, evenly spaced rows are compared, since the time is cubic.
    """

    higher_is_better = False
    is_differentiable = False
    filled: list[Tensor]
    truth: list[Tensor]

    def __init__(self, max_rows: int = 5000, **options: Any) -> None:
        super().__init__(**options)
        self.max_rows = max_rows
        self.add_state("filled", [], dist_reduce_fx="cat")
        self.add_state("truth", [], dist_reduce_fx="cat")

    def update(self, filled: Tensor, truth: Tensor, mask: Tensor) -> None:
        _check(filled, truth, mask)
        self.filled.append(filled[mask.any(-1)].detach())
        self.truth.append(truth[mask.any(-1)].detach())

    def compute(self) -> Tensor:
        filled, truth = dim_zero_cat(self.filled), dim_zero_cat(self.truth)
        n_compared = min(len(filled), self.max_rows)
        rows = torch.linspace(0, len(filled) - 1, n_compared, device="cpu").round().long()
        costs = torch.cdist(filled.cpu()[rows].double(), truth.cpu()[rows].double()).square() / 2
        return costs[linear_sum_assignment(costs.numpy())].mean().to(filled)
