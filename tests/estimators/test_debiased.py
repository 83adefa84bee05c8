import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.preprocessing import PolynomialFeatures

import torchhdr
from tests.data import mixed_frame
from tests.online.streams import (
    COEFFICIENTS,
    COVARIANCE,
    collinear_rows,
    excess_risk,
    gaussian_rows,
    rows_with_a_late_column,
)
from torchhdr import DebiasedSGDRegressor
from torchhdr.estimators import debiased


@pytest.mark.parametrize("moments", [True, False])
@pytest.mark.parametrize("blocks", [False, True])
def test_coefficients_converge_where_mean_imputation_stalls(blocks, moments):
    x, y = gaussian_rows(100_000, blocks=blocks)
    model = DebiasedSGDRegressor(moments=moments).fit(x, y)
    imputed = LinearRegression().fit(np.nan_to_num(x), y)
    assert excess_risk(model.sgd_coef_) < min(6e-4, excess_risk(imputed.coef_) / 10)
    assert model.intercept_ == pytest.approx(3, abs=0.03)
    assert_allclose(model.observation_rates_, 0.7, atol=0.01)


def test_units_and_the_order_of_rows_do_not_matter():
    (x, y), units = gaussian_rows(20_000), np.array([1e-8, 1, 1e6, 3])
    model = DebiasedSGDRegressor().fit(x, y)
    moved = DebiasedSGDRegressor().fit((x + 1e5) * units, 1e9 + 1e3 * y)
    assert_allclose(moved.sgd_coef_ * units / 1e3, model.sgd_coef_, rtol=1e-6)
    assert excess_risk(DebiasedSGDRegressor().fit(x[y.argsort()], np.sort(y)).sgd_coef_) < 4e-3


def test_a_stream_may_start_a_row_at_a_time_and_survive_saving(tmp_path):
    x, y = gaussian_rows(20_000)
    x[:2] = [[1, 1, 1, 1], [1 + 1e-5, 1, 0, 2]]
    model = DebiasedSGDRegressor()
    for rows in np.split(np.arange(10_000), [*range(1, 30), *range(30, 10_000, 500)]):
        model.partial_fit(x[rows], y[rows])
    model.save(tmp_path / "model")
    loaded = torchhdr.load(tmp_path / "model").partial_fit(x[10_000:], y[10_000:])
    assert_array_equal(loaded.sgd_coef_, model.partial_fit(x[10_000:], y[10_000:]).sgd_coef_)
    assert excess_risk(model.sgd_coef_) < 4e-3
    assert_allclose(model.predict(x[:50]), DebiasedSGDRegressor().fit(x, y).predict(x[:50]))


@pytest.mark.parametrize("tails", [None, 2.5, 1])
def test_collinear_and_heavy_tailed_columns_never_diverge(tails):
    for seed in range(15):
        model = DebiasedSGDRegressor().fit(*collinear_rows(10_000, tails=tails, seed=seed))
        scale = model._fit.sgd.moments.standardization()[1].numpy()
        assert np.linalg.norm(model.sgd_coef_ * scale[:6] / scale[6]) < 2
        assert tails == 1 or model.sgd_coef_.sum() == pytest.approx(1, abs=0.3)


def test_ridge_and_several_targets_match_scikit_learn_on_the_complete_rows():
    (x, y), full = gaussian_rows(100_000), gaussian_rows(100_000, missing=0)[0]
    y = np.stack([y, 10 * full[:, 1] + y**2], 1)
    model = DebiasedSGDRegressor(penalty=0.5).fit(x, y)
    peer = Ridge(0.5 * len(x)).fit(full, y)
    assert_allclose(model.coef_ / y.std(0)[:, None], peer.coef_ / y.std(0)[:, None], atol=0.012)
    assert_allclose(
        model.predict(full[:20]) / y.std(0), peer.predict(full[:20]) / y.std(0), atol=0.03
    )


def test_polynomial_coefficients_are_those_of_the_raw_products(monkeypatch):
    monkeypatch.setattr(debiased, "_NUMBERS_PER_CHUNK", 2**17)
    generator = np.random.default_rng(0)
    x = pd.DataFrame(generator.normal(size=(100_000, 2)) + np.array([1, -0.5]), columns=["a", "b"])
    cubic, square = PolynomialFeatures(3).fit(x), PolynomialFeatures(2).fit(x)
    truth = generator.normal(size=10)
    y = cubic.transform(x) @ truth
    exact = DebiasedSGDRegressor(degree=3).fit(x[:500], y[:500])
    assert list(exact.coef_names_) == list(cubic.get_feature_names_out()[1:])
    assert_allclose(exact.confidence_intervals(x[:500], y[:500]).estimate, truth)
    assert_allclose(exact.predict(x[-9:]), y[-9:])

    y = square.transform(x) @ truth[:6]
    model = DebiasedSGDRegressor(degree=2).fit(x.mask(generator.random(x.shape) < 0.3), y)
    assert_allclose([model.intercept_, *model.coef_], truth[:6], atol=0.03)


@pytest.mark.filterwarnings("ignore:No row has both")
@pytest.mark.parametrize("degree", [1, 2])
def test_constant_and_hardly_seen_columns_do_no_harm(degree):
    x, y = gaussian_rows(2000)
    scarce = np.r_[y[:3], np.full(1997, np.nan)]
    model = DebiasedSGDRegressor(degree=degree).fit(np.c_[x, np.full(2000, 0.1), scarce], y)
    plain = DebiasedSGDRegressor(degree=degree).fit(x, y).score(x, y)
    assert model.score(np.c_[x, np.full(2000, 7), y[::-1]], y) > plain - 0.05


def test_levels_of_a_category_get_their_own_coefficients():
    frame, y = mixed_frame(40_000)
    model = DebiasedSGDRegressor(categorical=["plot"]).fit(frame, y)
    found = dict(zip(model.coef_names_, model.coef_, strict=True))
    expected = {"trunk size": 1, "wood=box": 0, "wood=oak": -3, "plot=5": 0, "plot=70": 2}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=0.12)


@pytest.mark.parametrize("method", ["sgd", "em"])
def test_predictions_follow_the_gaussian_formulas(method):
    model = DebiasedSGDRegressor(method=method).fit(*gaussian_rows(20_000))
    rows = gaussian_rows(30, missing=0.5, seed=1)[0]
    rows[0], rows[1] = np.nan, 1.0
    cross = COVARIANCE @ COEFFICIENTS
    for row, mean, deviation in zip(rows, *model.predict(rows, return_std=True), strict=True):
        seen = ~np.isnan(row)
        slopes = np.linalg.solve(COVARIANCE[seen][:, seen], cross[seen])
        assert mean == pytest.approx(3 + slopes @ row[seen], abs=0.15)
        assert deviation**2 == pytest.approx(1 + cross @ COEFFICIENTS - slopes @ cross[seen], 0.1)


def test_without_moments_a_hole_is_its_columns_mean():
    x, y = gaussian_rows(300)
    model = DebiasedSGDRegressor(moments=False).fit(x, y)
    filled = np.where(np.isnan(x), np.nanmean(x, 0), x)
    assert_allclose(model.predict(x), filled @ model.coef_ + model.intercept_)
    with pytest.raises(ValueError, match="moments=True"):
        model.predict(x, return_std=True)


def test_em_is_right_when_holes_depend_on_the_target():
    x, y = gaussian_rows(10_000, missing=0)
    x[y > 4, :2] = np.nan
    em, sgd = (DebiasedSGDRegressor(method=method).fit(x, y) for method in ("em", "sgd"))
    assert excess_risk(em.coef_) < min(3e-3, excess_risk(sgd.coef_) / 10)
    assert em.intercept_ == pytest.approx(3, abs=0.05)
    assert not hasattr(em, "partial_fit")


def test_intervals_of_complete_rows_are_whites():
    x, y = gaussian_rows(200, missing=0)
    x = 5 + x * [1, 10, 0.1, 1]
    found = DebiasedSGDRegressor().fit(x, y).confidence_intervals(x, y, 0.9)
    design = np.c_[np.ones(200), x]
    influence = np.linalg.pinv(design)
    residual = y - design @ influence @ y
    error = np.sqrt(influence**2 @ residual**2 * 200 / 195)
    assert_allclose(found.estimate, influence @ y)
    assert_allclose(found.upper, influence @ y + 1.6448536 * error, rtol=1e-6)


@pytest.mark.parametrize("blocks", [False, True])
def test_intervals_cover_the_truth_as_often_as_they_say(blocks):
    model, truth = (
        DebiasedSGDRegressor().fit(*gaussian_rows(100)),
        [3 - 2 * sum(COEFFICIENTS), *COEFFICIENTS],
    )
    draws = (gaussian_rows(1500, blocks=blocks, seed=seed) for seed in range(300))
    found = [model.confidence_intervals(x + 2, y) for x, y in draws]
    coverage = np.mean([(one.lower < truth) & (truth < one.upper) for one in found], 0)
    assert_allclose(coverage, 0.95, atol=0.04)  # three standard errors


def test_mistakes_are_named_and_change_nothing():
    x, y = gaussian_rows(200)
    model = DebiasedSGDRegressor().fit(x, y)
    before = model.coef_, model.predict(x)
    empty, infinite, huge = (np.where([0, 0, 1, 0], cell, x) for cell in (np.nan, np.inf, 1e39))
    for call, arguments, message in [
        (model.fit, (empty, y), r"\['2'\] were never observed"),
        (model.fit, (infinite, y), r"\['2'\] hold infinite"),
        (model.partial_fit, (infinite, y), r"\['2'\] hold infinite"),
        (model.partial_fit, (huge, y), r"\['2'\] hold infinite"),
        (model.partial_fit, (x, np.r_[y[1:], np.nan]), "target is NaN"),
        (model.partial_fit, (x[:, :3], y), "3 features"),
        (model.partial_fit, (x, np.c_[y, y]), "y has 2 columns"),
        (model.partial_fit, (x[:0], y[:0]), "no rows"),
        (model.confidence_intervals, (np.c_[x[:, :3], y * 0], y), "do not determine"),
        (model.confidence_intervals, (x, y, 95), "between 0 and 1"),
        (DebiasedSGDRegressor(degree=30).fit, (x, y), "limit is 2,000"),
        (DebiasedSGDRegressor(penalty=-1).fit, (x, y), "penalty"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(*arguments)
    assert_array_equal(model.coef_, before[0])
    assert_array_equal(model.predict(x), before[1])
    x[::2, 0] = x[1::2, 1] = np.nan
    with pytest.warns(UserWarning, match="No row has both '0' and '1'"):
        model.fit(x, y)


@pytest.mark.parametrize("method", ["sgd", "em"])
def test_a_constant_target_has_no_deviation(method):
    x, _ = gaussian_rows(200)
    model = DebiasedSGDRegressor(method=method).fit(x, np.full(200, 0.001))
    mean, deviation = model.predict(x, return_std=True)
    assert_allclose(mean, 0.001)
    assert_allclose(deviation, 0, atol=1e-12)


def test_a_column_that_becomes_common_does_not_make_the_steps_diverge():
    x, y = rows_with_a_late_column(40_000)
    model = DebiasedSGDRegressor()
    for rows in np.split(np.arange(len(x)), 20):
        model.partial_fit(x[rows], y[rows])
    assert_allclose(model.coef_, 1, atol=0.35)


def test_intervals_need_rows():
    x, y = gaussian_rows(50)
    with pytest.raises(ValueError, match="no rows"):
        DebiasedSGDRegressor().fit(x, y).confidence_intervals(x[:0], y[:0])


def test_chunks_of_any_size_give_the_same_predictions(monkeypatch):
    x, y = gaussian_rows(300)
    model = DebiasedSGDRegressor().fit(x, y)
    whole = model.predict(x, return_std=True)
    monkeypatch.setattr("torchhdr.online.conditional._NUMBERS_PER_CHUNK", 16)
    assert_allclose(model.predict(x, return_std=True), whole)
