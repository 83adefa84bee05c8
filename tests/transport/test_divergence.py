import pytest
import torch
from geomloss import SamplesLoss
from scipy.optimize import linear_sum_assignment
from torch.testing import assert_close

from tests.transport.oracle import CASES, clouds, converged
from torchhdr import sinkhorn_divergence
from torchhdr.transport import cpu, plain


def with_gradients(divergence, x, y, **options):
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    value = divergence(x, y, **options)
    return value.detach(), *torch.autograd.grad(value.sum(), (x, y))


@pytest.mark.parametrize("solver", ["default", "plain"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("n", "m", "d", "epsilon"), CASES)
def test_matches_plain_sinkhorn_run_to_convergence(
    n, m, d, epsilon, dtype, device, solver, monkeypatch
):
    if solver == "plain":
        monkeypatch.setattr(cpu, "solve", plain.solve)
    x, y = clouds(n, m, d)
    actual = with_gradients(
        sinkhorn_divergence, x.to(device, dtype), y.to(device, dtype), epsilon=epsilon
    )
    for ours, exact in zip(actual, converged(x, y, epsilon), strict=True):
        assert ours.dtype == dtype
        assert (ours.cpu() - exact).norm() <= (
            5e-3 if dtype == torch.float32 else 1e-5
        ) * exact.norm()


def test_matches_geomloss_annealed_slowly():
    x, y = clouds(40, 25, 5)
    oracle = SamplesLoss("sinkhorn", blur=0.5**0.5, scaling=0.999)
    assert_close(
        with_gradients(sinkhorn_divergence, x, y, epsilon=0.5),
        with_gradients(oracle, x, y),
        atol=3e-4,  # what geomloss has still to converge
        rtol=0,
    )


def test_gradients_match_finite_differences():
    x, y = (cloud.requires_grad_() for cloud in clouds(6, 4, 2))
    assert torch.autograd.gradcheck(lambda a, b: sinkhorn_divergence(a, b, epsilon=0.7), (x, y))


def test_cold_limit_is_the_assignment_problem():
    x, y = (cloud[0].float() for cloud in clouds(50, 50, 4))
    costs = torch.cdist(x, y).square() / 2
    expected = costs[linear_sum_assignment(costs)].mean()
    assert_close(sinkhorn_divergence(x, y, epsilon=1e-4), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", [{}, {"x_weights": torch.ones(30)}], ids=["own", "geomloss"])
def test_hard_clouds(options):
    x, shift = torch.randn(30, 3), torch.tensor([3.0, 0.0, 4.0])

    def divergence(a, b):
        return sinkhorn_divergence(a, b, epsilon=0.3, **options).item()

    assert divergence(x, x) == pytest.approx(0, abs=1e-4)
    assert divergence(torch.ones(30, 3), torch.ones(30, 3)) == pytest.approx(0, abs=1e-5)
    assert divergence(x + 1e4, x + 1e4 + shift) == pytest.approx(12.5, abs=0.02)
    outlier = torch.cat([x[:-1], x[-1:] + 300])
    assert divergence(outlier, outlier + shift) == pytest.approx(12.5, rel=0.02)
    for bad in (torch.nan, torch.inf):
        assert not torch.tensor(divergence(x, x.index_fill(0, torch.tensor(0), bad))).isfinite()
    with torch.no_grad():
        assert not sinkhorn_divergence(x.requires_grad_(), x, **options).requires_grad
        assert not torch.is_grad_enabled()


def test_stopping_far_from_the_solution_warns():
    with pytest.warns(UserWarning, match="did not converge"):
        sinkhorn_divergence(*clouds(50, 50, 4), epsilon=1e-3, max_iterations=1)


def test_weights_count_as_repetition():
    x, y = clouds(5, 8, 2)
    counts = torch.tensor([3, 1, 0, 2, 1])
    weighted = sinkhorn_divergence(x, y, epsilon=0.5, x_weights=counts)
    repeated = sinkhorn_divergence(x.repeat_interleave(counts, 1), y, epsilon=0.5)
    assert_close(weighted, repeated, atol=0, rtol=1e-3)


def test_large_clouds_go_to_geomloss_and_agree(monkeypatch):
    x, y = clouds(40, 25, 5)
    own = sinkhorn_divergence(x, y, epsilon=0.5)
    monkeypatch.setattr("torchhdr.transport.divergence._MAX_OWN_ROWS", 30)
    monkeypatch.delattr(cpu, "solve")
    assert_close(sinkhorn_divergence(x.mT.contiguous().mT, y, epsilon=0.5), own, atol=0, rtol=1e-3)


def test_leading_dimensions_broadcast_across_chunks():
    x, y = torch.randn(7, 1, 130, 2), torch.randn(6, 20, 2)
    with torch.autocast("cpu", torch.bfloat16):
        values = sinkhorn_divergence(x, y)
    assert values.shape == (7, 6)
    assert_close(values[6, 4], sinkhorn_divergence(x[6, 0], y[4]), atol=1e-4, rtol=0)
    assert sinkhorn_divergence(x[:0], y).shape == (0, 6)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(3, 2), (3, 4)], {}, "must have shapes"),
        ([(0, 2), (3, 2)], {}, "above 0"),
        ([(3, 2), (3, 2)], {"epsilon": 0}, "epsilon must be positive"),
        ([(3, 2), (3, 2)], {"y_weights": -torch.ones(3)}, "weights must be"),
        ([(10_001, 1), (3, 1)], {}, "limit is 10,000"),
    ],
)
def test_bad_input_is_named(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        sinkhorn_divergence(*map(torch.randn, shapes), **options)
