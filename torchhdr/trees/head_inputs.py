"""A table as the input of a dense layer."""

from collections.abc import Collection
from typing import Self

import torch
from torch import Tensor

from torchhdr.core.fitted import FittedModule, FixedDtypeModule
from torchhdr.core.scaling import common_levels, observed_moments

_MAX_INDICATED_LEVELS = 64  # rarer levels reach a network through its trees alone
SOFT_LIMIT = 3.0  # in standard deviations


class DenseInputs(FixedDtypeModule):
    """Scaled numbers with 0 for missing, then indicators of holes and of common levels.

    Shape:
        x, scaled: ``(*, n_rows, n_features)``
        output: ``(*, n_rows, width)``
    """

    numeric: Tensor
    with_holes: Tensor
    level_column: Tensor
    level_value: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_empty("numeric", "with_holes", "level_column", dtype=torch.long)
        self.register_empty("level_value", dtype=torch.float32)

    @classmethod
    def from_data(cls, x: Tensor, categorical: Collection[int]) -> Self:
        """Find the columns of ``x`` that have holes, and the levels of the categorical ones."""
        inputs = cls().to(x.device)
        numeric = [column for column in range(x.shape[1]) if column not in categorical]
        inputs.numeric = torch.tensor(numeric, dtype=torch.long, device=x.device)
        inputs.with_holes = x.isnan().any(0).nonzero().flatten()
        columns, values = [inputs.level_column], [inputs.level_value]
        for column in sorted(categorical):
            common = common_levels(x[:, column].float(), _MAX_INDICATED_LEVELS)
            columns.append(torch.full_like(common, column, dtype=torch.long))
            values.append(common)
        inputs.level_column, inputs.level_value = torch.cat(columns), torch.cat(values)
        return inputs

    @property
    def width(self) -> int:
        """The number of output columns."""
        return len(self.numeric) + len(self.with_holes) + len(self.level_column)

    def forward(self, x: Tensor, scaled: Tensor) -> Tensor:
        # With rows last, choosing a column copies one run of memory.
        x, scaled = x.mT.contiguous(), scaled.mT
        numbers = scaled.index_select(-2, self.numeric).nan_to_num(0.0)
        holes = x.index_select(-2, self.with_holes).isnan()
        levels = x.index_select(-2, self.level_column).float() == self.level_value[:, None]
        return torch.cat([numbers, holes.to(numbers.dtype), levels.to(numbers.dtype)], -2).mT


class StressedNumbers(FittedModule):
    """Give numbers more say among dense inputs, which a thousand leaves would drown out.

    They are amplified, and joined by standardized copies, which keep the distances that
    quantiles distort. Indicators stay as they are: amplified, they overfit.
    """

    mean: Tensor  # (n_numeric,)
    scale: Tensor
    gain: Tensor  # ()

    def __init__(self) -> None:
        super().__init__()
        self.register_empty("mean", "scale", "gain")

    @classmethod
    def from_data(cls, numbers: Tensor, gain: float) -> Self:
        """Measure the numeric columns."""
        stressed = cls()
        stressed.mean, stressed.scale = observed_moments(numbers)
        stressed.gain = numbers.new_tensor(gain)
        return stressed

    def forward(self, numbers: Tensor, inputs: Tensor) -> Tensor:
        """Extend what :class:`DenseInputs` gave for rows with these numbers."""
        spread = (torch.where(numbers.isnan(), self.mean, numbers) - self.mean) / self.scale
        soft = SOFT_LIMIT * torch.tanh(spread / SOFT_LIMIT)
        scaled, indicators = inputs.mT.tensor_split([len(self.mean)], -2)
        return torch.cat([self.gain * soft.mT, self.gain * scaled, indicators], -2).mT
