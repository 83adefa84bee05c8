import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor
from sklearn.tree import DecisionTreeRegressor

from tests.data import classes, numeric_table
from torchhdr import ProximalBoostingClassifier, ProximalBoostingRegressor
from torchhdr.forests.boosting import boost
from torchhdr.forests.losses import Exponential, Hinge, Logistic, Pinball, Squared
from torchhdr.forests.predict import forest_scores

X, Y = numeric_table(250)  # under 256 rows, so that bins lose nothing
NEW = numeric_table(100, seed=1)[0]
GENERATOR = np.random.default_rng(0)
SIGNS, SCORES, WEIGHT = np.sign(Y), GENERATOR.normal(0, 3, 250), GENERATOR.uniform(0.5, 2, 250)
SIZES = {"n_estimators": 15, "max_depth": 3, "min_samples_leaf": 8, "learning_rate": 0.2}
LOSSES = {
    "squared": (Squared(), Y, lambda y, f: (y - f) ** 2 / 2),
    "absolute": (Pinball(0.5, 2), Y, lambda y, f: abs(y - f)),
    "pinball": (Pinball(0.8), Y, lambda y, f: np.where(y > f, 0.8 * (y - f), 0.2 * (f - y))),
    "hinge": (Hinge(), SIGNS, lambda y, f: np.maximum(0, 1 - y * f)),
    "logistic": (Logistic(), SIGNS, lambda y, f: np.log1p(np.exp(-y * f))),
    "exponential": (Exponential(), SIGNS, lambda y, f: np.exp(-y * f)),
}


def minimize(function):
    return minimize_scalar(function, bounds=(-30, 30), method="bounded", options={"xatol": 1e-10})


@pytest.mark.parametrize("step", [0.01, 1.0, 300.0])
@pytest.mark.parametrize("name", LOSSES)
def test_residual_leads_to_the_proximal_point(name, step):
    loss, y, formula = LOSSES[name]
    assert_allclose(loss(y, SCORES), formula(y, SCORES))
    expected = [
        minimize(lambda u, y=y, f=f: step * formula(y, u) + (u - f) ** 2 / 2).x
        for y, f in zip(y[:12], SCORES, strict=False)
    ]
    assert_allclose((SCORES + step * loss.residual(y, SCORES, step))[:12], expected, atol=1e-5)


@pytest.mark.parametrize("weight", [None, WEIGHT])
@pytest.mark.parametrize("name", LOSSES)
def test_start_and_exact_line_searches_minimize_the_loss(name, weight):
    loss, y, formula = LOSSES[name]
    leaf, each = 2 * (np.arange(250) % 3), np.ones(250) if weight is None else weight
    cases = [(loss.start(y, weight), np.zeros(250), each)]
    if name not in ("logistic", "exponential"):
        shifts = loss.shifts(y, SCORES, weight, leaf)
        assert not shifts[1::2].any()
        cases += [(shifts[i], SCORES, each * (leaf == i)) for i in (0, 2, 4)]
    for found, scores, share in cases:
        best = minimize(lambda c, scores=scores, share=share: share @ formula(y, scores + c))
        assert share @ formula(y, scores + found) <= best.fun + 1e-9


@pytest.mark.parametrize("step", [0.01, 50.0])
def test_squared_loss_is_scikit_learns_boosting_at_any_step(step):
    reference = GradientBoostingRegressor(**SIZES).fit(X, Y)
    model = ProximalBoostingRegressor("squared", proximal_step=step, patience=None, **SIZES)
    assert_allclose(model.fit(X, Y).predict(X), reference.predict(X), atol=1e-12)
    # Between two training values, only scikit-learn's own trees put a threshold where it does.
    model.set_params(max_bins=None).fit(X, Y)
    assert_allclose(model.predict(NEW), reference.predict(NEW), atol=1e-12)


@pytest.mark.parametrize("max_bins", [256, None])
def test_weights_act_as_in_scikit_learn(max_bins):
    sizes = SIZES | {"min_samples_leaf": 1, "max_depth": 2}
    model = ProximalBoostingRegressor("squared", patience=None, max_bins=max_bins, **sizes)
    expected = GradientBoostingRegressor(**sizes).fit(X, Y, WEIGHT).predict(X)
    assert_allclose(model.fit(X, Y, 1e-9 * WEIGHT).predict(X), expected, atol=1e-12)


@pytest.mark.parametrize(("ours", "theirs"), [("logistic", "log_loss"), ("exponential",) * 2])
def test_vanishing_step_gives_gradient_boosting(ours, theirs):
    model = ProximalBoostingClassifier(ours, proximal_step=1e-12, patience=None, max_bins=None)
    # Without weights, the first residuals take two values, and many splits tie.
    reference = GradientBoostingClassifier(loss=theirs, **SIZES).fit(X, SIGNS, WEIGHT)
    model.set_params(**SIZES).fit(X, SIGNS, WEIGHT)
    assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-9)


def plain_loop(variant, rate, n_rounds):
    """Boost the pinball loss as the algorithms are written; give the scores after each round."""
    first_step, a = Pinball(0.8).unit(Y), 1.0
    f = v = np.full(250, np.quantile(Y, 0.8, method="inverted_cdf"))
    missed, history = 0.0, []
    for t in range(1, n_rounds + 1):
        step = first_step if rate else first_step / math.sqrt(t)
        r = np.clip((Y - v) / step, -0.2, 0.8) + missed
        tree = DecisionTreeRegressor(max_depth=2, min_samples_leaf=8).fit(X, r)
        fitted, leaf = tree.predict(X), tree.apply(X)
        best = {i: np.quantile((Y - v)[leaf == i], 0.8, method="inverted_cdf") for i in set(leaf)}
        f, previous = v + (rate * np.array([best[i] for i in leaf]) if rate else step * fitted), f
        missed = r - fitted if variant == "residual" else 0.0
        errors = [LOSSES["pinball"][2](Y, scores).mean() for scores in (previous, f)]
        a = 1.0 if errors[1] > errors[0] else a
        a, before = (1 + math.sqrt(1 + 4 * a * a)) / 2, a
        v = f + (variant == "accelerated") * (before - 1) / a * (f - previous)
        history.append(f)
    return history


@pytest.mark.parametrize("rate", [0.3, None])
@pytest.mark.parametrize("variant", ["plain", "residual", "accelerated"])
def test_variants_follow_their_recursions_and_keep_the_best_round(variant, rate):
    options = {"variant": variant, "learning_rate": rate, "depth": 2, "min_rows": 8}
    forest, losses = boost(X, Y[:, None], loss=Pinball(0.8), n_rounds=20, **options)
    history = plain_loop(variant, rate, 20)
    assert_allclose(losses, [LOSSES["pinball"][2](Y, f).mean() for f in history])
    assert_allclose(forest_scores(forest, X)[:, 0], history[np.argmin(losses)], atol=1e-10)


@pytest.mark.parametrize("variant", ["plain", "residual", "accelerated"])
def test_early_stopping_restores_the_best_round(variant):
    held_out = np.arange(250) % 4 == 0
    options = {"variant": variant, "learning_rate": 0.4, "n_rounds": 500, "patience": 4}
    forest, losses = boost(X, Y[:, None], loss=Squared(), held_out=held_out, **options)
    assert len(losses) == forest.n_trees + 4 < 500
    errors = forest_scores(forest, X[held_out])[:, 0] - Y[held_out]
    assert np.square(errors).mean() / 2 == pytest.approx(min(losses))


def test_fit_does_not_depend_on_the_unit_of_the_target():
    model = ProximalBoostingRegressor(**SIZES)
    expected = model.fit(X, Y).predict(NEW)
    assert_allclose(model.fit(X, 2.0**-40 * Y).predict(NEW), 2.0**-40 * expected)


def test_pinball_loss_covers_its_quantile():
    x = GENERATOR.random((3000, 1))
    y = x[:, 0] * GENERATOR.exponential(size=3000)
    model = ProximalBoostingRegressor("pinball", quantile=0.9, max_depth=2).fit(x[:1500], y[:1500])
    assert (y < model.predict(x))[1500:].mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("loss", ["logistic", "hinge", "exponential"])
def test_probabilities_are_about_as_sure_as_they_are_right(loss, n_classes):
    x, y = numeric_table(2000, missing=0.05)
    labels = classes(y, n_classes)
    model = ProximalBoostingClassifier(loss, n_estimators=25, learning_rate=0.3)
    model.fit(x[:1200], labels[:1200])
    accuracy = model.score(x[1200:], labels[1200:])
    assert accuracy > 0.72
    assert model.predict_proba(x[1200:]).max(1).mean() == pytest.approx(accuracy, abs=0.07)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "huber"}, "loss must be one of"),
        ({"variant": "fast"}, "variant must be one of"),
        ({"quantile": 0.9}, "with loss='pinball'"),
        ({"loss": "pinball", "quantile": 1.0}, "between 0 and 1"),
        ({"line_search": False, "learning_rate": 0.1}, "no learning_rate"),
        ({"proximal_step": 0}, "proximal_step must be positive"),
        ({"max_bins": 1}, "max_bins must be at least 2"),
        ({"n_estimators": 2.5}, "n_estimators must be a positive integer"),
        ({"validation_fraction": 1}, "validation_fraction"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ProximalBoostingRegressor(**options).fit(X, Y)


@pytest.mark.parametrize("edges", [[0], [-0.6, 0.6]])
def test_a_small_table_gets_probabilities_that_beat_guessing(edges):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(2080, 5))
    y = np.digitize(x[:, 0] + generator.normal(size=2080), edges)
    model = ProximalBoostingClassifier().fit(x[:80], y[:80])
    log_loss = -np.log(model.predict_proba(x[80:])[np.arange(2000), y[80:]]).mean()
    assert log_loss < math.log(len(edges) + 1)
    assert model.n_estimators_ == np.argmin(model.losses_) + 1


def test_exact_trees_do_not_depend_on_the_unit_of_a_column():
    model = ProximalBoostingRegressor("squared", max_bins=None, patience=None, **SIZES)
    expected = model.fit(X, Y).predict(NEW)
    assert_allclose(model.fit(X * 2.0**-40, Y).predict(NEW * 2.0**-40), expected)


@pytest.mark.parametrize("name", ["squared", "absolute"])
def test_momentum_does_not_diverge(name):
    options = {"variant": "accelerated", "learning_rate": 0.5, "n_rounds": 300, "depth": 2}
    forest, losses = boost(X, Y[:, None], loss=LOSSES[name][0], **options)
    assert losses[-1] < 1.05 * min(losses) < 0.7 * losses[20]
    assert LOSSES[name][2](Y, forest_scores(forest, X)[:, 0]).mean() == pytest.approx(min(losses))
