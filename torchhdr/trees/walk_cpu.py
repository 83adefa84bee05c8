"""The compiled form of :meth:`HardSplits.walk`."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from torchhdr.core.compiled import count_parts, run_in_parts

# Rows go down a tree together, so that their memory reads overlap.
_ROWS_PER_BLOCK = 64


def find_leaves(x: Tensor, roots: Tensor, *nodes: Tensor) -> Tensor:
    """Give the leaf of each row in each tree; ``nodes`` are the buffers of ``HardSplits``."""
    leaves = torch.empty(len(x), len(roots), dtype=torch.int32)
    n_parts = count_parts() if len(x) > _ROWS_PER_BLOCK else 1
    run_in_parts(_walk_part, _walk_parts, n_parts, x.contiguous(), leaves, roots, *nodes)
    return leaves


@numba.njit(cache=True, nogil=True)
def _walk_part(part: Any, n_parts: int, arrays: tuple[Any, ...]) -> None:
    x, leaves, roots, branches, feature, threshold, missing_right, set_start, slot_right = arrays
    first, last = len(x) * part // n_parts, len(x) * (part + 1) // n_parts
    # Unsigned indices spare numba its test for negative ones.
    nodes = np.empty(_ROWS_PER_BLOCK, np.uint32)
    for start in range(first, last, _ROWS_PER_BLOCK):
        block = x[start : min(start + _ROWS_PER_BLOCK, last)]
        for tree in range(len(roots)):
            nodes[:] = roots[tree]
            moved = True
            while moved:
                moved = False
                for row in range(len(block)):
                    node = nodes[row]
                    value = block[row, np.uint32(feature[node])]
                    if np.isnan(value):
                        right = missing_right[node]
                    elif len(slot_right) and set_start[node] >= 0:
                        right = slot_right[np.uint32(set_start[node] + int(value))]
                    else:
                        right = value > threshold[node]
                    nodes[row] = branches[node, np.uint32(right)]
                    moved |= nodes[row] != node
            for row in range(len(block)):
                leaves[start + row, tree] = nodes[row]


@numba.njit(cache=True, nogil=True, parallel=True)
def _walk_parts(n_parts: int, arrays: tuple[Any, ...]) -> None:
    for part in numba.prange(n_parts):
        _walk_part(np.int64(part), n_parts, arrays)
