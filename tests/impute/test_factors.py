import pytest
import torch
from sklearn.decomposition import PCA, FactorAnalysis
from torch.testing import assert_close

from tests.impute.simulate import simulate
from torchhdr.core.gaussian import complete
from torchhdr.impute.factors import Evidence, Posterior, choose_rank, fit_factors

TRUTH, HOLES, *_ = simulate(600, n_masked=0, mcar=0.3)
FACTORS = fit_factors(TRUTH.mean(0), TRUTH.T.cov(correction=0), 2)


def by_blocks(row, wanted):
    seen, covariance = row.isfinite() & ~wanted, FACTORS.covariance
    weights = torch.linalg.solve(covariance[seen][:, seen], covariance[seen][:, wanted]).T
    mean = FACTORS.mean[wanted] + weights @ (row - FACTORS.mean)[seen]
    return mean, covariance[wanted][:, wanted] - weights @ covariance[seen][:, wanted]


def infer(x):
    return Posterior.infer(FACTORS, Evidence.of_values(x, FACTORS))


def test_both_forms_of_conditioning_agree_with_the_block_formula():
    x = HOLES[:20]
    expected = torch.stack([r.masked_scatter(r.isnan(), by_blocks(r, r.isnan())[0]) for r in x])
    assert_close(infer(x).values, expected)
    assert_close(complete(x, FACTORS.mean, FACTORS.covariance.inverse()), expected)


def test_leaving_a_cell_out_is_conditioning_on_the_rest():
    mean, variance = infer(HOLES[:1]).without_own_cell()
    for column, wanted in enumerate(torch.eye(8, dtype=torch.bool)):
        expected = by_blocks(HOLES[0], wanted)
        assert_close(mean[0, column], expected[0][0])
        assert_close(variance[0, column] + FACTORS.noise_variance[column], expected[1][0, 0])


def test_draws_have_the_conditional_moments():
    wanted = torch.arange(8) < 6
    row = TRUTH[0].masked_fill(wanted, torch.nan)
    mean, covariance = by_blocks(row, wanted)
    draws = infer(row.expand(20_000, -1)).draw(None)[:, wanted]
    white = torch.linalg.solve(torch.linalg.cholesky(covariance), (draws - mean).T)
    assert_close(white @ white.T / 20_000, torch.eye(6).double(), atol=0.04, rtol=0)


def test_one_noise_level_gives_probabilistic_pca():
    pca = PCA(2).fit(TRUTH.numpy())
    noise = torch.full((8,), pca.noise_variance_, dtype=torch.float64)
    factors = fit_factors(TRUTH.mean(0), TRUTH.T.cov(), 2, noise_variance=noise)
    assert_close(factors.covariance, torch.tensor(pca.get_covariance()))


def test_free_noise_levels_give_factor_analysis_in_any_units():
    scale = TRUTH.std(0)
    peer = FactorAnalysis(2, tol=1e-8, svd_method="lapack").fit((TRUTH / scale).numpy())
    ours = FACTORS.covariance / scale.outer(scale)
    assert_close(ours, torch.tensor(peer.get_covariance()), atol=5e-3, rtol=0)


@pytest.mark.parametrize("rank", [1, 2, 5])
def test_rank_is_found(rank):
    truth = simulate(1000, 20, rank=rank).truth
    assert choose_rank(truth.T.cov(), 1000, 19) == rank
