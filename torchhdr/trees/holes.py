"""Extra holes in training rows, so that a network cannot know a row by the holes it has."""

from typing import Self

import torch
from torch import Tensor

from torchhdr.core.fitted import FittedModule
from torchhdr.core.scaling import standardized

_SHARE_OF_OWN_RATE, _MAX_RATE = 0.6, 0.2
_TELLING = 3.0  # in standard errors


class ExtraHoles(FittedModule):
    """In training, hide cells of the columns that have holes anyway.

    A column whose holes tell of the target is spared, since random ones would blur what they say.
    """

    rate: Tensor  # (n_features,)

    def __init__(self) -> None:
        super().__init__()
        self.register_empty("rate")

    @classmethod
    def from_data(cls, x: Tensor, targets: Tensor) -> Self | None:
        """Give None if no column suits. ``targets`` are values, or indicators of the classes."""
        masks, targets = (standardized(t.to(x.dtype)) for t in (x.isnan(), targets))
        telling = (masks.T @ targets).abs().amax(1) > _TELLING * len(x) ** 0.5
        holes = cls()
        rate = _SHARE_OF_OWN_RATE * x.isnan().to(x.dtype).mean(0)
        holes.rate = rate.clamp(max=_MAX_RATE) * ~telling
        return holes if holes.rate.any() else None

    def forward(self, x: Tensor) -> Tensor:
        return x.masked_fill(torch.rand_like(x) < self.rate, torch.nan) if self.training else x
