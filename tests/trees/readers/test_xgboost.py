import json

import numpy as np
import pandas as pd
import pytest
import torch
import xgboost as xgb

from tests.data import (
    as_categories,
    assert_equal_predictions,
    assert_reproduces,
    classes,
    hard_rows,
    mixed_frame,
    numeric_table,
)
from torchhdr import TreeNetwork

X, Y = numeric_table(missing=0.15)
ROWS = hard_rows(X)
SMALL = {"n_estimators": 8, "max_depth": 4}


def since(*version):
    installed = tuple(map(int, xgb.__version__.split(".")[:2]))
    return pytest.mark.skipif(installed < version, reason="needs a later XGBoost")


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"objective": f"reg:{name}"} for name in ("tweedie", "gamma", "logistic")),
        *({"objective": f"reg:{n}error"} for n in ("absolute", "pseudohuber", "squaredlog")),
        {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]},
        {"objective": "reg:quantileerror", "quantile_alpha": [0.45, 0.5, 0.55]},  # which cross
        *(
            pytest.param({"objective": "reg:expectileerror"} | options, marks=since(3, 3))
            for options in (
                {"expectile_alpha": 0.3},
                {"expectile_alpha": [0.1, 0.5, 0.9]},
                {"expectile_alpha": [0.1, 0.9], "base_score": 2.0},
            )
        ),
        pytest.param({"objective": "reg:normal"}, marks=since(3, 5)),
        pytest.param({"objective": "reg:squaredlog1perror"}, marks=since(3, 5)),
        {"objective": "count:poisson"},
        {"objective": "survival:cox"},
        {"objective": lambda y, prediction: (prediction - y, np.ones_like(y))},
        {"base_score": 7.0},
        {"booster": "dart", "rate_drop": 0.5},
        {"num_parallel_tree": 3, "subsample": 0.5},
        {"tree_method": "exact", "gamma": 0.05},
        {"tree_method": "approx"},
        {"grow_policy": "lossguide", "max_leaves": 9},
        {"gamma": 1e9},
    ],
    ids=lambda options: "-".join(v if isinstance(v, str) else k for k, v in options.items()),
)
def test_regressor(options):
    y = 1 / (1 + np.exp(-Y))
    model = xgb.XGBRegressor(**SMALL, **options).fit(X, y)
    network = assert_reproduces(model, ROWS)
    margin = model.predict(ROWS, output_margin=True).reshape(len(ROWS), -1)
    assert_equal_predictions(network(torch.from_numpy(ROWS)), margin)


@pytest.mark.parametrize(
    ("n_classes", "options"),
    [
        (2, {}),
        (2, {"objective": "binary:logitraw"}),
        (2, {"objective": "binary:hinge"}),
        (2, {"scale_pos_weight": 5}),
        (2, {"objective": "multi:softprob", "num_class": 2}),
        (3, {}),
        (3, {"objective": "multi:softmax"}),
        (3, {"num_parallel_tree": 2, "subsample": 0.5}),
        (3, {"booster": "dart", "rate_drop": 0.5}),
        (4, {"multi_strategy": "multi_output_tree"}),
    ],
)
def test_classifier(n_classes, options):
    assert_reproduces(xgb.XGBClassifier(**SMALL, **options).fit(X, classes(Y, n_classes)), ROWS)


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_several_targets_and_labels(strategy):
    targets = np.c_[Y, 10 - 3 * Y**2, np.nan_to_num(X[:, 0])]
    assert_reproduces(xgb.XGBRegressor(**SMALL, multi_strategy=strategy).fit(X, targets), ROWS)
    assert_reproduces(xgb.XGBClassifier(**SMALL, multi_strategy=strategy).fit(X, targets > 0), ROWS)


def test_random_forest_and_ranking_wrappers():
    assert_reproduces(xgb.XGBRFRegressor(**SMALL).fit(X, Y), ROWS)
    assert_reproduces(xgb.XGBRFClassifier(**SMALL).fit(X, classes(Y, 3)), ROWS)
    assert_reproduces(xgb.XGBRanker(**SMALL).fit(X, classes(Y, 4), qid=np.arange(300) // 30), ROWS)


def test_accelerated_failure_time():
    rows = xgb.DMatrix(X, label_lower_bound=np.exp(Y), label_upper_bound=np.exp(Y) + 1)
    booster = xgb.train({"objective": "survival:aft"}, rows, 5)
    expected = booster.predict(xgb.DMatrix(ROWS))
    assert_equal_predictions(TreeNetwork.from_model(booster).predict(ROWS), expected)


def test_pruned_nodes_stay_in_the_arrays_and_are_skipped():
    model = xgb.XGBRegressor(n_estimators=5, tree_method="exact", gamma=3).fit(X, Y)
    learner = json.loads(model.get_booster().save_raw("json"))["learner"]
    trees = learner["gradient_booster"]["model"]["trees"]
    assert any(tree["tree_param"]["num_deleted"] != "0" for tree in trees)
    network = assert_reproduces(model, ROWS).soften(X, sharpness=1e9, leaf_sharpness=20)
    assert_equal_predictions(network.predict(X), model.predict(X))


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_wrapper_stops_at_the_best_round_and_booster_does_not(tmp_path, suffix):
    model = xgb.XGBClassifier(learning_rate=1, early_stopping_rounds=4)
    y = classes(Y, 2)
    model.fit(X[:200], y[:200], eval_set=[(X[200:], y[200:])], verbose=False)
    booster = model.get_booster()
    every_round = booster.predict(xgb.DMatrix(ROWS))
    assert np.abs(every_round - model.predict_proba(ROWS)[:, 1]).max() > 0.01
    model.save_model(tmp_path / f"wrapper.{suffix}")
    booster.save_model(tmp_path / f"booster.{suffix}")

    for source in (model, tmp_path / f"wrapper.{suffix}"):
        network = TreeNetwork.from_model(source)
        assert_equal_predictions(network.predict(ROWS), model.predict_proba(ROWS))
    for source in (booster, str(tmp_path / f"booster.{suffix}")):
        assert_equal_predictions(TreeNetwork.from_model(source).predict(ROWS), every_round)


@pytest.mark.parametrize("sentinel", [0.0, -999.1])
def test_missing_sentinel(sentinel):
    x = np.nan_to_num(X, nan=sentinel)
    model = xgb.XGBRegressor(**SMALL, missing=sentinel).fit(x, Y)
    assert_reproduces(model, np.r_[hard_rows(x), X])


@pytest.mark.parametrize("max_cat_to_onehot", [1, 100])
def test_categories_match_by_name_and_by_code(max_cat_to_onehot):
    frame, y = mixed_frame()
    frame = as_categories(frame)
    model = xgb.XGBRegressor(**SMALL, enable_categorical=True, max_cat_to_onehot=max_cat_to_onehot)
    network = assert_reproduces(model.fit(frame, y), frame)

    reordered = frame.assign(
        wood=frame.wood.cat.reorder_categories(frame.wood.cat.categories[::-1])
    )
    for table in (reordered, frame[frame.columns[::-1]], mixed_frame()[0]):
        assert_equal_predictions(network.predict(table), model.predict(frame))

    codes = np.array([0, 1, 2, 5, 6, 40, -1, -0.5, 1.7, 1.99999999999, 1e9, np.nan])
    x = np.array([[0.3, a, b] for a in codes for b in codes])
    assert_equal_predictions(network.predict(x), model.predict(x, validate_features=False))


def test_unseen_level_counts_as_missing():
    frame, y = mixed_frame()
    model = xgb.XGBRegressor(**SMALL, enable_categorical=True).fit(as_categories(frame), y)
    holes = as_categories(frame).assign(wood=lambda f: f.wood.where(f.wood != "oak"))
    unseen = frame.replace("oak", "teak")
    assert_equal_predictions(TreeNetwork.from_model(model).predict(unseen), model.predict(holes))


def fit_on_non_ascii_levels():
    frame, y = mixed_frame(levels=("chêne", "frêne", "érable", "杉"))
    frame = as_categories(frame)
    return xgb.XGBRegressor(**SMALL, enable_categorical=True).fit(frame, y), frame


def test_non_ascii_levels_work_with_the_training_categories():
    model, frame = fit_on_non_ascii_levels()
    network = assert_reproduces(model, frame)
    with pytest.raises(ValueError, match="non-ASCII level names of column 'wood'"):
        network.predict(frame.assign(wood=pd.Categorical(["松"] * len(frame))))


def test_names_shifted_by_a_non_ascii_level_are_never_trusted():
    frame = pd.DataFrame({"g": pd.Categorical(["Annulé", "B", "C", "D"] * 20)})
    model = xgb.XGBRegressor(enable_categorical=True).fit(frame, [0, 10, 20, 30] * 20)
    network, rows = TreeNetwork.from_model(model), pd.DataFrame({"g": ["B", "C"]})
    if tuple(map(int, xgb.__version__.split(".")[:2])) >= (3, 4):
        assert network.predict(rows).tolist() == pytest.approx([10, 20], abs=0.1)
    else:
        with pytest.raises(ValueError, match="non-ASCII"):
            network.predict(rows)


@since(3, 4)
def test_non_ascii_levels_match_by_name():
    model, frame = fit_on_non_ascii_levels()
    rows = frame[frame.wood == "杉"]
    actual = TreeNetwork.from_model(model).predict(rows.astype({"wood": str}))
    assert_equal_predictions(actual, model.predict(rows))


def test_linear_booster_is_refused():
    with pytest.raises(ValueError, match="gblinear"):
        TreeNetwork.from_model(xgb.XGBRegressor(booster="gblinear").fit(X, Y))


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b'{"learner": ', b'{"a": 1}'])
def test_foreign_file_is_refused(tmp_path, content):
    (tmp_path / "model.json").write_bytes(content)
    with pytest.raises(ValueError, match="not an XGBoost model"):
        TreeNetwork.from_model(tmp_path / "model.json")


def test_model_without_level_names_takes_a_frames_codes():
    frame, y = mixed_frame()
    frame = as_categories(frame)
    codes = frame.apply(lambda c: c.cat.codes.replace(-1, np.nan) if c.dtype == "category" else c)
    kinds = {"feature_names": list(frame), "feature_types": ["q", "c", "c"]}
    booster = xgb.train({}, xgb.DMatrix(codes.to_numpy(), y, **kinds), 5)
    expected = booster.predict(xgb.DMatrix(frame, enable_categorical=True))
    assert_equal_predictions(TreeNetwork.from_model(booster).predict(frame), expected)
