"""The problem behind every pursuit, its proximal maps, and its measure of optimality."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchhdr.sparse.operators import Operator, inner, length, nonzero

_NEWTON_STEPS = 50
_LEAST_OBJECTIVE = 0.01  # of a unit y: a signal may lie in the analysis operator's null space


class Point(NamedTuple):
    """Signals, and the multipliers that prove them optimal; a row for each."""

    x: Tensor
    dual: Tensor  # of the constraint
    signs: Tensor  # of the l1 norm; it has no columns without an analysis operator

    def select(self, rows: Tensor) -> Point:
        """Keep these rows."""
        return Point(*(part[rows] for part in self))


class Problem(NamedTuple):
    """Minimize ``|analysis(x)|_1`` subject to ``|weights * (measure(x) - y)| <= radius``.

    The operators have norms near 1, and so have the rows of ``weights * y``.
    """

    measure: Operator
    analysis: Operator | None  # None for the identity
    y: Tensor  # (n_signals, n_measurements)
    radius: Tensor  # (n_signals, 1)
    weights: Tensor | float = 1.0  # (n_measurements,)

    def select(self, rows: Tensor) -> Problem:
        """Keep these signals."""
        return self._replace(y=self.y[rows], radius=self.radius[rows])

    def analyse(self, x: Tensor) -> Tensor:
        """Give the coefficients that should be sparse."""
        return x if self.analysis is None else self.analysis.forward(x)

    def gap(self, point: Point) -> Tensor:
        """Give the largest of the primal infeasibility, dual infeasibility and duality gap."""
        x, dual, signs = point
        excess = length(self.weights * (self.measure.forward(x) - self.y)) - self.radius
        pull = self.measure.adjoint(dual)
        if self.analysis is None:
            imbalance = shrink(pull, 1.0)
        else:
            imbalance = pull + self.analysis.adjoint(signs)
        objective = self.analyse(x).abs().sum(-1, keepdim=True)
        bound = -inner(dual, self.y) - self.radius * length(dual / self.weights)
        duality = (objective - bound).abs() / objective.clamp(min=_LEAST_OBJECTIVE)
        return duality.maximum(excess).maximum(length(imbalance) / length(pull).clamp(min=1))[:, 0]


def clip(values: Tensor, limit: Tensor | float) -> Tensor:
    """Project on the ball of the largest modulus."""
    if not values.is_complex():
        return values.clamp(-limit, limit)  # type: ignore[arg-type]
    # Quicker than abs, which guards against an overflow that scaled values cannot meet.
    modulus = (values.real.square() + values.imag.square()).sqrt()
    return values * (limit / modulus.clamp(min=limit))


def shrink(values: Tensor, threshold: Tensor | float) -> Tensor:
    """Apply the proximal map of the l1 norm, real or complex."""
    return values - clip(values, threshold)


def beyond_ellipsoid(values: Tensor, weights: Tensor | float, radius: Tensor) -> Tensor:
    """Subtract from each row its projection on ``|weights * row| <= radius``."""
    if not isinstance(weights, Tensor):
        return values * (1 - radius / nonzero(weights * length(values))).clamp(min=0)
    squares, inverse_radius = weights.square(), 1 / nonzero(radius)
    energy = squares * (values.conj() * values).real * (radius > 0)
    multiplier, enough = torch.zeros_like(radius), torch.finfo(radius.dtype).eps ** 0.5
    for _ in range(_NEWTON_STEPS):
        # Newton's method on the reciprocal norm, which is concave, rises to its root.
        damping = (1 + multiplier * squares).reciprocal()
        damped = energy * damping.square()
        total = damped.sum(-1, keepdim=True)
        excess = (total.sqrt() * inverse_radius - 1).clamp(min=0)
        multiplier = multiplier + excess * total / nonzero(inner(damped, squares * damping))
        if excess.max() <= enough:
            break
    # Written as 1 - damping, this would lose the directions of small weight to rounding.
    return values * (multiplier * squares / (1 + multiplier * squares)).where(radius > 0, 1.0)
