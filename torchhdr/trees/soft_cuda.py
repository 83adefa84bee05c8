"""The split layer, leaf layer and dropout of :class:`SoftTrees`, as two Triton kernels.

A program holds one tree's activations in registers, so only the leaves reach memory.
Importing this module imports Triton. With ``TRITON_INTERPRET=1`` it runs on a CPU.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchhdr.core.dropout import DropoutMask
from torchhdr.trees import soft_cpu

_MAX_UNITS = 64  # beyond this, a tree's weights and their gradients outgrow the registers
_CELLS_PER_BLOCK = 2048
_N_WARPS = 4
_PRECISION = "tf32x3"
_SATURATED = tl.constexpr(float(soft_cpu.SATURATED))
_ANY_VALUE = ["n_features", "trees_per_table"]  # each special case would compile anew


def suits(weight: Tensor) -> bool:
    """Tell whether the kernels may run: some gradients are summed in no fixed order."""
    fits = weight.dtype == torch.float32 and weight.shape[-1] <= _MAX_UNITS
    return fits and not torch.are_deterministic_algorithms_enabled()


def forward(tensors: tuple[Tensor, ...], mask: DropoutMask, output: Tensor) -> None:
    """Fill in the leaves."""
    sizes = _sizes(tensors[0], output)
    with torch.cuda.device_of(output):
        grid = (len(output) * triton.cdiv(output.shape[-1], sizes["ROWS"]),)
        _forward[grid](*tensors, output, mask.strip.float(), mask.start, **sizes)


def backward(
    tensors: tuple[Tensor, ...], output_grad: Tensor, kept_share: float, wants_input: bool
) -> tuple[Tensor | None, ...]:
    """Give the gradients of the columns and of the trained tensors."""
    columns, *trained = tensors[:7]
    grads = [torch.empty_like(tensor) for tensor in trained]
    grads[3].zero_()  # the slots', which rows add into
    columns_grad = torch.zeros_like(columns) if wants_input else None
    with torch.cuda.device_of(output_grad):
        _backward[(len(output_grad),)](
            *(*tensors, output_grad, kept_share, columns_grad, *grads),
            **_sizes(columns, output_grad),
        )
    return columns_grad, *grads


def _sizes(columns: Tensor, output: Tensor) -> dict[str, Any]:
    n_trees, n_units, n_rows = output.shape
    padded = max(16, triton.next_power_of_2(n_units))  # the least that tl.dot takes
    return {
        "n_features": columns.shape[1],
        "trees_per_table": n_trees // len(columns),
        "n_rows": n_rows,
        "N_UNITS": n_units,
        "UNITS": padded,
        "ROWS": _CELLS_PER_BLOCK // padded,
        "PRECISION": _PRECISION,
        "num_warps": _N_WARPS,
    }


@triton.jit
def _splits(
    value: tl.tensor,
    unit: tl.tensor,
    is_unit: tl.tensor,
    is_cell: tl.tensor,
    rules: tl.tuple,
) -> tl.tuple:
    """Give the splits, the values less their centres, and each one's slot or -1."""
    slope, shift, missing_route, slot_route, set_start, centre = rules
    missing, start = value != value, tl.load(set_start + unit, is_unit, -1).to(tl.int32)
    in_set = is_cell & (start >= 0) & ~missing
    slot = tl.where(in_set, start + tl.where(in_set, value, 0.0).to(tl.int32), -1)
    centred = value - tl.load(centre + unit, is_unit, 0.0)
    argument = tl.load(slope + unit, is_unit, 0.0) * centred + tl.load(shift + unit, is_unit, 0.0)
    argument = tl.where(in_set, tl.load(slot_route + slot, in_set, 0.0), argument)
    argument = tl.where(missing, tl.load(missing_route + unit, is_unit, 0.0), argument)
    return 2 * tl.sigmoid(2 * argument) - 1, centred, slot


@triton.jit(do_not_specialize=_ANY_VALUE)
def _forward(
    columns: tl.tensor,
    slope: tl.tensor,
    shift: tl.tensor,
    missing_route: tl.tensor,
    slot_route: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    feature: tl.tensor,
    set_start: tl.tensor,
    centre: tl.tensor,
    leaf_sharpness: tl.tensor,
    output: tl.tensor,
    strip: tl.tensor,
    window_start: tl.tensor,
    n_features: tl.tensor,
    trees_per_table: tl.tensor,
    n_rows: tl.tensor,
    N_UNITS: tl.constexpr,
    UNITS: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Compute one tree's leaves for one block of rows."""
    program, n_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(n_rows, ROWS)
    tree, row = program // n_blocks, program % n_blocks * ROWS + tl.arange(0, ROWS)[None, :]
    down, across = tl.arange(0, UNITS)[:, None], tl.arange(0, UNITS)[None, :]
    unit, is_unit = tree * N_UNITS + down, down < N_UNITS
    is_cell = is_unit & (row < n_rows)

    column = tree // trees_per_table * n_features + tl.load(feature + unit, is_unit, 0)
    value = tl.load(columns + column * n_rows + row, is_cell, 0.0)
    rules = slope, shift, missing_route, slot_route, set_start, centre
    splits, _, _ = _splits(value, unit, is_unit, is_cell, rules)
    weights = tl.load(weight + unit * N_UNITS + across, is_unit & (across < N_UNITS), 0.0)
    total = tl.dot(weights, splits, input_precision=PRECISION) + tl.load(bias + unit, is_unit, 0.0)
    kept = tl.load(strip + tl.load(window_start + unit, is_unit, 0) + row, is_cell, 0.0)
    leaves = kept * tl.sigmoid(2 * tl.load(leaf_sharpness) * total)
    tl.store(output + unit * n_rows + row, leaves, is_cell)


@triton.jit(do_not_specialize=_ANY_VALUE)
def _backward(
    columns: tl.tensor,
    slope: tl.tensor,
    shift: tl.tensor,
    missing_route: tl.tensor,
    slot_route: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    feature: tl.tensor,
    set_start: tl.tensor,
    centre: tl.tensor,
    leaf_sharpness: tl.tensor,
    output: tl.tensor,
    output_grad: tl.tensor,
    kept_share: tl.tensor,
    columns_grad: tl.tensor,
    slope_grad: tl.tensor,
    shift_grad: tl.tensor,
    missing_grad: tl.tensor,
    slot_grad: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    n_features: tl.tensor,
    trees_per_table: tl.tensor,
    n_rows: tl.tensor,
    N_UNITS: tl.constexpr,
    UNITS: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Compute one tree's gradients, over all rows."""
    tree = tl.program_id(0).to(tl.int64)
    down, across = tl.arange(0, UNITS)[:, None], tl.arange(0, UNITS)[None, :]
    unit, is_unit = tree * N_UNITS + down, down < N_UNITS
    link, is_link = unit * N_UNITS + across, is_unit & (across < N_UNITS)
    column = tree // trees_per_table * n_features + tl.load(feature + unit, is_unit, 0)
    backwards, gain = tl.trans(tl.load(weight + link, is_link, 0.0)), 2 * tl.load(leaf_sharpness)

    by_weight, by_bias = tl.zeros((UNITS, UNITS), tl.float32), tl.zeros((UNITS, 1), tl.float32)
    by_slope, by_shift, by_missing = by_bias, by_bias, by_bias
    first = tl.zeros((), tl.int32)
    while first < n_rows:
        row = first + tl.arange(0, ROWS)[None, :]
        is_cell = is_unit & (row < n_rows)
        value = tl.load(columns + column * n_rows + row, is_cell, 0.0)
        rules = slope, shift, missing_route, slot_route, set_start, centre
        splits, centred, slot = _splits(value, unit, is_unit, is_cell, rules)
        # This is 0 for a dropped leaf, so the mask is not needed again.
        leaves = tl.load(output + unit * n_rows + row, is_cell, 0.0)
        leaf_grad = tl.load(output_grad + unit * n_rows + row, is_cell, 0.0)
        leaf_grad *= gain * leaves * (1 - kept_share * leaves)
        by_bias += tl.sum(leaf_grad, 1, keep_dims=True)
        by_weight += tl.dot(leaf_grad, tl.trans(splits), input_precision=PRECISION)

        step = tl.dot(backwards, leaf_grad, input_precision=PRECISION) * (1 - splits * splits)
        # A saturated split must pass nothing back, however large its input.
        step = tl.where(tl.abs(splits) < _SATURATED, step, 0.0)
        is_number = (value == value) & (slot < 0)
        by_missing += tl.sum(tl.where(value != value, step, 0.0), 1, keep_dims=True)
        by_shift += tl.sum(tl.where(is_number, step, 0.0), 1, keep_dims=True)
        by_slope += tl.sum(tl.where(is_number, step * centred, 0.0), 1, keep_dims=True)
        tl.atomic_add(slot_grad + slot, step, slot >= 0, sem="relaxed")
        if columns_grad is not None:
            step *= tl.load(slope + unit, is_unit, 0.0)
            place = columns_grad + column * n_rows + row
            tl.atomic_add(place, step, is_cell & is_number, sem="relaxed")
        first += ROWS

    tl.store(weight_grad + link, by_weight, is_link)
    tl.store(bias_grad + unit, by_bias, is_unit)
    tl.store(slope_grad + unit, by_slope, is_unit)
    tl.store(shift_grad + unit, by_shift, is_unit)
    tl.store(missing_grad + unit, by_missing, is_unit)
