import math

import pytest
import torch
from torch.testing import assert_close

from tests.sparse.oracle import semidefinite_dual
from torchhdr.sparse import beurling_lasso, fourier_coefficients


def spread_spikes(n_signals, n_spikes):
    jitter, phase, size = torch.rand(3, n_signals, n_spikes, dtype=torch.float64)
    positions = (torch.arange(n_spikes) + 0.25 + jitter / 2) / n_spikes
    return positions, torch.polar(1 + size, 2 * math.pi * phase)


def measure(positions, amplitudes, max_frequency, noise):
    y = fourier_coefficients(positions, amplitudes, max_frequency)
    return y + noise * torch.randn_like(y)


def test_coefficients_on_a_grid_are_the_fft():
    x = torch.randn(9, dtype=torch.complex128)
    y = fourier_coefficients(torch.arange(9).double() / 9, x, 4)
    assert_close(y, torch.fft.fftshift(torch.fft.fft(x)))


@pytest.mark.parametrize("penalty", [None, 0.42])
def test_matches_the_semidefinite_dual(penalty, device):
    y = measure(*spread_spikes(1, 2), 6, 0.5)[0].to(device)
    result = beurling_lasso(y, penalty=penalty, refit=False)
    positions, amplitudes, noise, penalty = result.solution
    value, dual = semidefinite_dual(y, float(penalty))
    assert result.converged
    assert float(noise + penalty * amplitudes.abs().sum()) == pytest.approx(value, rel=1e-6)
    residual = y - fourier_coefficients(positions, amplitudes, 6)
    assert_close(residual / (13 * penalty * noise), dual, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("max_frequency", "n_spikes"), [(1, 1), (8, 3), (60, 20), (400, 5)])
def test_without_noise_recovery_is_exact(max_frequency, n_spikes, device):
    positions, amplitudes = (t.to(device) for t in spread_spikes(3, n_spikes))
    result = beurling_lasso(fourier_coefficients(positions, amplitudes, max_frequency))
    assert result.converged.all()
    assert_close(result.solution[:2], (positions, amplitudes))
    assert result.solution.noise.max() < 1e-8


def test_refit_is_unbiased_and_meets_the_cramer_rao_bound():
    positions, amplitudes = spread_spikes(200, 3)
    spikes = beurling_lasso(measure(positions, amplitudes, 20, 0.5)).solution
    right = (spikes.amplitudes != 0).sum(1) == 3
    assert right.float().mean() > 0.85
    assert float(spikes.noise.mean()) == pytest.approx(0.5, rel=0.02)
    ratios = spikes.amplitudes[right, :3] / amplitudes[right]
    assert float(ratios.abs().mean()) == pytest.approx(1, rel=0.01)
    information = 2 * (2 * math.pi * torch.arange(-20, 21)).square().sum() / 0.5**2
    errors = (spikes.positions[right, :3] - positions[right]) * amplitudes[right].abs()
    assert float(errors.square().mean() * information) == pytest.approx(1, rel=0.2)


def test_noise_alone_seldom_gives_a_spike():
    spikes = beurling_lasso(torch.randn(200, 81, dtype=torch.complex64)).solution
    assert spikes.amplitudes.any(1).float().mean() < 0.1


def test_a_signal_does_not_depend_on_its_batch():
    positions, amplitudes = spread_spikes(4, 3)
    y = measure(positions, amplitudes.tril(-1), 15, 0.0)
    together = beurling_lasso(y.view(2, 2, -1)).solution
    for count, row in enumerate(y):
        alone = beurling_lasso(row).solution
        assert len(alone.positions) == count
        for padded, own in zip(together[:2], alone[:2], strict=True):
            assert_close(padded.flatten(0, 1)[count], torch.cat([own, own.new_zeros(3 - count)]))


def test_a_spike_at_the_seam_stays_one_spike():
    positions = torch.tensor([[0.0], [1e-9], [-1e-9], [0.999]], dtype=torch.float64)
    found = beurling_lasso(fourier_coefficients(positions, torch.ones(1), 10).cfloat()).solution
    assert ((found.positions >= 0) & (found.positions < 1)).all()
    assert_close(found.amplitudes, torch.ones(4, 1, dtype=torch.complex64))


def test_real_coefficients_give_mirrored_spikes():
    y = 2 * torch.cos(2 * math.pi * 0.3 * torch.arange(-10, 11))
    assert_close(beurling_lasso(y).solution.positions, torch.tensor([0.3, 0.7]))


@pytest.mark.parametrize("refit", [False, True])
def test_gradients_match_finite_differences(refit, device):
    positions, amplitudes = spread_spikes(3, 2)
    y = measure(positions, amplitudes.tril(-1), 8, 0.1).to(device).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda y: beurling_lasso(y, refit=refit, tolerance=1e-10).solution[:3], y, fast_mode=True
    )


def test_an_unfinished_solve_is_reported():
    y = measure(torch.tensor([0.2, 0.6]), torch.tensor([10.0, 1.0]), 20, 0.1)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not beurling_lasso(y, max_iterations=1).converged
    assert beurling_lasso(y).converged


@pytest.mark.parametrize("noise", [0.0, 1e-3])
def test_close_spikes_of_opposite_signs_come_back_as_two(noise):
    distances = torch.linspace(0.3, 0.9, 7, dtype=torch.float64) / 41
    positions = 0.4 + distances[:, None] * torch.arange(2)
    result = beurling_lasso(measure(positions, torch.tensor([1.0, -1.0]), 20, noise))
    assert result.converged.all()
    assert_close(result.solution.positions, positions, atol=1e-4, rtol=0)


def test_an_empty_batch_has_no_spikes():
    assert beurling_lasso(torch.zeros(0, 5)).solution.positions.shape == (0, 0)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (torch.ones(8), {}, "odd number"),
        (torch.ones(9), {"penalty": 1 / 3}, "fit the noise exactly"),
        (torch.full((9,), torch.inf), {}, "NaN or infinity"),
    ],
)
def test_bad_input_is_named(y, options, message):
    with pytest.raises(ValueError, match=message):
        beurling_lasso(y, **options)


def test_a_batch_solved_in_parts_gives_each_signal_its_own_answer(monkeypatch):
    positions = (
        torch.tensor([[0.1, 0.4, 0.8]], dtype=torch.float64) + 0.01 * torch.arange(5)[:, None]
    )
    y = fourier_coefficients(positions, torch.ones(5, 3).tril(), 15)
    whole = beurling_lasso(y)
    monkeypatch.setattr("torchhdr.sparse.spikes.rows_in_cache", lambda _: 2)
    parts = beurling_lasso(y)
    assert_close(parts.solution.positions, positions.tril())
    assert_close(parts.solution, whole.solution, atol=1e-6, rtol=0)
