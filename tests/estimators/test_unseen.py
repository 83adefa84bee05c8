"""Rows that are unlike the training table: new levels, new holes, and other forms."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import torchhdr
from tests.data import mixed_frame

SMALL = {"n_members": 2, "n_trees": 16, "width": 16, "learning_rate": 0.01}


def named_rows(n_rows, seed):
    """A line, and a name that is common in a third of the rows and else all but unique."""
    generator = np.random.default_rng(seed)
    size, common = generator.normal(size=n_rows), generator.random(n_rows) < 1 / 3
    names = np.where(common, "usual", generator.integers(5 * n_rows, size=n_rows).astype(str))
    y = size + 2 * common + 0.5 * generator.normal(size=n_rows)
    return pd.DataFrame({"size": size, "name": np.char.add("n", names)}), y


@pytest.mark.parametrize(
    "name", ["SMPRegressor", "DebiasedSGDRegressor", "AMFRegressor", "ProximalBoostingRegressor"]
)
def test_rare_and_new_levels_share_one_that_training_has_met(name):
    model = getattr(torchhdr, name)().fit(*named_rows(300, 0))
    x, y = named_rows(500, 1)
    assert {"nusual", "(rare)"} <= set(model.schema_.columns[1].levels)
    assert np.mean((model.predict(x) - y) ** 2) < 2 * 0.5**2


def test_listed_columns_and_streams_keep_every_level():
    x, y = named_rows(300, 0)
    listed = torchhdr.SMPRegressor(categorical="name").fit(x, y)
    for model in (listed, torchhdr.StochasticNewtonRegressor().partial_fit(x, y)):
        assert len(model.schema_.columns[1].levels) == x["name"].nunique()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "model",
    [torchhdr.TreeMLPRegressor(max_epochs=10, **SMALL), torchhdr.ProximalBoostingRegressor()],
    ids=["TreeMLP", "boosting"],
)
def test_a_first_hole_is_taken_for_a_usual_value_not_an_extreme_one(model, sign):
    x = sign * np.random.default_rng(0).normal(size=(400, 1))
    assert abs(model.fit(x, x[:, 0]).predict([[np.nan]])[0]) < 0.5


def test_a_network_that_learned_noise_falls_back_towards_the_mean():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(2, 150, 5)), 7 + generator.normal(size=150)
    model = torchhdr.TreeMLPRegressor(max_epochs=40, patience=None, **SMALL).fit(x[0], y)
    assert model.network_.predict(x[1]).std() > 0.3
    assert np.mean((model.predict(x[1]) - y.mean()) ** 2) < 0.03


def test_coefficients_of_a_small_collinear_table_are_those_of_least_squares():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(200, 1)) + 0.1 * generator.normal(size=(200, 3))
    y = x @ [3, -2, 1] + 0.1 * generator.normal(size=200)
    model, peer = torchhdr.DebiasedSGDRegressor().fit(x, y), LinearRegression().fit(x, y)
    assert_allclose([model.intercept_, *model.coef_], [peer.intercept_, *peer.coef_], 1e-6)


def test_a_row_in_any_form_and_under_respelled_names_gives_one_answer():
    frame, y = mixed_frame()
    model, row = torchhdr.SMPRegressor().fit(frame, y), frame.dropna()[:1]
    respelled = row.rename(columns={"wood": " Wood "})
    for form in (row.iloc[0], row.iloc[0].to_dict(), row.to_dict("records"), respelled):
        assert_allclose(model.predict(form), model.predict(row))
    with pytest.raises(ValueError, match="lacks"):
        model.predict(respelled.assign(WOOD="oak"))


@pytest.mark.parametrize("layer", [torchhdr.SinkhornLayer, torchhdr.PPCALayer])
def test_a_layer_takes_the_frame_that_it_was_fitted_on(layer):
    frame = mixed_frame(60)[0]
    numbers = frame.drop(columns="wood")
    fitted = layer(2).fit(numbers, n_steps=1)
    assert fitted(numbers).equal(fitted(torch.tensor(numbers.to_numpy())))
    assert fitted.draw(numbers).isfinite().all()
    assert fitted.loss(numbers).isfinite()
    with pytest.raises(ValueError, match="use an estimator"):
        layer(3).fit(frame)


def test_a_saved_imputer_still_gives_frames(tmp_path):
    frame = mixed_frame(60)[0]
    imputer = torchhdr.PPCAImputer().set_output(transform="pandas").fit(frame)
    imputer.save(tmp_path / "imputer")
    loaded = torchhdr.load(tmp_path / "imputer")
    pd.testing.assert_frame_equal(loaded.transform(frame), imputer.transform(frame))


def test_levels_that_all_come_back_are_kept_however_few_their_rows():
    effects = np.random.default_rng(0).normal(size=30)
    x = pd.DataFrame({"variety": [f"v{i}" for i in range(30)] * 2})
    assert torchhdr.SMPRegressor().fit(x, np.tile(effects, 2)).score(x[:30], effects) > 0.99


def test_a_blank_is_missing_not_rare_and_a_stream_still_learns_new_levels():
    model = torchhdr.AMFRegressor().fit(*named_rows(300, 0))
    assert np.isnan(model.schema_.encode({"size": 0.0, "name": " "})[0, 1])
    more = pd.DataFrame({"size": 0.0, "name": ["A", "B"] * 200})
    model.partial_fit(more, np.tile([10.0, -10.0], 200))
    assert_allclose(model.predict(more[:2]), [10, -10], atol=1)


def test_a_column_in_two_units_gets_no_huge_coefficients():
    celsius = np.random.default_rng(0).normal(20, 5, 500).astype(np.float32)
    y = celsius + np.random.default_rng(1).normal(size=500)
    model = torchhdr.DebiasedSGDRegressor().fit(np.c_[celsius, 1.8 * celsius + 32], y)
    assert abs(model.coef_).max() < 1
