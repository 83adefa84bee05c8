"""Minimizing a batch of smooth, strongly convex functions, each to its own stopping point."""

from typing import Protocol, Self

import torch
from torch import Tensor

from torchhdr.core.solution import Solution

_MEMORY = 8
_SUFFICIENT_DECREASE = 1e-4
_ROUNDING = 1e-13  # of an objective's value
_MAX_SHRINKS = 40


class Objectives(Protocol):
    """A batch of functions. Points and gradients are ``(n_problems, n_parameters)``."""

    def take(self, index: Tensor) -> Self:
        """Keep some of the problems."""

    def evaluate(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Give values ``(n_problems, 2)``, as two terms to add up, and gradients."""

    def gap(self, point: Tensor, gradient: Tensor) -> Tensor:
        """Bound the error of stopping here."""

    def solve_hessian(self, point: Tensor, gradient: Tensor) -> Tensor:
        """Multiply the gradient by the inverse Hessian."""

    def precondition(self, vector: Tensor) -> Tensor:
        """Multiply by a cheap, fixed stand-in for the inverse Hessian."""


def minimize(
    problems: Objectives,
    start: Tensor,
    *,
    tolerance: float,
    n_cheap_steps: int = 0,
    n_newton_steps: int = 100,
) -> Solution:
    """Take L-BFGS steps, then Newton steps. A problem leaves the batch once it is solved."""
    solution, gaps = start.clone(), start.new_zeros(len(start))
    point, (value, gradient) = start, problems.evaluate(start)
    active = torch.arange(len(start), device=start.device)
    stalled = torch.zeros_like(active, dtype=torch.bool)
    history: list[tuple[Tensor, Tensor]] = []
    for iteration in range(last := n_cheap_steps + n_newton_steps + 1):
        gap = problems.gap(point, gradient)
        solution[active], gaps[active] = point, gap
        going = ((gap > tolerance) & ~stalled).nonzero().flatten()
        if not len(going) or iteration == last - 1:
            break
        if len(going) < len(active):
            problems, history = problems.take(going), [(s[going], y[going]) for s, y in history]
            active, point, value, gradient = (t[going] for t in (active, point, value, gradient))

        cheap = iteration < n_cheap_steps
        step = -(
            _two_loops(problems, gradient, history)
            if cheap
            else problems.solve_hessian(point, gradient)
        )
        slope, noise = dot(gradient, step)[:, 0], _ROUNDING * (1 + value.abs().sum(1))
        previous = gradient
        step, value, gradient = _backtrack(problems, point, step, value.sum(1) + noise, slope)
        point = point + step
        history = [*history[1 - _MEMORY :], (step, gradient - previous)] if cheap else []
        # Once rounding rules both the value and the gradient, no step can help.
        stalled = (-slope < noise) & (gradient.norm(dim=1) >= previous.norm(dim=1)) & (not cheap)
    return Solution(solution, gaps <= tolerance, gaps, iteration)


def dot(left: Tensor, right: Tensor) -> Tensor:
    """Multiply vectors along the last axis, and keep that axis."""
    return (left * right).sum(-1, keepdim=True)


def _two_loops(
    problems: Objectives, vector: Tensor, history: list[tuple[Tensor, Tensor]]
) -> Tensor:
    terms = []
    for step, change in reversed(history):
        curvature = dot(step, change)
        scaled = torch.where(curvature > 0, step / curvature, 0.0)
        share = dot(scaled, vector)
        vector = vector - share * change
        terms.append((step, change, scaled, share))
    vector = problems.precondition(vector)
    for step, change, scaled, share in reversed(terms):
        vector = vector + share * step - dot(change, vector) * scaled
    return vector


def _backtrack(
    problems: Objectives, point: Tensor, step: Tensor, level: Tensor, slope: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Shorten each step until it descends below ``level``; give it, and what is found there."""
    value, gradient = problems.evaluate(point + step)
    for _ in range(_MAX_SHRINKS):
        rise = value.sum(1) - level
        long = (rise > _SUFFICIENT_DECREASE * slope).nonzero().flatten()
        if not len(long):
            break
        # The minimum of the parabola through what is known.
        share = (slope / (2 * (slope - rise)))[long].nan_to_num(0.1).clamp(0.1, 0.5)
        step[long] *= share[:, None]
        slope = slope.index_put((long,), slope[long] * share)
        value[long], gradient[long] = problems.take(long).evaluate(point[long] + step[long])
    return step, value, gradient
