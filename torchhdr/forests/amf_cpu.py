"""The compiled loops of aggregated Mondrian forests.

A tree's root is node 0. The children of a node are ``left`` and ``left + 1``, and ``left`` is
0 at a leaf.
"""

from typing import Any

import numba
import numpy as np

from torchhdr.core.compiled import kernel, parallel_kernel
from torchhdr.forests.draws import choose, stream_for, uniform

# The columns of a node's record: when it is cut, its rows, and its two log weights.
TIME, COUNT, OWN_WEIGHT, TREE_WEIGHT = range(4)
_LOG_2 = float(np.log(2))
_NEGLIGIBLE = 1e-18  # a share of a prediction that rounding would lose
_DECISIVE = float(-np.log(_NEGLIGIBLE))
_MAX_GROUPS = 33  # enough for 2^32 rows
# A cell of one class is left uncut only while it is not large. One that was left so, and then
# draws a crowd, is reopened.
_LARGE_SHARE, _LARGE_COUNT, _CROWD = 1 / 32, 3.0, 64.0


@kernel
def learn_part(part: Any, n_parts: int, arrays: tuple[Any, ...]) -> None:
    """Teach every row, in order, to some of the trees."""
    left, feature, threshold, share, record, sums, box, n_nodes, streams, x = arrays[:10]
    order, spare = np.empty(len(x), np.uint32), np.empty(len(x), np.uint32)
    for tree in range(part, len(left), n_parts):
        splits = left[tree], feature[tree], threshold[tree]
        nodes = (*splits, share[tree], record[tree], sums[tree], box[tree])
        n_earlier, first = int(record[tree, 0, COUNT]), 0
        while first < len(x):
            # A row makes at most one cut, so no subtree can take the room of an earlier row.
            room = (left.shape[1] - n_nodes[tree]) // 2
            last = min(first + room, len(x)) if room else len(x)
            for row in range(first, last):
                order[row] = row
            queue = order[first:last], spare, n_earlier, streams[tree, 0]
            n_nodes[tree], first = _learn_tree(nodes, n_nodes[tree], queue, arrays[9:]), last


@kernel
def _learn_tree(nodes: tuple[Any, ...], size: int, queue: Any, rows: tuple[Any, ...]) -> int:
    """Teach the queued rows to a tree of ``size`` nodes, and give its new size.

    A node meets all its rows before its children do, so that it is read from memory once, and
    weighed once. The result is that of sending the rows down one at a time.
    Rows have a ``label``, or else targets ``y``; the other of the two is empty.
    """
    left, feature, threshold, share, record, sums, box = nodes
    order, spare, n_earlier, seed = queue
    x, label, y, axis_weight, rate, first_loss, dirichlet, split_pure = rows
    n_features, classify, has_room = x.shape[1], len(label) > 0, size + 2 <= len(left)
    excess, stream = np.empty(n_features), np.empty(1, np.int64)
    # A node, its rows as a range of the order, and its birth. An empty range asks for the
    # node's weight to be mixed anew, once its children are done.
    pending: list[tuple[Any, ...]] = [(0, 0, len(order), 0.0)]
    while pending:
        place, start, stop, born = pending.pop()
        node, n_left, n_right = np.uint32(place), 0, 0  # unsigned spares a test for negatives
        if start == stop:
            child, own = np.uint32(left[node]), record[node, OWN_WEIGHT]
            below = record[child, TREE_WEIGHT] + record[child + 1, TREE_WEIGHT]
            record[node, TREE_WEIGHT], share[node] = _mix(own, below)
            continue
        for position in range(start, stop):
            row, count = order[np.uint32(position)], record[node, COUNT]
            same = sums[node, np.uint32(label[row])] if classify else 0.0
            n_outside = 0
            for axis in range(n_features):
                value = x[row, axis]
                n_outside += (value < box[node, 0, axis]) | (value > box[node, 1, axis])
            large = 0.0 if split_pure else max(_LARGE_SHARE * (n_earlier + row), _LARGE_COUNT)
            may_cut = has_room and (same < count or count >= large)
            if may_cut and not n_outside and left[node] == 0 and count > min(2 * large, _CROWD):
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
                    # Counts fall along a path, so these two name the visit in any order of work.
                    stream[0] = stream_for(seed, n_earlier + row, int(count))
                    time = born - np.log(uniform(stream)) / distance
                    if time < record[node, TIME]:
                        if n_left + n_right:  # earlier rows must first go down the tree as it is
                            pending.append((place, position, stop, born))
                            break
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
                    loss = rate[0, 0] * np.log(odds)
                sums[node, np.uint32(label[row])] += 1
            for target in range(y.shape[1]):
                if count:
                    loss += rate[row, target] * (y[row, target] - sums[node, target] / count) ** 2
                sums[node, target] += y[row, target]
            record[node, OWN_WEIGHT] -= loss
            record[node, COUNT] += 1

            if left[node] == 0:
                record[node, TREE_WEIGHT], share[node] = record[node, OWN_WEIGHT], 1.0
                continue
            # Writing to both sides leaves no branch to mispredict.
            right = x[row, np.uint32(feature[node])] > threshold[node]
            order[np.uint32(start + n_left)] = spare[np.uint32(n_right)] = row
            n_left, n_right = n_left + (not right), n_right + right

        middle, time = start + n_left, record[node, TIME]
        for i in range(n_right):
            order[middle + i] = spare[i]
        if n_left + n_right:
            pending.append((place, 0, 0, born))
        if n_left:
            pending.append((np.int64(left[node]), start, middle, time))
        if n_right:
            pending.append((left[node] + 1, middle, middle + n_right, time))
    return size


@kernel
def _mix(own: float, below: float) -> tuple[float, float]:
    """Give the log of the mean of two weights, from their logs, and the first one's share."""
    odds, total = 0.0, max(own, below) - _LOG_2
    if abs(own - below) < _DECISIVE:
        odds = np.exp(-abs(own - below))
        total += np.log(1 + odds)
    return total, (1.0 if own > below else odds) / (1 + odds)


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
    """Send rows down in groups, so that a node is read, and its forecast added, once for all."""
    left, feature, threshold, share, record, sums = nodes
    width, order = out.shape[1], np.arange(len(x)).astype(np.uint32)
    # A stack of groups: a node, its rows as a range of the order, and the mixture above it.
    places = np.zeros((_MAX_GROUPS, 3), np.int64)
    mixture, remaining = np.zeros((_MAX_GROUPS, width)), np.ones(_MAX_GROUPS)
    places[0, 2], top = len(x), 0
    while top >= 0:
        node, start, stop = np.uint32(places[top, 0]), places[top, 1], places[top, 2]
        taken, child = remaining[top] * share[node], left[node]
        if taken > _NEGLIGIBLE:
            scale = taken / (record[node, COUNT] + dirichlet * width)
            for output in range(width):
                mixture[top, output] += scale * (sums[node, output] + dirichlet)
        remaining[top] -= taken
        if child == 0 or not remaining[top] > _NEGLIGIBLE:
            for position in range(start, stop):
                for output in range(width):
                    out[order[position], output] += mixture[top, output]
            top -= 1
            continue
        middle, axis, cut = start, np.uint32(feature[node]), threshold[node]
        for position in range(start, stop):
            row = order[np.uint32(position)]
            goes_left = x[row, axis] <= cut
            if np.isnan(x[row, axis]):
                goes_left = record[child + 1, COUNT] <= record[child, COUNT]
            order[np.uint32(position)], order[np.uint32(middle)] = order[np.uint32(middle)], row
            middle += goes_left
        # The smaller group goes on top, so each is at most half of the one beneath.
        small, large = (np.int64(child), start, middle), (child + 1, middle, stop)
        if middle - start > stop - middle:
            small, large = large, small
        places[top, 0], places[top, 1], places[top, 2] = large
        if small[1] < small[2]:
            top += 1
            places[top, 0], places[top, 1], places[top, 2] = small
            remaining[top] = remaining[top - 1]
            for output in range(width):
                mixture[top, output] = mixture[top - 1, output]


@parallel_kernel
def predict_parts(n_parts: int, arrays: tuple[Any, ...]) -> None:
    """Run :func:`predict_part` on threads."""
    for part in numba.prange(n_parts):
        predict_part(np.int64(part), n_parts, arrays)
