"""Gaussian moments from incomplete rows, and conditioning on the observed cells."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchhdr.core.chunks import map_rows
from torchhdr.core.matrices import identity, invert, ridged

_PRIOR_ROWS = 1.0  # of a standard normal, which keeps a covariance invertible
_NUMBERS_PER_CHUNK = 2**21
_MIN_ROUNDS, _MAX_ROUNDS = 6, 25
_EM_BUDGET = 3e10  # rows times cubed columns times rounds; wide tables get fewer rounds
_JITTER = 1e-4  # keeps float32 factorizations sound when columns are collinear
_EM_TOLERANCE = 2e-3


class Conditional(NamedTuple):
    """The law of each row's missing cells, given its observed ones."""

    mean: Tensor  # (n_rows, n_features), with the observed cells as they were
    columns: Tensor  # (n_rows, width), a row's missing columns in order, then padding
    covariance: Tensor  # (n_rows, width, width), over those columns; 0 in the padding


def condition(
    x: Tensor, mean: Tensor, precision: Tensor, which: Tensor | None = None
) -> Conditional:
    """Condition each row on its observed cells, at a cost cubic in its number of holes.

    Args:
        x: ``(n_rows, n_features)``, with NaN for missing.
        mean: ``(n_features,)``.
        precision: ``(n_features, n_features)``.
        which: ``(n_rows,)``, the Gaussian of each row, if those two have a first axis of several.
    """
    if which is None:
        mean, precision, which = (
            mean[None],
            precision[None],
            x.new_zeros(x.shape[0], dtype=torch.long),
        )
    missing = x.isnan()
    if torch.compiler.is_compiling():
        columns = torch.arange(x.shape[1], device=x.device).expand_as(x)
    else:
        width = max(1, int(missing.sum(1).max()) if len(x) else 0)
        columns = (~missing).to(torch.uint8).argsort(dim=1, stable=True)[:, :width]
    used = missing.gather(1, columns)
    both = used[:, :, None] & used[:, None, :]
    d = x.shape[1]
    entries = (which[:, None, None] * d + columns[:, :, None]) * d + columns[:, None, :]
    block = precision.flatten().index_select(0, entries.flatten()).view(entries.shape)
    padding = identity(columns.shape[1], x)
    covariance = invert(torch.where(both, block, padding)) * both

    centre = mean.index_select(0, which)
    pull = multiply((x - centre).masked_fill(missing, 0.0), precision, which).gather(1, columns)
    shift = (covariance * pull[:, None, :]).sum(2)
    completed = centre - torch.zeros_like(centre).scatter(1, columns, shift)
    return Conditional(torch.where(missing, completed, x), columns, covariance)


def rows_per_chunk(n_features: int) -> int:
    """Say how many rows can be conditioned at once in bounded memory."""
    return max(1, min(2**16, _NUMBERS_PER_CHUNK // n_features**2))


def complete(x: Tensor, mean: Tensor, precision: Tensor) -> Tensor:
    """Fill holes by their conditional means, in bounded memory."""
    size = rows_per_chunk(len(mean))
    return map_rows(lambda rows: condition(rows, mean, precision).mean, x, size)


def multiply(rows: Tensor, matrices: Tensor, which: Tensor) -> Tensor:
    """Multiply each row by its own one of a few matrices."""
    products = rows @ matrices
    if len(matrices) == 1:
        return products[0]
    return products[which, torch.arange(len(rows), device=rows.device)]


class Gaussian(NamedTuple):
    """One Gaussian or several, over standardized columns."""

    mean: Tensor  # (*, n_features)
    covariance: Tensor  # (*, n_features, n_features)

    @classmethod
    def from_moments(cls, moments: Tensor) -> Self:
        """Estimate from sums of ``[1, x] [1, x]^T``, of shape ``(*, d + 1, d + 1)``."""
        moments = ridged(moments, _PRIOR_ROWS) / (moments[..., :1, :1] + _PRIOR_ROWS)
        mean = moments[..., 0, 1:]
        return cls(mean, moments[..., 1:, 1:] - mean[..., :, None] * mean[..., None, :])

    def complete(self, x: Tensor) -> Tensor:
        """Fill holes by their conditional means."""
        return complete(x, *self._mean_and_precision(x.dtype))

    def expected_moments(self, x: Tensor, group: Tensor, n_groups: int) -> Tensor:
        """Sum ``[1, x] [1, x]^T`` in expectation over the holes, for each group of rows."""
        size = x.shape[1] + 1
        moments = x.new_zeros(n_groups, size, size)
        gaussian, n_rows = self._mean_and_precision(x.dtype), rows_per_chunk(x.shape[1])
        for chunk, own in zip(x.split(n_rows), group.split(n_rows), strict=True):
            law = condition(chunk, *gaussian)
            rows = torch.nn.functional.pad(law.mean, (1, 0), value=1.0)
            membership = own == torch.arange(n_groups, device=x.device)[:, None]
            moments += (rows.T * membership[:, None]) @ rows
            places = law.columns + 1
            entries = (own[:, None, None] * size + places[:, :, None]) * size + places[:, None, :]
            moments.view(-1).scatter_add_(0, entries.flatten(), law.covariance.flatten())
        return moments

    def _mean_and_precision(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.mean.to(dtype), invert(ridged(self.covariance.double(), _JITTER)).to(dtype)


def fit_gaussian(
    x: Tensor,
    *,
    start: Gaussian | None = None,
    tolerance: float = _EM_TOLERANCE,
    max_iterations: int | None = None,
) -> Gaussian:
    """Fit standardized rows with holes by EM, in float64.

    Args:
        x: ``(n_rows, n_features)``, with NaN for missing.
        start: If None, independent standard normal columns.
        tolerance: EM stops once no covariance moves by this much in a round.
        max_iterations: If None, from 6 for large tables to 25 for small ones.
    """
    x, d = x.double(), x.shape[1]
    gaussian = start or Gaussian(x.new_zeros(d), identity(d, x))
    group = torch.zeros(len(x), dtype=torch.long, device=x.device)
    affordable = max(_MIN_ROUNDS, min(_MAX_ROUNDS, int(_EM_BUDGET / (1 + len(x) * d**3))))
    for _ in range(max_iterations or affordable):
        previous = gaussian
        gaussian = Gaussian.from_moments(gaussian.expected_moments(x, group, 1)[0])
        if (gaussian.covariance - previous.covariance).abs().max() < tolerance:
            break
    return gaussian
