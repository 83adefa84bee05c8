import json
import pickle
import signal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import safetensors
import safetensors.torch
import torch
import xgboost as xgb
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss, mean_squared_error

import torchhdr
from tests.data import as_categories, classes, mixed_frame, numeric_table
from torchhdr import TreeMLPClassifier, TreeMLPRegressor
from torchhdr.estimators import training

FRAME, Y = mixed_frame(600)
LABELS = np.array(["low", "mid", "top"])[classes(Y, 3)]
SMALL = {"n_members": 2, "n_trees": 6, "width": 16, "learning_rate": 0.02, "max_epochs": 8}


@pytest.fixture(scope="module")
def regressor():
    return TreeMLPRegressor(**SMALL).fit(FRAME[:400], Y[:400])


@pytest.fixture(scope="module")
def classifier():
    return TreeMLPClassifier(**SMALL).fit(FRAME[:400], LABELS[:400])


def test_learns_from_text_and_holes(regressor, classifier):
    assert regressor.score(FRAME[400:], Y[400:]) > 0.8
    assert classifier.score(FRAME[400:], LABELS[400:]) > 0.75
    assert classifier.classes_.tolist() == ["low", "mid", "top"]


def test_held_out_metrics_show_that_noise_cannot_be_learned():
    x, y = np.split(np.random.default_rng(0).normal(size=(300, 6)), [5], axis=1)
    model = TreeMLPClassifier(patience=None, max_epochs=15, learning_rate=5e-3).fit(x, y[:, 0] > 0)
    learned = model.network_.predict(torch.tensor(x).float()).argmax(1).numpy()
    assert np.mean(learned == (y[:, 0] > 0)) > 0.9
    assert model.held_out_metrics_["auc"] == pytest.approx(0.5, abs=0.1)


def test_any_frame_in_any_order_gives_the_same_predictions(regressor):
    expected = regressor.predict(FRAME)
    shuffled = FRAME.iloc[:, ::-1].assign(extra="x").astype({"wood": "category", "plot": "Int64"})
    for table in (shuffled, pl.from_pandas(FRAME), pa.Table.from_pandas(FRAME), FRAME.to_numpy()):
        np.testing.assert_array_equal(regressor.predict(table), expected)
    np.testing.assert_allclose(regressor.predict(FRAME[5:6]), expected[5:6], atol=1e-5)
    unseen, holes = FRAME.assign(wood="teak"), FRAME.assign(wood=None)
    np.testing.assert_array_equal(regressor.predict(unseen), regressor.predict(holes))


def test_weights_set_the_optimum_and_zero_leaves_a_row_out(regressor):
    y = np.arange(2000) % 2
    model = TreeMLPRegressor(**SMALL).fit(np.ones((2000, 1)), y, sample_weight=100 + 200 * y)
    assert model.predict([[1.0]])[0] == pytest.approx(0.75, abs=0.03)
    model.fit(FRAME, np.r_[Y[:400], [1e9] * 200], sample_weight=np.arange(600) < 400)
    np.testing.assert_array_equal(model.predict(FRAME), regressor.predict(FRAME))


def test_target_far_from_zero_keeps_its_precision():
    model = TreeMLPRegressor(**SMALL).fit(FRAME[:400], 1.7e9 + Y[:400])
    assert model.score(FRAME[400:], 1.7e9 + Y[400:]) > 0.8


def test_time_limit_ends_training_with_a_usable_model(monkeypatch, capfd):
    readings = iter(range(10**6))
    clock = type("Clock", (), {"monotonic": lambda: next(readings)})
    monkeypatch.setattr(training, "time", clock)
    monkeypatch.setattr("torchhdr.estimators.tree_mlp.time", clock)
    # The clock ticks once a step, and an epoch has ten.
    model = TreeMLPRegressor(**SMALL, time_limit=25, progress_bar=True).fit(FRAME, Y)
    assert len(model.history_) == 3
    assert model.score(FRAME, Y) > 0.5
    assert "epoch 3, best held-out loss" in capfd.readouterr().err


@pytest.mark.parametrize("options", [SMALL, {"recipe": "dense", "width": 16, "max_epochs": 1}])
@pytest.mark.parametrize("y", [LABELS, Y > 2, classes(Y, 3) * 10, Y, np.c_[Y, -Y]])
def test_saved_model_predicts_the_same_without_pickle(tmp_path, monkeypatch, y, options):
    cls = TreeMLPRegressor if y.dtype.kind == "f" else TreeMLPClassifier
    model = cls(**options, categorical=["plot"]).fit(FRAME, y)
    model.save(tmp_path / "model")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    loaded = torchhdr.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params()
    np.testing.assert_array_equal(loaded.predict(FRAME), model.predict(FRAME), strict=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_damaged_foreign_and_newer_files_are_refused(tmp_path, regressor):
    path = tmp_path / "model"
    regressor.save(path)
    content, tensors = path.read_bytes(), safetensors.torch.load(path.read_bytes())
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["torchhdr"])

    def edited(**changes):
        return safetensors.torch.save(tensors, {"torchhdr": json.dumps(description | changes)})

    foreign = [pickle.dumps([1]), safetensors.torch.save(tensors), edited(**{"class": "load"})]
    for bad in (b"", content[:-100], *foreign):
        path.write_bytes(bad)
        with pytest.raises(ValueError, match="damaged, or is not a torchhdr model"):
            torchhdr.load(path)
    path.write_bytes(edited(format_version=99))
    with pytest.raises(ValueError, match="format version 99"):
        torchhdr.load(path)


@pytest.mark.parametrize(
    ("frame", "y", "message"),
    [
        (FRAME[:0], Y[:0], "0 sample"),
        (FRAME, Y[:5], "y has 5"),
        (FRAME.assign(plot=np.inf), Y, r"\['plot'\] hold infinite"),
        (FRAME, pd.Series(np.r_[np.nan, Y[1:]], name="yield"), "target 'yield' holds nan"),
        (FRAME, LABELS, "must hold numbers"),
        (FRAME.assign(plot=["n.d.", *map(str, range(599))]), Y, "'plot' holds numbers.*'n.d.'"),
    ],
)
def test_mistakes_name_the_column(frame, y, message):
    with pytest.raises(ValueError, match=message):
        TreeMLPRegressor(**SMALL).fit(frame, y)


@pytest.mark.parametrize("n_rows", [1, 2, 5])
def test_tiny_tables_train(n_rows):
    prediction = TreeMLPRegressor(**SMALL).fit(FRAME[:n_rows], Y[:n_rows]).predict(FRAME)
    assert np.abs(prediction - Y[:n_rows].mean()).max() < 1 + 2 * np.ptp(Y[:n_rows])


def test_interrupt_reaches_the_caller(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(training._Watcher, "on_train_batch_start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        TreeMLPRegressor(**SMALL).fit(FRAME, Y)
    assert signal.getsignal(signal.SIGINT) is handler


def test_intervals_cover_and_widen_where_errors_are_larger():
    generator = np.random.default_rng(0)
    x = generator.uniform(size=(8000, 1))
    y = 1e9 + 10 * x[:, 0] + x[:, 0] * generator.laplace(size=8000)
    model = TreeMLPRegressor(**SMALL | {"n_members": 8}).fit(x[:4000], y[:4000])
    for coverage in (0.5, 0.9):
        low, high = model.predict_interval(x[4000:], coverage).T
        inside, calm = (low < y[4000:]) & (y[4000:] < high), x[4000:, 0] < 0.5
        assert [inside[calm].mean(), inside[~calm].mean()] == pytest.approx(
            [coverage] * 2, abs=0.04
        )


def test_calibration_mends_an_overconfident_network_and_is_saved(tmp_path):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(3000, 5))
    y = x[:, 0] + generator.logistic(size=3000) > 0
    options = SMALL | {"n_members": 8, "patience": None, "max_epochs": 40, "dropout": 0.0}
    model = TreeMLPClassifier(**options).fit(x[:400], y[:400])
    raw = model.network_.predict(torch.tensor(x[400:]).float())
    assert log_loss(y[400:], model.predict_proba(x[400:])) < min(0.68, log_loss(y[400:], raw) - 0.1)
    model.save(tmp_path / "model")
    loaded = torchhdr.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(x), model.predict_proba(x))


def test_saved_model_does_not_grow_with_the_table(tmp_path):
    sizes = []
    for n_rows in (3000, 30_000):
        x, y = numeric_table(n_rows)
        TreeMLPRegressor(**SMALL | {"max_epochs": 1}).fit(x, y).save(tmp_path / "model")
        sizes.append((tmp_path / "model").stat().st_size)
    assert sizes[1] < sizes[0] + 500  # a few more bins, up to their limit


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_is_never_worse_than_the_users_forest_on_unseen_rows(n_classes, tmp_path):
    frame, y = as_categories(FRAME), classes(Y, n_classes) if n_classes else Y + 100
    forest = (xgb.XGBClassifier if n_classes else xgb.XGBRegressor)(
        n_estimators=30, max_depth=3, enable_categorical=True
    ).fit(frame[:400], y[:400])
    cls = TreeMLPClassifier if n_classes else TreeMLPRegressor
    # One timid epoch leaves the network far behind the forest.
    model = clone(cls(forest=FrozenEstimator(forest), n_members=2, width=8, max_epochs=1))
    with pytest.raises(ValueError, match="Pass eval_set"):
        model.fit(frame[:400], y[:400])
    model.fit(frame[:400], y[:400], eval_set=[(frame[400:], y[400:])]).save(tmp_path / "model")

    def loss(model):
        if n_classes:
            return log_loss(y[400:], model.predict_proba(frame[400:]))
        return mean_squared_error(y[400:], model.predict(frame[400:]))

    assert loss(torchhdr.load(tmp_path / "model")) == loss(model) <= loss(forest) * (1 + 1e-4)


def test_eval_set_alone_decides_stopping_and_intervals():
    model = TreeMLPRegressor(**SMALL).fit(FRAME[:400], Y[:400], eval_set=(FRAME[400:], -Y[400:]))
    unshrunk = model.network_.predict(model.schema_.encode(FRAME[400:]))[:, 0].numpy()
    errors = np.abs(unshrunk + Y[:400].mean() + Y[400:])
    assert model.held_out_metrics_["mae"] == pytest.approx(errors.mean(), 1e-4)
    low, high = model.predict_interval(FRAME[400:]).T
    assert np.mean((low <= -Y[400:]) & (-Y[400:] <= high)) == pytest.approx(0.9, abs=0.01)


def test_column_far_from_zero_keeps_its_precision():
    frame = FRAME.assign(**{"trunk size": 1.7e9 + FRAME["trunk size"]})
    model = TreeMLPRegressor(**SMALL).fit(frame[:400], Y[:400])
    assert model.score(frame[400:], Y[400:]) > 0.85
    np.testing.assert_allclose(model.predict(frame[:3]), model.predict(frame)[:3], atol=1e-4)
