"""Pulling predictions towards the mean, where held-out rows show that they are mostly noise."""

from typing import Self

import torch
from torch import Tensor

from torchhdr.core.fitted import FixedDtypeModule

_LEAST_GAIN = 4.0  # in units of one row's squared error: two standard errors of the share


class Shrinkage(FixedDtypeModule):
    """Keep a share of each prediction's distance from the mean; both are ``(*, n_targets)``."""

    mean: Tensor  # (n_targets,)
    share: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_empty("mean", "share", dtype=torch.float64)

    @classmethod
    def from_errors(
        cls, mean: Tensor, spread: Tensor, error: Tensor, baseline: Tensor, n_rows: float
    ) -> Self | None:
        """Give the best shares, or None if no target clearly gains from one.

        Args:
            mean: What a constant would predict.
            spread: The mean squared distance of the predictions from it.
            error, baseline: The mean squared errors of the predictions, and of the constant.
            n_rows: How many rows those are from.
        """
        share = ((spread + baseline - error) / (2 * spread)).nan_to_num(1.0).clamp(0, 1)
        left = share * error + (1 - share) * (baseline - share * spread)
        helps = n_rows * (error - left) > _LEAST_GAIN * left
        shrinkage = cls()
        shrinkage.mean, shrinkage.share = mean, torch.where(helps, share, 1.0)
        return shrinkage if helps.any() else None

    def forward(self, values: Tensor) -> Tensor:
        return self.mean + self.share * (values - self.mean)
