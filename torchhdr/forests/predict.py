"""Predicting straight from the arrays of a forest grown here, which has no category sets."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from scipy import sparse

from torchhdr.trees import walk_cpu
from torchhdr.trees.forest import Cascade, Forest

_LEAVES_PER_CHUNK = 2**21
_NO_SETS = (np.empty(0, np.int32), np.empty(0, bool))
_SMALL_TREE = 2**7  # in nodes
# From this many nodes in a tree, and as many rows, a walk waits mostly for memory.
_LARGE = 2**14
_TOP_LEVELS = 10  # these stay in the cache
_NARROW = 64  # in columns: wider rows cost more to reorder than that saves


def find_leaves(forest: Forest, x: np.ndarray) -> np.ndarray:
    """Give the node that each row of ``x`` reaches in each tree, as ``(n_rows, n_trees)``."""
    n_nodes = len(forest.feature)
    # A deep walk ends by itself, which is cheaper than measuring its trees.
    is_small = n_nodes < _SMALL_TREE * forest.n_trees
    return _walk(forest, forest.roots, x, len(forest.splits_at_depth) if is_small else n_nodes)


def _walk(forest: Forest, roots: np.ndarray, x: np.ndarray, depth: int) -> np.ndarray:
    rows = torch.from_numpy(np.require(x, np.float64, ["C", "W"]))
    nodes = (forest.children, forest.feature, forest.threshold, forest.missing_right)
    return walk_cpu.find_leaves(rows, depth, roots.astype(np.int32), *nodes, *_NO_SETS).numpy()


def add_leaves(
    value: np.ndarray, leaves: np.ndarray, weight: np.ndarray | None = None
) -> np.ndarray:
    """Give ``(value[leaves] * weight[..., None]).sum(1)``, without that large array."""
    n_rows, n_trees = leaves.shape
    cells = np.ones(leaves.size) if weight is None else weight.ravel().astype(np.float64)
    starts = n_trees * np.arange(n_rows + 1, dtype=leaves.dtype)
    return np.asarray(
        sparse.csr_array((cells, leaves.ravel(), starts), (n_rows, len(value))) @ value
    )


def split_for_leaves(x: np.ndarray, n_trees: int) -> list[np.ndarray]:
    """Cut rows into chunks whose leaves take bounded memory."""
    step = max(1, _LEAVES_PER_CHUNK // n_trees)
    return np.split(x, range(step, len(x), step))


def forest_scores(forest: Forest, x: np.ndarray) -> np.ndarray:
    """Give the scores of the rows ``x`` before the link, ``(n_rows, n_outputs)``."""
    n_groups = len(forest.base) // forest.value.shape[1]
    if min(len(x), len(forest.feature) // forest.n_trees) >= _LARGE and x.shape[1] <= _NARROW:
        scores = np.zeros((n_groups, len(x), forest.value.shape[1]))
        x = np.require(x, np.float64, ["C", "W"])
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            trees = pool.map(partial(_values_of_large_tree, forest, x), forest.roots[:, None])
            for group, values in zip(forest.tree_group, trees, strict=True):
                scores[group] += values
        return np.asarray(np.hstack(tuple(scores)) + forest.base)
    groups = [forest.tree_group == group for group in range(n_groups)]
    chunks = []
    for rows in split_for_leaves(x, forest.n_trees):
        leaves = find_leaves(forest, rows)
        parts = [leaves] if n_groups == 1 else [leaves.compress(trees, 1) for trees in groups]
        chunks.append(np.hstack([add_leaves(forest.value, part) for part in parts]))
    return np.asarray(np.concatenate(chunks) + forest.base)


def _values_of_large_tree(forest: Forest, x: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Walk the rows that share a subtree together, so that it is read from memory once."""
    top = _walk(forest, root, x, _TOP_LEVELS)[:, 0]
    # A subtree's nodes lie together. Narrow integers are sorted by radix, in linear time.
    order = (forest.children[top, 0] >> 10).astype(np.uint16).argsort(kind="stable")
    values = np.empty((len(x), forest.value.shape[1]))
    for rows in np.array_split(order, 4 * len(x) // _LARGE):
        leaves = _walk(forest, root, x.take(rows, 0), len(forest.feature))[:, 0]
        values[rows] = forest.value.take(leaves, 0)
    return values


def predict(cascade: Cascade, x: np.ndarray) -> np.ndarray:
    """Give values ``(n_rows, n_targets)``, or probabilities ``(n_rows, n_classes)``."""
    scores = forest_scores(cascade.levels[0], x)
    for level in cascade.levels[1:]:
        scores = forest_scores(level, np.hstack([x, scores]))
    prediction = cascade.levels[-1].link(torch.from_numpy(scores)).numpy()
    return prediction if prediction.ndim == 2 else prediction[:, None]
