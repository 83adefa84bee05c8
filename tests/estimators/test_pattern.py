import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

from tests.online.streams import gaussian_rows
from torchhdr import DebiasedSGDRegressor, PatternRegressor


def test_the_papers_rule_is_least_squares_on_each_frequent_pattern():
    x, y = gaussian_rows(150)
    y = np.c_[y, y**2]
    model = PatternRegressor(rule="paper").fit(x, y)
    masks, pattern, counts = np.unique(np.isnan(x), axis=0, return_inverse=True, return_counts=True)
    pattern, expected = pattern.ravel(), np.tile(y.mean(0), (150, 1))
    for i in np.flatnonzero(counts > 4):
        rows = np.c_[x[pattern == i][:, ~masks[i]], np.zeros(counts[i])]
        expected[pattern == i] = LinearRegression().fit(rows, y[pattern == i]).predict(rows)
    assert_allclose(model.predict(x), expected)
    assert 0 < model.n_patterns_ == (counts > 4).sum() < len(counts)
    assert model.complexity_ == pytest.approx(np.minimum(counts, 4).sum() / 150)


def errors(x, y, n_train):
    models = PatternRegressor(), PatternRegressor(rule="paper"), DebiasedSGDRegressor()
    predictions = (m.fit(x[:n_train], y[:n_train]).predict(x[n_train:]) for m in models)
    return [np.mean((prediction - y[n_train:]) ** 2) for prediction in predictions]


def test_shrinking_costs_nothing_when_patterns_say_nothing():
    shrunk, paper, conditional = errors(*gaussian_rows(5300), 300)
    assert shrunk < min(1.03 * conditional, 0.95 * paper)


def test_patterns_win_when_they_change_the_slopes():
    x, y = gaussian_rows(8000)
    y += np.where(np.isnan(x[:, 0]), 4 * np.nan_to_num(x[:, 1]), 0)
    shrunk, paper, conditional = errors(x, y, 3000)
    assert shrunk < min(1.01 * paper, 0.7 * conditional)


def test_holes_inform_even_when_no_pattern_repeats():
    x = np.random.default_rng(0).normal(size=(3000, 30))
    shrunk, paper, conditional = errors(np.where(x > 0.5, np.nan, x), x.sum(1), 2000)
    assert shrunk < 0.4 * min(paper, conditional)


def test_mistakes_are_named():
    x, y = gaussian_rows(50)
    for model, rows, message in [
        (PatternRegressor(rule="ridge"), x, "rule must be"),
        (PatternRegressor(threshold=5), x, "between 0 and 1"),
        (PatternRegressor(), np.c_[x, y * np.nan], "never observed"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(rows, y)
