"""The solver for any operator and device: Chambolle-Pock, with Halpern's anchor and restarts.

The reflected step and the restart rule follow Lu and Yang (2024). With orthonormal rows and no
analysis operator, a step is one of Douglas-Rachford.
"""

import math

import torch
from torch import Tensor

from torchhdr.sparse.operators import (
    Operator,
    bound_norm,
    estimate_row_norms,
    length,
    minres,
    nonzero,
)
from torchhdr.sparse.problem import Point, Problem, beyond_ellipsoid, clip, shrink

_CHECK_EVERY = 20
_ENOUGH_DECAY = 0.2  # of the fixed-point residual, for a restart
_LONGEST_RUN = 0.36  # share of all iterations so far, without one
_LEAST_SQUARES_ITERATIONS = 200
_UNEVEN = 5  # a ratio of row norms that is more than the error of their estimates


def solve_with_matrix(
    problem: Problem, matrix: Tensor, rounding: float, tolerance: float, max_iterations: int
) -> tuple[Point, Tensor, int]:
    """Make the rows orthonormal first, so that their conditioning costs no iterations.

    ``rounding`` is the precision that the matrix came in.
    """
    left, singular, right = torch.linalg.svd(matrix, full_matrices=False)
    rank = max(1, int((singular > singular[0] * rounding * math.sqrt(max(matrix.shape))).sum()))
    left, weights, right = (
        left[:, :rank] * (singular[0] > 0),
        nonzero(singular[:rank]),
        right[:rank],
    )
    reached = problem.y @ left.conj()
    missed = problem.y - reached @ left.mT
    _check_feasible(length(missed), problem.radius, tolerance)
    radius = (problem.radius.square() - length(missed).square()).clamp(min=0).sqrt()
    white = Problem(
        Operator.from_matrix(right), problem.analysis, reached / weights, radius, weights
    )
    start = _damped(reached, weights, radius) @ right.conj()
    point, gap, n_iterations = _iterate(white, start, tolerance, max_iterations)
    dual = point.dual / weights
    dual = dual @ left.mT - missed * (length(dual) * (radius > 0) / nonzero(radius))
    return point._replace(dual=dual), gap, n_iterations


def solve_matrix_free(
    problem: Problem, tolerance: float, max_iterations: int
) -> tuple[Point, Tensor, int]:
    """Use nothing but products with the operators, and bring uneven rows to one norm."""
    forward, adjoint = problem.measure
    rounding, start = torch.finfo(problem.y.dtype).eps, adjoint(problem.y)
    nearest, _ = minres(
        lambda x: adjoint(forward(x)),
        start,
        tolerance=10 * rounding,
        max_iterations=_LEAST_SQUARES_ITERATIONS,
    )
    missed = problem.y - forward(nearest)
    norms = estimate_row_norms(problem.measure, start[:1])
    # A row that is only rounding must not be raised to the level of the rest.
    norms = norms.where(norms > 100 * rounding * norms.max(), nonzero(norms.max()))
    uneven = norms.max() > _UNEVEN * norms.min()
    proven = length(adjoint(missed)) <= rounding**0.5 * length(missed * norms / norms.max())
    _check_feasible(length(missed) * proven, problem.radius, tolerance)
    if not uneven:
        return _iterate(problem, start, tolerance, max_iterations)
    weights = norms * bound_norm(_rows_divided(problem.measure, norms), start[:1])
    measure = _rows_divided(problem.measure, weights)
    even = Problem(measure, problem.analysis, problem.y / weights, problem.radius, weights)
    start = measure.adjoint(_damped(problem.y, weights, problem.radius))
    point, gap, n_iterations = _iterate(even, start, tolerance, max_iterations)
    return point._replace(dual=point.dual / weights), gap, n_iterations


def _rows_divided(operator: Operator, divisors: Tensor) -> Operator:
    return Operator(lambda y: y / divisors, lambda y: y / divisors).after(operator)


def _damped(y: Tensor, weights: Tensor, radius: Tensor) -> Tensor:
    """Divide by the weights, but keep noise in weak directions from setting the steps' scale."""
    return y * weights / (weights.square() + radius.square())


def _check_feasible(distance: Tensor, radius: Tensor, tolerance: float) -> None:
    infeasible = distance > radius + tolerance
    if infeasible.any():
        raise ValueError(
            "The problem is infeasible: for some signal, nothing comes closer to y than "
            f"{float(distance[infeasible].max()):.3g} times its norm. "
            "Raise noise_level to that distance or more."
        )


def _step(problem: Problem, point: Point, scale: Tensor, noisy: bool) -> Point:
    """Take one step of Chambolle-Pock; ``scale`` is the ratio of primal to dual distances."""
    x, dual, signs = point
    pull = problem.measure.adjoint(dual)
    if problem.analysis is None:
        rate = 1 / scale
        new_x = shrink(x.addcmul(pull, scale, value=-1), scale)
        ahead = x.lerp(new_x, 2)
    else:
        rate = math.sqrt(0.5) / scale  # the two operators, stacked, have a norm up to sqrt(2)
        new_x = x.addcmul(pull + problem.analysis.adjoint(signs), scale, value=-math.sqrt(0.5))
        ahead = x.lerp(new_x, 2)
        signs = clip(signs.addcmul(problem.analysis.forward(ahead), rate), 1.0)
    dual = dual.addcmul(problem.measure.forward(ahead) - problem.y, rate)
    if noisy:
        dual = beyond_ellipsoid(dual, problem.weights, rate * problem.radius)
    return Point(new_x, dual, signs)


def _distances(a: Point, b: Point) -> tuple[Tensor, Tensor]:
    primal, dual, signs = (length(first - second) for first, second in zip(a, b, strict=True))
    return primal, dual.hypot(signs)


def _choose(rows: Tensor, chosen: Point, other: Point) -> Point:
    return Point(*(a.where(rows, b) for a, b in zip(chosen, other, strict=True)))


def _iterate(
    problem: Problem, start: Tensor, tolerance: float, max_iterations: int
) -> tuple[Point, Tensor, int]:
    """Run each signal with its own steps and restarts, and retire it once it has converged."""
    no_signs = start[:, :0] if problem.analysis is None else problem.analyse(start)
    point = anchor = Point(*map(torch.zeros_like, (start, problem.y, no_signs)))
    result, gaps = Point(*map(torch.clone, point)), torch.zeros_like(problem.radius[:, 0])
    rows, noisy = torch.arange(len(start), device=start.device), bool(problem.radius.any())
    scale = first_scale = nonzero(length(start)) / math.sqrt(start.shape[1])
    age, first_residual = torch.zeros_like(scale), torch.zeros_like(scale)

    for iteration in range(1, max_iterations + 1):
        previous, stepped = point, _step(problem, point, scale, noisy)
        age = age + 1
        pull = 1 / (age + 1)
        point = Point(
            *(
                old.lerp(new, 2).lerp_(fixed, pull.to(old.dtype))
                for old, new, fixed in zip(previous, stepped, anchor, strict=True)
            )
        )
        if iteration % _CHECK_EVERY > 1 and iteration < max_iterations:
            continue
        primal, dual = _distances(previous, stepped)
        residual = primal.hypot(scale * dual)
        if iteration % _CHECK_EVERY == 1 and iteration < max_iterations:
            first_residual = residual.where(age == 1, first_residual)
            continue

        restart = (residual <= _ENOUGH_DECAY * first_residual) | (age >= _LONGEST_RUN * iteration)
        primal, dual = _distances(anchor, stepped)
        # A side that stands still says only that the other needs longer steps.
        balanced = (scale * primal / nonzero(dual)).sqrt().clamp(scale / 4, scale * 4)
        balanced = balanced.where(dual > 0, scale).clamp(first_scale * 1e-6, first_scale * 1e6)
        scale, age = balanced.where(restart, scale), age * ~restart
        point, anchor = _choose(restart, stepped, point), _choose(restart, stepped, anchor)

        gaps[rows] = gap = problem.gap(stepped)
        for whole, part in zip(result, stepped, strict=True):
            whole[rows] = part
        going = gap > tolerance
        if not going.any():
            break
        if not going.all():
            problem, point, anchor = (
                problem.select(going),
                point.select(going),
                anchor.select(going),
            )
            rows, scale, first_scale, age, first_residual = (
                values[going] for values in (rows, scale, first_scale, age, first_residual)
            )
    return result, gaps, iteration
