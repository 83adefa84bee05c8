"""Reading inputs as a forest does: its missing-value codes and its category levels."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchhdr.core.fitted import FixedDtypeModule
from torchhdr.core.interpolation import count_below
from torchhdr.trees.forest import Forest


class InputCodes(FixedDtypeModule):
    """Make every missing value NaN, and replace each category by the number of its slot.

    A categorical column has a slot for each level that some split lists. Slot 0 takes all
    other values. Numeric columns pass through.

    Shape:
        input, output: ``(*, n_features)``
    """

    categorical: Tensor  # (n_categorical,)
    level_low: Tensor  # (n_categorical, n_slots); sorted, -inf at slot 0, padded with inf
    level_high: Tensor
    missing_range: Tensor  # (n_features, 2), or empty

    def __init__(self, dtype: torch.dtype = torch.float64) -> None:
        super().__init__()
        self.register_empty("categorical", dtype=torch.long)
        self.register_empty("level_low", "level_high", "missing_range", dtype=dtype)

    @classmethod
    def from_forest(cls, forest: Forest, dtype: torch.dtype) -> Self:
        """Collect the forest's levels and missing ranges, for inputs of this type."""
        sets = forest.sets
        owner = np.repeat(forest.feature[sets.node], sets.size)
        categorical = np.unique(forest.feature[sets.node])
        levels = [sets.listed[owner == feature] for feature in categorical]
        levels = [ranges[np.unique(ranges[:, 0], return_index=True)[1]] for ranges in levels]
        table = np.full((len(levels), 1 + max(map(len, levels), default=0), 2), np.inf)
        table[:, 0] = -np.inf
        for slots, ranges in zip(table, levels, strict=True):
            slots[1 : 1 + len(ranges)] = ranges

        codes = cls(dtype)
        codes.categorical = torch.from_numpy(categorical).long()
        low, high = _narrow(torch.from_numpy(table), dtype).unbind(-1)
        codes.level_low, codes.level_high = low.contiguous(), high.contiguous()
        if forest.missing_range is not None:
            codes.missing_range = _narrow(torch.from_numpy(forest.missing_range), dtype)
        return codes

    def route_levels(self, forest: Forest) -> tuple[Tensor, Tensor]:
        """Tabulate where each categorical split sends each slot.

        Returns:
            For each node the start of its run in the table, or -1; and the table, which is
            true where a slot goes right.
        """
        sets, device = forest.sets, self.categorical.device
        node, size = (torch.as_tensor(a, device=device) for a in (sets.node, sets.size))
        start = torch.full(forest.feature.shape, -1, dtype=torch.int32, device=device)
        if not len(node):
            return start, torch.empty(0, dtype=torch.bool, device=device)
        feature = torch.as_tensor(forest.feature[sets.node], device=device)
        column = torch.searchsorted(self.categorical, feature.long())
        n_slots = (self.level_low < torch.inf).sum(1)[column]
        first = n_slots.cumsum(0) - n_slots
        start[node] = first.int()
        goes_right = torch.as_tensor(sets.unlisted_right, device=device).repeat_interleave(n_slots)

        listed = _narrow(torch.as_tensor(sets.listed, device=device), self.level_low.dtype)[:, 0]
        first, column = first.repeat_interleave(size), column.repeat_interleave(size)
        for index, lows in enumerate(self.level_low):
            here = column == index
            goes_right[first[here] + torch.searchsorted(lows, listed[here])] ^= True
        return start, goes_right

    def mark_missing(self, x: Tensor) -> Tensor:
        """Replace the values that the forest takes for missing by NaN."""
        if not self.missing_range.numel():
            return x
        low, high = self.missing_range.unbind(-1)
        return x.masked_fill((x >= low) & (x <= high), torch.nan)

    def forward(self, x: Tensor) -> Tensor:
        x = self.mark_missing(x)
        if not self.categorical.numel():
            return x
        rows = x.reshape(-1, x.shape[-1])
        values = rows.detach()[:, self.categorical].T.to(self.level_low.dtype).contiguous()
        slot = count_below(self.level_low, values.nan_to_num(), or_equal=True) - 1
        slot = torch.where(values <= self.level_high.gather(1, slot), slot, 0)
        slots = slot.to(x.dtype).masked_fill(values.isnan(), torch.nan)
        return rows.index_copy(1, self.categorical, slots.T).reshape(x.shape)


def _narrow(ranges: Tensor, dtype: torch.dtype) -> Tensor:
    """Round closed ranges inwards; one that holds no number of this type goes to the nearest."""
    nearest = ranges.to(dtype)
    outward = (nearest - ranges) * ranges.new_tensor([-1, 1]) > 0
    inward = nearest.nextafter(nearest.new_tensor([torch.inf, -torch.inf]))
    narrowed = torch.where(outward, inward, nearest)
    return torch.where(narrowed[..., :1] <= narrowed[..., 1:], narrowed, nearest)
