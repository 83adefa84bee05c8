import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

from tests.calibrate.oracle import linear, refit_predictions
from torchhdr import SMPHead, smp_predict
from torchhdr.calibrate import logistic, quadratic, solver


def problem(n_rows, n_features, n_classes, signal=1.0, n_queries=4):
    x = torch.randn(n_rows + n_queries, n_features, dtype=torch.float64)
    logits = signal * x @ torch.randn(n_features, n_classes, dtype=torch.float64)
    labels = torch.distributions.Categorical(logits=logits).sample()
    return x[:n_rows], labels[:n_rows], x[n_rows:] * torch.logspace(0, 1, n_queries)[:, None]


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    ("n_rows", "signal", "penalty", "weight"),
    [(200, 1, 1.0, 1.0), (12, 50, 0.01, 1.0), (30, 2, 0.3, 0.25), (3, 1, 1.0, 1.0)],
)
@pytest.mark.parametrize("tolerance", [1e-2, 1e-4])
def test_certificate_bounds_the_error_against_refits(
    n_classes, n_rows, signal, penalty, weight, tolerance, device
):
    x, labels, queries = problem(n_rows, 5, n_classes, signal)
    expected = refit_predictions(
        linear(x, n_classes), labels, linear(queries, n_classes), penalty, weight
    )
    options = {"penalty": penalty, "virtual_weight": weight, "tolerance": tolerance}
    result = smp_predict(x.to(device), labels, queries.to(device), n_classes=n_classes, **options)
    assert result.converged.all()
    error = np.abs(result.solution.exp().cpu().numpy() - expected).max(1)
    assert (error <= result.gap.cpu().numpy() + 1e-7).all()  # SciPy's own error


def test_plain_predictor_on_separable_rows():
    x = torch.tensor([[-2.0], [-1.0], [1.0], [2.0]])
    head = SMPHead(penalty=0, virtual_weight=1, standardize=False).fit(x, [0, 0, 1, 1])
    probability = head(torch.tensor([[0.5], [1.5], [3.0], [100.0]])).exp()[:, 1]
    assert_close(probability, torch.tensor([0.5001, 0.7456, 0.7481, 0.5078]), atol=1.5e-4, rtol=0)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_no_virtual_weight_is_scikit_learns_fit(n_classes):
    x, labels, queries = problem(80, 3, n_classes)
    fit = LogisticRegression(alpha=2.0, fit_intercept=False, tol=1e-12).fit(x, labels)
    result = smp_predict(x, labels, queries, penalty=2.0, virtual_weight=0)
    np.testing.assert_allclose(result.solution.exp(), fit.predict_proba(queries), atol=1e-6)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_quadratic_variant_is_close_with_many_rows(n_classes):
    x, labels, queries = problem(3000, 4, n_classes)
    exact, cheap = (smp_predict(x, labels, queries, exact=e).solution.exp() for e in (True, False))
    plain = smp_predict(x, labels, queries, virtual_weight=0).solution.exp()
    assert (cheap - exact).abs().max() < 0.1 * (plain - exact).abs().max()


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("exact", [True, False])
def test_gradients_match_finite_differences(n_classes, exact):
    x, labels, queries = problem(6, 2, n_classes, n_queries=2)
    inputs = [t.requires_grad_() for t in (x, queries, torch.tensor(0.5).double())]
    options = {"n_classes": n_classes, "exact": exact, "tolerance": 1e-12}

    def predict(x, queries, penalty):
        return smp_predict(x, labels, queries, penalty=penalty, **options).solution

    assert torch.autograd.gradcheck(predict, inputs)


def test_chunks_change_neither_values_nor_gradients(monkeypatch):
    x, labels, queries = problem(300, 3, 3, n_queries=7)

    def run():
        inputs = [t.clone().requires_grad_() for t in (x, queries)]
        result = smp_predict(inputs[0], labels, inputs[1], tolerance=1e-9).solution
        return result, *torch.autograd.grad(result[:, 0].sum(), inputs)

    whole = run()
    monkeypatch.setattr(logistic, "NUMBERS_PER_CHUNK", 120)
    assert_close(run(), whole)


def test_theory_penalty_respects_the_excess_risk_bound():
    n_rows, n_features, norm = 100, 10, 5.0
    truth = torch.full((n_features,), norm / n_features**0.5).double()
    risks = []
    for _ in range(10):
        x = torch.nn.functional.normalize(torch.randn(n_rows + 300, n_features).double())
        chance = torch.sigmoid(x @ truth)
        head = SMPHead(penalty="theory", fit_intercept=False, standardize=False)
        head.fit(x[:n_rows], chance[:n_rows].bernoulli())
        law = torch.stack([1 - chance, chance], 1)[n_rows:]
        risks.append((law * (law.log() - head(x[n_rows:]))).sum(1).mean())
    assert head.fitted_penalty == pytest.approx(2)
    assert 0 < np.mean(risks) < (3 * n_features + norm**2) / n_rows


@pytest.mark.parametrize("n_classes", [2, 3])
def test_approximate_leave_one_out_is_near_the_real_one(n_classes):
    x, labels, _ = problem(60, 4, n_classes)
    others = ~torch.eye(60, dtype=torch.bool)
    real = [
        -smp_predict(x[keep], labels[keep], x[~keep], n_classes=n_classes).solution[0, label]
        for keep, label in zip(others, labels, strict=True)
    ]
    loss = solver.make_loss(x, labels, n_classes, 1.0)
    estimate = quadratic.leave_one_out_loss(loss, logistic.fit_ridge(loss), 1.0)
    assert estimate == pytest.approx(np.mean(real), abs=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": torch.tensor([0.5, 1])}, "must be the integers"),
        ({"labels": torch.tensor([0, 2]), "n_classes": 2}, "label 2 is too large for 2"),
        ({"queries": torch.ones(1, 3)}, "same columns"),
        ({"queries": torch.full((1, 2), torch.nan)}, "queries holds NaN"),
        ({"penalty": -1}, "penalty must be"),
        ({"n_classes": 5000}, "limit is 8,192"),
    ],
)
def test_mistakes_are_named(changes, message):
    arguments = {"x": torch.eye(2), "labels": torch.tensor([0, 1]), "queries": torch.eye(2)}
    with pytest.raises(ValueError, match=message):
        smp_predict(**arguments | changes)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_with_many_rows_the_certificate_needs_no_pass_over_them(n_classes, monkeypatch):
    x, labels, queries = problem(20_000, 2, n_classes, n_queries=1)
    exact = smp_predict(x, labels, queries, tolerance=1e-12).solution.exp()
    monkeypatch.delattr(solver, "minimize")
    result = smp_predict(x, labels, queries)
    assert (result.solution.exp() - exact).abs().max() <= result.gap <= 1e-4


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("tolerance", [1e-2, 1e-4])
def test_certificate_of_lopsided_queries_bounds_their_error(n_classes, tolerance):
    x, labels, queries = problem(2000, 3, n_classes, signal=2, n_queries=60)
    exact = smp_predict(x, labels, queries, tolerance=1e-12).solution
    result = smp_predict(x, labels, queries, tolerance=tolerance)
    assert result.converged.all()
    assert ((result.solution.exp() - exact.exp()).abs().amax(1) <= result.gap + 1e-12).all()
    assert_close(result.solution, exact, rtol=0, atol=200 * tolerance)
