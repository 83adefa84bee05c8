"""Sinkhorn's iterations on a CPU, compiled, one pair of clouds at a time and in cache."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from torchhdr.core.compiled import count_parts, kernel, parallel_kernel, run_in_parts
from torchhdr.transport.schedule import (
    COOLING,
    HEAT,
    LARGEST_OVERSHOOT,
    LARGEST_SCALING,
    SMALLEST_EXPONENT,
    STAGE_ITERATIONS,
    STAGE_TOLERANCE,
    TINY,
    SinkhornResult,
)

_COSTS_PER_CHUNK = 2**19

# exp(x) is the 128th power of a Taylor series at x / 128: unlike a call to libm, it vectorizes.
_SERIES = tuple(np.float32(128.0**-k / np.prod(np.arange(1, k + 1))) for k in range(7, -1, -1))
_N_SQUARINGS = 7


def solve(x: Tensor, y: Tensor, epsilon: float, tolerance: float, limit: int) -> SinkhornResult:
    """Solve centred clouds ``(batch, n, d)`` and ``(batch, m, d)``, in ``limit`` iterations."""
    n_pairs = max(count_parts(), _COSTS_PER_CHUNK // max(x.shape[1], y.shape[1]) ** 2)
    chunks = zip(x.split(n_pairs), y.split(n_pairs), strict=True)
    results = [_solve_chunk(*pair, (epsilon, tolerance, limit)) for pair in chunks]
    return SinkhornResult(*map(torch.cat, zip(*results, strict=True)))


def _solve_chunk(x: Tensor, y: Tensor, settings: tuple[float, float, int]) -> SinkhornResult:
    products = [a @ b.mT for a, b in ((x, y), (x, x), (y, y))]
    outcome = x.new_empty(len(x), 2, dtype=torch.float64)
    n_parts = min(len(x), count_parts())
    run_in_parts(_solve_part, _solve_parts, n_parts, *products, outcome, *settings)
    cross, x_plan, y_plan = products  # each overwritten by its plan, with rows that sum to 1
    x_gradient = torch.baddbmm(x_plan @ x, cross, y, alpha=-1) / x.shape[1]
    y_gradient = (y_plan @ y - cross.mT @ x / cross.sum(1)[..., None].clamp(min=TINY)) / y.shape[1]
    divergence, error = outcome.to(x.dtype).T
    return SinkhornResult(divergence, x_gradient, y_gradient, error)


@kernel
def _exponentiate(row: np.ndarray) -> None:
    zero, smallest = row.dtype.type(0), row.dtype.type(SMALLEST_EXPONENT)
    if row.itemsize == 8:
        for j in range(len(row)):
            row[j] = np.exp(row[j]) if row[j] > smallest else zero
        return
    for j in range(len(row)):
        exponent = row[j] if row[j] > smallest else smallest
        value = _SERIES[0]
        for k in range(1, len(_SERIES)):
            value = value * exponent + _SERIES[k]
        for _ in range(_N_SQUARINGS):
            value *= value
        row[j] = value if row[j] > smallest else zero


@kernel
def _dot(a: np.ndarray, b: np.ndarray) -> Any:
    total = a.dtype.type(0)
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@kernel
def _least_difference(a: np.ndarray, b: np.ndarray, lanes: np.ndarray) -> Any:
    """Give the minimum of ``a - b``; halving the array vectorizes where a running one does not."""
    for j in range(len(a)):
        lanes[j] = a[j] - b[j]
    size = len(a)
    while size > 1:
        upper = lanes[(size + 1) // 2 : size]
        for j in range(len(upper)):
            lanes[j] = upper[j] if upper[j] < lanes[j] else lanes[j]
        size = (size + 1) // 2
    return lanes[0]


@kernel
def _rescale(scaling: np.ndarray, sums: np.ndarray, overshoot: bool) -> tuple[float, bool]:
    """Move scalings so that their marginals near 1; give the error before, and if they grew."""
    real = scaling.dtype.type
    one, tiny, bound, large = real(1), real(TINY), real(LARGEST_OVERSHOOT), real(LARGEST_SCALING)
    error, n_large = real(0), 0
    for i in range(len(scaling)):
        marginal = scaling[i] * sums[i] + tiny
        error += abs(marginal - one)
        root = np.sqrt(one / marginal)
        extra = min(max(root * np.sqrt(root), one / bound), bound) if overshoot else one
        scaling[i] *= extra / marginal
        n_large += (scaling[i] > large) | (scaling[i] * large < one)
    return error / len(scaling), n_large > 0


@kernel
def _row_sums(plan: np.ndarray, v: np.ndarray, sums: np.ndarray) -> None:
    n, m = plan.shape
    for block in range(n // 4):  # four rows at once share the reads of v
        i = 4 * block
        a = b = c = d = plan.dtype.type(0)
        for j in range(m):
            a += plan[i, j] * v[j]
            b += plan[i + 1, j] * v[j]
            c += plan[i + 2, j] * v[j]
            d += plan[i + 3, j] * v[j]
        sums[i], sums[i + 1], sums[i + 2], sums[i + 3] = a, b, c, d
    for i in range(n - n % 4, n):
        sums[i] = _dot(plan[i], v)


@kernel
def _column_sums(plan: np.ndarray, u: np.ndarray, sums: np.ndarray) -> None:
    n, m = plan.shape
    sums[:] = 0
    for block in range(n // 4):
        i = 4 * block
        a, b, c, d = u[i], u[i + 1], u[i + 2], u[i + 3]
        for j in range(m):
            sums[j] += a * plan[i, j] + b * plan[i + 1, j] + c * plan[i + 2, j] + d * plan[i + 3, j]
    for i in range(n - n % 4, n):
        for j in range(m):
            sums[j] += u[i] * plan[i, j]


@kernel
def _normalize_rows(plan: np.ndarray, v: np.ndarray, sums: np.ndarray) -> None:
    _row_sums(plan, v, sums)
    for i in range(len(plan)):
        share = plan.dtype.type(1) / sums[i]
        for j in range(len(v)):
            plan[i, j] *= share * v[j]


@kernel
def _solve_cross(
    cost: np.ndarray, plan: np.ndarray, epsilon: float, tolerance: float, limit: int
) -> tuple[float, float]:
    """Write the plan, and give its regularized cost and its marginal error."""
    n, m = cost.shape
    real = cost.dtype.type
    f, u, row_sums = np.empty(n, cost.dtype), np.empty(n, cost.dtype), np.empty(n, cost.dtype)
    g, v, sums = np.zeros(m, cost.dtype), np.ones(m, cost.dtype), np.empty(m, cost.dtype)
    least = np.full(m, np.inf, cost.dtype)
    for i in range(n):
        f[i] = _least_difference(cost[i], g, sums)
        for j in range(m):
            reduced = cost[i, j] - f[i]
            least[j] = reduced if reduced < least[j] else least[j]
    g[:] = least
    _row_sums(cost, v, row_sums)
    warmest = (row_sums.mean() / m - f.mean() - g.mean()) / HEAT
    temperature = warmest if epsilon < warmest < np.inf else epsilon  # NaN would never cool

    error, n_final = np.inf, 0
    while True:
        inverse = real(1 / temperature)
        for i in range(n):
            f[i] = _least_difference(cost[i], g, sums)
            for j in range(m):
                plan[i, j] = (f[i] - (cost[i, j] - g[j])) * inverse
        _exponentiate(plan.reshape(-1))
        u[:], v[:] = 1, 1
        final = temperature <= epsilon
        # Rows of u * plan * v sum to 1, and so its columns should sum to n / m.
        for iteration in range(limit - n_final if final else STAGE_ITERATIONS):
            _row_sums(plan, v, row_sums)
            _rescale(u, row_sums, iteration > 0)
            _column_sums(plan, u, sums)
            sums *= real(m / n)
            error, grew = _rescale(v, sums, iteration > 0)
            n_final += final
            if grew or not error > (tolerance if final else STAGE_TOLERANCE):
                break
        if final and (n_final >= limit or not error > tolerance):
            break
        g += real(temperature) * np.log(v)
        temperature = max(epsilon, temperature / COOLING)

    _normalize_rows(plan, v, row_sums)
    dual = 0.0
    for i in range(n):
        dual += (f[i] - epsilon * np.log(row_sums[i] / m)) / n
    for j in range(m):
        dual += (g[j] + epsilon * np.log(v[j])) / m
    return dual, error


@kernel
def _solve_symmetric(plan: np.ndarray, epsilon: float, tolerance: float, limit: int) -> float:
    """Turn a cloud's Gram matrix into its plan onto itself, and give half the regularized cost."""
    n, real = len(plan), plan.dtype.type
    half_norms, inverse = np.diag(plan) * real(0.5), real(1 / epsilon)
    for i in range(n):
        for j in range(n):
            gain = plan[i, j] - half_norms[i] - half_norms[j]
            plan[i, j] = gain * inverse if gain < 0 else real(0)
    _exponentiate(plan.reshape(-1))
    u, sums = np.ones(n, plan.dtype), np.empty(n, plan.dtype)
    for _ in range(limit):
        _row_sums(plan, u, sums)
        error = real(0)
        for i in range(n):
            error += abs(u[i] * sums[i] - real(1))
            u[i] = np.sqrt(u[i] / sums[i])
        if not error > n * tolerance:
            break
    _normalize_rows(plan, u, sums)
    return float(epsilon * np.log(n * u / sums).mean() / 2)


@kernel
def _solve_part(part: Any, n_parts: int, arrays: tuple[Any, ...]) -> None:
    cross, x_gram, y_gram, outcome, epsilon, tolerance, limit = arrays
    cost, half = np.empty(cross.shape[1:], cross.dtype), cross.dtype.type(0.5)
    for pair in range(part, len(cross), n_parts):
        x_half, y_half = half * np.diag(x_gram[pair]), half * np.diag(y_gram[pair])
        for i in range(len(x_half)):
            for j in range(len(y_half)):
                cost[i, j] = x_half[i] + y_half[j] - cross[pair, i, j]
        value, outcome[pair, 1] = _solve_cross(cost, cross[pair], epsilon, tolerance, limit)
        value -= _solve_symmetric(x_gram[pair], epsilon, tolerance, limit)
        outcome[pair, 0] = value - _solve_symmetric(y_gram[pair], epsilon, tolerance, limit)


@parallel_kernel
def _solve_parts(n_parts: int, arrays: tuple[Any, ...]) -> None:
    for part in numba.prange(n_parts):
        _solve_part(np.int64(part), n_parts, arrays)
