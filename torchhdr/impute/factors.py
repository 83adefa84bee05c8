"""Rows as a few standard normal factors plus noise: conditioning, and fitting to a covariance."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchhdr.core.draws import normal
from torchhdr.core.matrices import invert, ridged

_MAX_FOUND_RANK = 64  # a row costs its square; a larger one must be asked for
_NUMBERS_PER_CHUNK = 2**21
_LEAST_NOISE = 1e-4  # of a column's variance
_MAX_ITERATIONS, _TOLERANCE = 300, 1e-5  # of the deviance per cell
_PATIENCE = 2


class Factors(NamedTuple):
    """The law of ``signal + noise``, where ``signal = mean + loadings @ standard normals``."""

    mean: Tensor  # (n_features,)
    loadings: Tensor  # (n_features, rank)
    noise_variance: Tensor  # (n_features,)

    @property
    def covariance(self) -> Tensor:
        """That of a row, ``(n_features, n_features)``."""
        return self.loadings @ self.loadings.T + self.noise_variance.diag()

    @property
    def rows_per_chunk(self) -> int:
        """How many rows can be conditioned at once in bounded memory."""
        return max(1, _NUMBERS_PER_CHUNK // max(self.loadings.numel(), 32 * len(self.mean)))


class Evidence(NamedTuple):
    """What each cell says of its signal ``s``: the likelihood ``exp(pull s - precision s^2 / 2)``.

    An observed value, an empty cell and a telling hole all take this one form.
    """

    precision: Tensor  # (n_rows, n_features)
    pull: Tensor  # the same shape

    @classmethod
    def of_values(cls, x: Tensor, factors: Factors) -> Self:
        """Give the evidence of the observed cells; a hole says nothing."""
        missing = x.isnan()
        precision = ~missing / factors.noise_variance
        return cls(precision, precision * x.masked_fill(missing, 0.0))

    def where(self, cells: Tensor, other: Evidence) -> Evidence:
        """Keep this evidence in ``cells``, and take the other elsewhere."""
        return Evidence(*(torch.where(cells, a, b) for a, b in zip(self, other, strict=True)))


class Posterior(NamedTuple):
    """The law of each row's factors, given its evidence."""

    factors: Factors
    evidence: Evidence
    scores: Tensor  # (n_rows, rank), the mean
    covariance: Tensor  # (n_rows, rank, rank)

    @classmethod
    def infer(cls, factors: Factors, evidence: Evidence) -> Self:
        """Condition, at a cost that is linear in the number of columns."""
        loadings = factors.loadings
        information = (evidence.precision[:, None, :] * loadings.T.contiguous()) @ loadings
        # Stored by rows, the covariances multiply the loadings in one product.
        covariance = invert(ridged(information, 1.0)).mT.contiguous()
        return cls(factors, evidence, _scores(factors, evidence, covariance), covariance)

    def with_pull(self, pull: Tensor) -> Self:
        """Condition again after a change of pull alone, which leaves the covariance as it is."""
        evidence = self.evidence._replace(pull=pull)
        scores = _scores(self.factors, evidence, self.covariance)
        return self._replace(evidence=evidence, scores=scores)

    @property
    def signal(self) -> Tensor:
        """Each cell's expected signal."""
        return self.factors.mean + self.scores @ self.factors.loadings.T

    @property
    def links(self) -> Tensor:
        """The covariances of factors and signals, ``(n_rows, rank, n_features)``."""
        return self.covariance @ self.factors.loadings.T

    @property
    def signal_variance(self) -> Tensor:
        """The variance of each cell's signal."""
        return (self.links * self.factors.loadings.T.contiguous()).sum(1)

    @property
    def freedom(self) -> Tensor:
        """How far each cell follows its signal: from 0 if observed to 1 if nothing is known."""
        return (1 - self.factors.noise_variance * self.evidence.precision).clamp(min=0)

    @property
    def values(self) -> Tensor:
        """Each cell's expected value."""
        return self.freedom * self.signal + self.factors.noise_variance * self.evidence.pull

    def without_own_cell(self) -> tuple[Tensor, Tensor]:
        """Give the mean and variance of each cell's signal, given the rest of its row."""
        variance = self.signal_variance
        rest = (1 - variance * self.evidence.precision).clamp(min=1e-12)
        return (self.signal - variance * self.evidence.pull) / rest, variance / rest

    def draw(self, generator: torch.Generator | None) -> Tensor:
        """Draw every cell's value; ``generator`` is a CPU generator."""
        shocks, noise = (
            normal(like.shape, generator).to(like) for like in (self.scores, self.evidence.pull)
        )
        shocks = (torch.linalg.cholesky(self.covariance) * shocks[:, None, :]).sum(2)
        values = self._replace(scores=self.scores + shocks).values
        return values + noise * (self.freedom * self.factors.noise_variance + 1e-30).sqrt()


def _scores(factors: Factors, evidence: Evidence, covariance: Tensor) -> Tensor:
    drive = (evidence.pull - evidence.precision * factors.mean) @ factors.loadings
    return (covariance * drive[:, None, :]).sum(2)


def fit_factors(
    mean: Tensor, covariance: Tensor, rank: int, *, noise_variance: Tensor | None = None
) -> Factors:
    """Give the likeliest factors for these moments. Unless given, each column has its own noise."""
    start = _start(covariance, noise_variance)
    return Factors(mean, *_fit_rank(covariance, start, rank, noise_variance is not None)[:2])


def choose_rank(
    covariance: Tensor, n_rows: int, largest: int, *, noise_variance: Tensor | None = None
) -> int:
    """Give the rank, from 1 to ``largest``, with the best Bayesian information criterion."""
    start, d, best, lowest = _start(covariance, noise_variance), len(covariance), 1, math.inf
    for rank in range(1, min(largest, _MAX_FOUND_RANK) + 1):
        deviance = _fit_rank(covariance, start, rank, noise_variance is not None)[2]
        criterion = n_rows * deviance + math.log(n_rows) * (d * rank - rank * (rank - 1) / 2)
        if criterion < lowest:
            best, lowest = rank, criterion
        elif rank >= best + _PATIENCE:
            break
    return best


def _start(covariance: Tensor, known: Tensor | None) -> tuple[Tensor, Tensor]:
    """Give noise variances, and the principal directions of the columns divided by their noise."""
    noise = 1 / invert(covariance).diag() if known is None else known
    return noise, torch.linalg.eigh(covariance / noise.outer(noise).sqrt()).eigenvectors.flip(1)


def _fit_rank(
    covariance: Tensor, start: tuple[Tensor, Tensor], rank: int, noise_is_known: bool
) -> tuple[Tensor, Tensor, float]:
    """Fit loadings and noise in turn. Also give the deviance per row, up to a constant."""
    (noise, directions), variance, deviance = start, covariance.diag(), math.inf
    directions = directions[:, :rank]
    for _ in range(_MAX_ITERATIONS):
        # A step of subspace iteration follows the directions, for less than a full eigh costs.
        scale = noise.sqrt()[:, None]
        basis = torch.linalg.qr(covariance @ (directions / scale) / scale).Q
        values, rotation = torch.linalg.eigh((basis / scale).T @ covariance @ (basis / scale))
        values, directions = values.flip(0).clamp(min=1), basis @ rotation.flip(1)
        loadings, previous = scale * directions * (values - 1).sqrt(), deviance
        deviance = float((noise.log() + variance / noise).sum() - (values - 1 - values.log()).sum())
        if noise_is_known or previous - deviance < _TOLERANCE * len(noise):
            break
        noise = (variance - loadings.square().sum(1)).maximum(_LEAST_NOISE * variance)
    return loadings, noise, deviance
