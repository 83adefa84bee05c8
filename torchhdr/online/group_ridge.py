"""Many ridge regressions at once, one for each group of rows."""

from collections.abc import Iterator

import torch
from torch import Tensor

_PENALTIES = [10.0 ** (power / 2) for power in range(-4, 13)] + [torch.inf]
_NUMBERS_PER_CHUNK = 2**19
_RANK_TOLERANCE = 1e-12


class GroupRidge:
    """The eigendecomposition of each group's Gram matrix, from which any ridge follows.

    Groups are cut into tiles of equal height, so that products are batched however unequal
    the groups are.

    Args:
        x: ``(n_rows, n_features)``.
        y: ``(n_rows, n_targets)``.
        group: ``(n_rows,)``, from 0 up.
    """

    def __init__(self, x: Tensor, y: Tensor, group: Tensor) -> None:
        self._x, self._y, d = x, y, x.shape[1]
        sizes, order = group.bincount(), group.argsort(stable=True)
        height = max(d, min(1024, len(x) // (4 * len(sizes))))
        n_tiles = (sizes + height - 1) // height
        self._owner = torch.repeat_interleave(n_tiles)
        shift = height * (n_tiles.cumsum(0) - n_tiles) - (sizes.cumsum(0) - sizes)
        slots = order.new_full((len(self._owner) * height,), -1)
        slots[torch.arange(len(x), device=x.device) + shift[group[order]]] = order
        self._slots = slots.view(-1, height)

        gram, cross = x.new_zeros(len(sizes), d, d), x.new_zeros(len(sizes), d, y.shape[1])
        for owner, rows, targets in self._tiles():
            gram.index_add_(0, owner, rows.mT @ rows)
            cross.index_add_(0, owner, rows.mT @ targets)
        self._values, self._vectors = torch.linalg.eigh(gram)
        self._cross = self._vectors.mT @ cross

    def solve(self, penalty: Tensor) -> Tensor:
        """Give weights ``(n_groups, n_features, n_targets)`` for a penalty on each target.

        With none, they are those of least norm.
        """
        in_range = self._values > _RANK_TOLERANCE * self._values[:, -1:]
        scaled = self._cross / (self._values[:, :, None] + penalty)
        return self._vectors @ torch.where(in_range[:, :, None], scaled, 0.0)

    def leave_one_out_errors(self, penalties: Tensor) -> Tensor:
        """Sum the rows' squared errors when each is left out, as ``(n_penalties, n_targets)``."""
        errors = self._y.new_zeros(len(penalties), self._y.shape[1])
        for owner, rows, targets in self._tiles():
            rotated = rows @ self._vectors[owner]
            inverse = 1 / (self._values[owner, :, None] + penalties)
            freedom = 1 - rotated.square() @ inverse
            for target, cross in enumerate(self._cross[owner].unbind(2)):
                residual = targets[..., target, None] - rotated @ (cross[..., None] * inverse)
                errors[:, target] += (residual / freedom).square().sum((0, 1))
        return errors

    def best_penalty(self) -> Tensor:
        """Choose each target's penalty by leaving rows out; infinity if nothing beats zero."""
        penalties = self._y.new_tensor(_PENALTIES)
        return penalties[self.leave_one_out_errors(penalties).argmin(0)]

    def _tiles(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        size = max(1, _NUMBERS_PER_CHUNK // (self._slots.shape[1] * self._x.shape[1]))
        for owner, slots in zip(self._owner.split(size), self._slots.split(size), strict=True):
            used = slots[:, :, None] >= 0
            yield owner, self._x[slots] * used, self._y[slots] * used
