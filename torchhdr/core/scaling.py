"""Column scalings that ignore missing cells and leave them missing."""

from typing import Self

import torch
from torch import Tensor

from torchhdr.core.chunks import rows_in_cache
from torchhdr.core.fitted import FittedModule
from torchhdr.core.interpolation import count_below

_N_KNOTS = 129
_LARGEST_SCORE = 3.5


def observed_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Give each column's mean and standard deviation; 0 and 1 where they are undefined."""
    chunks = x.split(rows_in_cache(x))
    lows, highs, sums, counts = map(torch.stack, zip(*map(_summarize, chunks), strict=True))
    # Rounding must not move the mean of a constant, which would then seem to vary.
    mean = (sums.sum(0) / counts.sum(0)).clamp(lows.amin(0), highs.amax(0)).nan_to_num(0.0)
    squares = torch.stack([(rows.double() - mean).square().nansum(0) for rows in chunks])
    deviation = (squares.sum(0) / counts.sum(0)).sqrt().to(x.dtype)
    return mean.to(x.dtype), torch.where(deviation > 0, deviation, 1.0)


def _summarize(rows: Tensor) -> tuple[Tensor, ...]:
    rows = rows.double()
    low, high = rows.nan_to_num(torch.inf).amin(0), rows.nan_to_num(-torch.inf).amax(0)
    return low, high, rows.nansum(0), (~rows.isnan()).sum(0)


def standardized(x: Tensor) -> Tensor:
    """Give each column mean 0 and, unless it is constant, standard deviation 1."""
    mean, deviation = observed_moments(x)
    return (x - mean) / deviation


def common_levels(column: Tensor, limit: int) -> Tensor:
    """Give the column's commonest values, most frequent first."""
    levels, counts = column[~column.isnan()].unique(return_counts=True)
    return levels[counts.argsort(descending=True, stable=True)[:limit]]


class QuantileScaler(FittedModule):
    """Map each column to normal scores within +-3.5, linearly between its quantiles.

    The map increases strictly over the range seen in fitting, so a threshold between two
    values stays between them. Beyond that range it is flat.

    Shape:
        input, output: ``(*, n_features)``

    Example:
        >>> scaler = QuantileScaler.from_data(torch.tensor([[1.0], [10.0], [1000.0]]))
        >>> scaler(torch.tensor([[10.0], [torch.nan]])).flatten()
        tensor([0., nan])
    """

    knots: Tensor  # (n_features, n_knots), never decreasing
    scores: Tensor  # the same shape

    def __init__(self) -> None:
        super().__init__()
        self.register_empty("knots", "scores")

    @classmethod
    def from_data(cls, x: Tensor) -> Self:
        """Fit on the observed cells of ``x``, of shape ``(n_rows, n_features)``."""
        ordered = x.T.nan_to_num(torch.inf).contiguous().sort().values
        n_observed = x.isnan().logical_not().sum(0, keepdim=True).T.clamp(min=1)
        # Knots that are even in score follow the tails, where even ranks would leave one gap.
        grid = torch.linspace(-_LARGEST_SCORE, _LARGEST_SCORE, _N_KNOTS, device=x.device)
        shares = torch.special.ndtr(grid)
        shares[0], shares[-1] = 0.0, 1.0
        knots = ordered.gather(1, (shares * (n_observed - 1)).round().long())
        middle_rank = sum(torch.searchsorted(ordered, knots, right=side) for side in (False, True))
        shares = shares[1].lerp(shares[-2], middle_rank / (2 * n_observed))
        scaler = cls()
        scaler.knots = torch.where(knots.isfinite(), knots, 0.0)
        scaler.scores = torch.where(knots.isfinite(), torch.special.ndtri(shares), 0.0).to(x.dtype)
        return scaler

    def forward(self, x: Tensor) -> Tensor:
        columns = x.reshape(-1, x.shape[-1]).T.contiguous()
        missing = columns.isnan()
        columns = columns.masked_fill(missing, 0.0).clamp(self.knots[:, :1], self.knots[:, -1:])
        upper = count_below(self.knots, columns).clamp(min=1)
        lower = upper - 1
        start = self.knots.gather(1, lower)
        gap = self.knots.gather(1, upper) - start
        share = (columns - start) / torch.where(gap > 0, gap, 1.0)
        scaled = self.scores.gather(1, lower).lerp(self.scores.gather(1, upper), share)
        return scaled.masked_fill(missing, torch.nan).T.reshape(x.shape)
