"""Gradients of a pursuit, from its optimality conditions instead of its iterations."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchhdr.sparse.operators import inner, length, minres, nonzero
from torchhdr.sparse.problem import Point, Problem

_MAX_ITERATIONS = 20_000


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
    """Solve with the Jacobian of the conditions, which is symmetric."""
    measure, analysis, radius = problem.measure, problem.analysis, problem.radius
    modulus, phase, strength = coefficients.abs(), coefficients.sgn(), length(point.dual)
    support, normal = modulus > 0, point.dual / nonzero(strength)
    tight = (strength > 0) | (radius == 0)
    # In units of a typical coefficient, the blocks have like norms.
    unit = nonzero(modulus.sum(-1, keepdim=True) / support.sum(-1, keepdim=True).clamp(min=1))
    curvature, give = unit * support / nonzero(modulus), radius / nonzero(strength) / unit
    sizes = [part.shape[1] for part in point]

    def unpack(packed: Tensor) -> Point:
        pairs = zip(packed.split(sizes, 1), point, strict=True)
        return Point(*(part if like.is_complex() else part.real for part, like in pairs))

    def jacobian(packed: Tensor) -> Tensor:
        x, dual, signs = unpack(packed)
        change = problem.analyse(x)
        turn = curvature * (change - phase * (phase.conj() * change).real)
        misfit = measure.forward(x) - give * (dual - normal * inner(normal, dual))
        if analysis is None:
            balance = (measure.adjoint(dual) + turn) * support
        else:
            balance = measure.adjoint(dual) + analysis.adjoint(turn + signs)
            signs = change * ~support
        return torch.cat([balance, misfit * tight, signs], 1)

    gradient = gradient * support if analysis is None else gradient
    target = torch.cat([gradient, *map(torch.zeros_like, point[1:])], 1)
    tolerance = torch.finfo(target.dtype).eps ** 0.6
    packed, finished = minres(jacobian, target, tolerance=tolerance, max_iterations=_MAX_ITERATIONS)
    if not finished:
        warnings.warn(
            "The gradient is inexact: the solution is barely determined by its measurements.",
            RuntimeWarning,
            stacklevel=1,
        )
    x, dual, signs = unpack(packed)
    return Point(unit * x, dual, signs)
