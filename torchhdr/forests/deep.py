"""The light Deep Forest of Arnould, Boyer and Scornet (2021), after Zhou and Feng (2019)."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn import ensemble
from torch import Tensor

from torchhdr.core.tasks import Task
from torchhdr.forests.cart import fit_and_read, standardize
from torchhdr.forests.predict import add_leaves, find_leaves, split_for_leaves
from torchhdr.trees.forest import Cascade, Forest

_REGRESSION_FEATURES = 0.6  # the share that a Breiman forest tries at each split
# Later levels read near-copies of the target, and would otherwise split on their noise.
_LATER_LEAF_ROWS = 5


class DeepForest(NamedTuple):
    """The cascade up to its best level, and the out-of-bag error of every level that was grown."""

    cascade: Cascade
    errors: list[float]  # squared: of probabilities, or of standardized targets


def grow_deep_forest(
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray | None = None,
    *,
    n_classes: int | None = None,
    n_trees: int = 100,
    max_levels: int = 3,
    depth: int | None = None,
    seed: int = 0,
) -> DeepForest:
    """Stack levels of one Breiman forest and one completely random forest, while they help.

    A level learns from the columns and from the out-of-bag outputs of the level before. The
    last level's two forests are mixed in the proportion of least out-of-bag error.
    Other arguments are as in :mod:`torchhdr.forests`.

    Args:
        y: ``(n_rows, n_targets)``, or one column of labels from 0.
        n_classes: None for regression.
        n_trees: In each forest.
        max_levels: Growing stops sooner, at the first level that does not help.
    """
    if n_classes is None:
        y, mean, deviation = standardize(y)
        truth = y
    else:
        truth = (y == np.arange(n_classes)).astype(np.float64)
        mean, deviation = np.zeros(n_classes), np.ones(n_classes)
    generator = np.random.default_rng(seed)
    levels: list[tuple[Forest, Forest]] = []
    inputs, errors, best_share = x, [], 0.0
    while len(levels) < max_levels:
        models = _make_models(n_classes is not None, len(levels), n_trees, depth, generator)
        grown = [_grow(model, inputs, y, truth, weight) for model in models]
        (breiman, first), (random, second) = grown
        share = _best_share(first, second, truth, weight)
        misses = np.square(share * first + (1 - share) * second - truth).sum(1)
        errors.append(float(np.average(misses, weights=weight)))
        if levels and errors[-1] >= errors[-2]:
            break
        best_share = share
        levels.append((breiman, random))
        inputs = np.hstack([x, first, second])

    *earlier, last = levels
    shares = zip(last, (best_share, 1 - best_share), strict=True)
    parts = [replace(f, value=f.value * (share * deviation)) for f, share in shares if share > 0]
    cascade = (*map(_side_by_side, earlier), replace(Forest.join(*parts), base=mean))
    return DeepForest(Cascade(cascade), errors)


def grow_cascade(
    x: Tensor,
    y: Tensor,
    weight: Tensor | None,
    *,
    task: Task,
    n_outputs: int,
    n_trees: int,
    depth: int,
    seed: int,
) -> Cascade:
    """Grow up to two levels of at most ``n_trees`` trees each, to initialize a ``DenseMLP``.

    ``task`` and ``n_outputs`` are the network's. The rest is as in :func:`grow_deep_forest`.
    """
    if n_trees < 2:
        raise ValueError(
            f"A level of a Deep Forest needs 2 trees, and {n_trees} of depth {depth} fit. "
            "Raise width or n_trees, or lower depth."
        )
    return grow_deep_forest(
        x.double().numpy(force=True),
        y.double().reshape(len(y), -1).numpy(force=True),
        None if weight is None else weight.double().numpy(force=True),
        n_classes=None if task == "regression" else max(2, n_outputs),
        n_trees=n_trees // 2,
        max_levels=2,
        depth=depth,
        seed=seed,
    ).cascade


def _make_models(
    classify: bool, level: int, n_trees: int, depth: int | None, generator: np.random.Generator
) -> list[Any]:
    classes = (
        (ensemble.RandomForestClassifier, ensemble.ExtraTreesClassifier)
        if classify
        else (ensemble.RandomForestRegressor, ensemble.ExtraTreesRegressor)
    )
    breiman: dict[str, Any] = {
        "max_features": "sqrt" if classify else _REGRESSION_FEATURES,
        "min_samples_leaf": _LATER_LEAF_ROWS if level else 1,
    }
    seeds = generator.integers(2**31, size=2).tolist()
    return [
        cls(n_trees, max_depth=depth, bootstrap=True, random_state=seed, **options)
        for cls, options, seed in zip(classes, (breiman, {"max_features": 1}), seeds, strict=True)
    ]


def _grow(
    model: Any, x: np.ndarray, y: np.ndarray, truth: np.ndarray, weight: np.ndarray | None
) -> tuple[Forest, np.ndarray]:
    """Give a forest, and each row's prediction by the trees that did not see it."""
    forest = fit_and_read(model, x, y, weight)
    if forest.value.shape[1] < truth.shape[1]:  # some class has no row
        value = np.zeros((len(forest.value), truth.shape[1]))
        value[:, model.classes_.astype(int)] = forest.value
        forest = replace(forest, value=value, base=np.zeros(truth.shape[1]))
    unseen = np.ones((len(x), forest.n_trees), bool)
    for tree, rows in enumerate(model.estimators_samples_):
        unseen[rows, tree] = False
    chunks = zip(
        split_for_leaves(x, forest.n_trees), split_for_leaves(unseen, forest.n_trees), strict=True
    )
    sums = np.vstack([add_leaves(forest.value, find_leaves(forest, a), b) for a, b in chunks])
    counts = unseen.sum(1, keepdims=True)
    means = sums * forest.n_trees / counts.clip(1)
    return forest, np.where(counts > 0, means, np.average(truth, 0, weight))


def _best_share(
    first: np.ndarray, second: np.ndarray, truth: np.ndarray, weight: np.ndarray | None
) -> float:
    """Give the share of ``first``, from 0 to 1, in the mixture of least squared error."""
    gap = first - second
    size = np.average(np.square(gap).sum(1), weights=weight)
    gain = np.average((gap * (truth - second)).sum(1), weights=weight)
    return float(np.clip(gain / size, 0, 1)) if size > 0 else 0.5


def _side_by_side(forests: tuple[Forest, Forest]) -> Forest:
    """Join two forests, keeping their outputs apart."""
    first, second = forests
    joined = first.join(replace(second, tree_group=second.tree_group + 1))
    return replace(joined, base=np.zeros(2 * len(first.base)))
