"""Sinkhorn's iterations as one Triton kernel, with each cost matrix in registers.

Importing this module imports Triton. With ``TRITON_INTERPRET=1`` it runs on a CPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchhdr.transport import schedule
from torchhdr.transport.schedule import SinkhornResult

_COLUMNS_PER_BLOCK = tl.constexpr(16)
_HEAT, _COOLING = tl.constexpr(schedule.HEAT), tl.constexpr(schedule.COOLING)
_STAGE_TOLERANCE = tl.constexpr(schedule.STAGE_TOLERANCE)
_STAGE_ITERATIONS = tl.constexpr(schedule.STAGE_ITERATIONS)
_LARGEST_SCALING = tl.constexpr(schedule.LARGEST_SCALING)
_LARGEST_OVERSHOOT = tl.constexpr(schedule.LARGEST_OVERSHOOT)
_TINY = tl.constexpr(schedule.TINY)
_FAR = tl.constexpr(1e30)  # the cost of the padding


def solve(x: Tensor, y: Tensor, epsilon: float, tolerance: float, limit: int) -> SinkhornResult:
    """Solve centred float32 clouds ``(batch, n, d)`` and ``(batch, m, d)`` of up to 128 rows."""
    (n_pairs, n, d), m = x.shape, y.shape[1]
    points = torch.cat([x, y], 1)
    # Where each point goes, on average, under the x-y plan and under its own cloud's plan.
    barycentres, outcome = points.new_empty(2, *points.shape), points.new_empty(n_pairs, 4)
    size = max(16, triton.next_power_of_2(max(n, m)))
    with torch.cuda.device_of(points):
        _solve_term[(n_pairs, 3)](
            *(points, barycentres[0], barycentres[1], outcome, n, m, epsilon, tolerance, limit),
            N_COLUMNS=d,
            SIZE=size,
            num_warps=8 if size > 64 else 4,
        )
    x_shift, y_shift = (barycentres[1] - barycentres[0]).split([n, m], 1)
    return SinkhornResult(outcome[:, :3].sum(1), x_shift / n, y_shift / m, outcome[:, 3])


@triton.jit
def _rescale(scaling: tl.tensor, marginal: tl.tensor, overshoot: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(marginal)
    extra = tl.minimum(tl.maximum(root * tl.sqrt(root), 1 / _LARGEST_OVERSHOOT), _LARGEST_OVERSHOOT)
    return scaling * tl.where(overshoot, extra, 1.0) / marginal


@triton.jit(do_not_specialize=["n_x", "n_y", "limit"])
def _solve_term(
    points: tl.tensor,
    across: tl.tensor,
    within: tl.tensor,
    outcome: tl.tensor,
    n_x: tl.tensor,
    n_y: tl.tensor,
    epsilon: tl.tensor,
    tolerance: tl.tensor,
    limit: tl.tensor,
    N_COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Solve one term of one pair: 0 is x to y, 1 is x to x, and 2 is y to y."""
    pair, term = tl.program_id(0).to(tl.int64), tl.program_id(1)
    n, m = tl.where(term == 2, n_y, n_x), tl.where(term == 1, n_x, n_y)
    source = pair * (n_x + n_y) + tl.where(term == 2, n_x, 0)
    target = pair * (n_x + n_y) + tl.where(term == 1, 0, n_x)
    index = tl.arange(0, SIZE)
    is_row, is_column = index < n, index < m
    is_cell = is_row[:, None] & is_column[None, :]

    cost = tl.zeros((SIZE, SIZE), tl.float32)
    for start in range(0, N_COLUMNS, _COLUMNS_PER_BLOCK):
        columns = start + tl.arange(0, _COLUMNS_PER_BLOCK)[None, :]
        cells = points + index[:, None] * N_COLUMNS + columns
        a = tl.load(cells + source * N_COLUMNS, is_row[:, None] & (columns < N_COLUMNS), 0.0)
        b = tl.load(cells + target * N_COLUMNS, is_column[:, None] & (columns < N_COLUMNS), 0.0)
        cost += 0.5 * tl.sum(a * a, 1)[:, None] + 0.5 * tl.sum(b * b, 1)[None, :]
        cost -= tl.dot(a, tl.trans(b), input_precision="tf32x3")

    f, g = tl.zeros((SIZE,), tl.float32), tl.zeros((SIZE,), tl.float32)
    v = tl.full((SIZE,), 1.0, tl.float32)
    error, n_final = tl.full((), _FAR, tl.float32), tl.zeros((), tl.int32)
    if term == 0:
        cost = tl.where(is_cell, cost, _FAR)
        f = tl.where(is_row, tl.min(cost, 1), 0.0)
        g = tl.where(is_column, tl.min(cost - f[:, None], 0), 0.0)
        reduced = tl.where(is_cell, cost - f[:, None] - g[None, :], 0.0)
        warmest = tl.sum(tl.sum(reduced, 1)) / (n * m * _HEAT)
        # NaN or infinity would never cool.
        temperature = tl.where((warmest > epsilon) & (warmest < _FAR), warmest, epsilon)
        plan = tl.zeros((SIZE, SIZE), tl.float32)
        finished = n_final < 0
        while not finished:
            f = tl.where(is_row, tl.min(cost - g[None, :], 1), 0.0)
            plan = tl.exp((f[:, None] - (cost - g[None, :])) / temperature)
            u, v = tl.full((SIZE,), 1.0, tl.float32), tl.full((SIZE,), 1.0, tl.float32)
            final = temperature <= epsilon
            goal = tl.where(final, tolerance, _STAGE_TOLERANCE)
            budget = tl.where(final, limit - n_final, _STAGE_ITERATIONS)
            iteration, going = tl.zeros((), tl.int32), budget > 0
            while going:
                marginal = tl.where(is_row, u * tl.sum(plan * v[None, :], 1) + _TINY, 1.0)
                u = _rescale(u, marginal, iteration > 0)
                marginal = v * tl.sum(plan * u[:, None], 0) * m / n + _TINY
                marginal = tl.where(is_column, marginal, 1.0)
                v = _rescale(v, marginal, iteration > 0)
                error = tl.sum(tl.abs(marginal - 1)) / m
                iteration += 1
                bounded = tl.max(tl.maximum(v, 1 / v)) <= _LARGEST_SCALING
                going = (error > goal) & (iteration < budget) & bounded
            n_final += tl.where(final, iteration, 0)
            finished = final & ((n_final >= limit) | (not (error > tolerance)))
            if not finished:
                g += temperature * tl.log(v)
                temperature = tl.maximum(epsilon, temperature / _COOLING)
        tl.store(outcome + 4 * pair + 3, error)
    else:
        cost = tl.where(index[:, None] == index[None, :], 0.0, tl.maximum(cost, 0.0))
        plan = tl.where(is_cell, tl.exp(-cost / epsilon), 0.0)
        while (error > tolerance) & (n_final < limit):
            marginal = tl.where(is_row, v * tl.sum(plan * v[None, :], 1), 1.0)
            v *= tl.rsqrt(marginal)
            error = tl.sum(tl.abs(marginal - 1)) / n
            n_final += 1

    plan *= v[None, :]
    row_sums = tl.where(is_row, tl.sum(plan, 1), 1.0)
    dual = tl.sum(tl.where(is_row, f - epsilon * tl.log(row_sums / m), 0.0)) / n
    dual += tl.sum(tl.where(is_column, g + epsilon * tl.log(v), 0.0)) / m
    tl.store(outcome + 4 * pair + term, tl.where(term == 0, dual, -0.5 * dual))

    plan /= row_sums[:, None]
    column_sums = tl.maximum(tl.sum(plan, 0), _TINY)
    # A column at a time: tl.dot would need the plan in more shared memory than most GPUs have.
    for column in range(N_COLUMNS):
        a_offsets = (source + index) * N_COLUMNS + column
        b_offsets = (target + index) * N_COLUMNS + column
        reached = tl.sum(plan * tl.load(points + b_offsets, is_column, 0.0)[None, :], 1)
        if term == 0:
            returned = tl.sum(plan * tl.load(points + a_offsets, is_row, 0.0)[:, None], 0)
            tl.store(across + a_offsets, reached, is_row)
            tl.store(across + b_offsets, returned / column_sums, is_column)
        else:
            tl.store(within + a_offsets, reached, is_row)
