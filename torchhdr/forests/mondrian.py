"""Mondrian forests with a lifetime (Mourtada, Gaïffas and Scornet, 2020)."""

import numpy as np

from torchhdr.forests.partition import Partitions
from torchhdr.forests.partition_cpu import MONDRIAN
from torchhdr.forests.predict import add_leaves, find_leaves
from torchhdr.trees.forest import Forest

_N_JUDGED_ROWS = 2000
_N_CANDIDATES = 24


def grow_mondrian_forest(
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray | None = None,
    *,
    lifetime: float | None = None,
    n_trees: int = 100,
    seed: int = 0,
) -> tuple[Forest, float]:
    """Average the leaf means of Mondrian trees, with each column's range as its unit of length.

    Only cuts that separate rows are drawn. The rows are then partitioned as by the whole
    process, and no leaf is empty.

    Args:
        x: ``(n_rows, n_features)``.
        y: ``(n_rows, n_outputs)``: targets, or indicators of classes.
        weight: ``(n_rows,)``, for the means.
        lifetime: When cutting stops. If None, that of least leave-one-out squared error.

    Returns:
        The forest, and its lifetime.
    """
    limit = np.inf if lifetime is None else lifetime
    trees = Partitions.grow(x, y, weight, rule=MONDRIAN, limit=limit, n_trees=n_trees, seed=seed)
    if lifetime is None:
        rows = np.random.default_rng(seed).permutation(len(x))[:_N_JUDGED_ROWS]
        own_weight = np.ones(len(rows)) if weight is None else weight[rows]
        lifetime = _best_lifetime(trees, x[rows], y[rows], own_weight)
        trees = trees.born_by(lifetime)
    return trees.to_forest(trees.means() / n_trees), lifetime


def _best_lifetime(trees: Partitions, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> float:
    """Try lifetimes from the longest down, moving each row up its trees as cuts are undone."""
    if not trees.birth.any():
        return np.inf
    nodes = find_leaves(trees.to_forest(trees.sums), x)
    total, own = np.ascontiguousarray(trees.sums[:, -1]), weight[:, None]
    # Without the row, the cut that left it alone would not have been drawn.
    alone = (total[nodes] <= own) & (trees.parent[nodes] >= 0)
    nodes[alone] = trees.parent[nodes[alone]]
    first, last = np.quantile(trees.birth[trees.birth > 0][:100_000], [0.0, 0.99])
    errors = {}
    for lifetime in (np.inf, *np.geomspace(last, first, _N_CANDIDATES)):
        while (late := trees.birth[nodes] > lifetime).any():
            nodes[late] = trees.parent[nodes[late]]
        share = 1 / (trees.n_trees * np.maximum(total[nodes] - own, 1e-12 * own))
        means = add_leaves(trees.sums, nodes, share)[:, :-1] - own * y * share.sum(1, keepdims=True)
        errors[float(lifetime)] = weight @ np.square(means - y).sum(1)
    return min(errors, key=errors.__getitem__)
