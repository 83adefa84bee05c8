"""Forests grown here as named arrays, for a file."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from torchhdr.trees.columns import SourceColumns
from torchhdr.trees.forest import Cascade, Forest
from torchhdr.trees.link import Link

_DTYPES = {
    "roots": np.int64,
    "children": np.int32,
    "feature": np.int32,
    "threshold": np.float64,
    "missing_right": np.bool_,
    "value": np.float64,
    "tree_group": np.int64,
    "base": np.float64,
}


def pack(cascade: Cascade) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
    """Give every level's arrays, and its link in plain values."""
    arrays = {
        f"{index}.{name}": getattr(level, name)
        for index, level in enumerate(cascade.levels)
        for name in _DTYPES
    }
    return arrays, [asdict(level.link) for level in cascade.levels]


def unpack(arrays: Mapping[str, np.ndarray], links: list[Any], n_features: int) -> Cascade:
    """Undo :func:`pack`, and raise ValueError if the arrays are not trees."""
    levels: list[Forest] = []
    for index, link in enumerate(links):
        own: dict[str, Any] = {
            name: np.asarray(arrays[f"{index}.{name}"], dtype) for name, dtype in _DTYPES.items()
        }
        width = n_features + (len(levels[-1].base) if levels else 0)
        if any(len(own[n]) != len(own["feature"]) for n in ("threshold", "missing_right", "value")):
            raise ValueError("The arrays of the nodes differ in length.")
        check_trees(own["roots"], own["children"], own["feature"], width)
        levels.append(Forest(SourceColumns(width), **own, link=Link(**link)))
    return Cascade(tuple(levels))


def check_trees(
    roots: np.ndarray, children: np.ndarray, feature: np.ndarray, n_features: int
) -> None:
    """Raise unless every walk stays within the arrays and ends: compiled code does not look."""
    n_nodes = len(feature)
    bounds = ((roots, n_nodes), (children, n_nodes), (feature, n_features))
    if children.shape != (n_nodes, 2) or any(a.min() < 0 or a.max() >= end for a, end in bounds):
        raise ValueError("A node or a feature is out of range.")
    is_leaf = (children == np.arange(n_nodes)[:, None]).all(1)
    if np.bincount(np.concatenate([roots, children[~is_leaf].ravel()])).max() > 1:
        raise ValueError("A node has two parents.")
