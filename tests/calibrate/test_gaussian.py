import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import Ridge, RidgeCV
from torch.testing import assert_close

from torchhdr import GaussianSMPHead, leverage_scores


def problem(n_rows, n_features=3):
    x = torch.randn(n_rows, n_features).double() + 1
    return x, 4 + x @ torch.linspace(1, 2, n_features).double() + torch.randn(n_rows)


@pytest.mark.parametrize("penalty", [0, 3.0])
@pytest.mark.parametrize("intercept", [False, True])
def test_density_matches_refits_on_a_grid(penalty, intercept, device):
    (x, y), query, noise = problem(8), torch.tensor([[2.0, -1, 3]]).double(), 0.7
    grid = np.linspace(-100, 100, 4001)
    targets = np.r_[y[:, None].expand(-1, len(grid)), grid[None]]
    refit = Ridge(penalty, fit_intercept=intercept).fit(np.r_[x, query], targets)
    cost = (grid - refit.predict(query)[0]) ** 2 + penalty / 9 * (refit.coef_**2).sum(1)
    density = np.exp(-(cost - cost.min()) / (2 * noise**2))
    head = GaussianSMPHead(penalty=penalty, noise=noise, fit_intercept=intercept, standardize=False)
    law = head.fit(x.to(device), y)(query.to(device))
    actual = law.log_prob(torch.from_numpy(grid).to(device)).exp().cpu()
    np.testing.assert_allclose(actual, density / np.trapezoid(density, grid), atol=1e-9)


def test_classical_interval_is_the_textbooks():
    x, y = problem(15, 1)
    line, queries = stats.linregress(x[:, 0], y), np.array([0.0, 5.0])
    noise = np.sqrt(((y - line.intercept - line.slope * x[:, 0]) ** 2).sum().item() / 13)
    widening = 1 + 1 / 15 + (queries - x.mean().item()) ** 2 / (14 * x.var().item())
    centre = line.intercept + line.slope * queries
    head = GaussianSMPHead(penalty=0).fit(x, y)
    for method, scale in (("classical", np.sqrt(widening)), ("smp", widening)):
        ends = head.interval(torch.from_numpy(queries[:, None]), 0.8, method=method)
        np.testing.assert_allclose(ends, stats.t.interval(0.8, 13, centre, noise * scale))


@pytest.mark.parametrize(("n_rows", "n_draws"), [(25, 150), (3000, 2)])
@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_default_interval_covers_with_heavy_tails(n_rows, n_draws, coverage):
    shares = []
    for _ in range(n_draws):
        x = torch.randn(n_rows + 2000, 2)
        y = x.sum(1) + torch.distributions.StudentT(2.0).sample([len(x)])
        low, high = GaussianSMPHead().fit(x[:n_rows], y[:n_rows]).interval(x[n_rows:], coverage)
        shares.append(((low < y[n_rows:]) & (y[n_rows:] < high)).float().mean())
    assert np.mean(shares) == pytest.approx(coverage, abs=0.03)


@pytest.mark.parametrize("n_rows", [15, 60])
def test_chosen_penalty_is_scikit_learns(n_rows):
    x, y = problem(n_rows, 20)
    y = y + 5 * torch.randn(n_rows)
    head = GaussianSMPHead(standardize=False).fit(x, y)
    grid = (x - x.mean(0)).square().sum(0).mean().item() * np.logspace(-8, 3, 34)
    assert head.fitted_penalty == pytest.approx(RidgeCV(grid).fit(x, y).alpha_)


def test_repeated_columns_change_nothing_until_a_query_parts_them():
    x, y = problem(30)
    plain, repeated = (GaussianSMPHead(penalty=0).fit(t, y) for t in (x, x.repeat(1, 2)))
    assert_close(repeated.interval(x.repeat(1, 2)), plain.interval(x))
    assert repeated(torch.cat([x, x + 1], 1)).scale.min() > 1e6


def test_scale_grows_by_the_leverage_score_for_each_target():
    x, y = problem(30)
    head = GaussianSMPHead(penalty=0, fit_intercept=False).fit(x, torch.stack([y, 10 * y], 1))
    expected = (1 + leverage_scores(x, queries=3 * x))[:, None] * head.fitted_noise
    assert_close(head(3 * x).scale, expected)
    assert head.fitted_noise[1] == pytest.approx(10 * head.fitted_noise[0])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="none to estimate the noise"):
        GaussianSMPHead(penalty=0).fit(*problem(4))
    with pytest.raises(ValueError, match="coverage must be"):
        GaussianSMPHead().fit(*problem(9)).interval(torch.ones(1, 3), 90)
