"""ForestMLP's defaults, which follow the number of rows and the task, and nothing else."""

from typing import NamedTuple

import numpy as np

from torchhdr.core.tasks import Task


class Defaults(NamedTuple):
    """The settings for one size of table."""

    depth: int
    dropout: float
    learning_rate: float
    number_gain: float  # of StressedNumbers


# A small table is overfitted within a few epochs, and a large one is limited by time instead.
_BY_ROWS = {
    1000: Defaults(depth=3, dropout=0.2, learning_rate=1e-3, number_gain=1.5),
    3000: Defaults(depth=4, dropout=0.1, learning_rate=3e-3, number_gain=5),
    10_000: Defaults(depth=4, dropout=0.1, learning_rate=3e-3, number_gain=5),
    40_000: Defaults(depth=4, dropout=0.025, learning_rate=3e-3, number_gain=5),
}


def defaults_for(n_rows: int, task: Task) -> Defaults:
    """Interpolate between the sizes that were tuned, in the logarithm of the rows."""
    if task == "regression":  # a few numbers teach more than as many labels
        n_rows = max(n_rows, min(5 * n_rows // 2, 3000))
    place, knots = np.log(max(n_rows, 1)), np.log(list(_BY_ROWS))
    depth, *rest = (float(np.interp(place, knots, v)) for v in zip(*_BY_ROWS.values(), strict=True))
    return Defaults(round(depth), *rest)
