import pytest
import torch
from torch.testing import assert_close

from tests.impute.simulate import simulate
from torchhdr.impute.pivot_subsets import subset_estimates
from torchhdr.impute.pivots import Pivots, pooled_estimates

variants = pytest.mark.parametrize("variant", ["pooled", "paper"])


def estimate(x, variant, rank=2):
    """The first three columns mask themselves. Only the pivots need standardizing."""
    generator, scale = torch.Generator().manual_seed(0), x.nan_to_num(0.0).std(0)
    pivots, masked = (x / scale)[:, 3:], (x / scale)[:, :3]
    shift = torch.cat([torch.zeros(3), pivots.nanmean(0)])
    pivots = Pivots.from_data(pivots - shift[3:], generator)
    if variant == "pooled":
        estimates = pooled_estimates(pivots, masked)[0]
    else:
        estimates = subset_estimates(pivots, masked, rank, "abc", generator)
    mean, covariance = pivots.join(estimates, [0, 1, 2])
    return (mean + shift) * scale, covariance * scale.outer(scale)


def assert_moments(moments, truth, tolerance):
    scale = truth.std(0)
    assert ((moments[0] - truth.mean(0)) / scale).abs().max() < tolerance
    errors = (moments[1] - truth.T.cov(correction=0)) / scale.outer(scale)
    assert errors.abs().max() < 3 * tolerance


@variants
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_complete_table_gives_its_own_moments(variant, rank):
    truth = simulate(200, 14, rank=rank).truth
    assert_moments(estimate(truth, variant, rank), truth, 1e-7)


@variants
@pytest.mark.parametrize("mcar", [0.0, 0.3])
def test_many_rows_give_the_moments_before_masking(variant, mcar):
    simulation = simulate(60_000, mcar=mcar)
    assert_moments(estimate(simulation.x, variant), simulation.truth, 0.025)


@pytest.mark.parametrize(
    "hides", [lambda z: z > 0.3, lambda z: z.abs() > 1.2, lambda z: z.sin() < 0]
)
def test_shape_of_the_mechanism_does_not_matter(hides):
    truth = simulate(60_000).truth
    mask = hides((truth - truth.mean(0)) / truth.std(0)) & (torch.arange(8) < 3)
    assert_moments(estimate(truth.masked_fill(mask, torch.nan), "pooled"), truth, 0.025)


def test_one_pivot_and_one_column_give_the_inverse_regression():
    x = simulate(300, 2, n_masked=1, rank=1).x
    pivots = Pivots.from_data(x[:, 1:], torch.Generator())
    seen = x[x[:, 0].isfinite()]
    slope = seen.T.cov()[0, 1] / seen[:, 0].var()
    expected = seen[:, 0].mean() + (x[:, 1].mean() - seen[:, 1].mean()) / slope
    assert_close(pooled_estimates(pivots, x[:, :1])[0].mean[0], expected)


def test_one_wild_pivot_value_does_not_move_the_means():
    truth, x, *_ = simulate(400)
    wild = x.clone()
    wild[x[:, 0].isnan().nonzero()[0], 4] = 1e9
    change = estimate(wild, "pooled")[0] - estimate(x, "pooled")[0]
    assert (change / truth.std(0))[:3].abs().max() < 0.1


def test_columns_never_seen_together_stop_only_the_papers_variant():
    x = simulate(400).truth
    x[:200, 0] = x[200:, 1] = torch.nan
    assert estimate(x, "pooled")[1].isfinite().all()
    with pytest.raises(ValueError, match=r"\['a', 'b'\] are complete in 0 rows.* needs 13"):
        estimate(x, "paper")
