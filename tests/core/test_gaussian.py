import torch
from torch.testing import assert_close

from torchhdr.core.gaussian import condition, fit_gaussian
from torchhdr.core.matrices import invert


def test_conditioning_matches_the_covariance_formulas():
    roots = torch.randn(2, 5, 5, dtype=torch.float64)
    mean, covariance = torch.randn(2, 5).double(), roots @ roots.mT + 0.1 * torch.eye(5)
    missing = torch.cartesian_prod(*[torch.tensor([False, True])] * 5)
    x, which = torch.randn(32, 5).double().masked_fill(missing, torch.nan), torch.arange(32) % 3 % 2
    law = condition(x, mean, invert(covariance), which)
    for i, m in enumerate(missing):
        mu, sigma, k = mean[which[i]], covariance[which[i]], int(m.sum())
        slopes = sigma[m][:, ~m] @ sigma[~m][:, ~m].inverse()
        assert_close(law.mean[i, m], mu[m] + slopes @ (x[i] - mu)[~m])
        assert_close(law.covariance[i, :k, :k], sigma[m][:, m] - slopes @ sigma[~m][:, m])
        assert torch.equal(law.mean[i, ~m], x[i, ~m])


def test_em_recovers_moments_that_complete_rows_would_bias():
    covariance = torch.tensor([[1.0, 0.8], [0.8, 1.0]], dtype=torch.float64)
    x = torch.randn(20_000, 2).double() @ torch.linalg.cholesky(covariance).T
    x[x[:, 0] > 0.5, 1] = torch.nan
    gaussian = fit_gaussian(x)
    assert_close(gaussian.mean, torch.zeros(2).double(), atol=0.03, rtol=0)
    assert_close(gaussian.covariance, covariance, atol=0.04, rtol=0)
