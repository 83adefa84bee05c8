"""Mondrian forests with a lifetime (Mourtada, Gaïffas and Scornet, 2020)."""

from dataclasses import replace

import numpy as np

from torchhdr.forests.partition import grow_partitions, mean_targets
from torchhdr.forests.partition_cpu import MONDRIAN
from torchhdr.forests.predict import add_leaves, find_leaves
from torchhdr.trees.forest import Forest

_N_JUDGED_ROWS = 2000
_N_CANDIDATES = 24
_N_BIRTHS = 100_000  # those of the first trees show the range of lifetimes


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
    process, and no leaf is empty. Other arguments are as in :mod:`torchhdr.forests`.

    Args:
        y: ``(n_rows, n_outputs)``: targets, or indicators of classes.
        lifetime: When cutting stops. If None, that of least leave-one-out squared error.

    Returns:
        The forest, and its lifetime.
    """
    trees = grow_partitions(
        x,
        y,
        weight,
        rule=MONDRIAN,
        limit=np.inf if lifetime is None else lifetime,
        value=lambda sums, birth: np.column_stack([sums, birth]),
        n_trees=n_trees,
        seed=seed,
    )
    if lifetime is None:
        rows = np.random.default_rng(seed).permutation(len(x))[:_N_JUDGED_ROWS]
        own_weight = np.ones(len(rows)) if weight is None else weight[rows]
        lifetime = _best_lifetime(trees, x[rows], y[rows], own_weight)
        trees = _keep_nodes(trees, trees.value[:, -1] <= lifetime)
    value = mean_targets(trees.value[:, :-1]) / n_trees
    return replace(trees, value=value, base=np.zeros(y.shape[1])), lifetime


def _best_lifetime(trees: Forest, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> float:
    """Try lifetimes from the longest down, moving each row up its trees as cuts are undone.

    The trees' values are their nodes' sums, then their births.
    """
    total, birth, own = trees.value[:, -2], trees.value[:, -1], weight[:, None]
    if not birth.any():
        return np.inf
    nodes, parent = find_leaves(trees, x), np.arange(len(birth), dtype=np.int32)
    inner = np.flatnonzero(trees.children[:, 0] != parent)
    parent[trees.children[inner]] = inner[:, None]
    # Without the row, the cut that left it alone would not have been drawn.
    nodes = np.where(total[nodes] <= own, parent[nodes], nodes)
    first, last = np.quantile(birth[birth > 0][:_N_BIRTHS], [0.0, 0.99])
    errors = {}
    for lifetime in (np.inf, *np.geomspace(last, first, _N_CANDIDATES)):
        late = np.flatnonzero(birth[nodes] > lifetime)
        while len(late):
            nodes.flat[late] = above = parent[nodes.flat[late]]
            late = late[birth[above] > lifetime]
        share = 1 / (trees.n_trees * np.maximum(total[nodes] - own, 1e-12 * own))
        sums = add_leaves(trees.value, nodes, share)[:, :-2]
        means = sums - own * y * share.sum(1, keepdims=True)
        errors[float(lifetime)] = weight @ np.square(means - y).sum(1)
    return min(errors, key=errors.__getitem__)


def _keep_nodes(trees: Forest, kept: np.ndarray) -> Forest:
    """Drop the other nodes; one that loses its children becomes a leaf."""
    number, nodes = np.cumsum(kept, dtype=np.int32) - 1, np.flatnonzero(kept)
    names = ("children", "feature", "threshold", "missing_right", "value")
    arrays = {name: getattr(trees, name).take(nodes, 0) for name in names}
    below = arrays.pop("children")
    children = np.where(kept[below], number[below], number[nodes, None])
    return replace(trees, roots=number[trees.roots].astype(np.int64), children=children, **arrays)
