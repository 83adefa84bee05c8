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
_BY_BITSET, _BY_HASH = 1, 2  # a tree's split_kind at a categorical split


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


def _columns(model: Any) -> SourceColumns:
    names = list(model.feature_names_in_) if hasattr(model, "feature_names_in_") else None
    text_levels = {
        names[position] if names else str(position): [level_name(level) for level in levels]
        for position, levels in _known_levels(model).items()
        if _is_text(levels)
    }
    return SourceColumns(model.n_features_in_, names, text_levels)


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
    nodes = {
        "columns": _columns(model),
        **number_nodes(sizes, gather("children_left"), gather("children_right"), gather("feature")),
        "threshold": largest_rounding_to(rounded),
        "missing_right": gather("missing_go_to_left") == 0,
        "value": weight * gather("value").reshape(len(threshold), -1),
    }
    if known := _known_levels(model):
        # Under max_leaf_nodes, a leaf keeps the kind of the split that it would have made.
        kind = gather("split_kind") * (gather("children_left") >= 0)
        set_nodes = np.flatnonzero(np.isin(kind, (_BY_BITSET, _BY_HASH)))
        bitsets = gather("_left_cat_bitset")[set_nodes]
        by_hash = (kind == _BY_HASH).any()  # a model's splitter makes only one kind
        goes_left = _hash(bitsets[:, 0], known) if by_hash else _unpack(bitsets)
        nodes["sets"] = _category_sets(model, nodes, set_nodes, goes_left)
    return nodes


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
    """Give the levels of each categorical column."""
    if getattr(model, "is_categorical_", None) is None:
        return {}
    if model._preprocessor is None:
        raise UnsupportedModelError("This tree's forest holds its levels. Pass the whole forest.")
    categories = model._preprocessor.transformers_[0][1].categories_
    if any(level is None for levels in categories for level in levels):
        raise UnsupportedModelError(
            "scikit-learn took None for a level, and here it means missing. "
            "Fit with NaN in its place, or with the dtype 'category'."
        )
    return {
        int(position): levels[levels == levels]  # NaN is listed, but is not a level
        for position, levels in zip(np.flatnonzero(model.is_categorical_), categories, strict=True)
    }


def _is_text(levels: np.ndarray) -> bool:
    return levels.dtype.kind not in "biuf"


def _unpack(bitsets: np.ndarray) -> np.ndarray:
    return np.unpackbits(bitsets.astype("<u4").view(np.uint8), axis=1, bitorder="little")


def _hash(seeds: np.ndarray, known: dict[int, np.ndarray]) -> np.ndarray:
    """Route every code as an extra tree does, by the last bit of Wellons's lowbias32 hash."""
    mixed = seeds[:, None] ^ np.arange(max(map(len, known.values())), dtype=np.uint32)
    for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B):
        mixed = (mixed ^ mixed >> shift) * np.uint32(factor)
    return np.asarray((mixed ^ mixed >> 16) & 1)


def _category_sets(
    model: Any, nodes: dict[str, Any], set_nodes: np.ndarray, goes_left: np.ndarray
) -> CategorySets:
    """List the levels that part from missing values; ``goes_left`` is ``(n_sets, n_codes)``."""
    # Numeric levels are matched by value and text levels by code. Unseen ones count as missing.
    inputs = np.full((model.n_features_in_, goes_left.shape[1]), np.nan)
    for position, levels in _known_levels(model).items():
        inputs[position, : len(levels)] = np.arange(len(levels)) if _is_text(levels) else levels
    feature, missing_right = nodes["feature"][set_nodes], nodes["missing_right"][set_nodes]
    listed = (goes_left == missing_right[:, None]) & ~np.isnan(inputs)[feature]
    owner, code = listed.nonzero()
    values = inputs[feature[owner], code]
    return CategorySets(set_nodes, missing_right, listed.sum(1), np.stack([values, values], 1))


def _read_histogram(model: Any) -> Forest:
    predictors = [predictor for round_ in model._predictors for predictor in round_]
    table = np.concatenate([predictor.nodes for predictor in predictors])
    sizes = np.array([len(predictor.nodes) for predictor in predictors])
    known = _known_levels(model)
    # The model moves its categorical columns to the front.
    order = np.array([*known, *(i for i in range(model.n_features_in_) if i not in known)])
    left = np.where(table["is_leaf"], -1, table["left"].astype(np.int64))
    nodes = number_nodes(sizes, left, table["right"], order[table["feature_idx"]])
    nodes["missing_right"] = table["missing_go_to_left"] == 0

    set_nodes = np.flatnonzero(table["is_categorical"])
    bitsets = np.concatenate([predictor.raw_left_cat_bitsets for predictor in predictors])
    counts = np.array([len(predictor.raw_left_cat_bitsets) for predictor in predictors])
    rows = (table["bitset_idx"] + np.repeat(np.cumsum(counts) - counts, sizes))[set_nodes]
    n_outputs = model.n_trees_per_iteration_
    return Forest(
        columns=_columns(model),
        **nodes,
        threshold=table["num_threshold"].copy(),
        value=table["value"][:, None].copy(),
        tree_group=np.arange(len(predictors)) % n_outputs,
        base=model._baseline_prediction.ravel(),
        link=_link(model, n_outputs),
        sets=_category_sets(model, nodes, set_nodes, _unpack(bitsets[rows])),
    )


def _decode(x: np.ndarray, model: Any) -> np.ndarray:
    """Put level names in the place of codes, as a model fitted on text expects."""
    rows = x.astype(object)
    for position, levels in _known_levels(model).items():
        if _is_text(levels):
            by_code = dict(enumerate(levels))
            rows[:, position] = [by_code.get(code, np.nan) for code in x[:, position]]
    return rows
