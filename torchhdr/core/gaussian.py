"""Gaussian moments from incomplete rows, and conditioning on the observed cells."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

_PRIOR_ROWS = 1.0  # of a standard normal, which keeps a covariance invertible
_NUMBERS_PER_CHUNK = 2**21
_MIN_ROUNDS, _MAX_ROUNDS = 6, 25
_EM_BUDGET = 3e10  # rows times cubed columns times rounds; wide tables get fewer rounds
_JITTER = 1e-4  # keeps float32 factorizations sound when columns are collinear
_EM_TOLERANCE = 2e-3


def invert(matrices: Tensor) -> Tensor:
    """Invert positive definite matrices ``(*, d, d)``."""
    if not torch.compiler.is_exporting():
        return torch.cholesky_inverse(torch.linalg.cholesky_ex(matrices).L)
    # ONNX has no factorization. Sweeping on each pivot in turn gives minus the inverse.
    for pivot, unit in enumerate(torch.eye(matrices.shape[-1]).to(matrices)):
        column = matrices[..., pivot] - unit
        update = column[..., None] * column[..., None, :] / matrices[..., pivot, pivot, None, None]
        matrices = matrices - update - 2 * unit[:, None] * unit
    return -matrices


def split_rows(x: Tensor, at_most: int = 2**16) -> tuple[Tensor, ...]:
    """Cut rows into chunks that can be conditioned in bounded memory; a tracer gets one."""
    if torch.compiler.is_compiling():
        return (x,)
    return x.split(min(at_most, max(1, _NUMBERS_PER_CHUNK // x.shape[1] ** 2)))


class Conditional(NamedTuple):
    """The law of each row's missing cells, given its observed ones."""

    mean: Tensor  # (n_rows, n_features), with the observed cells as they were
    columns: Tensor  # (n_rows, width), a row's missing columns in order, then padding
    covariance: Tensor  # (n_rows, width, width), over those columns; 0 in the padding


def condition(x: Tensor, mean: Tensor, precision: Tensor, which: Tensor) -> Conditional:
    """Condition each row on its observed cells, at a cost cubic in its number of holes.

    Args:
        x: ``(n_rows, n_features)``, with NaN for missing.
        mean: ``(n_gaussians, n_features)``.
        precision: ``(n_gaussians, n_features, n_features)``.
        which: ``(n_rows,)``, the Gaussian of each row.
    """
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
    padding = torch.eye(columns.shape[1], dtype=x.dtype, device=x.device)
    covariance = invert(torch.where(both, block, padding)) * both

    centre = mean.index_select(0, which)
    pull = multiply((x - centre).masked_fill(missing, 0.0), precision, which).gather(1, columns)
    shift = (covariance * pull[:, None, :]).sum(2)
    completed = centre - torch.zeros_like(centre).scatter(1, columns, shift)
    return Conditional(torch.where(missing, completed, x), columns, covariance)


def multiply(rows: Tensor, matrices: Tensor, which: Tensor) -> Tensor:
    """Multiply each row by its own one of a few matrices."""
    products = rows @ matrices
    return products[0] if len(matrices) == 1 else products[which, torch.arange(len(rows))]


class Gaussian(NamedTuple):
    """One Gaussian or several, over standardized columns."""

    mean: Tensor  # (*, n_features)
    covariance: Tensor  # (*, n_features, n_features)

    @classmethod
    def from_moments(cls, moments: Tensor) -> Self:
        """Estimate from sums of ``[1, x] [1, x]^T``, of shape ``(*, d + 1, d + 1)``."""
        prior = _PRIOR_ROWS * torch.eye(moments.shape[-1]).to(moments)
        moments = (moments + prior) / (moments[..., :1, :1] + _PRIOR_ROWS)
        mean = moments[..., 0, 1:]
        return cls(mean, moments[..., 1:, 1:] - mean[..., :, None] * mean[..., None, :])

    def complete(self, x: Tensor) -> Tensor:
        """Fill holes by their conditional means."""
        return torch.cat([law.mean for law in self._condition_chunks(x)])

    def expected_moments(self, x: Tensor, group: Tensor, n_groups: int) -> Tensor:
        """Sum ``[1, x] [1, x]^T`` in expectation over the holes, for each group of rows."""
        size = x.shape[1] + 1
        moments = x.new_zeros(n_groups, size, size)
        groups = group.split([len(rows) for rows in split_rows(x)])
        for law, own in zip(self._condition_chunks(x), groups, strict=True):
            rows = torch.nn.functional.pad(law.mean, (1, 0), value=1.0)
            membership = own == torch.arange(n_groups, device=x.device)[:, None]
            moments += (rows.T * membership[:, None]) @ rows
            places = law.columns + 1
            entries = (own[:, None, None] * size + places[:, :, None]) * size + places[:, None, :]
            moments.view(-1).scatter_add_(0, entries.flatten(), law.covariance.flatten())
        return moments

    def _condition_chunks(self, x: Tensor) -> Iterator[Conditional]:
        precision = invert(
            self.covariance.double() + _JITTER * torch.eye(x.shape[1], device=x.device)
        )[None].to(x.dtype)
        for rows in split_rows(x):
            which = torch.zeros(len(rows), dtype=torch.long, device=x.device)
            yield condition(rows, self.mean[None].to(x.dtype), precision, which)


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
    gaussian = start or Gaussian(x.new_zeros(d), torch.eye(d).to(x))
    group = torch.zeros(len(x), dtype=torch.long, device=x.device)
    affordable = max(_MIN_ROUNDS, min(_MAX_ROUNDS, int(_EM_BUDGET / (1 + len(x) * d**3))))
    for _ in range(max_iterations or affordable):
        previous = gaussian
        gaussian = Gaussian.from_moments(gaussian.expected_moments(x, group, 1)[0])
        if (gaussian.covariance - previous.covariance).abs().max() < tolerance:
            break
    return gaussian
