"""The compiled form of :meth:`HardSplits.walk`."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from torchhdr.core.compiled import count_parts, kernel, parallel_kernel, run_in_parts

# Rows go down a tree together, so that their memory reads overlap.
_ROWS_PER_BLOCK = 64
_SHALLOW = 6  # levels that are walked without asking whether any row still moves


def find_leaves(
    x: Tensor, depth: int, roots: Tensor | np.ndarray, *nodes: Tensor | np.ndarray
) -> Tensor:
    """Give the leaf of each row in each tree; ``nodes`` are the buffers of ``HardSplits``.

    Without category sets, ``set_start`` is not read.
    """
    leaves = torch.empty(len(x), len(roots), dtype=torch.int32, device="cpu")
    # A lone tree is a booster's newest, and its library's threads still hold the cores.
    n_parts = count_parts() if len(x) > _ROWS_PER_BLOCK and len(roots) > 1 else 1
    run_in_parts(_walk_part, _walk_parts, n_parts, x.contiguous(), leaves, depth, roots, *nodes)
    return leaves


@kernel
def _walk_part(part: Any, n_parts: int, arrays: tuple[Any, ...]) -> None:
    x, leaves, depth, roots, branches, feature, threshold = arrays[:7]
    missing_right, set_start, slot_right = arrays[7:]
    first, last = len(x) * part // n_parts, len(x) * (part + 1) // n_parts
    # Flat arrays and unsigned indices spare a product and a test for negatives at each step.
    branches = branches.reshape(-1)
    nodes = np.empty(_ROWS_PER_BLOCK, np.uint32)
    has_sets = len(slot_right) > 0
    for start in range(first, last, _ROWS_PER_BLOCK):
        block = x[start : min(start + _ROWS_PER_BLOCK, last)]
        plain = not has_sets and not _has_nan(block.reshape(-1))
        for tree in range(len(roots)):
            nodes[: len(block)] = roots[tree]
            for level in range(depth):
                if plain:
                    for row in range(len(block)):
                        node = nodes[row]
                        right = block[row, np.uint32(feature[node])] > threshold[node]
                        nodes[row] = branches[np.uint32(2 * node + right)]
                else:
                    for row in range(len(block)):
                        node = nodes[row]
                        value = block[row, np.uint32(feature[node])]
                        right = (value > threshold[node]) | (np.isnan(value) & missing_right[node])
                        if has_sets and set_start[node] >= 0 and not np.isnan(value):
                            right = slot_right[np.uint32(set_start[node] + int(value))]
                        nodes[row] = branches[np.uint32(2 * node + right)]
                if level >= _SHALLOW and _all_at_leaves(nodes[: len(block)], branches):
                    break
            for row in range(len(block)):
                leaves[start + row, tree] = nodes[row]


@kernel
def _has_nan(values: np.ndarray) -> bool:
    found = False
    for i in range(len(values)):  # no early exit, so that it is vectorized
        found |= np.isnan(values[i])
    return found


@kernel
def _all_at_leaves(nodes: np.ndarray, branches: np.ndarray) -> bool:
    row = 0
    while row < len(nodes) and branches[2 * nodes[row]] == nodes[row]:
        row += 1
    return row == len(nodes)


@parallel_kernel
def _walk_parts(n_parts: int, arrays: tuple[Any, ...]) -> None:
    for part in numba.prange(n_parts):
        _walk_part(np.int64(part), n_parts, arrays)
