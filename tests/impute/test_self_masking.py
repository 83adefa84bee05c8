import math

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import multivariate_normal, norm
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

from tests.impute.simulate import simulate
from torchhdr.impute.factor_em import PRIOR_NOISE
from torchhdr.impute.factors import Evidence, Factors, Posterior, fit_factors
from torchhdr.impute.self_masking import (
    Mechanism,
    SelfMaskingEM,
    condition_on_absence,
    fit_mechanism,
    tilt,
)


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def integrate(mean, deviation, slope, intercept):
    """The mass, mean and variance of a normal density times a sigmoid."""

    def weighted(z, power):
        x = mean + deviation * z
        return x**power * math.exp(-z * z / 2) * expit(slope * x + intercept)

    mass, first, second = (quad(weighted, -12, 12, (p,), epsabs=0)[0] for p in range(3))
    return mass / math.sqrt(2 * math.pi), first / mass, second / mass - (first / mass) ** 2


def start(n_rows, n_masked, slope=2.0, **options):
    z = simulate(n_rows, n_masked=n_masked, **options).standardized()
    factors = fit_factors(torch.full((8,), 0.1).double(), z.nan_to_num(0.0).T.cov(), 2)
    slopes = slope * (-1.0) ** torch.arange(n_masked).double()
    return z, factors, Mechanism(torch.arange(n_masked), slopes, -0.5 * slopes.abs())


# The steeper the sigmoid, the less it resembles a polynomial.
@pytest.mark.parametrize(
    ("logit", "steepness", "tolerance"),
    [(0.3, 1.0, 1e-7), (-40.0, -2.0, 1e-7), (2.0, -3.0, 2e-3), (-3.0, 5.0, 2e-2)],
)
def test_quadrature_agrees_with_adaptive_integration(logit, steepness, tolerance):
    actual = torch.cat(tilt(doubles(logit), doubles(steepness)))
    assert_close(actual, doubles(*integrate(0, 1, steepness, logit)), atol=0, rtol=tolerance)


def test_one_column_has_the_exact_likelihood_and_filling():
    z, factors, mechanism = start(25, 1, mcar=0.2)
    mean, covariance = factors.mean.numpy(), factors.covariance.numpy()
    likelihood, fills = 0.0, []
    for row in z.numpy():
        seen = np.isfinite(row)
        block = covariance[seen][:, seen]
        likelihood += multivariate_normal(mean[seen], block).logpdf(row[seen])
        if not seen[0]:
            weights = np.linalg.solve(block, covariance[seen, 0])
            deviation = math.sqrt(covariance[0, 0] - weights @ covariance[seen, 0])
            mass, fill, _ = integrate(mean[0] + weights @ (row - mean)[seen], deviation, 2, -1)
            likelihood, fills = likelihood + math.log(mass), [*fills, fill]
    filled = condition_on_absence(z, factors, mechanism).values
    assert_close(filled[z[:, 0].isnan(), 0], doubles(*fills), atol=1e-4, rtol=0)

    noise = factors.noise_variance
    values = torch.linalg.svdvals(factors.loadings / noise.sqrt()[:, None])
    penalty = 4 * values.square().log1p().sum() + (PRIOR_NOISE / noise).sum()
    objective = SelfMaskingEM(z, factors, mechanism).maximize(1).solution[0]
    assert float(objective + penalty / 2) == pytest.approx(likelihood, abs=1e-3)


def test_many_holes_agree_with_importance_sampling():
    z, factors, mechanism = start(200, 6)
    z = torch.full_like(z[:1], 0.5).index_fill(1, torch.arange(7), torch.nan)
    draws = Posterior.infer(factors, Evidence.of_values(z.expand(200_000, -1), factors)).draw(None)
    weights = (draws[:, :6] * mechanism.slope + mechanism.intercept).sigmoid().prod(1)
    filled = condition_on_absence(z, factors, mechanism).values[0]
    assert_close(filled, weights @ draws / weights.sum(), atol=0.03, rtol=0)


def test_slope_of_zero_ignores_the_holes():
    z, factors, mechanism = start(30, 3, slope=0.0)
    ignoring = Posterior.infer(factors, Evidence.of_values(z, factors))
    assert_close(condition_on_absence(z, factors, mechanism).values, ignoring.values)


@pytest.mark.parametrize(("n_masked", "noise"), [(1, 0.6), (4, 0.1), (8, 0.6)])
def test_objective_never_falls(n_masked, noise):
    em = SelfMaskingEM(*start(150, n_masked, noise=noise, mcar=0.1))
    for _ in range(3):
        em.update_mechanism()
        rises = em.maximize(12, tolerance=-math.inf).solution.diff()
        assert len(rises) == 11
        assert rises.min() > 0


def test_mechanism_of_known_values_is_a_logistic_regression():
    values = torch.randn(3000, 1).double() + 1
    missing = torch.rand(3000, 1) < (1 - 2 * values).sigmoid()
    mechanism = Mechanism(torch.arange(1), doubles(0), doubles(0))
    for _ in range(3):
        mechanism = fit_mechanism(missing, values, 0 * values, mechanism)
    peer = LogisticRegression(tol=1e-8).fit(values, missing[:, 0])
    expected = doubles(peer.coef_[0, 0], peer.intercept_[0])
    assert_close(torch.cat(mechanism[1:]), expected, atol=1e-3, rtol=0)


def test_a_row_far_from_where_holes_occur_gets_the_exponential_tilt():
    factors = Factors(doubles(0, 0), doubles([1], [1]), doubles(0.1, 0.1))
    mechanism = Mechanism(torch.arange(1), doubles(2), doubles(0))
    filled = condition_on_absence(doubles([math.nan, -1000]), factors, mechanism).values
    law = norm(-1000 / 1.1, math.sqrt(1.1 - 1 / 1.1))
    assert float(filled[0, 0]) == pytest.approx(law.mean() + 2 * law.var())
