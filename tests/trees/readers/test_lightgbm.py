import lightgbm as lgb
import numpy as np
import pytest
import torch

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
_NEAR_ZERO = [0.0, 1e-36, -1e-36, 1.0000000180025095e-35, -1.0000000180025095e-35, 2e-35, -2e-35]
ROWS = np.concatenate([hard_rows(X), *(np.where(np.isnan(X), v, X) for v in _NEAR_ZERO)])
SMALL = {"n_estimators": 8, "num_leaves": 12, "min_child_samples": 5, "verbose": -1}
BAGGED = {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1}


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"objective": name} for name in ("l1", "huber", "fair", "quantile", "mape")),
        *({"objective": name} for name in ("poisson", "gamma", "tweedie")),
        *({"objective": name} for name in ("cross_entropy", "cross_entropy_lambda")),
        {"objective": lambda y, prediction: (prediction - y, np.ones_like(y))},
        {"reg_sqrt": True},
        {"zero_as_missing": True},
        {"use_missing": False},
        {"boosting_type": "dart"},
        BAGGED,
        {"min_split_gain": 1e9},
    ],
    ids=lambda options: "-".join(v if isinstance(v, str) else k for k, v in options.items()),
)
def test_regressor(options):
    model = lgb.LGBMRegressor(**SMALL, **options).fit(X, 1 / (1 + np.exp(-Y)))
    network = assert_reproduces(model, ROWS)
    raw = model.predict(ROWS, raw_score=True)[:, None]
    assert_equal_predictions(network(torch.from_numpy(ROWS)), raw)


@pytest.mark.parametrize(
    ("n_classes", "options"),
    [
        (2, {}),
        (2, {"sigmoid": 0.4}),
        (2, BAGGED),
        (3, {}),
        (3, BAGGED),
        (3, {"objective": "multiclassova", "sigmoid": 2.0}),
    ],
)
def test_classifier(n_classes, options):
    assert_reproduces(lgb.LGBMClassifier(**SMALL, **options).fit(X, classes(Y, n_classes)), ROWS)


def test_nan_is_zero_where_training_had_none():
    assert_reproduces(lgb.LGBMRegressor(**SMALL).fit(*numeric_table()), ROWS)


def test_early_stopping_and_booster():
    model = lgb.LGBMRegressor(learning_rate=1, verbose=-1)
    stop = lgb.early_stopping(4, verbose=False)
    model.fit(X[:200], Y[:200], eval_set=[(X[200:], Y[200:])], callbacks=[stop])
    assert model.best_iteration_ < 100
    assert_reproduces(model, ROWS)
    assert_reproduces(model.booster_, ROWS)


def test_ranker():
    assert_reproduces(lgb.LGBMRanker(**SMALL).fit(X, classes(Y, 4), group=[30] * 10), ROWS)


@pytest.mark.parametrize(
    "levels", [("oak", "ash", "elm", "fir", "érable"), tuple(map(str, range(70)))]
)
def test_categories_match_by_name_and_by_code(levels):
    frame, y = mixed_frame(1000, levels=levels)
    frame = as_categories(frame)
    model = lgb.LGBMRegressor(**SMALL, min_data_per_group=2, cat_smooth=1).fit(frame, y)
    network = assert_reproduces(model, frame)
    assert network.codes.categorical.tolist() == [1, 2]
    reordered = frame.wood.cat.reorder_categories(frame.wood.cat.categories[::-1])
    assert_reproduces(model, frame.assign(wood=reordered))
    assert_reproduces(
        model, frame.assign(wood=frame.wood.cat.rename_categories({levels[0]: "new"}))
    )
    codes = np.array([0, 1, 2, 33, 69, 500, -1, -0.5, 1.7, 1.99999999999, np.nan])
    assert_reproduces(model.booster_, np.array([[0.3, a, b] for a in codes for b in codes]))


def test_ordered_categories_are_split_as_numbers():
    frame, y = mixed_frame()
    frame = as_categories(frame).assign(wood=lambda f: f.wood.cat.as_ordered())
    assert_reproduces(lgb.LGBMRegressor(**SMALL).fit(frame, y), frame)


def test_linear_leaves_are_refused():
    with pytest.raises(ValueError, match="linear_tree"):
        TreeNetwork.from_model(lgb.LGBMRegressor(**SMALL, linear_tree=True).fit(X, Y))
