import copy

import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.torch
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier

import torchhdr
from tests.data import assert_reproduces, classes, hard_rows, mixed_frame, numeric_table
from torchhdr import (
    AMFClassifier,
    AMFRegressor,
    DeepForestClassifier,
    DeepForestRegressor,
    InterpolatingForestRegressor,
    MondrianForestClassifier,
    MondrianForestRegressor,
    ProximalBoostingClassifier,
    ProximalBoostingRegressor,
    TreeNetwork,
)
from torchhdr.estimators.inputs import draw_seed
from torchhdr.forests.interpolating import KINDS
from torchhdr.forests.stopping import hold_out

FRAME, Y = mixed_frame(600)
LABELS = np.array(["low", "mid", "top"])[classes(Y, 3)]
BOOSTING = {"n_estimators": 15, "learning_rate": 0.3}
MODELS = [
    AMFClassifier(),
    AMFRegressor(),
    MondrianForestClassifier(n_estimators=10),
    MondrianForestRegressor(n_estimators=10),
    DeepForestClassifier(n_estimators=8, max_depth=4),
    DeepForestRegressor(n_estimators=8, max_depth=4),
    *(InterpolatingForestRegressor(kind, n_estimators=10) for kind in KINDS),
    *(ProximalBoostingClassifier(loss, **BOOSTING) for loss in ("logistic", "hinge")),
    ProximalBoostingClassifier("exponential", variant="residual", **BOOSTING),
    ProximalBoostingRegressor(variant="accelerated", **BOOSTING),
    ProximalBoostingRegressor("pinball", max_bins=None, **BOOSTING),
]
every_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: repr(model)[:45])


def target(model):
    return LABELS if is_classifier(model) else Y


@every_model
def test_learns_from_text_and_holes_and_converts_exactly(model):
    frame = FRAME.assign(when=pd.date_range("2020", periods=600)[0], empty=np.nan)
    model = clone(model).fit(frame[:400], target(model)[:400])
    assert model.score(frame[400:], target(model)[400:]) > 0.6
    frame.loc[::7, "wood"], frame.loc[::5, "plot"] = "teak", np.nan
    network, loaded = assert_reproduces(model, frame.iloc[:, ::-1]), TreeNetwork()
    loaded.load_state_dict(network.state_dict())
    assert torch.equal(loaded.predict(frame), network.predict(frame))
    for tensor in network.state_dict().values():
        tensor.zero_()
    assert torch.equal(TreeNetwork.from_model(model).predict(frame), loaded.predict(frame))


@every_model
def test_converts_exactly_at_thresholds_and_with_numbers_as_levels(model):
    x, y = numeric_table(150, missing=0.1)
    y = y > 0 if is_classifier(model) else y
    assert_reproduces(clone(model).fit(x, y), hard_rows(x))
    assert_reproduces(clone(model).set_params(categorical=[3]).fit(x, y), x)


@every_model
def test_takes_constant_columns_two_rows_and_no_rows(model):
    model = clone(model).fit([[1.0, 5.0], [1.0, 5.0]], [0, 1])
    prediction = assert_reproduces(model, np.array([[0, np.nan], [1e38, 5]])).predict([[1, 5]])
    assert ((prediction >= 0) & (prediction <= 1)).all()
    assert model.predict(np.empty((0, 2))).shape == (0,)


@pytest.mark.parametrize("model", [m for m in MODELS if m._several_targets], ids=str)
def test_several_targets(model):
    y = np.column_stack([Y, 1e3 - 5 * Y])
    prediction = assert_reproduces(clone(model).fit(FRAME, y), FRAME).predict(FRAME)
    assert_allclose(prediction[:, 1], 1e3 - 5 * prediction[:, 0], 1e-5)


@pytest.mark.parametrize("y", [Y, LABELS])
def test_levels_are_ordered_so_that_one_threshold_groups_them(y):
    cls = MondrianForestRegressor if y is Y else MondrianForestClassifier
    levels = cls(n_estimators=1).fit(FRAME, y).schema_.columns[1].levels
    assert {"oak", "elm", "yew"} in (set(levels[:3]), set(levels[3:]))


def test_rare_levels_do_not_leak_their_targets():
    noise = np.random.default_rng(0).normal(size=600)
    frame = pd.DataFrame({"id": pd.Categorical(np.arange(600) // 2)})
    model = DeepForestRegressor(n_estimators=20, max_depth=2, max_levels=1).fit(frame, noise)
    assert model.oob_errors_[0] > 0.95


@pytest.mark.parametrize(
    ("model", "claimed_error"),
    [
        (
            ProximalBoostingRegressor("squared", validation_fraction=0.4),
            lambda model: 2 * min(model.losses_),
        ),
        (DeepForestRegressor(n_estimators=10, max_depth=5), lambda model: min(model.oob_errors_)),
    ],
    ids=["boosting", "deep forest"],
)
def test_many_small_levels_do_not_make_noise_look_predictable(model, claimed_error):
    generator = np.random.default_rng(0)
    codes, noise = generator.integers(40, size=(1600, 12)), generator.normal(size=1600)
    model = clone(model).set_params(categorical=range(12)).fit(codes, noise / noise.std())
    assert claimed_error(model) > 0.93  # 1 in truth, less sampling error


def test_targets_of_held_out_rows_do_not_order_the_levels():
    model = ProximalBoostingRegressor(n_estimators=1, validation_fraction=0.3)
    (held_out,) = hold_out(np.zeros(600), 0.3, draw_seed(model.random_state))
    expected = model.fit(FRAME, Y).schema_
    assert model.fit(FRAME, np.where(held_out, -100 * Y, Y)).schema_ == expected


@pytest.mark.parametrize("options", [{"dtype": "category"}, {"dtype": "string"}, {"listed": True}])
def test_stream_may_start_with_an_empty_category_alone(options):
    model = AMFRegressor(categorical=["wood"] if "listed" in options else None)
    model.partial_fit(pd.DataFrame({"wood": [np.nan]}, dtype=options.get("dtype")), [0.0])
    woods = pd.DataFrame({"wood": 100 * ["oak", "elm"]})
    assert_allclose(model.partial_fit(woods, 100 * [1, 5]).predict(woods[:2]), [1, 5], atol=0.1)


def test_stream_may_start_with_one_row_that_lacks_levels_and_values(tmp_path):
    model = AMFClassifier()
    model.partial_fit(FRAME[:1].assign(plot=np.nan), LABELS[:1], classes=["top", "low", "mid"])
    for start in range(1, 397, 12):
        model.partial_fit(FRAME[start : start + 12], LABELS[start : start + 12])
    assert set(model.schema_.columns[1].levels) == set(FRAME.wood.dropna())
    assert model.score(FRAME[400:], LABELS[400:]) > 0.75
    assert_reproduces(model, FRAME)
    model.save(tmp_path / "model")
    twins = [m.partial_fit(FRAME, LABELS) for m in (model, torchhdr.load(tmp_path / "model"))]
    assert_array_equal(*(twin.predict_proba(FRAME) for twin in twins))


def test_failed_partial_fit_changes_nothing():
    model = AMFClassifier().fit(FRAME, LABELS)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="holds 'new'"):
        model.partial_fit(FRAME[:2].assign(wood="teak"), ["low", "new"])
    with pytest.raises(ValueError, match=r"classes is \['low', 'new'\]"):
        model.partial_fit(FRAME[:2], LABELS[:2], classes=["low", "new"])
    assert model.schema_ == before.schema_
    assert_array_equal(model.predict_proba(FRAME), before.predict_proba(FRAME))


def test_amf_needs_no_scaling_and_reports_when_it_is_full():
    x, y = numeric_table()
    scales, model = 2.0 ** np.array([-30, 0, 30, 5]), AMFRegressor().fit(x, y)
    scaled = AMFRegressor().fit(x * scales, 2.0**40 * y)
    assert_allclose(scaled.predict(x * scales), 2.0**40 * model.predict(x))
    assert not model.is_full_
    assert AMFRegressor(max_megabytes=0.1).fit(x, y).is_full_


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        *((MODELS[3], name, 10**6) for name in ("0.children", "0.feature", "0.roots")),
        (MODELS[3], "0.children", 0),
        *((MODELS[1], name, 10**6) for name in ("left", "feature", "n_nodes")),
        (MODELS[1], "left", 1),
    ],
)
def test_file_with_broken_trees_is_refused(model, name, value, tmp_path):
    clone(model).fit(FRAME, Y).save(tmp_path / "model")
    with safetensors.safe_open(tmp_path / "model", "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load_file(tmp_path / "model")
    tensors[name].view(-1)[1:4] = value
    safetensors.torch.save_file(tensors, tmp_path / "broken", metadata)
    with pytest.raises(ValueError, match="is damaged"):
        torchhdr.load(tmp_path / "broken")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (AMFRegressor(max_megabytes=1e-6), "max_megabytes must be at least"),
        (AMFRegressor(step=0), "step must be positive"),
        (MondrianForestRegressor(lifetime=-1), "lifetime must be positive"),
        (DeepForestRegressor(max_levels=0), "max_levels must be a positive integer"),
        (InterpolatingForestRegressor("centered"), "kind must be one of"),
        (InterpolatingForestRegressor("kerf", max_depth=65), "go to depth 64"),
    ],
)
def test_bad_options_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(FRAME, Y)
