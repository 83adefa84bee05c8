import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss

from tests.calibrate.oracle import linear, refit_predictions
from tests.data import classes, mixed_frame, numeric_table
from torchhdr import SMPClassifier, SMPRegressor


@pytest.mark.parametrize("n_classes", [2, 3])
def test_classifier_is_the_papers_predictor(n_classes):
    x = np.random.default_rng(0).normal(1, size=(34, 3))
    labels, rows = classes(x.sum(1), n_classes)[:30], linear(np.c_[x, np.ones(34)], n_classes)
    model = SMPClassifier(0.5, 1, True, False).fit(x[:30], np.array(list("abc"))[labels])
    expected = refit_predictions(rows[:30], labels, rows[30:], 0.5)
    np.testing.assert_allclose(model.predict_proba(x[30:]), expected, atol=1e-4)


def test_classifier_beats_the_plain_fit_on_few_rows():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1040, 15))
    y = x[:, 0] + generator.logistic(size=1040) > 0
    ours, plain = (m.fit(x[:40], y[:40]) for m in (SMPClassifier(), LogisticRegression()))
    losses = [log_loss(y[40:], model.predict_proba(x[40:])) for model in (ours, plain)]
    assert losses[0] < min(0.71, losses[1] - 0.05)


def test_regressor_without_penalty_is_least_squares():
    x, y = numeric_table()
    targets = np.c_[y, 1e9 - y]
    scaled = (x - x.mean(0)) / x.std(0)
    expected = LinearRegression().fit(scaled, targets).predict(scaled)
    model = SMPRegressor(0).fit(x, targets)
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-5, rtol=0)
    assert model.predict_interval(x).shape == (300, 2, 2)


def test_intervals_cover_on_text_and_holes():
    frame, y = mixed_frame(4000)
    model = SMPRegressor(categorical=["plot"]).fit(frame[:2000], y[:2000])
    low, high = model.predict_interval(frame[2000:]).T
    assert model.score(frame[2000:], y[2000:]) > 0.9
    assert np.mean((low < y[2000:]) & (y[2000:] < high)) == pytest.approx(0.9, abs=0.02)


def test_classifier_keeps_the_base_rate_however_strong_the_penalty():
    x = np.random.default_rng(0).normal(size=(300, 200))
    model = SMPClassifier().fit(x[:100], np.arange(100) < 10)
    assert model.predict_proba(x[100:])[:, 1].mean() == pytest.approx(0.12, abs=0.04)


@pytest.mark.parametrize("constant", [0.1, 0.3, 0.7, 1.1])
def test_constant_column_with_holes_has_no_effect(constant):
    x, y = numeric_table()
    x = np.c_[x, np.where(np.arange(300) % 7, constant, np.nan)]
    model = SMPRegressor().fit(x, y)
    np.testing.assert_allclose(model.predict(x + np.eye(5)[4]), model.predict(x), atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_regressor_has_finite_intervals_with_more_columns_than_rows(seed):
    x = np.random.default_rng(seed).normal(size=(50, 100))
    model = SMPRegressor().fit(x[:40], x[:40].sum(1))
    assert np.abs(model.predict_interval(x[40:], method="classical")).max() < 100
