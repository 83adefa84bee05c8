"""Running moments of rows with holes: each pair of columns over the rows that have both."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchhdr.core.compiled import can_run_compiled
from torchhdr.online import moments_cpu

MAX_FEATURES = 2000

_NUMBERS_PER_CHUNK = 2**20
_SURPRISE = 12.0  # minus the logarithm of the chance of a false alarm
_ROUNDING = 1e-12  # a variance below this share of the mean square is taken for none


class Moments(NamedTuple):
    """Sums over rows, in float64, for the features and then the targets.

    Values are measured from ``origin``, so that a large mean costs no precision.
    """

    origin: Tensor  # (n_columns,), the first value of each column; NaN until there is one
    counts: Tensor  # (n_columns, n_columns), of the rows that have both columns
    totals: Tensor  # (2, n_columns): the sums of each column, and of its square
    # (3, n_columns, n_columns): the sums of u_j, u_j^2 and u_j u_k over those rows; may be empty
    pairs: Tensor

    @classmethod
    def empty(cls, n_columns: int, *, pairs: bool = True, device: Any = None) -> Self:
        """Start from no rows. Keeping ``pairs`` costs ``n_columns^2`` operations a row."""
        origin = torch.full((n_columns,), torch.nan, dtype=torch.float64, device=device)
        shapes = (n_columns, n_columns), (2, n_columns), (3 * pairs, n_columns, n_columns)
        return cls(origin, *map(origin.new_zeros, shapes))

    @classmethod
    def of(cls, x: Tensor, y: Tensor) -> Self:
        """Sum these rows alone."""
        return cls.empty(x.shape[1] + y.shape[1], device=x.device).updated(x, y)

    def updated(self, x: Tensor, y: Tensor) -> Self:
        """Give the sums with more rows; ``x`` has NaN for missing, the matrix ``y`` none."""
        x, y, origin = x.detach().double(), y.detach().double(), self.origin
        if origin.isnan().any():
            origin = torch.cat([_first_values(x, origin[: x.shape[1]]), y[0]])
            origin = torch.where(self.origin.isnan(), origin, self.origin)
        add_up = moments_cpu.sum_rows if can_run_compiled(x) else sum_rows
        counts, totals, pairs = add_up(x, y, origin, len(self.pairs) > 0)
        return type(self)(origin, self.counts + counts, self.totals + totals, self.pairs + pairs)

    @property
    def n_rows(self) -> int:
        """The number of rows so far."""
        return int(self.counts[-1, -1])

    @property
    def rates(self) -> Tensor:
        """The share of rows that have both columns; on the diagonal, each column's own."""
        return self.counts / self.counts[-1, -1].clamp(min=1)

    def standardization(self) -> tuple[Tensor, Tensor]:
        """Give each column's mean and standard deviation; 0 and 1 where they are undefined."""
        mean, square = self.totals / self.counts.diagonal().clamp(min=1)
        variance = square - mean.square()
        scale = torch.where(variance > _ROUNDING * square, variance.sqrt(), 1.0)
        return self.origin.nan_to_num(0.0) + mean, scale

    def second_moments(self) -> Tensor:
        """Average the products of standardized columns, each over the rows that have both.

        This is the Hessian of the debiased loss. It may be indefinite.
        """
        centre, scale = self.standardization()
        shift = centre - self.origin.nan_to_num(0.0)
        sums, _, products = self.pairs
        products = products - sums * shift - (sums * shift).T + self.counts * shift.outer(shift)
        return products / (self.counts.clamp(min=1) * scale.outer(scale))

    def correlation(self) -> Tensor:
        """Give Pearson's coefficient of each pair; 0 where it is undefined.

        Scaling each pair by its own rows makes the error shrink as the correlation nears 1,
        which is where regression is sensitive to it. The matrix may be indefinite.
        """
        mean, _, product = self.pairs / self.counts.clamp(min=1)
        inverse = self.inverse_deviations()
        return ((product - mean * mean.T) * inverse * inverse.T).fill_diagonal_(1.0)

    def inverse_deviations(self) -> Tensor:
        """Give 1 over column j's deviation in the rows that have k; 0 if it is constant there."""
        mean, square = self.pairs[:2] / self.counts.clamp(min=1)
        variance = square - mean.square()
        # Any two points lie on a line.
        varies = (variance > _ROUNDING * square) & (self.counts > 2)
        return torch.where(varies, variance.rsqrt(), 0.0)

    def masks_are_dependent(self) -> bool:
        """Test whether any two columns are seen together more, or less, than chance explains."""
        rates = self.rates
        own = rates.diagonal()
        spread = own * (1 - own)
        excess = (rates - own.outer(own)).fill_diagonal_(0.0)
        # The largest of m squared normal scores is near 2 log m; 12 more makes false alarms rare.
        limit = 2 * torch.tensor(len(own) ** 2 / 2).log().item() + 12
        return bool((self.n_rows * excess.square() > limit * spread.outer(spread)).any())


def check_feature_count(n_features: int) -> None:
    """Raise if the sums for every pair of features would be too large."""
    if n_features > MAX_FEATURES:
        raise ValueError(
            f"The model would have {n_features:,} features; the limit is {MAX_FEATURES:,}. "
            "Drop columns, group rare levels, or lower the degree."
        )


def rates_have_moved(usual: Tensor, latest: Tensor, n_rows: int) -> bool:
    """Test, by Chernoff's bound, whether some column's rate in new rows is not its usual one.

    Weighting such rows by the usual rates would bias the loss, and can leave it no minimum.
    """
    shares = torch.stack([latest, 1 - latest])
    divergence = shares.xlogy(shares) - shares.xlogy(torch.stack([usual, 1 - usual]))
    return bool(n_rows * divergence.sum(0).max() > _SURPRISE + math.log(len(usual)))


def inverse_rates(rates: Tensor) -> Tensor:
    """Give the weights that undo missingness; 0 for a pair that was never seen."""
    return torch.where(rates > 0, rates.reciprocal(), 0.0)


def mask_noise(rates: Tensor) -> Tensor:
    """Give the variance that masks add to a product of two independent standardized columns."""
    return (inverse_rates(rates) - 1).clamp(min=0)


def carry_over(old_scale: Tensor, new_scale: Tensor, n_features: int) -> Tensor:
    """Give the factors ``(n_targets, n_features)`` that move weights to new standard units.

    They are capped, because a scale taken from the first few rows may be far too small.
    """
    ratio = new_scale / old_scale
    return (ratio[:n_features] / ratio[n_features:, None]).clamp(max=2.0)


def sum_rows(x: Tensor, y: Tensor, origin: Tensor, with_pairs: bool) -> tuple[Tensor, ...]:
    """Give the counts, totals and pairs of :class:`Moments`, in tensor operations."""
    _, counts, totals, pairs = Moments.empty(len(origin), pairs=with_pairs, device=x.device)
    size = max(256, _NUMBERS_PER_CHUNK // len(origin))
    for chunk in zip(x.split(size), y.split(size), strict=True):
        values = torch.cat(chunk, 1) - origin
        missing = values.isnan()
        values, seen = values.masked_fill_(missing, 0.0), (~missing).double()
        squares = values.square()
        counts.addmm_(seen.T, seen)
        totals += torch.stack([values.sum(0), squares.sum(0)])
        if with_pairs:
            pairs += torch.stack([values.T @ seen, squares.T @ seen, values.T @ values])
    return counts, totals, pairs


def _first_values(x: Tensor, known: Tensor) -> Tensor:
    """Fill in each column's first observed value, reading no more rows than that takes."""
    for start in range(0, len(x), 1024):
        rows = x[start : start + 1024]
        first = rows.gather(0, rows.isnan().to(torch.uint8).argmin(0, keepdim=True))[0]
        known = torch.where(known.isnan(), first, known)
        if not known.isnan().any():
            break
    return known
