import cvxpy
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.impute.simulate import simulate
from torchhdr.impute.soft_impute import choose_penalty, shrink, soft_impute


def table(n_rows, n_features, mcar=0.3):
    """Shifted and unequally scaled, but not so unequally that one column is the whole problem."""
    simulation = simulate(n_rows, n_features, n_masked=0, mcar=mcar)
    scale = simulation.truth.std(0) * torch.linspace(0.5, 2, n_features)
    return simulation.x / scale, simulation.truth / scale


def by_cvxpy(x, penalty, n_bernoulli=0, weight=1.0):
    x, width = x.numpy(), x.shape[1] - n_bernoulli
    low, mean = cvxpy.Variable(x.shape), cvxpy.Variable((1, x.shape[1]))
    fit, values = low + np.ones((len(x), 1)) @ mean, x[:, :width]
    errors = cvxpy.multiply(np.isfinite(values), fit[:, :width] - np.nan_to_num(values))
    loss = cvxpy.sum_squares(errors) / 2 + penalty * cvxpy.normNuc(low)
    if n_bernoulli:
        logits = fit[:, width:]
        loss += weight * cvxpy.sum(cvxpy.logistic(logits) - cvxpy.multiply(x[:, width:], logits))
    cvxpy.Problem(cvxpy.Minimize(loss)).solve(cvxpy.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11)
    return torch.tensor(fit.value)


@pytest.mark.parametrize("shape", [(12, 6), (6, 12)])
def test_agrees_with_cvxpy(shape, device):
    x = table(*shape)[0]
    result = soft_impute(x.to(device), 1.0, tolerance=1e-8)
    assert result.converged
    assert_close(result.solution.cpu(), by_cvxpy(x, 1.0), atol=1e-5, rtol=0)


def test_logistic_columns_agree_with_cvxpy():
    x = table(12, 4)[0]
    x = torch.cat([x, x[:, :2].isnan()], 1)
    result = soft_impute(x, 0.5, n_bernoulli=2, bernoulli_weight=0.7, tolerance=1e-8)
    assert result.converged
    assert_close(result.solution, by_cvxpy(x, 0.5, 2, 0.7), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(30, 7), (7, 30)])
def test_complete_table_takes_one_thresholded_svd(shape):
    x = table(*shape)[1]
    u, s, vh = torch.linalg.svd(x - x.mean(0), full_matrices=False)
    result = soft_impute(x, 3.0)
    assert result.n_iterations == 1
    assert_close(result.solution, x.mean(0) + u * (s - 3).clamp(min=0) @ vh)


def test_partial_decompositions_reach_a_fixed_point_of_the_full_one():
    x, penalty = table(120, 80)[0], 14.0
    solution = soft_impute(x, penalty, tolerance=1e-7).solution
    again = shrink(torch.where(x.isnan(), solution, x), penalty)
    assert again.basis.shape[1] <= 20  # so they were used
    assert_close(again.matrix, solution, atol=1e-5, rtol=0)
    residuals = (x - solution).nan_to_num(0.0)
    assert float(torch.linalg.matrix_norm(residuals, 2)) == pytest.approx(penalty)


def test_says_when_it_has_not_converged():
    result = soft_impute(table(40, 6)[0], 0.1, max_iterations=2)
    assert (bool(result.converged), result.n_iterations) == (False, 2)
    assert result.gap > 1e-3


def test_held_out_cells_choose_nearly_as_well_as_the_truth():
    x, truth = table(80, 30)

    def error(penalty):
        return (soft_impute(x, penalty).solution - truth)[x.isnan()].square().mean()

    chosen = choose_penalty(x, (torch.rand(x.shape) < 0.15) & x.isfinite())[0]
    errors = [error(penalty) for penalty in np.geomspace(0.5, 50, 12)]
    assert error(chosen) < 1.03 * min(errors) < min(errors[0], errors[-1])
