"""Growing one tree whose cuts ignore the target."""

import numpy as np

from torchhdr.core.compiled import kernel
from torchhdr.forests.draws import choose, uniform

MONDRIAN, CENTRED, MEDIAN = range(3)

# A cell whose rows fit in the cache is cut from a copy of them, which lies in few pages.
_CACHED_VALUES = 2**16
_FEWEST_COPIED = 256  # wider rows cost more to copy than to read where they are


@kernel
def grow_tree(
    x: np.ndarray,
    weighted: np.ndarray,
    rule: int,
    limit: float,
    box: np.ndarray,
    stream: np.ndarray,
    capacity: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Cut until a cell's children would be born after ``limit``: a time, or else a depth.

    ``weighted`` holds each row's targets, then its weight. ``box`` holds each column's lowest
    value, highest value and weight. Siblings are neighbours, and come after their parent.

    Returns:
        Each node's children, feature, threshold and birth; and the weighted sums of its
        targets, followed by its total weight.
    """
    parent, feature = np.empty(capacity, np.int32), np.empty(capacity, np.int32)
    threshold, birth = np.empty(capacity), np.empty(capacity)
    children, sums = np.empty((capacity, 2), np.int32), np.empty((capacity, weighted.shape[1]))
    order, scratch = np.arange(len(x)).astype(np.uint32), np.empty((3, x.shape[1]))
    spare = np.empty_like(order)
    n_cached = _CACHED_VALUES // (x.shape[1] + weighted.shape[1])
    n_cached = n_cached if _FEWEST_COPIED <= n_cached < len(x) else 0
    x_copy, weighted_copy = x[:n_cached].copy(), weighted[:n_cached].copy()
    # Depth first, so that one copy serves at a time. A node's rows are order[start:stop].
    pending = [(0, 0, len(x), False)]
    parent[0], birth[0], n_nodes = -1, 0.0, 1
    while pending:
        node, start, stop, copied = pending.pop()
        rows, wait, axis, cut = order[start:stop], 1.0, -1, 0.0
        if not copied and len(rows) <= n_cached:
            _copy_rows(x, x_copy, rows)
            _copy_rows(weighted, weighted_copy, rows)
            for i in range(len(rows)):
                rows[i] = i
            copied = True
        cell_x, cell_weighted = (x_copy, weighted_copy) if copied else (x, weighted)
        # Where all targets agree, further cuts would change no leaf's mean.
        if len(rows) and (rule == CENTRED or not _targets_agree(cell_weighted, rows)):
            if rule == MONDRIAN:
                axis, cut, wait = _mondrian_cut(cell_x, rows, box[2], scratch, stream)
            elif rule == MEDIAN and birth[node] + wait <= limit:
                axis, cut = _median_cut(cell_x, rows, scratch[0], stream)
            elif birth[node] + wait <= limit:
                axis, cut = _centred_cut(node, parent, feature, threshold, box, stream)
        if axis < 0 or birth[node] + wait > limit:
            children[node, 0], children[node, 1], feature[node], threshold[node] = node, node, 0, 0
            _add_rows(cell_weighted, rows, sums, node)
            continue
        feature[node], threshold[node] = axis, cut
        for side in range(2):
            child = n_nodes + side
            children[node, side], parent[child], birth[child] = child, node, birth[node] + wait
        middle = start + _move_left(cell_x, rows, spare, axis, cut)
        pending.append((n_nodes, start, middle, copied))
        pending.append((n_nodes + 1, middle, stop, copied))
        n_nodes += 2
    for node in range(n_nodes - 1, -1, -1):
        left, right = children[node, 0], children[node, 1]
        for column in range(sums.shape[1] if left != node else 0):
            sums[node, column] = sums[left, column] + sums[right, column]
    used = slice(n_nodes)
    return children[used], feature[used], threshold[used], birth[used], sums[used]


@kernel
def _copy_rows(source: np.ndarray, target: np.ndarray, rows: np.ndarray) -> None:
    for i, row in enumerate(rows):
        for column in range(source.shape[1]):
            target[i, column] = source[row, column]


@kernel
def _targets_agree(weighted: np.ndarray, rows: np.ndarray) -> bool:
    for i in range(1, len(rows)):
        for target in range(weighted.shape[1] - 1):
            if weighted[rows[i], target] != weighted[rows[0], target]:
                return False
    return True


@kernel
def _add_rows(weighted: np.ndarray, rows: np.ndarray, sums: np.ndarray, leaf: int) -> None:
    width = weighted.shape[1] - 1
    for column in range(width + 1):
        sums[leaf, column] = 0.0
    for row in rows:
        sums[leaf, width] += weighted[row, width]
        for target in range(width):
            sums[leaf, target] += weighted[row, width] * weighted[row, target]


@kernel
def _move_left(x: np.ndarray, rows: np.ndarray, spare: np.ndarray, axis: int, cut: float) -> int:
    """Keep each side in order, so that a large cell's rows are read forwards through memory."""
    n_left = 0
    for i in range(len(rows)):
        rows[np.uint64(n_left)] = spare[np.uint64(i - n_left)] = row = rows[i]
        n_left += x[row, axis] <= cut
    for i in range(len(rows) - n_left):
        rows[n_left + i] = spare[i]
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
