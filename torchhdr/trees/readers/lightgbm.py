"""LightGBM models, read from their text form, which is far quicker than ``dump_model``."""

from typing import Any

import numpy as np

from torchhdr.core.schema import level_name
from torchhdr.trees.columns import SourceColumns
from torchhdr.trees.forest import CategorySets, Forest
from torchhdr.trees.link import Link
from torchhdr.trees.readers.nodes import Reading, UnsupportedModelError, number_nodes

_OBJECTIVES = {
    "identity": "regression regression_l1 huber fair quantile mape lambdarank rank_xendcg custom",
    "sigmoid": "binary multiclassova cross_entropy",
    "softmax": "multiclass",
    "exp": "poisson gamma tweedie",
    "softplus": "cross_entropy_lambda",
}
_LINKS = {name: link for link, names in _OBJECTIVES.items() for name in names.split()}

# LightGBM reads any value this small as 0.
_ZERO = float(np.float32(1e-35))
# The fields of a split's decision_type.
_CATEGORICAL_BIT, _DEFAULT_LEFT_BIT, _MISSING_SHIFT = 1, 2, 2
_MISSING_NONE, _MISSING_ZERO = 0, 1


def read(model: Any) -> Reading:
    """Read a Booster or a scikit-learn wrapper, up to its best round."""
    import lightgbm

    booster = model.booster_ if isinstance(model, lightgbm.LGBMModel) else model
    if not isinstance(booster, lightgbm.Booster):
        raise TypeError(f"{type(model).__name__} is not a LightGBM model.")
    text = booster.model_to_string().partition("\nend of trees")[0]
    header, *trees = map(_fields, text.split("\nTree="))
    if not trees:
        raise UnsupportedModelError("The LightGBM model has no trees.")
    if any(tree.get("is_linear") == "1" for tree in trees):
        raise UnsupportedModelError("linear_tree=True is not supported: leaves must be constants.")

    # Each tree's splits come first among its nodes, then its leaves.
    n_leaves = np.array([int(tree["num_leaves"]) for tree in trees])
    sizes = 2 * n_leaves - 1
    is_split = np.repeat(np.tile([True, False], len(trees)), np.c_[n_leaves - 1, n_leaves].ravel())

    def per_node(key: str, dtype: type, where: np.ndarray = is_split) -> np.ndarray:
        values: np.ndarray = np.zeros(len(where), dtype)
        values[where] = np.array(" ".join(tree[key] for tree in trees).split(), dtype)
        return values

    def child(key: str) -> np.ndarray:
        index = per_node(key, int)  # a leaf is written as its complement
        index = np.where(index < 0, ~index + np.repeat(n_leaves - 1, sizes), index)
        return np.where(is_split, index, -1)

    feature = per_node("split_feature", int)
    nodes = number_nodes(sizes, child("left_child"), child("right_child"), feature)
    threshold, decision = per_node("threshold", float), per_node("decision_type", int)
    categorical = (decision & _CATEGORICAL_BIT) > 0
    missing_type = decision >> _MISSING_SHIFT
    missing_right = np.where(
        missing_type == _MISSING_NONE, threshold < 0, (decision & _DEFAULT_LEFT_BIT) == 0
    )
    numeric = is_split & ~categorical
    columns = _columns(header, booster.pandas_categorical or [])
    n_outputs = int(header["num_tree_per_iteration"])
    classifier = isinstance(model, lightgbm.LGBMClassifier) and "objective" in header
    forest = Forest(
        columns=columns,
        **nodes,
        threshold=_around_zero(threshold),
        missing_right=missing_right | categorical,
        value=per_node("leaf_value", float, ~is_split)[:, None],
        tree_group=np.arange(len(trees)) % n_outputs,
        base=np.zeros(n_outputs),
        link=_link(header, len(trees) // n_outputs, classifier),
        sets=_category_sets(trees, nodes["roots"], categorical, threshold),
        missing_range=_zero_ranges(columns, feature[numeric], missing_type[numeric]),
    )

    def predict(x: np.ndarray) -> np.ndarray:
        prediction = np.asarray(booster.predict(x))
        if classifier and prediction.ndim == 1:
            return np.stack([1 - prediction, prediction], 1)
        return prediction

    return Reading(forest, predict)


def _fields(block: str) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition("=") for line in block.split("\n"))}


def _around_zero(threshold: np.ndarray) -> np.ndarray:
    """Move thresholds out of the band that is read as 0, keeping 0 on its side."""
    outside = np.where(threshold < 0, np.nextafter(-_ZERO, -np.inf), _ZERO)
    return np.where(np.abs(threshold) <= _ZERO, outside, threshold)


def _zero_ranges(
    columns: SourceColumns, feature: np.ndarray, missing_type: np.ndarray
) -> np.ndarray | None:
    zero_is_missing = missing_type == _MISSING_ZERO
    if not zero_is_missing.any():
        return None
    affected = np.unique(feature[zero_is_missing])
    if np.isin(feature[~zero_is_missing], affected).any():
        raise UnsupportedModelError("The trees were trained with two values of zero_as_missing.")
    ranges = np.full((columns.n_features, 2), np.nan)
    ranges[affected] = -_ZERO, _ZERO
    return ranges


def _link(header: dict[str, str], n_rounds: int, classifier: bool) -> Link:
    objective, *options = header.get("objective", "custom").split()
    if objective not in _LINKS:
        raise UnsupportedModelError(f"The LightGBM objective {objective!r} is not supported.")
    settings = dict(option.partition(":")[::2] for option in options)
    scale = float(settings.get("sigmoid", 1)) / (n_rounds if "average_output" in header else 1)
    return Link("signed_square" if "sqrt" in settings else _LINKS[objective], scale, classifier)


def _category_sets(
    trees: list[dict[str, str]], roots: np.ndarray, categorical: np.ndarray, threshold: np.ndarray
) -> CategorySets:
    nodes = np.flatnonzero(categorical)
    if not len(nodes):
        return CategorySets()
    bitsets = [
        np.split(
            np.array(tree.get("cat_threshold", "").split(), "<u4"),
            np.array(tree.get("cat_boundaries", "").split(), int)[1:],
        )
        for tree in trees
    ]
    owners = np.searchsorted(roots, nodes, side="right") - 1
    members = [
        np.flatnonzero(np.unpackbits(bitsets[tree][index].view(np.uint8), bitorder="little"))
        for tree, index in zip(owners, threshold[nodes].astype(int), strict=True)
    ]
    codes = np.concatenate(members).astype(np.float64)
    # Truncation is towards zero, so code 0 starts just above -1.
    low = np.where(codes == 0, np.nextafter(-1.0, 0), codes)
    return CategorySets(
        node=nodes,
        unlisted_right=np.ones(len(nodes), bool),
        size=np.array([len(codes) for codes in members]),
        listed=np.stack([low, np.nextafter(codes + 1, 0)], 1),
    )


def _columns(header: dict[str, str], categories: list[list[Any]]) -> SourceColumns:
    names = header["feature_names"].split(" ")
    unnamed = all(name in (f"Column_{i}", str(i)) for i, name in enumerate(names))
    levels = [[level_name(level) for level in column] for column in categories]
    return SourceColumns(len(names), None if unnamed else names, unplaced_levels=levels)
