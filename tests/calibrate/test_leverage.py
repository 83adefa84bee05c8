import math

import pytest
import torch
from torch.testing import assert_close

from torchhdr import leverage_scores, minimax_risk, risk_lower_bound


@pytest.mark.parametrize("penalty", [0, 2.0])
def test_scores_are_the_hat_matrix_diagonal(penalty, device):
    x = torch.randn(2, 30, 4, dtype=torch.float64, device=device)
    hat = x @ torch.linalg.solve(x.mT @ x + penalty * torch.eye(4).to(x), x.mT)
    assert_close(leverage_scores(x, penalty=penalty), hat.diagonal(dim1=1, dim2=2))


def test_scores_depend_on_the_span_alone():
    x = torch.randn(9000, 3).double()
    redundant = torch.cat([x * torch.tensor([1e-9, 1, 1e9]), x.sum(1, True), 0 * x], 1)
    assert_close(leverage_scores(redundant), leverage_scores(x), atol=0, rtol=1e-8)
    assert_close(leverage_scores(x[:2]), torch.ones(2).double())


def test_a_new_rows_score_gives_its_leverage_also_from_a_running_factor():
    x = torch.randn(21, 3).double()
    for rows in (x[1:], torch.linalg.qr(x[1:]).R):
        score = leverage_scores(rows, queries=x[:1])
        assert_close(score / (1 + score), leverage_scores(x)[:1])


@pytest.mark.parametrize("penalty", [0, 1.0])
def test_gradients_hold_at_repeated_singular_values(penalty):
    x = torch.linalg.qr(torch.randn(6, 3).double()).Q.requires_grad_()
    assert torch.autograd.gradcheck(lambda x: leverage_scores(x, penalty=penalty), [x])


def test_risk_of_a_gaussian_design():
    risks = minimax_risk(torch.randn(2000, 21, 5))
    assert risks.min() >= risk_lower_bound(20, 5)
    assert risks.mean() == pytest.approx(5 / 14, rel=0.01)
    assert minimax_risk(torch.randn(5000, 5), 20) == pytest.approx(5 / 14, rel=0.03)


def test_risk_is_infinite_where_one_row_spans_a_direction():
    x = torch.cat([torch.randn(50, 2), torch.eye(50, 1)], 1)
    assert minimax_risk(x) == math.inf == risk_lower_bound(3, 5)


@pytest.mark.parametrize(("n_rows", "n_features", "ratio"), [(20, 5, 1), (10, 20, 2)])
def test_bayes_bound_is_just_below_a_gaussian_designs_risk(n_rows, n_features, ratio):
    x = torch.randn(2000, n_rows, n_features)
    risk = (1 / (torch.linalg.eigvalsh(x.mT @ x) + n_features / ratio)).sum(1).mean()
    assert 0.9 * risk < risk_lower_bound(n_rows, n_features, ratio) < risk
