"""Features as the inputs of a linear head."""

import torch
from torch import Tensor

from torchhdr.core.checks import as_floats, check_no_infinity, check_training_rows, check_width
from torchhdr.core.chunks import map_rows, rows_in_cache
from torchhdr.core.design import columns_to_flag
from torchhdr.core.fitted import FixedDtypeModule
from torchhdr.core.scaling import observed_moments


class LinearInputs(FixedDtypeModule):
    """Scaled features in float64, indicators of holes, then a column of ones.

    A missing value takes its column's mean. Only columns that had holes get an indicator.
    """

    fill: Tensor  # (n_features,)
    with_holes: Tensor
    shift: Tensor  # (width,)
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_empty("fill", "shift", "scale", dtype=torch.float64)
        self.register_empty("with_holes", dtype=torch.long)

    @classmethod
    def from_data(cls, x: Tensor, *, fit_intercept: bool, standardize: bool) -> LinearInputs:
        """Measure the columns of ``x``. They are centred only if there is an intercept."""
        check_training_rows(x)
        inputs = cls()
        inputs.fill = observed_moments(x.double())[0]
        inputs.with_holes = columns_to_flag(x)
        filled = map_rows(inputs._complete, x, rows_in_cache(x))
        shift, scale = torch.zeros_like(filled[0]), torch.ones_like(filled[0])
        if standardize and fit_intercept:
            shift, scale = observed_moments(filled)
        elif standardize:
            scale = filled.square().mean(0).sqrt()
            scale = torch.where(scale > 0, scale, 1.0)
        # The column of ones is a column of zeros, shifted.
        inputs.shift = torch.cat([shift, -shift.new_ones(int(fit_intercept))])
        inputs.scale = torch.cat([scale, scale.new_ones(int(fit_intercept))])
        return inputs

    def _complete(self, x: Tensor) -> Tensor:
        missing = x.isnan()
        return torch.cat([torch.where(missing, self.fill, x), missing[:, self.with_holes]], 1)

    def forward(self, x: Tensor) -> Tensor:
        x = as_floats(x)
        check_width(x, len(self.fill))
        if x.ndim != 2:
            raise ValueError(
                f"features must have shape (n_rows, n_features); got {tuple(x.shape)}."
            )
        check_no_infinity(x)
        return map_rows(self._scale, x, rows_in_cache(x))

    def _scale(self, x: Tensor) -> Tensor:
        filled = self._complete(x)
        padded = torch.nn.functional.pad(filled, (0, len(self.shift) - filled.shape[1]))
        return (padded - self.shift) / self.scale
