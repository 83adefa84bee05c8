"""Basis pursuit for real matrices on a CPU, by following the Lasso's path to its end.

The path is that of Osborne, Presnell and Turlach (2000). Between two changes of support,
``x = fit - penalty * slope`` and ``y - Ax = missed + penalty * equiangular``. Each segment is
computed afresh from a QR factorization of the support's columns, so errors do not add up.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from torchhdr.core.compiled import count_parts, kernel, parallel_kernel, run_in_parts
from torchhdr.sparse.problem import Point, Problem

_IN_SPAN = 1e-10  # a column with a smaller cosine to the residual adds nothing to the support
_STEPS_PER_ATOM = 10  # paths take about 2; more means that ties have made a cycle


def follow_paths(
    problem: Problem, matrix: Tensor, tolerance: float, max_iterations: int
) -> tuple[Point, int]:
    """Give the end of each path, or where it stopped, and the most steps that one took."""
    y, columns = problem.y.contiguous(), matrix.mT.contiguous()
    x, dual = y.new_zeros(len(y), len(columns)), torch.zeros_like(y)
    n_steps = y.new_zeros(len(y), dtype=torch.long)
    limit = min(max_iterations, _STEPS_PER_ATOM * min(matrix.shape))
    given = (columns, columns.norm(dim=1), y, problem.radius.flatten().contiguous())
    settings = (max(tolerance / 100, 1e-14), limit)
    n_parts = min(count_parts(), len(y))
    run_in_parts(_follow_part, _follow_parts, n_parts, *given, *settings, x, dual, n_steps)
    return Point(x, dual, x[:, :0]), int(n_steps.max())


@kernel
def _dot(a: np.ndarray, b: np.ndarray, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += a[i] * b[i]
    return total


@kernel
def _add(target: np.ndarray, factor: float, source: np.ndarray, size: int) -> None:
    for i in range(size):
        target[i] += factor * source[i]


@kernel
def _append(basis: np.ndarray, factor: np.ndarray, size: int, column: np.ndarray) -> None:
    """Extend ``columns = factor @ basis``, with ``factor`` lower triangular, by one column."""
    new, m = basis[size], len(column)
    for i in range(m):
        new[i] = column[i]
    factor[size] = 0.0
    for _ in range(2):  # Gram-Schmidt is accurate when done twice
        for i in range(size):
            overlap = _dot(basis[i], new, m)
            factor[size, i] += overlap
            _add(new, -overlap, basis[i], m)
    factor[size, size] = np.sqrt(_dot(new, new, m))
    for i in range(m):
        new[i] /= factor[size, size]


@kernel
def _remove(basis: np.ndarray, factor: np.ndarray, size: int, position: int) -> None:
    """Delete one column, and restore the triangle by Givens rotations."""
    for i in range(position, size - 1):
        for j in range(size):
            factor[i, j] = factor[i + 1, j]
    for i in range(position, size - 1):
        radius = np.hypot(factor[i, i], factor[i, i + 1])
        cos, sin = factor[i, i] / radius, factor[i, i + 1] / radius
        for j in range(i, size - 1):
            a, b = factor[j, i], factor[j, i + 1]
            factor[j, i], factor[j, i + 1] = cos * a + sin * b, cos * b - sin * a
        for j in range(basis.shape[1]):
            a, b = basis[i, j], basis[i + 1, j]
            basis[i, j], basis[i + 1, j] = cos * a + sin * b, cos * b - sin * a


@kernel
def _next_to_enter(
    columns: np.ndarray, norms: np.ndarray, missed: np.ndarray, equiangular: np.ndarray
) -> tuple[float, int, float]:
    """Give the penalty at which a column's correlation next meets it, that column and its sign."""
    floor = _IN_SPAN * np.sqrt(_dot(missed, missed, len(missed)))
    penalty, atom, sign = 0.0, -1, 0.0
    for j in range(len(columns)):
        column, fixed, rate = columns[j], 0.0, 0.0
        for i in range(len(column)):
            fixed += column[i] * missed[i]
            rate += column[i] * equiangular[i]
        side = 1.0 if fixed > 0 else -1.0
        meeting = abs(fixed) / max(1 - side * rate, 1e-300)
        if meeting > penalty and abs(fixed) > floor * norms[j]:
            penalty, atom, sign = meeting, j, side
    return penalty, atom, sign


@kernel
def _follow(signal: int, basis: np.ndarray, factor: np.ndarray, arrays: tuple[Any, ...]) -> None:
    columns, norms, ys, radii, slack, limit, x, dual, n_steps = arrays
    y, radius = ys[signal], radii[signal] if radii[signal] > slack else 0.0
    capacity, m = basis.shape
    support, signs = np.empty(capacity, np.int64), np.empty(capacity)
    fit, slope = np.empty(capacity), np.empty(capacity)
    missed, equiangular = np.empty(m), np.empty(m)
    size, penalty, end = 0, np.inf, 0.0
    for step in range(1, limit + 1):
        n_steps[signal] = step
        for i in range(m):
            missed[i], equiangular[i] = y[i], 0.0
        for i in range(size):
            fit[i] = _dot(basis[i], missed, m)
            slope[i] = (signs[i] - _dot(factor[i], slope, i)) / factor[i, i]
            _add(missed, -fit[i], basis[i], m)
            _add(equiangular, slope[i], basis[i], m)
        leaving, position = 0.0, -1
        for i in range(size - 1, -1, -1):
            _add(missed, -_dot(basis[i], missed, m), basis[i], m)  # it may be far shorter than y
            fit[i], slope[i] = fit[i] / factor[i, i], slope[i] / factor[i, i]
            _add(fit, -fit[i], factor[i], i)
            _add(slope, -slope[i], factor[i], i)
            if signs[i] * fit[i] * norms[support[i]] < -slack and fit[i] / slope[i] > leaving:
                leaving, position = fit[i] / slope[i], i

        squared = _dot(missed, missed, m)
        entering, atom, sign = 0.0, -1, 0.0
        if size < capacity and (radius > 0 or squared > slack**2):
            entering, atom, sign = _next_to_enter(columns, norms, missed, equiangular)
        end = 0.0
        if radius**2 > squared:
            end = np.sqrt((radius**2 - squared) / max(_dot(equiangular, equiangular, m), 1e-300))
        if max(entering, leaving) <= end or step == limit:
            break
        penalty = min(penalty, max(entering, leaving))
        if entering > leaving:
            _append(basis, factor, size, columns[atom])
            support[size], signs[size] = atom, sign
            size += 1
        else:
            _remove(basis, factor, size, position)
            size -= 1
            for i in range(position, size):
                support[i], signs[i] = support[i + 1], signs[i + 1]

    for i in range(size):
        value = fit[i] - end * slope[i]
        x[signal, support[i]] = value if abs(value) * norms[support[i]] > slack else 0.0
    for i in range(m if size else 0):
        dual[signal, i] = -equiangular[i] - missed[i] / (end if end > 0 else penalty)


@kernel
def _follow_part(part: Any, n_parts: int, arrays: tuple[Any, ...]) -> None:
    n_atoms, m = arrays[0].shape
    capacity = min(n_atoms, m)
    basis, factor = np.empty((capacity, m)), np.empty((capacity, capacity))
    for signal in range(part, len(arrays[2]), n_parts):
        _follow(signal, basis, factor, arrays)


@parallel_kernel
def _follow_parts(n_parts: int, arrays: tuple[Any, ...]) -> None:
    for part in numba.prange(n_parts):
        _follow_part(np.int64(part), n_parts, arrays)
