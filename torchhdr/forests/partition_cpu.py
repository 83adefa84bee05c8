"""Growing one tree whose cuts ignore the target."""

import numpy as np

from torchhdr.core.compiled import kernel
from torchhdr.forests.draws import choose, uniform

MONDRIAN, CENTRED, MEDIAN = range(3)


@kernel
def grow_tree(
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    rule: int,
    limit: float,
    box: np.ndarray,
    stream: np.ndarray,
    capacity: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Cut until a cell's children would be born after ``limit``: a time, or else a depth.

    ``box`` holds each column's lowest value, highest value and weight. Siblings are
    neighbours, and come after their parent.

    Returns:
        Each node's parent (-1 at the root), feature, threshold and birth; and the weighted
        sums of its targets, followed by its total weight.
    """
    parent, feature = np.empty(capacity, np.int32), np.zeros(capacity, np.int32)
    threshold, birth = np.zeros(capacity), np.zeros(capacity)
    span = np.empty((capacity, 2), np.int64)  # a node's rows are order[start:stop]
    order, scratch = np.arange(len(x)), np.empty((3, x.shape[1]))
    pending = np.empty(capacity, np.int32)  # depth first, so that a cell's rows stay in cache
    parent[0], span[0, 0], span[0, 1], pending[0] = -1, 0, len(x), 0
    n_nodes, n_pending = 1, 1
    while n_pending:
        n_pending -= 1
        node = pending[n_pending]
        start, stop = span[node, 0], span[node, 1]
        rows, wait = order[start:stop], 1.0
        # Where all targets agree, further cuts would change no leaf's mean.
        if start == stop or (rule != CENTRED and _all_equal(y, rows)):
            continue
        if rule == MONDRIAN:
            axis, cut, wait = _mondrian_cut(x, rows, box[2], scratch, stream)
        elif birth[node] + wait > limit:
            continue
        elif rule == MEDIAN:
            axis, cut = _median_cut(x, rows, scratch[0], stream)
        else:
            axis, cut = _centred_cut(node, parent, feature, threshold, box, stream)
        if axis < 0 or birth[node] + wait > limit:
            continue
        feature[node], threshold[node] = axis, cut
        middle = start + _move_left(x, rows, axis, cut)
        span[n_nodes, 0], span[n_nodes, 1] = start, middle
        span[n_nodes + 1, 0], span[n_nodes + 1, 1] = middle, stop
        for child in range(n_nodes, n_nodes + 2):
            parent[child], birth[child], pending[n_pending] = node, birth[node] + wait, child
            n_pending += 1
        n_nodes += 2
    sums = _add_up(y, weight, order, span[:n_nodes], parent)
    return parent[:n_nodes], feature[:n_nodes], threshold[:n_nodes], birth[:n_nodes], sums


@kernel
def _all_equal(y: np.ndarray, rows: np.ndarray) -> bool:
    for row in rows[1:]:
        for target in range(y.shape[1]):
            if y[row, target] != y[rows[0], target]:
                return False
    return True


@kernel
def _move_left(x: np.ndarray, rows: np.ndarray, axis: int, cut: float) -> int:
    n_left = 0
    for i in range(len(rows)):
        row = rows[i]
        rows[i], rows[n_left] = rows[n_left], row
        n_left += x[row, axis] <= cut
    return n_left


@kernel
def _mondrian_cut(
    x: np.ndarray, rows: np.ndarray, scale: np.ndarray, scratch: np.ndarray, stream: np.ndarray
) -> tuple[int, float, float]:
    """Draw the first cut that separates these rows, and how long it takes to come."""
    low, high, sides = scratch[0], scratch[1], scratch[2]
    low[:], high[:] = np.inf, -np.inf
    for row in rows:
        for axis in range(x.shape[1]):
            value = x[row, axis]
            low[axis] = value if value < low[axis] else low[axis]
            high[axis] = value if value > high[axis] else high[axis]
    rate = 0.0
    for axis in range(x.shape[1]):
        sides[axis] = (high[axis] - low[axis]) * scale[axis]
        rate += sides[axis]
    if rate == 0:
        return -1, 0.0, 0.0
    axis = choose(stream, sides, rate)
    cut = low[axis] + uniform(stream) * (high[axis] - low[axis])
    return axis, cut if cut < high[axis] else low[axis], -np.log(uniform(stream)) / rate


@kernel
def _median_cut(
    x: np.ndarray, rows: np.ndarray, untried: np.ndarray, stream: np.ndarray
) -> tuple[int, float]:
    untried[:] = 1.0
    values = np.empty(len(rows))
    for n_untried in range(x.shape[1], 0, -1):
        axis = choose(stream, untried, float(n_untried))
        untried[axis] = 0.0
        for i in range(len(rows)):
            values[i] = x[rows[i], axis]
        median = _select(values, (len(rows) - 1) // 2)
        below, above = -np.inf, np.inf
        for value in values:
            below = value if below < value < median else below
            above = value if median < value < above else above
        low, high = (median, above) if above < np.inf else (below, median)
        if low > -np.inf:
            cut = (low + high) / 2
            return axis, cut if cut < high else low
    return -1, 0.0


@kernel
def _select(values: np.ndarray, rank: int) -> float:
    """Find the value of this rank by Hoare's method, reordering ``values``."""
    first, last = 0, len(values) - 1
    while first < last:
        pivot, i, j = values[rank], first, last
        while i <= j:
            while values[i] < pivot:
                i += 1
            while values[j] > pivot:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i, j = i + 1, j - 1
        first, last = (i if j < rank else first), (j if rank < i else last)
    return float(values[rank])


@kernel
def _centred_cut(
    node: int,
    parent: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    box: np.ndarray,
    stream: np.ndarray,
) -> tuple[int, float]:
    varying = np.flatnonzero(box[2])
    if not len(varying):
        return -1, 0.0
    axis = varying[int(uniform(stream) * len(varying))]
    low, high = box[0, axis], box[1, axis]
    while node:
        is_left, node = node % 2, parent[node]
        if feature[node] == axis and is_left:
            high = min(high, threshold[node])
        elif feature[node] == axis:
            low = max(low, threshold[node])
    return axis, (low + high) / 2


@kernel
def _add_up(
    y: np.ndarray, weight: np.ndarray, order: np.ndarray, span: np.ndarray, parent: np.ndarray
) -> np.ndarray:
    width = y.shape[1]
    sums = np.zeros((len(span), width + 1))
    for node in range(len(span) - 1, -1, -1):
        if sums[node, width] == 0:  # no child has added to it, so it is a leaf
            for row in order[span[node, 0] : span[node, 1]]:
                sums[node, width] += weight[row]
                for target in range(width):
                    sums[node, target] += weight[row] * y[row, target]
        if node:
            for target in range(width + 1):
                sums[parent[node], target] += sums[node, target]
    return sums
