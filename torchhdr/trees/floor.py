"""Mixing a network's predictions with those of the forest that it started from."""

from typing import Self

import torch
from torch import Tensor

from torchhdr.core.fitted import StatefulModule
from torchhdr.trees.network import TreeNetwork

SHARES = [step / 20 for step in range(21)]


class ForestFloor(StatefulModule):
    """The exact forest, and its share in each prediction.

    The share is chosen among :data:`SHARES`, of which the last is the forest alone. So on
    the rows that choose it, the mixture is never worse than the forest.
    """

    _settings = ("classifies",)
    share: Tensor  # ()

    def __init__(self) -> None:
        super().__init__()
        self.classifies, self.forest = False, TreeNetwork().requires_grad_(False)
        self.register_buffer("share", torch.zeros(()))

    @classmethod
    def for_outputs(
        cls, forest: TreeNetwork, x: Tensor, outputs: Tensor, *, classifies: bool
    ) -> Self | None:
        """Make a floor, unless the forest predicts another kind of thing than ``outputs``."""
        floor = cls()
        floor.classifies, floor.forest = classifies, forest.requires_grad_(False)
        own = floor.predict(x)
        if own.numel() != outputs.numel():
            return None
        is_law = classifies and own.min() >= 0 and (own.sum(-1) - 1).abs().max() < 1e-3
        return floor if is_law or not classifies else None

    def predict(self, x: Tensor) -> Tensor:
        """Give the forest's own values or probabilities."""
        own = self.forest.link(self.forest(x))
        return torch.stack([1 - own, own], 1) if self.classifies and own.ndim == 1 else own

    def mix(self, outputs: Tensor, own: Tensor, share: Tensor | float) -> Tensor:
        """Mix the network's values or log-probabilities with what :meth:`predict` gave."""
        own = own.to(outputs.dtype).view_as(outputs)
        if not self.classifies:
            return (1 - share) * outputs + share * own
        return ((1 - share) * outputs.exp() + share * own).clamp(min=1e-37).log()

    def forward(self, x: Tensor, outputs: Tensor) -> Tensor:
        return self.mix(outputs, self.predict(x), self.share)
