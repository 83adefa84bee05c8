"""Ordering a category's levels by their targets, so that thresholds can group them."""

import numpy as np

# The mean target of a rarer level would be mostly noise, and would leak each row's own target.
_FEWEST_ROWS = 20
# Among more levels than this, those with fewer rows than that are placed partly by chance.
_MANY_LEVELS, _ENOUGH_ROWS = 20, 200
_N_FOLDS = 5


def rank_levels(
    codes: np.ndarray, y: np.ndarray, weight: np.ndarray, n_levels: int, seed: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Order levels by their mean target; rare ones sit at the overall mean.

    With several targets or classes, the order is that along the means' first principal axis.

    Args:
        codes: ``(n_rows,)``, each row's level.
        y: ``(n_rows, n_outputs)``, less its overall mean.
        weight: ``(n_rows,)``. A row of weight 0 has no say in the order.
        n_levels: How many levels there are.
        seed: If given, a row's own target does not choose its place. Where there are many small
            levels, it goes where the other folds would put its level.

    Returns:
        The levels in order, and each row's place in that order.
    """
    counts = np.bincount(codes[weight > 0], minlength=n_levels)
    common = counts >= _FEWEST_ROWS
    sums = np.stack([np.bincount(codes, target * weight, n_levels) for target in y.T], 1)
    totals = np.where(common, np.bincount(codes, weight, n_levels), np.inf)
    means = sums / totals[:, None]
    axis = np.linalg.eigh(means.T @ sums)[1][:, -1]
    axis *= np.sign(axis[np.abs(axis) > 1e-6][0])
    scores = means @ axis
    order = scores.argsort(kind="stable")
    place = order.argsort()[codes]
    if seed is not None and common.sum() > _MANY_LEVELS:
        cell = _N_FOLDS * codes + np.random.default_rng(seed).integers(_N_FOLDS, size=len(codes))
        other_sums = (sums @ axis)[codes] - np.bincount(cell, y @ axis * weight)[cell]
        other_totals = totals[codes] - np.bincount(cell, weight)[cell]
        moved = (common & (counts < _ENOUGH_ROWS))[codes] & (weight > 0) & (other_totals > 0)
        borders = (scores[order[1:]] + scores[order[:-1]]) / 2
        place[moved] = borders.searchsorted(other_sums[moved] / other_totals[moved])
    return order, place
