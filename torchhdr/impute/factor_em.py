"""One step of EM for a factor model, whatever is known of its holes."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from torchhdr.core.matrices import invert, ridged
from torchhdr.impute.factors import Factors, Posterior

MAX_EM_ROWS = 8192
PRIOR_NOISE = 0.1  # added to each column's squared residuals, so that no noise falls to 0
_RANK_PENALTY = 0.5  # for each column; it stands for the freedom that the loadings take up


def em_step(factors: Factors, chunks: Iterable[tuple[Tensor, Posterior]]) -> tuple[Tensor, Factors]:
    """Give the objective at ``factors``, and better ones, from standardized rows and their laws.

    The objective is the log-likelihood of the evidence, less a penalty that keeps the noise above
    0, and one on the rank: the sum of ``log(1 + s^2)`` over the singular values ``s`` of the
    loadings divided by the noise.
    """
    totals = _statistics(*next(chunks := iter(chunks)))
    for chunk in chunks:
        totals = [a + b for a, b in zip(totals, _statistics(*chunk), strict=True)]
    (likelihood, moments, cross, squares), (_, loadings, noise) = totals, factors
    n_rows, weight = moments[0, 0], _RANK_PENALTY * len(noise)
    information = ridged(loadings.T / noise @ loadings, 1.0)
    penalty = weight * information.logdet() + (PRIOR_NOISE / noise).sum()

    moments[1:, 1:] += weight * invert(information)  # the penalty's tangent is a ridge
    coefficients = torch.linalg.solve(moments, cross)
    noise = (squares - (coefficients * cross).sum(0) + PRIOR_NOISE) / n_rows
    # Standardizing the factors' own moments speeds EM up (Liu, Rubin and Wu, 1998).
    centre = moments[0, 1:] / n_rows
    spread = (moments[1:, 1:] - n_rows * centre.outer(centre)) / (n_rows + weight)
    mean = coefficients[0] + centre @ coefficients[1:]
    loadings = coefficients[1:].T @ torch.linalg.cholesky(spread)
    return likelihood - penalty / 2, Factors(mean, loadings, noise)


def _statistics(x: Tensor, posterior: Posterior) -> list[Tensor]:
    """Sum the log-likelihood, and with ``f = [1, factors]``: ``f f^T``, ``f x^T`` and ``x^2``."""
    signal, values, freedom = posterior.signal, posterior.values, posterior.freedom
    (_, loadings, noise), (precision, pull) = posterior.factors, posterior.evidence
    fit = torch.where(
        x.isnan(),
        signal * (2 * pull - precision * signal),
        -precision * (x - signal).square() - (2 * torch.pi * noise).log(),
    )
    prior = posterior.covariance.logdet().sum() - posterior.scores.square().sum()
    scores = functional.pad(posterior.scores, (1, 0), value=1.0)
    moments, cross = scores.T @ scores, scores.T @ values
    moments[1:, 1:] += posterior.covariance.sum(0)
    links = posterior.links.mul_(freedom[:, None, :])
    cross[1:] += links.sum(0)
    carried = (links.mul_(freedom[:, None, :]).sum(0) * loadings.T).sum(0)
    squares = (values.square() + freedom * noise).sum(0) + carried
    return [(fit.sum() + prior) / 2, moments, cross, squares]
