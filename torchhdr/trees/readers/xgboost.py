"""XGBoost models, read from their JSON form."""

import json
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xgboost
from scipy.special import expit

from torchhdr.trees.columns import SourceColumns
from torchhdr.trees.forest import CategorySets, Forest
from torchhdr.trees.link import SMALLEST_GAP, Link
from torchhdr.trees.readers.nodes import (
    Reading,
    UnsupportedModelError,
    float32_before,
    largest_rounding_to,
    number_nodes,
    range_rounding_to,
)

_OBJECTIVES = {
    "identity": "reg:squarederror reg:squaredlogerror reg:pseudohubererror reg:absoluteerror "
    "reg:quantileerror reg:normal binary:logitraw rank:pairwise rank:ndcg rank:map",
    "sigmoid": "binary:logistic reg:logistic",
    "softmax": "multi:softprob multi:softmax",
    "exp": "count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
    "expm1": "reg:squaredlog1perror",
    "step": "binary:hinge",
    "increasing": "reg:expectileerror",
}
_LINKS = {name: link for link, names in _OBJECTIVES.items() for name in names.split()}


def read(model: Any) -> Reading:
    """Read a Booster with all its trees, or a scikit-learn wrapper up to its best round."""
    if isinstance(model, xgboost.Booster):
        return _read_booster(model)
    if not isinstance(model, xgboost.XGBModel):
        raise TypeError(f"{type(model).__name__} is not an XGBoost model.")
    return _read_booster(
        model.get_booster(),
        stop_at_best=True,
        classifier=isinstance(model, xgboost.XGBClassifier),
        missing=np.nan if model.missing is None else model.missing,
    )


def read_file(path: Path) -> Reading:
    """Read a saved model as the class that saved it would."""
    content = path.read_bytes()
    # Anything else would reach parsers of retired formats, which can abort the process.
    if not content.lstrip().startswith(b"{"):
        raise UnsupportedModelError(f"{path} is not an XGBoost model in JSON or UBJSON.")
    try:
        booster = xgboost.Booster(model_file=bytearray(content.lstrip()))
    except xgboost.core.XGBoostError as error:
        raise UnsupportedModelError(f"{path} is damaged, or not an XGBoost model.") from error
    wrapper = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
    return _read_booster(booster, stop_at_best=bool(wrapper), classifier=wrapper == "classifier")


def _read_booster(
    booster: xgboost.Booster,
    *,
    stop_at_best: bool = False,
    classifier: bool = False,
    missing: float = np.nan,
) -> Reading:
    document = json.loads(booster.save_raw("json"))
    learner = document["learner"]
    boosting, objective = learner["gradient_booster"], learner["objective"]["name"]
    if boosting["name"] == "gblinear":
        raise UnsupportedModelError("booster='gblinear' is a linear model: it has no trees.")
    if objective not in _LINKS:
        raise UnsupportedModelError(f"The XGBoost objective {objective!r} is not supported.")
    model = boosting.get("gbtree", boosting)["model"]
    best = booster.attr("best_iteration") if stop_at_best else None
    n_rounds = booster.num_boosted_rounds() if best is None else int(best) + 1
    trees = model["trees"][: model["iteration_indptr"][n_rounds]]
    if not trees:
        raise UnsupportedModelError("The XGBoost model has no trees.")

    sizes = np.array([len(tree["left_children"]) for tree in trees])
    nodes = read_splits(trees)
    value = _leaf_values(trees, sizes)
    dart_weights = boosting.get("weight_drop") or model.get("weight_drop")
    if dart_weights:
        value = value * np.repeat(dart_weights[: len(trees)], sizes)[:, None]
    columns = _columns(learner, model, document["version"])
    link = _link(objective, document["version"], classifier)
    sentinel = np.full(columns.n_features, missing, np.float32)
    forest = Forest(
        columns=columns,
        **nodes,
        value=value,
        tree_group=np.array(model["tree_info"][: len(trees)]),
        base=_base_scores(learner["learner_model_param"], _LINKS[objective]),
        link=link,
        sets=_category_sets(trees, nodes["roots"]),
        missing_range=None if np.isnan(missing) else range_rounding_to(sentinel, sentinel),
    )

    def predict(x: np.ndarray) -> np.ndarray:
        gives_labels = objective == "multi:softmax"
        prediction = booster.inplace_predict(
            x,
            iteration_range=(0, n_rounds),
            predict_type="margin" if gives_labels else "value",
            missing=missing,
            validate_features=False,
        )
        if gives_labels:
            odds = np.exp(prediction - prediction.max(1, keepdims=True))
            return np.asarray(odds / odds.sum(1, keepdims=True))
        if objective == "binary:logitraw" and link.function == "sigmoid":
            prediction = expit(prediction)
        if classifier and prediction.ndim == 1:
            return np.stack([1 - prediction, prediction], 1)
        return np.asarray(prediction)

    return Reading(forest, predict)


def _link(objective: str, version: list[int], classifier: bool) -> Link:
    """Give the link of the installed XGBoost, whichever version trained the model."""
    if objective == "reg:quantileerror" and version >= [3, 4]:
        return Link("sorted")
    if objective == "binary:logitraw" and classifier and version >= [3, 5]:
        return Link("sigmoid", classifier=True)
    return Link(_LINKS[objective], classifier=classifier)


def read_splits(trees: list[dict[str, Any]]) -> dict[str, Any]:
    """Give the arrays of a :class:`Forest` that route rows at numeric splits."""
    sizes = np.array([len(tree["left_children"]) for tree in trees])
    left, right = (_gather(trees, f"{side}_children", np.int32) for side in ("left", "right"))
    condition = _gather(trees, "split_conditions", np.float32)
    return number_nodes(sizes, left, right, _gather(trees, "split_indices", np.int64)) | {
        # XGBoost goes left if float32(x) < condition.
        "threshold": largest_rounding_to(float32_before(condition)),
        "missing_right": ~_gather(trees, "default_left", bool),
    }


def _gather(trees: list[dict[str, Any]], key: str, dtype: type) -> np.ndarray:
    return np.fromiter(chain.from_iterable(tree[key] for tree in trees), dtype)


def _leaf_values(trees: list[dict[str, Any]], sizes: np.ndarray) -> np.ndarray:
    widths = {max(1, int(tree["tree_param"]["size_leaf_vector"])) for tree in trees}
    if len(widths) > 1:
        raise UnsupportedModelError("The XGBoost model mixes two values of multi_strategy.")
    width = widths.pop()
    if width == 1:
        return _gather(trees, "split_conditions", np.float32)[:, None]
    if "leaf_weights" not in trees[0]:  # before XGBoost 3.2, one vector for each node
        return _gather(trees, "base_weights", np.float32).reshape(-1, width)
    counts = np.array([len(tree["leaf_weights"]) // width for tree in trees])
    vectors = _gather(trees, "leaf_weights", np.float32).reshape(-1, width)
    left, right = (_gather(trees, f"{side}_children", np.int32) for side in ("left", "right"))
    leaf_row = np.where(left < 0, right, 0)
    return vectors[leaf_row + np.repeat(np.cumsum(counts) - counts, sizes)]


def _base_scores(parameters: dict[str, str], link: str) -> np.ndarray:
    n_outputs = max(int(parameters["num_class"]), int(parameters["num_target"]))
    stored = np.array(json.loads(parameters["base_score"]), np.float32).astype(np.float64)
    base = np.broadcast_to(stored, n_outputs).copy()
    if link == "sigmoid":
        # XGBoost takes this logit in float32, and keeps it finite for a constant label.
        probability = base.clip(1e-6, 1 - 1e-6).astype(np.float32)
        return -np.log(1 / probability - 1).astype(np.float64)
    if link == "increasing":
        gaps = (np.diff(base) - SMALLEST_GAP).clip(min=SMALLEST_GAP)
        return np.r_[base[0], gaps + np.log(-np.expm1(-gaps))]  # the inverse of softplus
    if link == "expm1":
        return np.log1p(base)
    return np.log(base) if link == "exp" else base


def _category_sets(trees: list[dict[str, Any]], roots: np.ndarray) -> CategorySets:
    counts = [len(tree["categories_nodes"]) for tree in trees]
    codes = _gather(trees, "categories", np.float32)
    return CategorySets(
        node=_gather(trees, "categories_nodes", np.int64) + np.repeat(roots, counts),
        unlisted_right=np.zeros(sum(counts), bool),
        size=_gather(trees, "categories_sizes", np.int64),
        listed=range_rounding_to(codes, float32_before(codes + 1)),
    )


def _columns(learner: dict[str, Any], model: dict[str, Any], version: list[int]) -> SourceColumns:
    n_features = int(learner["learner_model_param"]["num_feature"])
    positions = [str(position) for position in range(n_features)]
    names = learner["feature_names"] or positions
    levels, cut_levels = {}, {}
    for name, stored in zip(names, model.get("cats", {}).get("enc", []), strict=False):
        values = stored.get("utf8_bytes", stored.get("values"))  # the first since XGBoost 3.5
        if not values:
            continue
        if "offsets" not in stored:
            levels[name] = [str(value) for value in values]
            continue
        text = np.array(values).astype(np.uint8).tobytes()
        pieces = [text[i:j].decode(errors="replace") for i, j in pairwise(stored["offsets"])]
        if text.isascii() or (version >= [3, 4] and "\ufffd" not in "".join(pieces)):
            levels[name] = pieces
        if not text.isascii():
            # Before 3.4, XGBoost counts characters but stores that many bytes, and so loses the
            # end. A model does not say which version trained it.
            cut_levels[name] = (text.decode(errors="ignore"), len(pieces))
    kinds = zip(names, learner["feature_types"], strict=False)
    coded = [name for name, kind in kinds if kind == "c" and name not in levels | cut_levels]
    return SourceColumns(
        n_features,
        None if names == positions else names,
        levels,
        cut_levels=cut_levels,
        coded=coded,
    )
