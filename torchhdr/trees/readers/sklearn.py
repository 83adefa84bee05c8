"""scikit-learn's trees, forests and gradient boosting."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.tree import BaseDecisionTree
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from torchhdr.core.schema import level_name
from torchhdr.trees.columns import SourceColumns
from torchhdr.trees.forest import CategorySets, Forest
from torchhdr.trees.link import Link
from torchhdr.trees.readers.nodes import (
    Reading,
    UnsupportedModelError,
    float32_before,
    largest_rounding_to,
    number_nodes,
)

_AVERAGED = (
    BaseDecisionTree,
    ensemble.RandomForestRegressor,
    ensemble.RandomForestClassifier,
    ensemble.ExtraTreesRegressor,
    ensemble.ExtraTreesClassifier,
)
_BOOSTED = (ensemble.GradientBoostingRegressor, ensemble.GradientBoostingClassifier)
_HISTOGRAM = (ensemble.HistGradientBoostingRegressor, ensemble.HistGradientBoostingClassifier)


def read(model: Any) -> Reading:
    """Read a fitted tree, forest or boosted ensemble."""
    if not isinstance(model, _AVERAGED + _BOOSTED + _HISTOGRAM):
        raise UnsupportedModelError(
            f"{type(model).__name__} is not supported. From scikit-learn, pass a decision tree, "
            "RandomForest, ExtraTrees, GradientBoosting or HistGradientBoosting."
        )
    check_is_fitted(model)
    if isinstance(model, _HISTOGRAM):
        forest = _read_histogram(model)
    else:
        forest = _read_boosted(model) if isinstance(model, _BOOSTED) else _read_averaged(model)

    # For the few rows of a check, starting threads would take longer than converting.
    serial = copy.copy(model)
    serial.n_jobs, serial.verbose = None, 0

    def predict(x: np.ndarray) -> Any:
        rows = _decode(x, model) if forest.columns.levels else x
        if not is_classifier(model):
            return serial.predict(rows)
        probabilities = serial.predict_proba(rows)
        if not isinstance(probabilities, list):
            return probabilities
        width = max(model.n_classes_)
        return [np.pad(p, [(0, 0), (0, width - p.shape[1])]) for p in probabilities]

    return Reading(forest, predict, takes_nan=get_tags(model).input_tags.allow_nan)


def _names(model: Any) -> list[str] | None:
    return list(model.feature_names_in_) if hasattr(model, "feature_names_in_") else None


def _link(model: Any, n_outputs: int) -> Link:
    """Give the link of either kind of gradient boosting."""
    if not is_classifier(model):
        return Link("exp" if model.loss in ("poisson", "gamma") else "identity")
    if n_outputs > 1:
        return Link("softmax")
    return Link("sigmoid", scale=2.0 if model.loss == "exponential" else 1.0, classifier=True)


def _cart_nodes(model: Any, estimators: Sequence[Any], weight: float) -> dict[str, Any]:
    trees = [estimator.tree_ for estimator in estimators]

    def gather(name: str) -> np.ndarray:
        return np.concatenate([getattr(tree, name) for tree in trees])

    sizes = np.array([tree.node_count for tree in trees])
    # The test is float32(x) <= threshold, with a float64 threshold.
    threshold = gather("threshold")
    rounded = threshold.astype(np.float32)
    rounded = np.where(rounded > threshold, float32_before(rounded), rounded)
    return {
        "columns": SourceColumns(model.n_features_in_, _names(model)),
        **number_nodes(sizes, gather("children_left"), gather("children_right"), gather("feature")),
        "threshold": largest_rounding_to(rounded),
        "missing_right": gather("missing_go_to_left") == 0,
        "value": weight * gather("value").reshape(len(threshold), -1),
    }


def _read_averaged(model: Any) -> Forest:
    estimators = getattr(model, "estimators_", [model])
    nodes = _cart_nodes(model, estimators, 1 / len(estimators))
    return Forest(
        **nodes,
        tree_group=np.zeros(len(estimators), int),
        base=np.zeros(nodes["value"].shape[1]),
        link=Link(n_label_columns=model.n_outputs_ if is_classifier(model) else 1),
    )


def _read_boosted(model: Any) -> Forest:
    start = model.init_
    constant = start == "zero" or isinstance(start, DummyRegressor | DummyClassifier)
    if not constant or getattr(start, "strategy", None) == "stratified":
        raise UnsupportedModelError(f"init={start!r} is not supported: it must be a constant.")
    n_rounds, n_outputs = model.estimators_.shape
    return Forest(
        **_cart_nodes(model, model.estimators_.ravel(), model.learning_rate),
        tree_group=np.tile(np.arange(n_outputs), n_rounds),
        base=model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0],
        link=_link(model, n_outputs),
    )


def _known_levels(model: Any) -> dict[int, np.ndarray]:
    """Give the levels of each categorical column of a HistGradientBoosting model."""
    if model.is_categorical_ is None:
        return {}
    categories = model._preprocessor.named_transformers_["encoder"].categories_
    return {
        int(position): levels[levels == levels]  # NaN is listed, but is not a level
        for position, levels in zip(np.flatnonzero(model.is_categorical_), categories, strict=True)
    }


def _is_text(levels: np.ndarray) -> bool:
    return levels.dtype.kind not in "biuf"


def _read_histogram(model: Any) -> Forest:
    predictors = [predictor for round_ in model._predictors for predictor in round_]
    table = np.concatenate([predictor.nodes for predictor in predictors])
    sizes = np.array([len(predictor.nodes) for predictor in predictors])
    known = _known_levels(model)
    # The model moves its categorical columns to the front.
    order = np.array([*known, *(i for i in range(model.n_features_in_) if i not in known)])
    left = np.where(table["is_leaf"], -1, table["left"].astype(np.int64))
    nodes = number_nodes(sizes, left, table["right"], order[table["feature_idx"]])
    missing_right = table["missing_go_to_left"] == 0

    set_nodes = np.flatnonzero(table["is_categorical"])
    bitsets = np.concatenate([predictor.raw_left_cat_bitsets for predictor in predictors])
    counts = np.array([len(predictor.raw_left_cat_bitsets) for predictor in predictors])
    rows = (table["bitset_idx"] + np.repeat(np.cumsum(counts) - counts, sizes))[set_nodes]
    goes_left = np.unpackbits(bitsets[rows].astype("<u4").view(np.uint8), axis=1, bitorder="little")
    # Numeric levels are matched by value and text levels by code. Unseen ones count as missing.
    inputs = np.full((model.n_features_in_, goes_left.shape[1]), np.nan)
    for position, levels in known.items():
        inputs[position, : len(levels)] = np.arange(len(levels)) if _is_text(levels) else levels
    candidates = inputs[nodes["feature"][set_nodes]]
    listed = (goes_left == missing_right[set_nodes, None]) & ~np.isnan(candidates)

    names = _names(model)
    text_levels = {
        names[position] if names else str(position): [level_name(level) for level in levels]
        for position, levels in known.items()
        if _is_text(levels)
    }
    n_outputs = model.n_trees_per_iteration_
    return Forest(
        columns=SourceColumns(model.n_features_in_, names, text_levels),
        **nodes,
        threshold=table["num_threshold"].copy(),
        missing_right=missing_right,
        value=table["value"][:, None].copy(),
        tree_group=np.arange(len(predictors)) % n_outputs,
        base=model._baseline_prediction.ravel(),
        link=_link(model, n_outputs),
        sets=CategorySets(
            set_nodes,
            missing_right[set_nodes],
            listed.sum(1),
            candidates[listed, None].repeat(2, 1),
        ),
    )


def _decode(x: np.ndarray, model: Any) -> np.ndarray:
    """Put level names in the place of codes, as a model fitted on text expects."""
    rows = x.astype(object)
    for position, levels in _known_levels(model).items():
        if _is_text(levels):
            by_code = dict(enumerate(levels))
            rows[:, position] = [by_code.get(code, np.nan) for code in x[:, position]]
    return rows
