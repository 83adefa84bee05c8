"""Between a table's own units and the standardized space in which imputers work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchhdr.core.fitted import FixedDtypeModule, StatefulModule
from torchhdr.core.scaling import common_levels

MAX_WIDTH = 2000
_MAX_LEVELS = 32  # a hole is filled with one of a column's commonest levels
_INDICATOR_SCALE = 0.5  # its own deviation would make a rare level an outlier
_LARGEST_SCORE = 1e3


class ColumnCodec(FixedDtypeModule, StatefulModule):
    """Standardize numbers and one-hot code categories; and turn guesses into valid values.

    Args:
        n_features: The number of columns.
        categorical: Columns whose values are labels.
        integer: Columns whose filled values are rounded.
        clamp: Whether filled values stay within the range observed.
    """

    _settings = ("categorical", "clamp")
    source: Tensor  # (width,), the column behind each coordinate; the rest are the same shape
    level: Tensor  # NaN for a number
    mean: Tensor
    deviation: Tensor
    low: Tensor
    high: Tensor
    weight: Tensor  # of the observations behind mean and deviation
    choices: Tensor  # (n_features, n_levels), each column's coordinates, padded by repetition
    rounded: Tensor  # (n_features,)

    def __init__(
        self, n_features: int, categorical: Sequence[int], integer: Sequence[int], clamp: bool
    ) -> None:
        super().__init__()
        _check_width(n_features)
        outside = [column for column in (*categorical, *integer) if not 0 <= column < n_features]
        if outside:
            raise ValueError(f"Columns {outside} are listed, but there are only {n_features}.")
        self.categorical, self.clamp = sorted(set(map(int, categorical))), bool(clamp)
        columns = torch.arange(n_features)
        self.register_buffer("source", columns)
        self.register_buffer("choices", columns[:, None].clone())
        self.register_buffer(
            "rounded", torch.isin(columns, torch.tensor(integer, dtype=torch.long))
        )
        starts = {
            "level": torch.nan,
            "mean": 0,
            "deviation": 0,
            "low": torch.inf,
            "high": -torch.inf,
        }
        for name, value in (starts | {"weight": 0}).items():
            self.register_buffer(name, torch.full((n_features,), float(value)))

    @property
    def width(self) -> int:
        """The number of coordinates."""
        return len(self.source)

    @property
    def scale(self) -> Tensor:
        """What each coordinate is divided by."""
        scale = torch.where(self.low < self.high, self.deviation.clamp(min=1e-30), 1.0)
        return torch.where(self.level.isnan(), scale, _INDICATOR_SCALE)

    def fit(self, x: Tensor) -> None:
        """Take the levels, moments and ranges of ``x``, in its precision."""
        levels = [x.new_full((1,), torch.nan)] * x.shape[1]
        for column in self.categorical:
            found = common_levels(x[:, column], _MAX_LEVELS)
            levels[column] = found if len(found) else x.new_zeros(1)
        counts = torch.tensor([len(level) for level in levels], device=x.device)
        _check_width(int(counts.sum()))
        steps = torch.arange(int(counts.max()), device=x.device).minimum(counts[:, None] - 1)
        self.choices = (counts.cumsum(0) - counts)[:, None] + steps
        self.source, self.level = torch.repeat_interleave(counts), torch.cat(levels)
        self.low, self.high = (x.new_full((self.width,), end) for end in (torch.inf, -torch.inf))
        self.mean, self.deviation, self.weight = (x.new_zeros(self.width) for _ in range(3))
        for rows in x.split(max(1, 2**22 // self.width)):
            self.update(rows, memory=1.0)

    def update(self, x: Tensor, memory: float) -> None:
        """Pool a batch's moments and ranges with the present ones, weighted down by ``memory``."""
        values = self._expand(x)
        self.low = self.low.minimum(values.nan_to_num(torch.inf).amin(0).to(self.low.dtype))
        self.high = self.high.maximum(values.nan_to_num(-torch.inf).amax(0).to(self.low.dtype))
        count = values.isnan().logical_not().sum(0)
        self.weight = memory * self.weight + count
        share = (count / self.weight.clamp(min=1e-30)).double()
        values = values.double()
        step = values.nanmean(0).nan_to_num(0.0) - self.mean
        variance = (values - self.mean - step).square().nanmean(0).nan_to_num(0.0)
        variance = (
            self.deviation.double().square().lerp(variance + (1 - share) * step.square(), share)
        )
        self.mean = (self.mean + share * step).to(self.mean.dtype)
        self.deviation = variance.sqrt().to(self.mean.dtype)

    def unclamp(self, columns: Sequence[int]) -> None:
        """Let these numeric columns be filled beyond their observed range, until the next fit."""
        listed = torch.isin(self.source, self.source.new_tensor(columns)) & (self.low < self.high)
        self.low = self.low.masked_fill(listed, -torch.inf)
        self.high = self.high.masked_fill(listed, torch.inf)

    def _expand(self, x: Tensor) -> Tensor:
        values = x.to(self.mean.dtype) if x.dtype != torch.float64 else x
        if not self.categorical:
            return values
        values = values.index_select(1, self.source)
        indicator = (values.to(self.level.dtype) == self.level).to(values.dtype)
        return torch.where(self.level.isnan() | values.isnan(), values, indicator)

    def encode(self, x: Tensor) -> Tensor:
        """Give ``(n_rows, width)``, with NaN in every coordinate of a missing cell."""
        return ((self._expand(x) - self.mean) / self.scale).clamp(-_LARGEST_SCORE, _LARGEST_SCORE)

    def decode(self, z: Tensor, x: Tensor) -> Tensor:
        """Fill the holes of ``x`` from the complete coordinates ``z``."""
        values = z * self.scale + self.mean
        numbers = values.index_select(1, self.choices[:, 0])
        # Rounding passes the gradient straight through.
        numbers = torch.where(self.rounded, numbers.round() + (numbers - numbers.detach()), numbers)
        low, high = self.low[self.choices[:, 0]], self.high[self.choices[:, 0]]
        # A column that was never observed gets 0.
        numbers = torch.where(low <= high, numbers.clamp(low, high) if self.clamp else numbers, 0.0)
        if self.categorical:
            best = values[:, self.choices].argmax(2)
            labels = self.level[self.choices[:, 0] + best]
            numbers = torch.where(labels.isnan(), numbers, labels)
        return torch.where(x.isnan(), numbers.to(x.dtype), x)


def _check_width(width: int) -> None:
    if not 0 < width <= MAX_WIDTH:
        raise ValueError(
            f"Imputation takes 1 to {MAX_WIDTH:,} columns, counting up to {_MAX_LEVELS} for each "
            f"categorical one; got {width:,}."
        )
