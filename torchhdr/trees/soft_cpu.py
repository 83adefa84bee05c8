"""The split layer, leaf layer and dropout of :class:`SoftTrees`, fused for a CPU.

One tree's activations fit in the first-level cache, so the kernels make one pass over
memory where tensor operations make dozens. Every inner loop runs over rows, and vectorizes.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchhdr.core.compiled import count_parts, kernel, parallel_kernel, run_in_parts
from torchhdr.core.dropout import DropoutMask

UNROLL = 4  # the kernels take units four at a time
_MAX_UNITS = 128  # beyond this, BLAS multiplies the blocks faster

_ZERO, _HALF, _ONE, _TWO = map(np.float32, [0, 0.5, 1, 2])
# A rational approximation of tanh, within 4e-7, in powers of x squared from the highest.
_TANH_LIMIT, _SATURATED = map(np.float32, [7.9, 1 - 5e-7])
_NUMERATOR = tuple(map(np.float32, [1.5406233e-08, 2.2008095e-05, 0.003578086, 0.13449861, 1.0]))
_DENOMINATOR = tuple(map(np.float32, [8.590061e-07, 0.00034221596, 0.026188804, 0.4678319, 1.0]))


def suits(weight: Tensor) -> bool:
    """Tell whether the kernels handle blocks of this type and size."""
    n_units = weight.shape[-1]
    return weight.dtype == torch.float32 and n_units <= _MAX_UNITS and n_units % UNROLL == 0


def leaves(
    columns: Tensor, trained: tuple[Tensor, ...], fixed: tuple[Tensor, ...], mask: DropoutMask
) -> Tensor:
    """Compute what :meth:`SoftTrees.forward` does, from the tensors that it names."""
    inputs = (columns.contiguous(), *trained)
    if not torch.is_grad_enabled():
        return _forward(fixed, mask, inputs)
    output: Tensor = _Leaves.apply(fixed, mask, *inputs)
    return output


def _forward(fixed: tuple[Tensor, ...], mask: DropoutMask, inputs: tuple[Tensor, ...]) -> Tensor:
    columns, bias = inputs[0], inputs[-1]
    output = bias.new_empty(*bias.shape, columns.shape[-1])
    arguments = (*inputs, *fixed, output, mask.strip, mask.start)
    run_in_parts(_forward_part, _forward_parts, count_parts(), *arguments)
    return output


class _Leaves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fixed: tuple[Tensor, ...], mask: DropoutMask, *inputs: Tensor) -> Tensor:
        output = _forward(fixed, mask, inputs)
        ctx.save_for_backward(*inputs, *fixed, output)
        ctx.n_inputs, ctx.kept_share = len(inputs), np.float32(1 - mask.rate)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, n_parts = ctx.saved_tensors, count_parts()
        columns, slope, shift, missing_route, slot_route, weight, bias = saved[: ctx.n_inputs]
        wants_input = ctx.needs_input_grad[2]
        # Trees share columns and may share slots, so each part adds into a copy of its own.
        columns_grad = columns.new_zeros(n_parts if wants_input else 0, *columns.shape)
        slot_grad = slot_route.new_zeros(n_parts, len(slot_route))
        split_grads = [torch.zeros_like(tensor) for tensor in (slope, shift, missing_route)]
        leaf_grads = [torch.empty_like(tensor) for tensor in (weight, bias)]
        grads = (columns_grad, *split_grads, slot_grad, *leaf_grads)
        arguments = (*saved, output_grad.contiguous(), ctx.kept_share, *grads)
        run_in_parts(_backward_part, _backward_parts, n_parts, *arguments)
        input_grad = columns_grad.sum(0) if wants_input else None
        return None, None, input_grad, *split_grads, slot_grad.sum(0), *leaf_grads


@kernel
def tanh(x: Any) -> Any:
    """Give tanh of a float32, in a form that vectorizes."""
    # Written as choices, which pass a NaN on where min and max would hide it.
    x = _TANH_LIMIT if x > _TANH_LIMIT else x
    x = -_TANH_LIMIT if x < -_TANH_LIMIT else x
    square, numerator, denominator = x * x, _NUMERATOR[0], _DENOMINATOR[0]
    for power in range(1, len(_NUMERATOR)):
        numerator = numerator * square + _NUMERATOR[power]
        denominator = denominator * square + _DENOMINATOR[power]
    return x * numerator / denominator


@kernel
def _leaf(x: Any) -> Any:
    return _HALF * (_ONE + tanh(x))


@kernel
def _compute_splits(tree: int, arrays: tuple[Any, ...], splits: np.ndarray) -> None:
    columns, slope, shift, missing_route, slot_route, _, _, feature, set_start, centre = arrays[:10]
    table = columns[tree * len(columns) // len(feature)]
    for unit in range(len(splits)):
        column, start = np.uint32(feature[tree, unit]), set_start[tree, unit]
        if_missing = missing_route[tree, unit]
        if start < 0:
            a, t, b = slope[tree, unit], centre[tree, unit], shift[tree, unit]
            for row in range(splits.shape[1]):
                value = table[column, row]
                splits[unit, row] = tanh(if_missing if np.isnan(value) else a * (value - t) + b)
        else:
            for row in range(splits.shape[1]):
                value = table[column, row]
                splits[unit, row] = (
                    if_missing if np.isnan(value) else slot_route[np.uint32(start + int(value))]
                )
            for row in range(splits.shape[1]):
                splits[unit, row] = tanh(splits[unit, row])


@kernel
def _multiply(weights: np.ndarray, units: np.ndarray, total: np.ndarray) -> None:
    """Set ``total`` to ``weights @ units``, for one vector of weights."""
    total[:] = _ZERO
    for block in range(len(units) // UNROLL):
        i = UNROLL * block
        a, b, c, d = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        for row in range(len(total)):
            total[row] += (
                a * units[i, row]
                + b * units[i + 1, row]
                + c * units[i + 2, row]
                + d * units[i + 3, row]
            )


@kernel
def _correlate(vector: np.ndarray, units: np.ndarray, result: np.ndarray) -> None:
    """Set ``result`` to ``units @ vector``."""
    for block in range(len(units) // UNROLL):
        i = UNROLL * block
        a = b = c = d = _ZERO
        for row in range(len(vector)):
            a += vector[row] * units[i, row]
            b += vector[row] * units[i + 1, row]
            c += vector[row] * units[i + 2, row]
            d += vector[row] * units[i + 3, row]
        result[i], result[i + 1], result[i + 2], result[i + 3] = a, b, c, d


@kernel
def _forward_part(part: Any, n_parts: int, arrays: tuple[Any, ...]) -> None:
    weight, bias = arrays[5:7]
    sharpness, (output, strip, window_start) = arrays[10][0], arrays[11:]
    n_trees, n_units, n_rows = output.shape
    splits, total = np.empty((n_units, n_rows), np.float32), np.empty(n_rows, np.float32)
    by_leaf = np.empty(n_units, np.float32)
    for tree in range(n_trees * part // n_parts, n_trees * (part + 1) // n_parts):
        _compute_splits(tree, arrays[:10], splits)
        if n_rows == 1:  # loops over one row would cost more to set up than to run
            _correlate(splits.reshape(n_units), weight[tree], by_leaf)
            for leaf in range(n_units):
                kept = strip[window_start[tree * n_units + leaf]]
                output[tree, leaf, 0] = kept * _leaf(sharpness * (by_leaf[leaf] + bias[tree, leaf]))
            continue
        for leaf in range(n_units):
            _multiply(weight[tree, leaf], splits, total)
            window, b = strip[window_start[tree * n_units + leaf] :], bias[tree, leaf]
            for row in range(n_rows):
                output[tree, leaf, row] = window[row] * _leaf(sharpness * (total[row] + b))


@kernel
def _backward_part(part: Any, n_parts: int, arrays: tuple[Any, ...]) -> None:
    columns, slope, _, _, _, weight, _, feature, set_start, centre = arrays[:10]
    gain, (output, output_grad, kept_share, columns_grad) = _TWO * arrays[10][0], arrays[11:15]
    slope_grad, shift_grad, missing_grad, slot_grad, weight_grad, bias_grad = arrays[15:]
    n_trees, n_units, n_rows = output.shape
    splits = np.empty((n_units, n_rows), np.float32)
    leaf_grad, grad = np.empty_like(splits), np.empty(n_rows, np.float32)
    for tree in range(n_trees * part // n_parts, n_trees * (part + 1) // n_parts):
        # Recomputing the splits is quicker than reading them back from memory.
        _compute_splits(tree, arrays[:10], splits)
        for leaf in range(n_units):
            total = _ZERO
            for row in range(n_rows):
                # This is 0 for a dropped leaf, so the mask is not needed again.
                value = output[tree, leaf, row]
                step = output_grad[tree, leaf, row] * gain * value * (_ONE - kept_share * value)
                leaf_grad[leaf, row] = step
                total += step
            bias_grad[tree, leaf] = total
            _correlate(leaf_grad[leaf], splits, weight_grad[tree, leaf])

        table = tree * len(columns) // n_trees
        for unit in range(n_units):
            _multiply(weight[tree, :, unit], leaf_grad, grad)
            values, t = columns[table, feature[tree, unit]], centre[tree, unit]
            by_missing = by_shift = by_slope = _ZERO
            for row in range(n_rows):
                split, missing = splits[unit, row], np.isnan(values[row])
                # A saturated split must pass nothing back, however large its input.
                step = grad[row] * (_ONE - split * split) if abs(split) < _SATURATED else _ZERO
                grad[row] = _ZERO if missing else step
                by_missing += step if missing else _ZERO
                by_shift += grad[row]
                by_slope += _ZERO if missing else step * (values[row] - t)
            missing_grad[tree, unit] = by_missing
            start = set_start[tree, unit]
            if start >= 0:
                for row in range(n_rows):
                    if not np.isnan(values[row]):
                        slot_grad[part, np.uint32(start + int(values[row]))] += grad[row]
                continue
            slope_grad[tree, unit], shift_grad[tree, unit] = by_slope, by_shift
            if len(columns_grad):
                target, a = columns_grad[part, table, feature[tree, unit]], slope[tree, unit]
                for row in range(n_rows):
                    target[row] += a * grad[row]


@parallel_kernel
def _forward_parts(n_parts: int, arrays: tuple[Any, ...]) -> None:
    for part in numba.prange(n_parts):
        _forward_part(np.int64(part), n_parts, arrays)


@parallel_kernel
def _backward_parts(n_parts: int, arrays: tuple[Any, ...]) -> None:
    for part in numba.prange(n_parts):
        _backward_part(np.int64(part), n_parts, arrays)
