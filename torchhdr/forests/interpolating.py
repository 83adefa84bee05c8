"""The forests that Arnould, Boyer and Scornet (2022) follow into the interpolating regime."""

from dataclasses import replace
from functools import partial
from typing import Literal, get_args

import numpy as np
from sklearn.ensemble import RandomForestRegressor

from torchhdr.core.checks import check_choice
from torchhdr.forests.cart import fit_and_read, standardize
from torchhdr.forests.partition import grow_partitions, mean_targets
from torchhdr.forests.partition_cpu import CENTRED, MEDIAN
from torchhdr.trees.forest import Forest
from torchhdr.trees.link import Link

Kind = Literal["centred", "void_free", "kerf", "median", "breiman"]
KINDS: tuple[Kind, ...] = get_args(Kind)

MAX_CENTRED_DEPTH = 64
# The weight of the mean target in a ratio: it counts only where every tree's cell is empty.
_TRACE = 1e-20


def grow_interpolating_forest(
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray | None = None,
    *,
    kind: Kind = "median",
    depth: int | None = None,
    n_trees: int = 100,
    seed: int = 0,
) -> Forest:
    """Grow a regression forest on all the rows, with no bootstrap.

    Where the paper's forests predict 0 for want of rows, these predict the mean target.
    Other arguments are as in :mod:`torchhdr.forests`.

    Args:
        x: ``(n_rows, n_features)``. Centred trees halve the box that holds the rows.
        kind: "centred" averages all centred trees, "void_free" those whose cell holds a row,
            and "kerf" pools the rows of those cells. "median" cuts a random feature at its
            median, and "breiman" takes the best cut among a third of the features.
        depth: If None, ``floor(log2(n_rows))`` for centred trees; the others grow in full.
    """
    check_choice("kind", kind, KINDS)
    if kind == "breiman":
        scores, mean, deviation = standardize(y)
        model = RandomForestRegressor(
            n_trees, max_depth=depth, max_features=1 / 3, bootstrap=False, random_state=seed
        )
        forest = fit_and_read(model, x, scores, weight)
        return replace(forest, value=forest.value * deviation, base=mean)

    rule, limit = MEDIAN, depth or np.inf
    if kind != "median":
        rule, limit = CENTRED, depth or len(x).bit_length() - 1
        if limit > MAX_CENTRED_DEPTH:
            raise ValueError(f"Centred trees go to depth {MAX_CENTRED_DEPTH}; got {depth}.")
    mean = np.average(y, 0, weight)
    weight = None if weight is None else weight / weight.mean()
    grow = partial(grow_partitions, rule=rule, limit=limit, n_trees=n_trees, seed=seed)
    if kind in ("median", "centred"):
        forest = grow(x, y - mean, weight, value=lambda sums, _: mean_targets(sums) / n_trees)
        return replace(forest, base=mean)

    def numerator_and_denominator(sums: np.ndarray, _: np.ndarray) -> np.ndarray:
        return sums if kind == "kerf" else np.hstack([mean_targets(sums), sums[:, -1:] > 0])

    forest = grow(x, y, weight, value=numerator_and_denominator)
    return replace(forest, base=_TRACE * np.append(mean, 1.0), link=Link("ratio"))
