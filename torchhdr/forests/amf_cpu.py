"""The compiled loops of aggregated Mondrian forests.

A tree's root is node 0. The children of a node are ``left`` and ``left + 1``, and ``left`` is
0 at a leaf.
"""

from typing import Any

import numba
import numpy as np

from torchhdr.core.compiled import kernel, parallel_kernel
from torchhdr.forests.draws import choose, uniform

# The columns of a node's record: when it is cut, its rows, and its two log weights.
TIME, COUNT, OWN_WEIGHT, TREE_WEIGHT = range(4)
_LOG_2 = float(np.log(2))
_NEGLIGIBLE = 1e-18  # a share of a prediction that rounding would lose
_DECISIVE = float(-np.log(_NEGLIGIBLE))
_ROWS_PER_BLOCK = 64  # they go down a tree together, so that their memory reads overlap
# A cell of one class is left uncut only while it is not large. One that was left so, and then
# draws a crowd, is reopened.
_LARGE_SHARE, _LARGE_COUNT, _CROWD = 1 / 32, 3.0, 64.0


@kernel
def learn_part(part: Any, n_parts: int, arrays: tuple[Any, ...]) -> None:
    """Teach every row, in order, to some of the trees."""
    left, feature, threshold, share, record, sums, box, n_nodes, streams = arrays[:9]
    for tree in range(part, len(left), n_parts):
        stream = streams[tree].copy()  # the trees' streams share a cache line
        splits = left[tree], feature[tree], threshold[tree]
        nodes = (*splits, share[tree], record[tree], sums[tree], box[tree])
        n_nodes[tree] = _learn_tree(nodes, n_nodes[tree], stream, arrays[9:])
        streams[tree, 0] = stream[0]


@kernel
def _learn_tree(nodes: tuple[Any, ...], size: int, stream: Any, rows: tuple[Any, ...]) -> int:
    """Teach the rows to a tree of ``size`` nodes, and give its new size.

    Rows have a ``label``, or else targets ``y``; the other of the two is empty.
    """
    left, feature, threshold, share, record, sums, box = nodes
    x, label, y, axis_weight, rate, first_loss, dirichlet, split_pure = rows
    n_features, classify = x.shape[1], len(label) > 0
    path, excess = np.empty(len(left), np.uint32), np.empty(n_features)
    for row in range(len(x)):
        # Unsigned indices spare a test for negatives at each access.
        node, depth, born = np.uint32(0), 0, 0.0
        large = 0.0 if split_pure else max(_LARGE_SHARE * record[0, COUNT], _LARGE_COUNT)
        crowd = min(2 * large, _CROWD)
        while True:
            count = record[node, COUNT]
            same = sums[node, label[row]] if classify else 0.0
            n_outside = 0
            for axis in range(n_features):
                value = x[row, axis]
                n_outside += (value < box[node, 0, axis]) | (value > box[node, 1, axis])
            may_cut = size + 2 <= len(left) and (same < count or count >= large)
            if may_cut and not n_outside and left[node] == 0 and count > crowd:
                # Cuts fall only outside a box, and the rows in this one are no longer known.
                # Its centre stands for them, or nothing inside it could ever be told apart.
                for axis in range(n_features):
                    centre = np.float32((np.float64(box[node, 0, axis]) + box[node, 1, axis]) / 2)
                    box[node, 0, axis] = box[node, 1, axis] = centre
                    n_outside += centre != x[row, axis]
            if count == 0:
                record[node, TIME] = np.inf
                for axis in range(n_features):
                    box[node, 0, axis] = box[node, 1, axis] = x[row, axis]
            elif n_outside:
                if may_cut:
                    distance = 0.0
                    for axis in range(n_features):
                        value = np.float64(x[row, axis])
                        gap = max(box[node, 0, axis] - value, value - box[node, 1, axis], 0.0)
                        excess[axis] = gap * axis_weight[axis]
                        distance += excess[axis]
                    time = born - np.log(uniform(stream)) / distance
                    if time < record[node, TIME]:
                        axis = choose(stream, excess, distance)
                        _insert_cut(nodes, node, size, axis, x[row, axis], uniform(stream))
                        record[node, TIME] = time
                        size += 2
                for axis in range(n_features):
                    box[node, 0, axis] = min(box[node, 0, axis], x[row, axis])
                    box[node, 1, axis] = max(box[node, 1, axis], x[row, axis])

            # The node is charged for its forecast before it sees the answer.
            loss = first_loss[row] if count == 0 else 0.0
            if classify:
                if count:
                    odds = (count + dirichlet * sums.shape[1]) / (same + dirichlet)
                    loss = rate[row, 0] * np.log(odds)
                sums[node, label[row]] += 1
            for target in range(y.shape[1]):
                if count:
                    loss += rate[row, target] * (y[row, target] - sums[node, target] / count) ** 2
                sums[node, target] += y[row, target]
            record[node, OWN_WEIGHT] -= loss
            record[node, COUNT] += 1

            if left[node] == 0:
                break
            path[depth], born = node, record[node, TIME]
            depth += 1
            node = np.uint32(left[node] + (x[row, np.uint32(feature[node])] > threshold[node]))

        record[node, TREE_WEIGHT], share[node] = record[node, OWN_WEIGHT], 1.0
        for step in range(depth - 1, -1, -1):
            node = path[step]
            child, stop = np.uint32(left[node]), record[node, OWN_WEIGHT]
            go_on = record[child, TREE_WEIGHT] + record[child + 1, TREE_WEIGHT]
            odds, total = 0.0, max(stop, go_on) - _LOG_2
            if abs(stop - go_on) < _DECISIVE:
                odds = np.exp(-abs(stop - go_on))
                total += np.log(1 + odds)
            record[node, TREE_WEIGHT] = total
            share[node] = (1.0 if stop > go_on else odds) / (1 + odds)
    return size


@kernel
def _insert_cut(
    nodes: tuple[Any, ...], node: Any, pair: int, axis: int, value: Any, position: float
) -> None:
    """Cut between a node's box and a value outside it. All that it was moves into one child."""
    left, feature, threshold, share, record, sums, box = nodes
    goes_right = value > box[node, 1, axis]
    low, high = (box[node, 1, axis], value) if goes_right else (value, box[node, 0, axis])
    cut = np.float32(low + position * (np.float64(high) - low))
    old = pair if goes_right else pair + 1
    left[old], feature[old], threshold[old] = left[node], feature[node], threshold[node]
    share[old] = share[node]
    for column in range(record.shape[1]):
        record[old, column] = record[node, column]
    for column in range(sums.shape[1]):
        sums[old, column] = sums[node, column]
    for side in range(2):
        for column in range(box.shape[2]):
            box[old, side, column] = box[node, side, column]
    left[node], feature[node], threshold[node] = pair, axis, cut if cut < high else low


@parallel_kernel
def learn_parts(n_parts: int, arrays: tuple[Any, ...]) -> None:
    """Run :func:`learn_part` on threads."""
    for part in numba.prange(n_parts):
        learn_part(np.int64(part), n_parts, arrays)


@kernel
def predict_part(part: Any, n_parts: int, arrays: tuple[Any, ...]) -> None:
    """Add every tree's mixture of the forecasts along a row's path, for some of the rows."""
    left, feature, threshold, share, record, sums, x, dirichlet, out = arrays
    first, last = len(x) * part // n_parts, len(x) * (part + 1) // n_parts
    for tree in range(len(left)):
        nodes = left[tree], feature[tree], threshold[tree], share[tree], record[tree], sums[tree]
        _predict_tree(nodes, x[first:last], dirichlet, out[first:last])


@kernel
def _predict_tree(nodes: tuple[Any, ...], x: np.ndarray, dirichlet: float, out: np.ndarray) -> None:
    left, feature, threshold, share, record, sums = nodes
    width = out.shape[1]
    rows, places = np.empty(_ROWS_PER_BLOCK, np.uint64), np.empty(_ROWS_PER_BLOCK, np.uint32)
    remaining = np.empty(_ROWS_PER_BLOCK)
    for start in range(0, len(x), _ROWS_PER_BLOCK):
        n_moving = min(_ROWS_PER_BLOCK, len(x) - start)
        for slot in range(n_moving):
            rows[slot], places[slot], remaining[slot] = start + slot, 0, 1.0
        while n_moving:
            kept = 0
            for slot in range(n_moving):
                row, node = rows[slot], places[slot]
                taken = remaining[slot] * share[node]
                if taken > _NEGLIGIBLE:
                    scale = taken / (record[node, COUNT] + dirichlet * width)
                    for output in range(width):
                        out[row, output] += scale * (sums[node, output] + dirichlet)
                child, value = left[node], x[row, np.uint32(feature[node])]
                right = value > threshold[node]
                if np.isnan(value) and child:
                    right = record[child + 1, COUNT] > record[child, COUNT]
                rest = remaining[slot] - taken
                rows[kept], places[kept], remaining[kept] = row, child + right, rest
                kept += (child != 0) & (rest > _NEGLIGIBLE)
            n_moving = kept


@parallel_kernel
def predict_parts(n_parts: int, arrays: tuple[Any, ...]) -> None:
    """Run :func:`predict_part` on threads."""
    for part in numba.prange(n_parts):
        predict_part(np.int64(part), n_parts, arrays)
