"""Predicting straight from the arrays of a forest grown here, which has no category sets."""

import numpy as np
import torch
from scipy import sparse

from torchhdr.trees import walk_cpu
from torchhdr.trees.forest import Cascade, Forest

_LEAVES_PER_CHUNK = 2**21
_NO_SETS = (np.empty(0, np.int32), np.empty(0, bool))


def find_leaves(forest: Forest, x: np.ndarray) -> np.ndarray:
    """Give the node that each row reaches in each tree, as ``(n_rows, n_trees)``."""
    rows = torch.from_numpy(np.require(x, np.float64, ["C", "W"]))
    nodes = (forest.children, forest.feature, forest.threshold, forest.missing_right)
    depth, roots = len(forest.splits_at_depth), forest.roots.astype(np.int32)
    return walk_cpu.find_leaves(rows, depth, roots, *nodes, *_NO_SETS).numpy()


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


def split_rows(x: np.ndarray, n_trees: int) -> list[np.ndarray]:
    """Cut rows into chunks whose leaves take bounded memory."""
    step = max(1, _LEAVES_PER_CHUNK // n_trees)
    return np.split(x, range(step, len(x), step))


def forest_scores(forest: Forest, x: np.ndarray) -> np.ndarray:
    """Give the scores before the link, ``(n_rows, n_outputs)``."""
    n_groups = len(forest.base) // forest.value.shape[1]
    groups = [forest.tree_group == group for group in range(n_groups)]
    chunks = []
    for rows in split_rows(x, forest.n_trees):
        leaves = find_leaves(forest, rows)
        parts = [leaves] if n_groups == 1 else [leaves.compress(trees, 1) for trees in groups]
        chunks.append(np.hstack([add_leaves(forest.value, part) for part in parts]))
    return np.asarray(np.concatenate(chunks) + forest.base)


def predict(cascade: Cascade, x: np.ndarray) -> np.ndarray:
    """Give values ``(n_rows, n_targets)``, or probabilities ``(n_rows, n_classes)``."""
    scores = forest_scores(cascade.levels[0], x)
    for level in cascade.levels[1:]:
        scores = forest_scores(level, np.hstack([x, scores]))
    prediction = cascade.levels[-1].link(torch.from_numpy(scores)).numpy()
    return prediction if prediction.ndim == 2 else prediction[:, None]
