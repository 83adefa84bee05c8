"""What all imputation layers promise."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torchhdr.core.checks import (
    as_floats,
    check_counts,
    check_no_infinity,
    check_training_rows,
    check_width,
)
from torchhdr.core.chunks import map_rows
from torchhdr.core.draws import permutation, seeded, uniform
from torchhdr.core.fitted import StatefulModule
from torchhdr.impute.codec import ColumnCodec
from torchhdr.transport.divergence import sinkhorn_divergence

_CELLS_PER_CHUNK = 2**21
_EPSILON_PER_COLUMN = 0.03
_HIDDEN_SHARE = 0.15
HUBER_BEND = 3.0  # of the loss on hidden cells, in standard deviations
_MAX_FITTED_ROWS = 20_000
_MAX_FITTED_CELLS = 600_000


def sample_for_fitting(x: Tensor, at_least: int, generator: torch.Generator) -> Tensor:
    """Draw, in random order, as many rows as moments need."""
    limit = max(at_least, min(_MAX_FITTED_ROWS, _MAX_FITTED_CELLS // x.shape[1]))
    return x[permutation(len(x), generator)[:limit].to(x.device)]


def batch_divergence(x: Tensor, y: Tensor, epsilon: float | None = None) -> Tensor:
    """Compare standardized batches, no more precisely than their own noise deserves."""
    epsilon = epsilon or _EPSILON_PER_COLUMN * x.shape[-1]
    return sinkhorn_divergence(x, y, epsilon=epsilon, tolerance=0.02)


class ImputationLayer(StatefulModule):
    """A module that fills NaN, and passes observed values through bit for bit.

    Columns may be in any units. In eval mode a row's result does not depend on its batch.

    Args:
        n_features: The number of columns.
        append_mask: Whether to append a column for each input, 1 where it was missing.
        categorical: Columns of labels. They are filled with one of their 32 commonest.
        integer: Columns whose filled values are rounded.
        clamp: Whether filled values stay within the range observed in training.

    Shape:
        input: ``(*, n_features)``
        output: ``(*, out_features)``
    """

    _settings: tuple[str, ...] = ("n_features", "append_mask", "fitted")

    def __init__(
        self,
        n_features: int,
        *,
        append_mask: bool = False,
        categorical: Sequence[int] = (),
        integer: Sequence[int] = (),
        clamp: bool = True,
    ) -> None:
        super().__init__()
        self.n_features, self.append_mask, self.fitted = int(n_features), bool(append_mask), False
        self.codec = ColumnCodec(n_features, categorical, integer, clamp)

    @property
    def out_features(self) -> int:
        """The number of columns in the output."""
        return self.n_features * (1 + self.append_mask)

    def _fit(self, x: Tensor, n_steps: int | None, generator: torch.Generator) -> None:
        """Fit on rows in their own units; the codec is fitted already."""
        raise NotImplementedError

    def _fill(self, z: Tensor) -> Tensor:
        """Fill standardized rows."""
        raise NotImplementedError

    def loss(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Give the layer's own loss on a batch, to add to a task's. It needs no targets."""
        raise NotImplementedError

    def draw(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Fill the holes with plausible values drawn at random, for multiple imputation."""
        raise NotImplementedError(f"A {type(self).__name__} cannot draw.")

    def fit(self, x: Any, *, n_steps: int | None = None, seed: int = 0) -> Self:
        """Fit afresh on ``x``, of shape ``(n_rows, n_features)``, and move to its device."""
        check_counts(n_steps=n_steps or None)
        x = as_floats(x).detach()
        check_training_rows(x)
        check_width(x, self.n_features)
        with torch.inference_mode(False), torch.autocast(x.device.type, enabled=False):
            codec = copy.deepcopy(self.to(x.device).codec)
            try:
                self.codec.fit(x.to(torch.promote_types(x.dtype, torch.float32)))
                self._fit(x, n_steps, seeded(seed))
            except BaseException:
                self.codec = codec
                raise
        self.fitted = True
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self._apply_to_holes(x, self._fill)

    def refill_hidden(
        self, x: Tensor, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Hide 15% of the observed cells and refill them, to score rows whose truth is unknown.

        Returns:
            The standardized refilled rows, the standardized rows, and the mask of hidden cells.
        """
        rows = self._rows(x)
        with torch.autocast(rows.device.type, enabled=False):
            z = self._encode(rows)
            hidden = self._hide(z, generator)
            return self._refill_hidden(z.masked_fill(hidden, torch.nan), hidden), z, hidden

    def _is_tracking(self, x: Tensor) -> bool:
        """Tell whether the layer, being unfitted, must learn from this training batch."""
        tracking = self.training and not self.fitted and 0 not in x.shape
        if tracking and self.codec.categorical:
            raise RuntimeError("A layer with categorical columns must be fitted: call fit(x).")
        return tracking

    def _refill_hidden(self, z: Tensor, hidden: Tensor) -> Tensor:
        """Fill standardized rows in which the ``hidden`` holes were made on purpose."""
        return self._fill(z)

    def _hide(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        chance = uniform((len(z), self.n_features), generator).to(z.device)
        return (chance < _HIDDEN_SHARE)[:, self.codec.source] & ~z.isnan()

    def _encode(self, x: Tensor) -> Tensor:
        return self.codec.encode(x).to(next(self.parameters()).dtype)

    def _rows(self, x: Tensor) -> Tensor:
        check_width(x := as_floats(x), self.n_features)
        rows = x.reshape(-1, self.n_features)
        check_no_infinity(rows)
        return rows

    def _apply_to_holes(self, x: Tensor, fill: Callable[[Tensor], Tensor]) -> Tensor:
        rows = self._rows(x := as_floats(x))
        with torch.autocast(x.device.type, enabled=False):
            filled = map_rows(
                lambda chunk: self.codec.decode(fill(self._encode(chunk)), chunk),
                rows,
                _CELLS_PER_CHUNK // self.codec.width,
            )
        if self.append_mask:
            filled = torch.cat([filled, rows.isnan().to(filled.dtype)], 1)
        return filled.view(*x.shape[:-1], self.out_features)
