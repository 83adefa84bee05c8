"""Gradients of a pursuit, from its optimality conditions instead of its iterations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchhdr.sparse.operators import Map, inner, length, minres, nonzero
from torchhdr.sparse.problem import Point, Problem

_MAX_ITERATIONS = 20_000
_ITERATIONS_PER_UNKNOWN = 10  # without rounding, one would do
_MAX_ENTRIES = 2**22  # of a Jacobian that is formed


class _Root(torch.autograd.Function):
    """Make ``x`` move so that conditions which hold at ``x`` go on holding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, solve: Callable[[Tensor], Point], *conditions: Tensor) -> Any:
        ctx.solve = solve
        return x.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        with torch.autocast(gradient.device.type, enabled=False):
            return None, None, *ctx.solve(-gradient)


def attach_gradient(problem: Problem, point: Point, tolerance: float) -> Tensor:
    """Give ``point.x``, differentiable in all that ``problem`` was built from.

    The conditions are those of the solution's face: the multipliers balance, the constraint
    is tight, and coefficients that are zero stay so.
    """
    x, dual, signs = point
    coefficients = problem.analyse(x)
    misfit = problem.measure.forward(x) - problem.y - problem.radius * dual / nonzero(length(dual))
    if not (misfit.requires_grad or coefficients.requires_grad):
        return x
    modulus = coefficients.detach().abs()
    support = modulus > 0
    balance, zeros = problem.measure.adjoint(dual), signs
    if problem.analysis is not None:
        # These coefficients are never exactly zero, but their signs are clipped exactly.
        support = modulus > tolerance * modulus.mean(-1, keepdim=True)
        support &= signs.abs() > 1 - 10 * torch.finfo(modulus.dtype).eps
        balance = balance + problem.analysis.adjoint(coefficients.sgn().where(support, signs))
        zeros = coefficients * ~support
    solve = partial(_solve_linearized, problem, point, coefficients.detach() * support)
    root: Tensor = _Root.apply(x, solve, balance, misfit, zeros)
    return root


def _solve_linearized(
    problem: Problem, point: Point, coefficients: Tensor, gradient: Tensor
) -> Point:
    """Solve with the Jacobian of the conditions: by MINRES, and directly where that falls short."""
    support = coefficients != 0
    if problem.analysis is None:
        gradient, free = (
            gradient * support,
            [support, torch.ones_like(point.dual, dtype=torch.bool)],
        )
    else:
        free = [*(torch.ones_like(part, dtype=torch.bool) for part in point[:2]), ~support]
    target = torch.cat([gradient, *map(torch.zeros_like, point[1:])], 1)
    unknowns, rounding = torch.cat(free, 1), torch.finfo(target.dtype).eps
    n_unknowns = unknowns.sum(1) * (1 + target.is_complex())
    small = n_unknowns * target.shape[1] <= _MAX_ENTRIES
    limit = _ITERATIONS_PER_UNKNOWN * int(n_unknowns.max()) if small.all() else _MAX_ITERATIONS
    jacobian = _linearize(problem, point, coefficients)
    packed, finished = minres(jacobian, target, tolerance=rounding**0.6, max_iterations=limit)
    inexact = (length(jacobian(packed) - target) > rounding**0.4 * length(target))[:, 0]
    if (inexact & ~finished & ~small).any():
        raise RuntimeError(
            "The gradient cannot be found: the solution is barely determined by its measurements. "
            "Take more of them, or raise noise_level."
        )
    for row in (inexact & small).nonzero():
        own = _linearize(problem.select(row), point.select(row), coefficients[row])
        packed[row] = _solve_directly(own, target[row], unknowns[row][0])
    x, dual, signs = _unpack(packed, point)
    return Point(_typical_modulus(coefficients) * x, dual, signs)


def _solve_directly(jacobian: Map, target: Tensor, unknowns: Tensor) -> Tensor:
    """Form one signal's Jacobian over its real unknowns, and apply the pseudo-inverse."""
    basis = torch.nn.functional.one_hot(unknowns.nonzero()[:, 0], len(unknowns)).to(target.dtype)
    basis = torch.cat([basis, 1j * basis]) if target.is_complex() else basis
    matrix, right_side = ((rows @ basis.mH).real.double() for rows in (jacobian(basis), target))
    inverse = torch.linalg.pinv(matrix, rtol=torch.finfo(target.dtype).eps ** 0.8, hermitian=True)
    solution: Tensor = (right_side @ inverse).to(basis.dtype) @ basis
    return solution


def _typical_modulus(coefficients: Tensor) -> Tensor:
    """Give the unit of ``x`` in which the Jacobian's blocks have like norms."""
    n_nonzero = coefficients.count_nonzero(-1)[:, None].clamp(min=1)
    return nonzero(coefficients.abs().sum(-1, keepdim=True) / n_nonzero)


def _unpack(packed: Tensor, point: Point) -> Point:
    pairs = zip(packed.split([part.shape[1] for part in point], 1), point, strict=True)
    return Point(*(part if like.is_complex() else part.real for part, like in pairs))


def _linearize(problem: Problem, point: Point, coefficients: Tensor) -> Map:
    """Give the product with the Jacobian, which is symmetric, for points packed as rows."""
    measure, analysis, radius = problem.measure, problem.analysis, problem.radius
    modulus, phase, strength = coefficients.abs(), coefficients.sgn(), length(point.dual)
    support, normal = modulus > 0, point.dual / nonzero(strength)
    tight = (strength > 0) | (radius == 0)
    unit = _typical_modulus(coefficients)
    curvature, give = unit * support / nonzero(modulus), radius / nonzero(strength) / unit

    def jacobian(packed: Tensor) -> Tensor:
        x, dual, signs = _unpack(packed, point)
        change = problem.analyse(x)
        turn = curvature * (change - phase * (phase.conj() * change).real)
        misfit = measure.forward(x) - give * (dual - normal * inner(normal, dual))
        if analysis is None:
            balance = (measure.adjoint(dual) + turn) * support
        else:
            balance = measure.adjoint(dual) + analysis.adjoint(turn + signs)
            signs = change * ~support
        return torch.cat([balance, misfit * tight, signs], 1)

    return jacobian
