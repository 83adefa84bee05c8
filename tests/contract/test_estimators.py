"""What every estimator promises."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torchhdr
from tests.contract.cases import collect
from tests.contract.state import leaves_global_state_alone
from tests.data import classes, mixed_frame, numeric_table
from torchhdr.estimators.saving import SavedEstimator

CASES = collect("ESTIMATORS")
FRAME, Y = mixed_frame(200)


def target(estimator, y=Y):
    return np.array(["low", "top"])[classes(y, 2)] if is_classifier(estimator) else y


def answer(estimator, table):
    method = next(m for m in ("predict_proba", "predict", "transform") if hasattr(estimator, m))
    return pd.DataFrame(getattr(estimator, method)(table)).infer_objects()


def assert_same(actual, expected, tolerance=0.0):
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=0, atol=tolerance)


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def fitted(request):
    return clone(request.param.estimator).fit(FRAME, target(request.param.estimator))


def test_every_public_estimator_has_a_case():
    public = (getattr(torchhdr, name, None) for name in torchhdr.__all__)
    estimators = {c for c in public if isinstance(c, type) and issubclass(c, SavedEstimator)}
    assert estimators == {type(case.estimator) for case in CASES}


@parametrize_with_checks(
    [case.estimator for case in CASES],
    expected_failed_checks=lambda estimator: next(
        case.expected_failures for case in CASES if type(case.estimator) is type(estimator)
    ),
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_saves_and_loads_without_pickle(fitted, tmp_path, monkeypatch):
    expected = answer(copy.deepcopy(fitted), FRAME)
    fitted.save(tmp_path / "model")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    loaded = torchhdr.load(tmp_path / "model")
    assert type(loaded) is type(fitted)
    assert loaded.get_params() == fitted.get_params()
    assert_same(answer(loaded, FRAME), expected, 1e-13)  # the last bits of a float64 may differ


def test_takes_any_frame_in_any_order_and_names_an_absent_column(fitted):
    expected = answer(fitted, FRAME)
    shuffled = FRAME.iloc[:, ::-1].assign(extra="x")
    for table in (shuffled, pl.from_pandas(FRAME), pa.Table.from_pandas(FRAME)):
        assert_same(answer(fitted, table), expected)
    assert_same(answer(fitted, FRAME[:1]), expected[:1], 1e-3)
    with pytest.raises(ValueError, match=r"lacks \['wood'\]"):
        answer(fitted, FRAME.drop(columns="wood"))


def test_same_seed_same_result_and_no_side_effects(fitted, capfd):
    torch.manual_seed(1234)
    frame = FRAME.copy()
    with torch.inference_mode(), leaves_global_state_alone():
        again = clone(fitted).fit(frame, target(fitted))
    assert_same(answer(again, frame), answer(fitted, FRAME))
    pd.testing.assert_frame_equal(frame, FRAME)
    assert capfd.readouterr() == ("", "")


def test_arrays_and_tensors_are_alike_and_never_modified(fitted):
    x, y = numeric_table(100, missing=0.05)
    shared = x.copy()
    model = clone(fitted).fit(shared, target(fitted, y))
    assert_same(answer(model, torch.from_numpy(shared)), answer(model, shared))
    np.testing.assert_array_equal(shared, x)
    expected, shared[:] = answer(model, x), 0.0
    assert_same(answer(model, x), expected)


def test_failed_fit_leaves_the_model_as_it_was(fitted):
    model = copy.deepcopy(fitted)
    with pytest.raises(ValueError, match=r"\['plot'\] hold infinite"):
        model.fit(FRAME.assign(plot=np.inf), target(fitted))
    assert_same(answer(model, FRAME), answer(fitted, FRAME))


def test_works_in_a_pipeline_under_grid_search(fitted):
    x, y = numeric_table(100, missing=0.05)
    predicts = is_classifier(fitted) or is_regressor(fitted)
    steps = [("scale", StandardScaler()), ("own", clone(fitted))]
    pipeline = Pipeline(steps if predicts else [*steps, ("ridge", Ridge())])
    name, value = next(iter(fitted.get_params().items()))
    search = GridSearchCV(pipeline, {f"own__{name}": [value]}, cv=2, error_score="raise")
    assert np.isfinite(search.fit(x, target(fitted, y)).best_score_)
    assert search.predict(x).shape == y.shape
