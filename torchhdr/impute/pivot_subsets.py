"""The estimates of Sportisse, Boyer and Josse (2020): medians over small sets of pivots.

Each regression leaves residuals with the same mean and variance in the observed rows as in all
rows. Written in the table's moments, that is a linear equation for the one that is unknown.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchhdr.core.draws import uniform
from torchhdr.core.matrices import ridged
from torchhdr.impute.pivots import JITTER, MIN_ROWS, Estimates, Pivots, least_variance

_MAX_SUBSETS, _MAX_COLUMNS = 50, 100


def subset_estimates(
    pivots: Pivots,
    masked: Tensor,
    rank: int,
    names: Sequence[str | int],
    generator: torch.Generator,
) -> Estimates:
    """Estimate the moments of ``masked``, ``(n_rows, n_mnar)``, whose columns have these names."""
    n_pivots, n_masked = len(pivots.spread), masked.shape[1]
    if n_masked > _MAX_COLUMNS:
        raise ValueError(
            f"variant='paper' takes up to {_MAX_COLUMNS} mnar_columns; got {n_masked}. "
            "Use variant='pooled'."
        )
    orders = _subsets(pivots.spread.diag() > JITTER, rank, generator)
    table, centred = torch.cat([pivots.filled, masked], 1), masked - masked.nanmean(0)
    slopes = pivots.filled.T @ centred.nan_to_num(0.0) / centred.square().nansum(0)
    mean = masked.new_empty(n_masked)
    covariance = torch.block_diag(pivots.spread, masked.new_zeros(n_masked, n_masked))
    for column, slope in enumerate(slopes.T):
        place = n_pivots + column
        _, weights, residual, centre = _regress(table, orders, [place], [names[column]])
        on_pivots, own = weights[:, :-1], weights[:, -1]
        mean[column] = _median((weights * centre).sum(1) / own)
        rest = residual - _quadratic(on_pivots, pivots.spread, orders)
        variance = _median(rest / (own**2 + 2 * own * (on_pivots * slope[orders]).sum(1)))
        covariance[place, place] = variance = variance.maximum(least_variance(masked[:, column]))
        covariance[place, :n_pivots] = covariance[:n_pivots, place] = slope * variance
    for pair in itertools.combinations(range(n_masked), 2):
        first, second = (n_pivots + column for column in pair)
        places, weights, residual, _ = _regress(
            table, orders[:, : max(1, rank - 1)], [first, second], [names[i] for i in pair]
        )
        rest = residual - _quadratic(weights, covariance, places)
        bound = (covariance[first, first] * covariance[second, second]).sqrt()
        value = _median(rest / (2 * weights[:, -2] * weights[:, -1])).clamp(-bound, bound)
        covariance[first, second] = covariance[second, first] = value
    return Estimates(mean, covariance[:n_pivots, n_pivots:], covariance[n_pivots:, n_pivots:])


def _subsets(usable: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Give subsets of the pivots, each once for every member, which then stands first."""
    pivots = usable.nonzero().flatten()
    if math.comb(len(pivots), size) <= _MAX_SUBSETS:
        chosen = torch.tensor(list(itertools.combinations(range(len(pivots)), size)))
    else:
        chosen = uniform((_MAX_SUBSETS, len(pivots)), generator).argsort(1)[:, :size]
    return pivots[torch.cat([chosen.roll(turn, 1) for turn in range(size)]).to(pivots.device)]


def _regress(
    table: Tensor, orders: Tensor, columns: list[int], names: list[str | int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Regress the first pivot of each order on the rest, and on these masked columns of the table.

    Returns:
        For each order: the places of its variables in the table; their weights in the residual,
        of which the first is 1; the residual's variance; and their means in the rows used.
    """
    extra = orders.new_tensor(columns)
    places = torch.cat([orders, extra.expand(len(orders), -1)], 1)
    used, within = places.unique(return_inverse=True)
    rows = table[:, used][table[:, extra].isfinite().all(1)]
    if len(rows) < (needed := MIN_ROWS + places.shape[1]):
        raise ValueError(
            f"Columns {names} are complete in {len(rows)} rows, and variant='paper' needs "
            f"{needed}. Add rows, lower the rank, or use variant='pooled'."
        )
    covariance = rows.T.cov(correction=0)[within[:, :, None], within[:, None, :]]
    first = torch.linalg.inv(ridged(covariance, JITTER))[:, 0]
    return places, first / first[:, :1], 1 / first[:, 0], rows.mean(0)[within]


def _quadratic(weights: Tensor, matrix: Tensor, places: Tensor) -> Tensor:
    blocks = matrix[places[:, :, None], places[:, None, :]]
    return torch.einsum("si,sij,sj->s", weights, blocks, weights)


def _median(values: Tensor) -> Tensor:
    return values.nanquantile(0.5)
