"""Missing values in forests that cut without looking at the target.

A missing value stands below the observed range of its column, so cuts can set it apart.
"""

import numpy as np

_GAP = 0.25  # as a share of the range
_LARGEST = float(np.finfo(np.float32).max)


def stand_ins(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Give the value for missing cells, from the observed ranges; NaN where there is none."""
    # The second term keeps the gap open in float32.
    gap = np.maximum(_GAP * (high - low), 1e-6 * np.abs(low))
    return np.nan_to_num(low - np.where(gap > 0, gap, 1.0)).clip(-_LARGEST)


def route_missing(stand_in: np.ndarray, threshold: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Tell which splits send a missing value right.

    Args:
        stand_in: ``(n_nodes,)``, that of the split's column; NaN if it had no holes in training.
            A missing value then follows the majority.
        threshold: ``(n_nodes,)``.
        counts: ``(n_nodes, 2)``, the rows that went left and right.
    """
    return np.where(np.isnan(stand_in), counts[:, 1] > counts[:, 0], stand_in > threshold)
