import numpy as np
import pytest
import torch
from sklearn import ensemble, tree
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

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

X, Y = numeric_table()
HOLES = numeric_table(missing=0.15)[0]
AVERAGED = [
    tree.DecisionTreeRegressor(),
    tree.DecisionTreeClassifier(class_weight="balanced"),
    tree.ExtraTreeRegressor(),
    ensemble.RandomForestRegressor(5),
    ensemble.RandomForestRegressor(5, max_leaf_nodes=20),
    ensemble.RandomForestClassifier(5, min_samples_leaf=3),
    ensemble.ExtraTreesRegressor(5),
    ensemble.ExtraTreesClassifier(5),
]
HISTOGRAM = [
    ensemble.HistGradientBoostingRegressor(max_iter=8),
    ensemble.HistGradientBoostingRegressor(max_iter=8, loss="poisson"),
    ensemble.HistGradientBoostingRegressor(max_iter=8, loss="gamma"),
    ensemble.HistGradientBoostingRegressor(max_iter=8, loss="quantile", quantile=0.8),
    ensemble.HistGradientBoostingRegressor(early_stopping=True, learning_rate=1),
    ensemble.HistGradientBoostingClassifier(max_iter=8),
]


def fit(model, x, n_classes=3):
    y = classes(Y, n_classes) if is_classifier(model) else np.exp(Y)
    return clone(model).set_params(random_state=0).fit(x, y)


@pytest.mark.parametrize("model", AVERAGED + HISTOGRAM, ids=str)
@pytest.mark.parametrize("x", [X, HOLES], ids=["complete", "holes"])
def test_ties_and_missing_values(model, x):
    assert_reproduces(fit(model, x), np.r_[hard_rows(X), HOLES])


@pytest.mark.parametrize(
    ("model", "n_classes"),
    [
        (ensemble.GradientBoostingRegressor(n_estimators=8), 0),
        (ensemble.GradientBoostingRegressor(n_estimators=8, loss="huber", init="zero"), 0),
        (ensemble.GradientBoostingRegressor(n_iter_no_change=2, learning_rate=1), 0),
        (ensemble.GradientBoostingClassifier(n_estimators=8), 2),
        (ensemble.GradientBoostingClassifier(n_estimators=8, loss="exponential"), 2),
        (ensemble.GradientBoostingClassifier(n_estimators=8), 3),
        (ensemble.HistGradientBoostingClassifier(max_iter=8), 2),
        (ensemble.RandomForestClassifier(5), 2),
    ],
    ids=str,
)
def test_links_and_raw_scores(model, n_classes):
    model, rows = fit(model, X, n_classes), hard_rows(X)
    network = assert_reproduces(model, rows)
    if hasattr(model, "decision_function"):
        raw = model.decision_function(rows).reshape(len(rows), -1)
        assert_equal_predictions(network(torch.from_numpy(rows)), raw)


def test_threshold_that_rounds_up_in_float32():
    low = np.nextafter(np.float32(1000), np.float32(2000))
    x = np.array([[low], [np.nextafter(low, np.float32(2000))]])
    model = tree.DecisionTreeRegressor().fit(x, [0.0, 1.0])
    assert np.float32(model.tree_.threshold[0]) == x[1, 0]
    assert_reproduces(model, np.r_[x, [[model.tree_.threshold[0]]]])


@pytest.mark.parametrize("model", [tree.DecisionTreeRegressor(), HISTOGRAM[0]], ids=str)
def test_infinite_threshold_separates_missing_from_observed(model):
    model = clone(model).fit(HOLES, np.isnan(HOLES[:, 0]) * 1.0)
    network = assert_reproduces(model, HOLES)
    assert network.trees.splits.threshold[0] == np.inf
    network.soften(HOLES, sharpness=1e9, leaf_sharpness=20)
    np.testing.assert_allclose(network.predict(HOLES), model.predict(HOLES), atol=1e-4)


def test_several_targets():
    assert_reproduces(ensemble.RandomForestRegressor(5).fit(X, np.c_[Y, -(Y**2)]), hard_rows(X))
    model = ensemble.RandomForestClassifier(5).fit(X, np.c_[classes(Y, 3), classes(-Y, 2)])
    three, two = model.predict_proba(X)
    expected = [three, np.c_[two, np.zeros(len(X))]]
    assert_equal_predictions(TreeNetwork.from_model(model).predict(X), expected)


def with_categories(model, columns):
    if "categorical_features" not in model.get_params():
        pytest.skip("needs a later scikit-learn")
    return clone(model).set_params(categorical_features=columns, random_state=0)


@pytest.mark.parametrize("model", [*AVERAGED, HISTOGRAM[0]], ids=str)
def test_categories_by_name(model):
    frame, y = mixed_frame()
    y = classes(y, 2) if is_classifier(model) else y
    model = with_categories(model, "from_dtype").fit(as_categories(frame), y)
    assert_reproduces(model, as_categories(frame))
    assert_reproduces(model, frame.replace({"oak": "teak", 70: 71}))


@pytest.mark.parametrize("model", [AVERAGED[3], AVERAGED[6], HISTOGRAM[0]], ids=str)
def test_categories_by_value(model):
    generator = np.random.default_rng(0)
    x = np.c_[X[:, 0], generator.choice([-3, 0.1, 7, 1000, np.nan], len(X))]
    model = with_categories(model, [1]).fit(x, Y + 4 * np.isin(x[:, 1], [0.1, 1000]))
    assert_reproduces(model, np.r_[x, x + np.array([0, 0.5]), x * [1, 0]])


def test_extra_trees_with_more_levels_than_a_bitset_holds():
    x = np.c_[np.arange(len(X)), X[:, 0]]
    model = with_categories(ensemble.ExtraTreesRegressor(3, max_depth=4), [0]).fit(x, Y)
    assert_reproduces(model, x)
    with pytest.raises(ValueError, match="Pass the whole forest"):
        TreeNetwork.from_model(model.estimators_[0])


def test_none_as_a_level_is_refused():
    x = np.array([["oak"], ["ash"], [None]] * 100, object)
    with pytest.raises(ValueError, match="took None for a level"):
        TreeNetwork.from_model(with_categories(HISTOGRAM[0], [0]).fit(x, Y))


def test_refusals_name_the_cause():
    with pytest.raises(ValueError, match="init=Ridge"):
        TreeNetwork.from_model(ensemble.GradientBoostingRegressor(init=Ridge()).fit(X, Y))
    with pytest.raises(ValueError, match="AdaBoostRegressor is not supported"):
        TreeNetwork.from_model(ensemble.AdaBoostRegressor().fit(X, Y))
    with pytest.raises(NotFittedError):
        TreeNetwork.from_model(ensemble.RandomForestRegressor())
    with pytest.raises(TypeError, match="got dict"):
        TreeNetwork.from_model({})


def test_model_that_predicts_otherwise_than_its_trees_is_refused():
    class Shifted(ensemble.RandomForestRegressor):
        def predict(self, X):
            return super().predict(X) + 1

    with pytest.raises(ValueError, match="Shifted cannot be reproduced"):
        TreeNetwork.from_model(Shifted(3).fit(X, Y))
