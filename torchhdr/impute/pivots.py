"""Moments of columns that mask themselves, read from columns that do not: the pivots.

If a column's holes depend on its own values alone, the regression of a pivot *on* it is the
same in the observed rows as in all rows (Sportisse, Boyer and Josse, 2020). The pivots'
moments over all rows then give the column's, and no mechanism is fitted.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from scipy.special import fdtrc
from torch import Tensor

from torchhdr.core.gaussian import Gaussian, fit_gaussian
from torchhdr.core.matrices import ridged
from torchhdr.impute.base import sample_for_fitting

MIN_ROWS = 10
JITTER = 1e-10
_ROWS_PER_COMPONENT, _MAX_COMPONENTS = 5, 64
_SIGNIFICANCE = 0.05
_REACH = 1.0  # how many times the span of its central 98% a pivot may lie beyond it


class Estimates(NamedTuple):
    """The moments that the self-masking columns had before their holes."""

    mean: Tensor  # (n_mnar,)
    cross: Tensor  # (n_pivots, n_mnar), the covariances with the filled pivots
    covariance: Tensor  # (n_mnar, n_mnar)


class Pivots(NamedTuple):
    """Standardized float64 columns that are complete, or missing completely at random."""

    filled: Tensor  # (n_rows, n_pivots), centred
    spread: Tensor  # the covariance of those rows
    moments: Gaussian  # which count what the holes may have held

    @classmethod
    def from_data(cls, x: Tensor, generator: torch.Generator) -> Self:
        """Fill their holes from each other alone, which leaves them pivots."""
        moments = None
        if x.isnan().any():
            gaussian = fit_gaussian(sample_for_fitting(x, 1, generator))
            sums = gaussian.expected_moments(x, x.new_zeros(len(x), dtype=torch.long), 1)[0]
            x, moments = gaussian.complete(x), sums[1:, 1:] / len(x)
        mean = x.mean(0)
        x = x - mean
        spread = x.T @ x / len(x)
        return cls(
            x, spread, Gaussian(mean, spread if moments is None else moments - mean.outer(mean))
        )

    def join(self, estimates: Estimates, columns: Sequence[int]) -> Gaussian:
        """Give the moments of a table with the estimated ``columns``, and the pivots elsewhere."""
        mean, covariance = self.moments
        # Filling a pivot's holes flattened its slopes, by as much as it narrowed its covariance.
        slopes = torch.linalg.solve(ridged(self.spread, 1e-4), estimates.cross)
        cross = estimates.cross + (covariance - self.spread) @ slopes
        covariance = torch.cat(
            [torch.cat([covariance, cross], 1), torch.cat([cross.T, estimates.covariance], 1)]
        )
        others = sorted(set(range(len(covariance))) - set(columns))
        order = torch.tensor([*others, *columns], device=mean.device).argsort()
        return Gaussian(torch.cat([mean, estimates.mean])[order], covariance[order][:, order])


def least_variance(values: Tensor) -> Tensor:
    """Give the variance that a column has even if every hole hides its observed mean."""
    return (values - values.nanmean()).square().nansum() / len(values)


def pooled_estimates(pivots: Pivots, masked: Tensor) -> tuple[Estimates, list[int]]:
    """Estimate the moments of ``masked``, ``(n_rows, n_mnar)``, from all the pivots at once.

    Returns:
        The estimates, and the columns with holes whose slope on the pivots may well be chance.
        Dividing by such a slope would give any number, so they keep their observed moments.
    """
    # With few rows for each, the minor components would fit a column by chance.
    affordable = int(masked.isfinite().sum(0).min()) // _ROWS_PER_COMPONENT
    white = _main_components(pivots.filled, min(affordable, _MAX_COMPONENTS))
    partners, results, unclear = torch.cat([pivots.filled, white], 1), [], []
    for place, column in enumerate(masked.T):
        seen = column.isfinite()
        x = column[seen] - column.nanmean()
        if (reading := _read_column(x, white[seen])) is None:
            results.append((column.nanmean(), x @ partners[seen] / len(x), x.square().mean()))
            unclear += [] if seen.all() else [place]
            continue
        proxy, error_variance = white @ reading[0], reading[1]
        error = proxy[seen] - proxy[seen].mean() - x
        results.append(
            (
                column.nanmean() - proxy[seen].mean(),
                proxy @ partners / len(proxy) - error @ partners[seen] / len(x),
                (proxy.square().mean() - error_variance).maximum(least_variance(column)),
            )
        )
    mean, cross, variance = (torch.stack(parts, -1) for parts in zip(*results, strict=True))
    cross, with_white = cross.tensor_split([len(pivots.spread)])
    centred = (masked - masked.nanmean(0)).nan_to_num(0.0)
    pairs = _pooled_pairs(centred, masked.isfinite(), white @ with_white, with_white, variance)
    return Estimates(mean, cross, pairs), unclear


def _main_components(x: Tensor, at_most: int) -> Tensor:
    """Give principal components with variance 1, after pulling in values that lie far out.

    Any function of the pivots is a pivot, and one wild value would otherwise move every mean.
    """
    n_outer = 1 + math.ceil(len(x) / 100)
    low, high = (x.kthvalue(k, 0).values for k in (n_outer, len(x) + 1 - n_outer))
    reach = _REACH * (high - low)
    x = x.clamp(low - reach, high + reach)
    x = (x - x.mean(0)) / torch.where(reach > 0, x.std(0), torch.inf)
    values, vectors = torch.linalg.eigh(x.T @ x / len(x))
    n_kept = max(1, min(int((values > 1e-8).sum()), at_most))
    return x @ (vectors[:, -n_kept:] / values[-n_kept:].clamp(min=JITTER).sqrt())


def _read_column(x: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor] | None:
    """Weigh the pivots into a proxy: the centred column ``x``, plus the least possible error.

    Returns:
        The weights and the error's variance, or None if an F test doubts the slopes.
    """
    (n_rows, n_pivots), slopes = pivots.shape, x @ pivots / (x @ x)
    residuals = pivots - pivots.mean(0) - x.outer(slopes)
    weights = torch.linalg.solve(ridged(residuals.T @ residuals / n_rows, JITTER), slopes)
    precision, n_free = weights @ slopes, n_rows - n_pivots - 1
    ratio = float(x.square().mean() * precision) * n_free / n_pivots
    clear = fdtrc(n_pivots, n_free, ratio) <= _SIGNIFICANCE
    return (weights / precision, 1 / precision) if clear else None


def _pooled_pairs(
    x: Tensor, seen: Tensor, readings: Tensor, cross: Tensor, variance: Tensor
) -> Tensor:
    """Give the covariances among the columns ``x``, from the rows that observe each pair.

    For a pair, let ``H`` regress their two readings on them. The covariance of the readings
    with the columns is known, and equals ``H`` times the pair's own: four equations for the one
    unknown entry, solved by least squares. All pairs are done at once, as ``(k, k)`` matrices.
    """
    seen = seen.to(x.dtype)
    counts, readings = seen.T @ seen, readings * seen

    def mean(first: Tensor, second: Tensor) -> Tensor:
        return first.T @ second / counts.clamp(min=1)

    x_mean, reading_mean = mean(x, seen), mean(readings, seen)
    spread, joint = mean(x * x, seen) - x_mean**2, mean(x, x) - x_mean * x_mean.T
    with_own = mean(readings * x, seen) - reading_mean * x_mean
    with_other = mean(readings, x) - reading_mean * x_mean.T
    determinant = spread * spread.T - joint**2
    on_own = (with_own * spread.T - with_other * joint) / determinant
    on_other = (with_other * spread - with_own * joint) / determinant

    known = cross.T @ cross
    products = on_other * (known.diag()[:, None] - on_own * variance[:, None])
    products += on_own * (known - on_other * variance)
    squares = on_own**2 + on_other**2
    covariance = (products + products.T) / (squares + squares.T)
    # Columns that are seldom seen together, or are copies, are linked through the pivots alone.
    usable = (counts >= MIN_ROWS) & (determinant > JITTER)
    bound = variance.outer(variance).sqrt()
    covariance = torch.where(usable, covariance, known).nan_to_num(0.0).clamp(-bound, bound)
    return covariance.diagonal_scatter(variance)
