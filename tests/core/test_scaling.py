import numpy as np
import torch
from scipy import stats

from torchhdr.core.scaling import QuantileScaler, observed_moments


def test_matches_normal_scores_of_ranks():
    x = torch.randn(5000, 1).exp()
    x[::7] = torch.nan
    scaled = QuantileScaler.from_data(x)(x)
    assert torch.equal(scaled.isnan(), x.isnan())
    observed = x[~x.isnan()]
    expected = stats.norm.ppf((stats.rankdata(observed) - 0.5) / len(observed))
    central = np.abs(expected) < 2.5
    np.testing.assert_allclose(scaled[~x.isnan()][central], expected[central], atol=0.04)


def test_keeps_distinct_values_apart_and_bounds_the_rest():
    x = torch.cat([torch.zeros(50_000), torch.arange(1.0, 30) ** 3])[:, None]
    scaler = QuantileScaler.from_data(x)
    assert (scaler(x.unique()[:, None]).diff(dim=0) > 0).all()
    assert scaler(torch.tensor([[torch.inf], [-1e30]])).abs().max() <= 3.5


def test_constant_and_empty_columns_give_zero():
    scaler = QuantileScaler.from_data(torch.tensor([[5.0, torch.nan]] * 3))
    torch.testing.assert_close(scaler(torch.tensor([[9.0, 2.0]])), torch.zeros(1, 2))


def test_moments_of_a_table_of_several_chunks_are_numpys():
    x = (1e6 + torch.randn(900, 400, dtype=torch.float64)).masked_fill(
        torch.rand(900, 400) < 0.3, torch.nan
    )
    x[:500, 0] = torch.nan
    mean, deviation = observed_moments(x)
    np.testing.assert_allclose(mean, np.nanmean(x.numpy(), 0), 1e-12)
    np.testing.assert_allclose(deviation, np.nanstd(x.numpy(), 0), 1e-9)
