"""What Mondrian, centred and median forests share: trees that partition the rows at random."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from torchhdr.forests import partition_cpu
from torchhdr.forests.draws import make_streams
from torchhdr.forests.holes import route_missing, stand_ins
from torchhdr.trees.columns import SourceColumns
from torchhdr.trees.forest import Forest

MAX_BYTES = 2**32

Nodes = dict[str, Any]  # those arrays of a Forest that have an entry for each node


def grow_partitions(
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray | None,
    *,
    rule: int,
    limit: float,
    value: Callable[[np.ndarray, np.ndarray], np.ndarray],
    n_trees: int,
    seed: int,
) -> Forest:
    """Grow trees on torch's threads; rows and ``seed`` are as in :mod:`torchhdr.forests`.

    Args:
        rule: How a cell is cut: ``MONDRIAN``, ``CENTRED`` or ``MEDIAN``.
        limit: The latest birth of a node: a time for ``MONDRIAN``, and else a depth.
        value: Gives a tree's values ``(n_nodes, width)`` from its sums and births. A node's
            sums are the weighted sums of its targets, followed by its total weight.
        n_trees: The number of trees.
    """
    missing = np.isnan(x)
    stand_in = stand_ins(np.fmin.reduce(x), np.fmax.reduce(x))
    x = np.ascontiguousarray(np.where(missing, stand_in, x))
    stand_in[~missing.any(0)] = np.nan
    low, high = x.min(0), x.max(0)
    box = np.stack([low, high, 1 / np.where(high > low, high - low, np.inf)])
    weighted = np.column_stack([y, np.ones(len(x)) if weight is None else weight])
    weighted = np.ascontiguousarray(weighted, np.float64)
    # A centred tree keeps cutting around a lone row, but never cuts an empty cell.
    n_cuts = len(x) - 1
    if rule == partition_cpu.CENTRED:
        n_cuts = sum(min(2**depth, len(x)) for depth in range(int(limit)))
    capacity = 2 * n_cuts + 1

    def grow_one(stream: np.ndarray) -> Nodes:
        children, feature, threshold, birth, sums = partition_cpu.grow_tree(
            x, weighted, rule, float(limit), box, stream, capacity
        )
        counts = sums[:, -1][children]
        return {
            "children": children,
            "feature": feature,
            "threshold": threshold,
            "missing_right": route_missing(stand_in[feature], threshold, counts),
            "value": value(sums, birth),
        }

    def grow_all() -> Iterator[Nodes]:
        streams, n_threads = make_streams(seed, n_trees), torch.get_num_threads()
        with ThreadPoolExecutor(n_threads) as pool:
            # A few at a time, so that finished trees do not pile up.
            for start in range(0, n_trees, n_threads):
                yield from pool.map(grow_one, streams[start : start + n_threads])

    return _lay_end_to_end(grow_all(), n_trees, capacity, x.shape[1])


def mean_targets(sums: np.ndarray) -> np.ndarray:
    """Give each node's mean target from its sums; 0 where it is empty."""
    weight = sums[:, -1:]
    return np.asarray(sums[:, :-1] / np.where(weight > 0, weight, 1.0))


def _lay_end_to_end(trees: Iterator[Nodes], n_trees: int, capacity: int, n_features: int) -> Forest:
    """Copy each tree into its place as it comes, so that no node is held twice."""
    whole: Nodes = {}
    ends = [0]
    for tree in trees:
        start, stop = ends[-1], ends[-1] + len(tree["feature"])
        bytes_per_node = sum(array[:1].nbytes for array in tree.values())
        _check_size(bytes_per_node * stop / len(ends), n_trees)
        if not whole:  # pages that are never written take no memory
            room = min(n_trees * capacity, MAX_BYTES // bytes_per_node)
            whole = {name: np.empty((room, *a.shape[1:]), a.dtype) for name, a in tree.items()}
        tree["children"] += start
        for name, array in whole.items():
            array[start:stop] = tree[name]
        ends.append(stop)
    for array in whole.values():
        array.resize((ends[-1], *array.shape[1:]), refcheck=False)
    return Forest(
        SourceColumns(n_features),
        np.array(ends[:-1]),
        **whole,
        tree_group=np.zeros(n_trees, np.int64),
        base=np.zeros(whole["value"].shape[1]),
    )


def _check_size(bytes_per_tree: float, n_trees: int) -> None:
    if bytes_per_tree * n_trees > MAX_BYTES:
        raise ValueError(
            f"{n_trees:,} such trees would take {bytes_per_tree * n_trees / 2**30:.1f} GB; the "
            f"limit is {MAX_BYTES >> 30} GB. Use at most {MAX_BYTES // bytes_per_tree:,.0f} trees, "
            "or shallower ones."
        )
