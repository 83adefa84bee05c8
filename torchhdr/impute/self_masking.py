"""EM for a low-rank table whose cells go missing with probability ``sigmoid(slope x + intercept)``.

The model is that of Sportisse, Boyer and Josse (2020). It is fitted differently in two ways.
Each row's factors are integrated out, by expectation propagation, where the paper maximizes
over them. And the mechanism is fitted to the mask given the other cells, as in Heckman's two
steps: the full likelihood would take a skewed column for a normal one that had lost a tail.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhdr.core.gaussian import fit_gaussian
from torchhdr.core.solution import Solution
from torchhdr.impute.factor_em import em_step
from torchhdr.impute.factors import Evidence, Factors, Posterior, choose_rank, fit_factors

_NODES, _WEIGHTS = (part.tolist() for part in np.polynomial.hermite_e.hermegauss(24))
_N_SWEEPS = 4
_LOWEST_LOGIT = -200.0  # the sigmoid is an exponential long before, and float64 still holds it
_SLOPE_RIDGE, _INTERCEPT_RIDGE = 1.0, 0.01
_N_SCORING_STEPS = 3
_MAX_ROUNDS, _STEPS_PER_ROUND, _TOLERANCE = 8, 6, 1e-4
_SLOPE_TOLERANCE = 0.02
# Masking weakens correlations, and a factor too few costs more than one too many.
_SPARE_FACTORS = 2


class Mechanism(NamedTuple):
    """How some columns mask themselves."""

    columns: Tensor  # (n_mnar,), like the others
    slope: Tensor
    intercept: Tensor


def _quadrature(like: Tensor) -> tuple[Tensor, Tensor]:
    weights = like.new_tensor(_WEIGHTS)
    return like.new_tensor(_NODES), weights / weights.sum()


def tilt(logit: Tensor, steepness: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Weigh a standard normal ``z`` by ``sigmoid(logit + steepness z)``.

    Returns:
        Its mass, mean and variance, by Gauss-Hermite quadrature.
    """
    nodes, weights = _quadrature(logit)
    chance = (logit.clamp(min=_LOWEST_LOGIT)[..., None] + steepness[..., None] * nodes).sigmoid()
    powers = torch.stack([weights, weights * nodes, weights * nodes**2], 1)
    mass, first, second = (chance @ powers).unbind(-1)
    return mass, first / mass, second / mass - (first / mass).square()


def _sweep(
    posterior: Posterior, missing: Tensor, mechanism: Mechanism, side: Tensor | float = 1.0
) -> tuple[Evidence, Tensor]:
    """Give each hole the Gaussian evidence that matches the moments which its absence implies.

    Returns:
        The evidence, and the log-probability of the holes' absence that the old evidence omits.
    """
    columns, slope, intercept = mechanism
    mean, variance = (part[:, columns] for part in posterior.without_own_cell())
    deviation = (variance + posterior.factors.noise_variance[columns]).sqrt()
    mass, shift, spread = tilt(side * (slope * mean + intercept), side * slope * deviation)
    curvature = (1 - spread).clamp(0, 0.999) / deviation.square()
    rest = 1 - curvature * variance
    fresh = curvature / rest, (shift / deviation + curvature * mean) / rest

    holes, evidence = missing[:, columns], posterior.evidence
    precision, pull = (part[:, columns] for part in evidence)
    gain, drive = 1 + precision * variance, pull - precision * mean
    counted = mean * (pull - precision * mean / 2) + (variance * drive**2 / gain - gain.log()) / 2
    updated = (
        whole.index_copy(1, columns, torch.where(holes, new, old))
        for whole, new, old in zip(evidence, fresh, (precision, pull), strict=True)
    )
    return Evidence(*updated), torch.where(holes, mass.log() - counted, 0.0).sum()


def condition_on_absence(
    x: Tensor, factors: Factors, mechanism: Mechanism, hidden: Tensor | None = None
) -> Posterior:
    """Condition rows on their values, and on their holes having gone missing.

    ``hidden`` marks holes that were made on purpose, and so are known to have been observed.
    """
    side = 1.0 if hidden is None else 1 - 2 * hidden[:, mechanism.columns].to(x.dtype)
    posterior = Posterior.infer(factors, Evidence.of_values(x, factors))
    # With one such column, the first sweep is exact.
    for _ in range(1 if len(mechanism.columns) == 1 else _N_SWEEPS):
        posterior = Posterior.infer(factors, _sweep(posterior, x.isnan(), mechanism, side)[0])
    return posterior


def fit_mechanism(missing: Tensor, mean: Tensor, deviation: Tensor, start: Mechanism) -> Mechanism:
    """Take steps of Fisher scoring on the mask's likelihood, given a normal law for each cell.

    The three tensors are ``(n_rows, n_mnar)``. Where the laws are all alike, nothing tells the
    direction, and a ridge holds the slope at 0.
    """
    nodes, weights = _quadrature(mean)
    ridge = mean.new_tensor([_SLOPE_RIDGE, _INTERCEPT_RIDGE])
    powers, fitted = torch.stack([weights * nodes, weights], 1), []
    for holes, centre, width, line in zip(
        missing.T, mean.T, deviation.T, torch.stack(start[1:], 1), strict=True
    ):
        for _ in range(_N_SCORING_STEPS):
            chance = torch.addr((line[0] * centre + line[1])[:, None], line[0] * width, nodes)
            share = (chance.sigmoid_() @ weights).clamp(1e-9, 1 - 1e-9)
            jacobian = (chance * (1 - chance)) @ powers
            jacobian[:, 0] = width * jacobian[:, 0] + centre * jacobian[:, 1]
            weighted = jacobian.T / (share * (1 - share))
            gradient = weighted @ (holes.to(share.dtype) - share) - ridge * line
            step = torch.linalg.solve(weighted @ jacobian + ridge.diag(), gradient)
            line = line + step / step.abs().max().clamp(min=1)
        fitted.append(line)
    return Mechanism(start.columns, *torch.stack(fitted, 1))


class SelfMaskingEM:
    """The state of EM on standardized float64 rows ``x``, of shape ``(n_rows, n_features)``."""

    def __init__(self, x: Tensor, factors: Factors, mechanism: Mechanism) -> None:
        self.factors, self.mechanism = factors, mechanism
        self.chunks = x.split(factors.rows_per_chunk)
        # Each E-step refines the last one's evidence.
        self.evidence = [Evidence.of_values(rows, factors) for rows in self.chunks]
        self.missing = x[:, mechanism.columns].isnan()
        self._omitted: list[Tensor] = []  # by the last E-step's evidence, in each chunk

    def _laws(self) -> Iterator[tuple[Tensor, Posterior]]:
        self._omitted = []
        for i, rows in enumerate(self.chunks):
            missing, values = rows.isnan(), Evidence.of_values(rows, self.factors)
            for _ in range(2):
                posterior = Posterior.infer(self.factors, self.evidence[i].where(missing, values))
                self.evidence[i], omitted = _sweep(posterior, missing, self.mechanism)
            self._omitted.append(omitted)
            yield rows, posterior

    def update_mechanism(self) -> None:
        """Refit the mechanism, to each cell's law given the rest of its row."""
        columns = self.mechanism.columns
        laws = [torch.stack(law.without_own_cell())[:, :, columns] for _, law in self._laws()]
        mean, variance = torch.cat(laws, 1)
        deviation = (variance + self.factors.noise_variance[columns]).sqrt()
        self.mechanism = fit_mechanism(self.missing, mean, deviation, self.mechanism)

    def maximize(self, max_iterations: int, tolerance: float = _TOLERANCE) -> Solution:
        """Run EM under the present mechanism.

        Returns:
            The objective of :func:`em_step` at each iteration, for the observed values and the
            holes' absence; and as the gap, its last rise per cell.
        """
        n_cells, gap = len(self.missing) * len(self.factors.mean), torch.inf
        objectives: list[float] = []
        while len(objectives) < max_iterations and gap > tolerance:
            objective, self.factors = em_step(self.factors, self._laws())
            objectives.append(float(objective + sum(self._omitted)))
            if len(objectives) > 1:
                gap = (objectives[-1] - objectives[-2]) / n_cells
        trace, last = (self.factors.mean.new_tensor(value) for value in (objectives, gap))
        return Solution(trace, last <= tolerance, last, len(objectives))


def fit_self_masking(x: Tensor, columns: Tensor, rank: int | None) -> tuple[Factors, Mechanism]:
    """Alternate between the mechanism and EM until both settle, from a fit that ignores it.

    softImpute would be a worse start: it spends factors on the pattern of the holes, and EM
    does not get rid of them.
    """
    (mean, covariance), largest = fit_gaussian(x), max(1, x.shape[1] - 1)
    rank = rank or choose_rank(covariance, len(x), largest) + _SPARE_FACTORS
    start = fit_factors(mean, covariance, min(rank, largest))
    rate = (x[:, columns].isnan().sum(0) + 0.5) / (len(x) + 1)
    em = SelfMaskingEM(x, start, Mechanism(columns, x.new_zeros(len(columns)), rate.logit().to(x)))
    for _ in range(_MAX_ROUNDS):
        previous = em.mechanism.slope
        em.update_mechanism()
        settled = (em.mechanism.slope - previous).abs() <= _SLOPE_TOLERANCE * (1 + previous.abs())
        if em.maximize(_STEPS_PER_ROUND).converged and settled.all():
            break
    return em.factors, em.mechanism
