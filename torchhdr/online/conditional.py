"""Linear prediction from whichever cells a row has."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchhdr.core.gaussian import Gaussian, condition, fit_gaussian
from torchhdr.core.matrices import invert, ridged
from torchhdr.online.moments import Moments, mask_noise

_FLOOR_IN_STANDARD_ERRORS = 1.5
_HANDFUL = 10
_NUMBERS_PER_CHUNK = 2**20
_SMALLEST_EIGENVALUE = 1e-10
_EM_TOLERANCE, _MAX_EM_ROUNDS = 0.05, 200  # the first is in units of 1 / sqrt(n_rows)


class ConditionalLinear(NamedTuple):
    """A linear model of complete rows, and a Gaussian that stands in for missing cells.

    All but ``centre`` and ``scale`` are in standard units.
    """

    centre: Tensor  # (n_features + n_targets,)
    scale: Tensor  # the same shape
    precision: Tensor  # (n_features, n_features)
    weight: Tensor  # (n_targets, n_features)
    noise: Tensor  # (n_targets,), the variance left when a row is complete

    @classmethod
    def from_moments(cls, moments: Moments, n_features: int, *, penalty: float = 0.0) -> Self:
        """Solve for the best linear predictor, if cells are missing completely at random."""
        covariance = definite_correlation(moments)
        return cls._solve(*moments.standardization(), covariance, moments, n_features, penalty)

    @classmethod
    def from_em(cls, x: Tensor, y: Tensor, moments: Moments, *, penalty: float = 0.0) -> Self:
        """Fit a joint Gaussian by EM, which is consistent if cells are missing at random."""
        centre, scale = moments.standardization()
        rows = torch.cat([x, y], 1)[_by_holes(x)]
        mean, covariance = fit_gaussian(
            (rows - centre) / scale,
            start=Gaussian(torch.zeros_like(centre), definite_correlation(moments)),
            tolerance=_EM_TOLERANCE / len(x) ** 0.5,
            max_iterations=_MAX_EM_ROUNDS,
        )
        return cls._solve(centre + scale * mean, scale, covariance, moments, x.shape[1], penalty)

    @classmethod
    def _solve(
        cls, centre: Tensor, scale: Tensor, joint: Tensor, moments: Moments, d: int, penalty: float
    ) -> Self:
        features, cross = joint[:d, :d], joint[d:, :d]
        # A column that differs from a copy by rounding alone must not get a huge weight.
        least = 10 * _SMALLEST_EIGENVALUE
        weight = cross @ torch.linalg.pinv(ridged(features, penalty), atol=least, hermitian=True)
        noise = joint.diagonal()[d:] - (weight * (2 * cross - weight @ features)).sum(1)
        # Errors on new rows exceed residuals by this factor, until too few rows leave none.
        spare = moments.n_rows - d - 2
        varies = moments.totals[1, d:] > 0  # a constant's scale of 1 is only a stand-in
        if spare > 0:
            noise = varies * noise * (moments.n_rows + d) / spare
        else:
            noise = torch.ones_like(noise)
        return cls(centre, scale, invert(features), weight, noise.clamp(min=0))

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """Give the weights and intercepts in the units of the data."""
        return in_data_units(self.weight, self.centre, self.scale)

    def standardize(self, x: Tensor) -> Tensor:
        """Centre and scale rows of features."""
        d = len(self.precision)
        return (x - self.centre[:d]) / self.scale[:d]

    def complete(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Give standardized rows with their holes filled, and the variance that this leaves."""
        means, variances = [], []
        origin = self.precision.new_zeros(len(self.precision))
        order = _by_holes(x)
        for rows in _chunks(self.standardize(x[order])):
            law = condition(rows, origin, self.precision)
            unseen = self.weight.T[law.columns]
            means.append(law.mean)
            variances.append(self.noise + (unseen * (law.covariance @ unseen)).sum(1))
        mean, variance = (
            part.index_copy(0, order, part) for part in map(torch.cat, (means, variances))
        )
        return mean, variance

    def predict(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Give the targets' means and variances ``(n_rows, n_targets)``, given each row's cells."""
        d = len(self.precision)
        completed, variance = self.complete(x)
        mean = self.centre[d:] + self.scale[d:] * (completed @ self.weight.T)
        return mean, variance * self.scale[d:].square()


def _by_holes(x: Tensor) -> Tensor:
    """Order rows by their number of holes, since a chunk costs what its emptiest row does."""
    return x.isnan().sum(1).argsort(descending=True)


def _chunks(x: Tensor) -> Iterator[Tensor]:
    """Cut rows, the emptiest first, into chunks that can be conditioned in bounded memory."""
    while not torch.compiler.is_compiling():
        size = max(1, _NUMBERS_PER_CHUNK // (x.shape[1] + int(x[:1].isnan().sum()) ** 2))
        if size >= len(x):
            break
        yield x[:size]
        x = x[size:]
    yield x


def in_data_units(weight: Tensor, centre: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Turn standardized weights ``(n_targets, n_features)`` into coefficients and intercepts."""
    d = weight.shape[1]
    coefficients = weight * scale[d:, None] / scale[:d]
    return coefficients, centre[d:] - coefficients @ centre[:d]


def definite_correlation(moments: Moments) -> Tensor:
    """Raise each eigenvalue of the pairwise correlations above the error that masks put in it.

    A direction whose variance is small by chance would get a huge weight. The floor falls as
    ``1 / sqrt(n_rows)``, and is absent for complete rows.
    """
    scarcity = mask_noise(moments.rates) / moments.n_rows
    # A correlation from a handful of rows is mostly chance.
    trust = (1 - (_HANDFUL * scarcity) ** 2).clamp(min=0)
    correlation = (trust * moments.correlation()).fill_diagonal_(1.0)
    values, vectors = torch.linalg.eigh(correlation)
    errors = (1 - correlation.square()).square() * scarcity
    errors = torch.where(moments.counts > 2, errors, 1.0)
    shares = vectors.square()
    floor = _FLOOR_IN_STANDARD_ERRORS * (shares * (errors @ shares)).sum(0).sqrt()
    return vectors * values.abs().maximum(floor).clamp(min=_SMALLEST_EIGENVALUE) @ vectors.T
