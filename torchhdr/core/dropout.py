"""Dropout from few random numbers."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

_N_WINDOWS = 8192


class DropoutMask(NamedTuple):
    """A ``(n_units, n_rows)`` mask in which each unit reads a window of one random strip.

    Drawing a number for every activation would cost more on a CPU than the layer itself.
    """

    strip: Tensor  # 0, or 1 / (1 - rate)
    start: Tensor  # (n_units,)
    rate: float

    @classmethod
    def draw(cls, n_units: int, n_rows: int, rate: float, like: Tensor) -> Self:
        """Draw a mask with the device and type of ``like``; at rate 0, draw nothing."""
        if rate == 0:
            return cls(like.new_ones(n_rows), like.new_zeros(n_units, dtype=torch.long), rate)
        kept = torch.rand(_N_WINDOWS + n_rows - 1, device=like.device) >= rate
        start = torch.randint(_N_WINDOWS, (n_units,), device=like.device)
        return cls(kept.to(like.dtype) / (1 - rate), start, rate)

    def apply(self, units: Tensor) -> Tensor:
        """Mask activations of shape ``(*, n_rows)``."""
        if self.rate == 0:
            return units
        windows = self.strip.unfold(0, units.shape[-1], 1)
        return units * windows.index_select(0, self.start).view_as(units)


def dropout(units: Tensor, rate: float) -> Tensor:
    """Drop activations of shape ``(*, n_rows)`` and rescale the rest."""
    if rate == 0:
        return units
    return DropoutMask.draw(units.shape[:-1].numel(), units.shape[-1], rate, units).apply(units)
