import math

import pytest
import torch

from torchhdr.sparse import (
    basis_pursuit,
    circumangle_bound,
    l1_synthesis,
    statistical_dimension,
    synthesis_dimension,
)


def recovered(found, x):
    return ((found - x).norm(dim=-1) < 1e-3 * x.norm(dim=-1)).float().mean()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("n_nonzero", [8, 30])
def test_predicted_transition_matches_the_simulated_one(dtype, n_nonzero):
    predicted = round(statistical_dimension(n_nonzero, 100, is_complex=dtype.is_complex))
    rates = []
    for n_measurements in (predicted - 12, predicted, predicted + 12):
        a, x = torch.randn(n_measurements, 100, dtype=dtype), torch.randn(60, 100, dtype=dtype)
        x *= torch.rand(x.shape).argsort() < n_nonzero
        rates.append(recovered(basis_pursuit(a, x @ a.T, tolerance=1e-4).solution, x))
    assert rates[0] < 0.05
    assert 0.3 < rates[1] < 0.8
    assert rates[2] > 0.95


def test_extreme_sparsities():
    assert statistical_dimension(0, 50) == 0
    assert statistical_dimension(50, 50) == pytest.approx(50)
    assert synthesis_dimension(torch.eye(1), torch.ones(1)).mean == pytest.approx(0.5, abs=0.2)


def test_the_identity_dictionary_gives_the_closed_forms():
    x = torch.randn(64) * (torch.arange(64) < 5)
    mean, standard_error = synthesis_dimension(torch.eye(64), x, n_draws=500)
    assert abs(mean - statistical_dimension(5, 64)) < 0.5 + 3 * standard_error < 2
    bound, angle, n_nonzero = circumangle_bound(torch.eye(64), x)
    assert (math.tan(angle) ** 2, n_nonzero) == (pytest.approx(5), 5)
    assert mean < bound == pytest.approx(69.5, abs=0.1)


def test_repeated_atoms_widen_the_support_but_not_the_cone():
    x, once = torch.randn(12) * (torch.arange(12) < 2), torch.eye(12)
    twice = once.repeat(1, 2)
    assert circumangle_bound(twice, x)[1:] == (pytest.approx(math.atan(2**0.5)), 4)
    first, second = synthesis_dimension(twice, x), synthesis_dimension(once, x)
    assert abs(first.mean - second.mean) < 4 * first.standard_error


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_dictionary_has_its_transition_where_predicted(dtype):
    dictionary = torch.randn(32, 64).to(dtype)
    # One atom makes the first six more cheaply, so the cone is not that of seven atoms.
    dictionary[:, -1] = dictionary[:, :6].sum(1) / 2
    x = dictionary[:, :7].sum(1)
    assert circumangle_bound(dictionary, x).n_nonzero == 2
    predicted = synthesis_dimension(dictionary, x).mean
    assert predicted < circumangle_bound(dictionary, x).bound
    matrices = torch.randn(60, round(predicted), 32, dtype=dtype)
    found = torch.stack([l1_synthesis(a, dictionary, a @ x).solution for a in matrices])
    assert 0.3 < recovered(found, x) < 0.8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: statistical_dimension(5, 4), "from 0 to n_features"),
        (lambda: synthesis_dimension(torch.eye(3, 2), torch.ones(3)), "not in the range"),
        (lambda: synthesis_dimension(torch.eye(3), torch.ones(2)), r"shape \(3,\)"),
        (lambda: circumangle_bound(torch.eye(3), torch.zeros(3)), "all zeros"),
        (lambda: circumangle_bound(1j * torch.eye(3), torch.ones(3)), "must be real"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
