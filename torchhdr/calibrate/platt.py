"""SMP on a slope and an intercept. It maps one number to another, so it is solved on a grid."""

import math
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from torchhdr.calibrate.logistic import fit_ridge
from torchhdr.calibrate.solver import Predictor, make_loss
from torchhdr.core.fitted import FixedDtypeModule
from torchhdr.core.interpolation import Cubic
from torchhdr.core.tasks import log_probabilities

# Knots are even in asinh: close where the prediction turns, and reaching far out.
_N_KNOTS, _REACH = 385, 9.0
_SPACING = 2 * _REACH / (_N_KNOTS - 1)
# This penalizes the intercept 100 times more than the slope: a network's threshold is usually
# about right, and a few rows should not overrule it.
_INTERCEPT_COLUMN = 0.1
_TOLERANCE = 1e-6
_N_BINS = 256


class PlattCurve(FixedDtypeModule):
    """Standardized log-odds ``(n_rows, 1)`` to log-probabilities ``(n_rows, 2)``."""

    centre: Tensor  # (), of the grid
    stretch: Tensor  # ()
    log_odds: Tensor  # (n_knots,)
    slopes: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_empty("centre", "stretch", "log_odds", "slopes", dtype=torch.float64)

    def fit(
        self, z: Tensor, labels: Tensor, weight: Tensor, penalty: float, virtual_weight: float
    ) -> Self:
        """Solve exact SMP at every knot."""
        z = z[:, 0]
        if len(z) > 4 * _N_BINS:
            z, labels, weight = _condense(z, labels, weight)
        loss = replace(make_loss(_with_intercept(z), labels, 2, penalty), weight=weight)
        fit = fit_ridge(loss)
        slope, intercept = fit.coefficients
        self.centre = (
            (-_INTERCEPT_COLUMN * intercept / slope).nan_to_num(0.0).clamp(z.min(), z.max())
        )
        self.stretch = slope.abs().clamp(min=1)
        knots = torch.linspace(-_REACH, _REACH, _N_KNOTS, dtype=z.dtype, device=z.device).sinh()
        predictor = Predictor.from_fit(loss, fit, virtual_weight, True, _TOLERANCE)
        result = predictor(
            _with_intercept(self.centre + knots / self.stretch), z.new_zeros(_N_KNOTS, 1)
        )
        self.log_odds = result.solution.diff()[:, 0]
        self.slopes = torch.gradient(self.log_odds)[0]
        return self

    def forward(self, z: Tensor) -> Tensor:
        far = math.sinh(_REACH)
        distance = ((z[:, 0] - self.centre.to(z)) * self.stretch.to(z)).clamp(-far, far)
        position = (distance.asinh() + _REACH) / _SPACING
        left = position.long().clamp(0, _N_KNOTS - 2)
        piece = Cubic.between(self.log_odds.to(z), self.slopes.to(z), left, None)
        return log_probabilities("binary", piece.at(position - left)[:, None])


def _with_intercept(z: Tensor) -> Tensor:
    return torch.stack([z, torch.full_like(z, _INTERCEPT_COLUMN)], 1)


def _condense(z: Tensor, labels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Replace each label's rows in each narrow bin by two, of the same mean and variance."""
    warped = torch.asinh(4 * z)
    share = (warped - warped.min()) / (warped.max() - warped.min()).clamp(min=1e-30)
    group = 2 * (share * (_N_BINS - 1)).round().long() + labels
    # On CUDA, a weighted bincount is refused in deterministic mode.
    zeros = z.new_zeros(2 * _N_BINS)
    count, first, second = (zeros.index_add(0, group, weight * z**power) for power in range(3))
    used = count.nonzero().flatten()
    mean = first[used] / count[used]
    spread = (second[used] / count[used] - mean**2).clamp(min=0).sqrt()
    return torch.cat([mean - spread, mean + spread]), used.repeat(2) % 2, count[used].repeat(2) / 2
