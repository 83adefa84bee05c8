"""ForestMLP's reading of rows, fused for prediction on a CPU.

Its four modules take some seventy tensor operations, which for a few rows cost more than
the network does.
"""

from typing import Any

import numpy as np
from torch import Tensor

from torchhdr.core.compiled import as_arrays, checked_kernel
from torchhdr.core.scaling import QuantileScaler
from torchhdr.trees.head_inputs import SOFT_LIMIT, DenseInputs, StressedNumbers
from torchhdr.trees.inputs import InputCodes
from torchhdr.trees.soft_cpu import tanh

_LARGEST, _SOFT_LIMIT = np.finfo(np.float32).max, np.float32(SOFT_LIMIT)


def read_rows(
    x: Tensor,
    scaler: QuantileScaler,
    codes: InputCodes,
    dense: DenseInputs,
    numbers: StressedNumbers,
) -> tuple[Tensor, Tensor]:
    """Give what :meth:`ForestMLP._read_rows` does, for float32 and with no derivatives."""
    n_tables, n_rows, n_features = x.shape
    columns = x.new_empty(n_tables, n_features, n_rows)
    inputs = x.new_empty(n_tables, len(dense.numeric) + dense.width, n_rows)
    _read(
        as_arrays(x.contiguous(), columns, inputs),
        as_arrays(scaler.knots, scaler.scores),
        as_arrays(dense.numeric, numbers.mean, numbers.scale, float(numbers.gain)),
        as_arrays(dense.with_holes, dense.level_column, dense.level_value),
        as_arrays(codes.categorical, codes.level_low, codes.level_high),
    )
    return columns, inputs


@checked_kernel
def _read(tables: Any, quantiles: Any, numbers: Any, indicators: Any, slots: Any) -> None:
    for table in range(len(tables[0])):
        x, columns, inputs = tables[0][table], tables[1][table], tables[2][table]
        _scale(x, columns, *quantiles)
        _stress(x, columns, inputs, *numbers)
        _indicate(x, inputs[2 * len(numbers[0]) :], *indicators)
        _find_slots(x, columns, *slots)


@checked_kernel
def _count_below(ordered: np.ndarray, value: Any) -> int:
    # Halving a fixed number of times leaves no branch to mispredict.
    first, size = 0, len(ordered)
    while size > 1:
        half = size // 2
        first += half * (ordered[first + half - 1] < value)
        size -= half
    return int(first + (ordered[first] < value))


@checked_kernel
def _scale(x: np.ndarray, columns: np.ndarray, knots: np.ndarray, scores: np.ndarray) -> None:
    for column in range(len(columns)):
        own, score = knots[column], scores[column]
        for row in range(len(x)):
            value = np.float64(min(max(x[row, column], own[0]), own[-1]))
            upper = max(_count_below(own, value), 1)
            gap = np.float64(own[upper]) - own[upper - 1]
            share = (value - own[upper - 1]) / gap if gap > 0 else 0.0
            scaled = (1 - share) * score[upper - 1] + share * score[upper]
            columns[column, row] = np.nan if np.isnan(x[row, column]) else scaled


@checked_kernel
def _stress(
    x: Any, scaled: Any, inputs: Any, numeric: Any, mean: Any, scale: Any, gain: float
) -> None:
    for index, column in enumerate(numeric):
        for row in range(len(x)):
            missing = np.isnan(x[row, column])
            soft = _SOFT_LIMIT * tanh((x[row, column] - mean[index]) / scale[index] / _SOFT_LIMIT)
            inputs[index, row] = 0 if missing else gain * soft
            inputs[len(numeric) + index, row] = 0 if missing else gain * scaled[column, row]


@checked_kernel
def _indicate(x: Any, inputs: Any, with_holes: Any, level_column: Any, level_value: Any) -> None:
    for index, column in enumerate(with_holes):
        for row in range(len(x)):
            inputs[index, row] = np.isnan(x[row, column])
    for index, column in enumerate(level_column):
        for row in range(len(x)):
            inputs[len(with_holes) + index, row] = x[row, column] == level_value[index]


@checked_kernel
def _find_slots(x: Any, columns: Any, categorical: Any, level_low: Any, level_high: Any) -> None:
    for index, column in enumerate(categorical):
        low, high = level_low[index], level_high[index]
        for row in range(len(x)):
            value = x[row, column]
            just_above = np.nextafter(np.float64(min(max(value, -_LARGEST), _LARGEST)), np.inf)
            slot = max(_count_below(low, just_above) - 1, 0)
            listed = value <= high[slot]
            columns[column, row] = value if np.isnan(value) else slot * listed
