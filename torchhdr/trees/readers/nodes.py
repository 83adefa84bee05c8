"""Array work that every reader needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchhdr.trees.forest import Forest


class UnsupportedModelError(ValueError):
    """The model cannot be reproduced exactly."""


class Reading(NamedTuple):
    """A forest, and the source's own ``predict`` on encoded rows, to check it against."""

    forest: Forest
    predict: Callable[[np.ndarray], Any]
    takes_nan: bool = True


def number_nodes(
    sizes: np.ndarray, left: np.ndarray, right: np.ndarray, feature: np.ndarray
) -> dict[str, Any]:
    """Give the ``roots``, ``children`` and ``feature`` of trees laid end to end.

    ``left`` and ``right`` count from each tree's own root, and ``left`` is -1 at a leaf.
    """
    roots = np.cumsum(sizes) - sizes
    first, leaves = np.repeat(roots, sizes), np.flatnonzero(left < 0)
    children = np.stack([left + first, right + first], 1, dtype=np.int32)
    children[leaves, 0] = children[leaves, 1] = leaves
    return {
        "roots": roots,
        "children": children,
        "feature": (feature * (left >= 0)).astype(np.int32),
    }


def float32_before(values: np.ndarray) -> np.ndarray:
    """Give the float32 just below each float32."""
    return np.nextafter(values, np.float32(-np.inf))


def largest_rounding_to(values: np.ndarray) -> np.ndarray:
    """Give the largest float64 that a cast rounds to each float32.

    So ``float32(x) <= value`` exactly where ``x <= largest_rounding_to(value)``.
    """
    with np.errstate(over="ignore"):
        above = np.nextafter(values, np.float32(np.inf))
        edge = (values.astype(np.float64) + above) / 2
    # A tie rounds to the float32 whose last bit is 0.
    return np.where(values.view(np.int32) & 1, np.nextafter(edge, -np.inf), edge)


def range_rounding_to(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Give the closed float64 ranges that a cast rounds into these float32 ranges."""
    low = np.nextafter(largest_rounding_to(float32_before(first)), np.inf)
    return np.stack([low, largest_rounding_to(last)], -1)
