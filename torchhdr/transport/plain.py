"""Sinkhorn's iterations in tensor operations, for any device, in the log domain."""

import math

import torch
from torch import Tensor

from torchhdr.transport.schedule import (
    COOLING,
    HEAT,
    LARGEST_OVERSHOOT,
    STAGE_ITERATIONS,
    SinkhornResult,
)

_ITERATIONS_PER_CHECK = 10  # each check waits for the device


def solve(x: Tensor, y: Tensor, epsilon: float, tolerance: float, limit: int) -> SinkhornResult:
    """Solve centred clouds ``(batch, n, d)`` and ``(batch, m, d)``, in ``limit`` iterations."""
    cost = _cost(x, y)
    f, g = torch.zeros_like(cost[..., :1]), torch.zeros_like(cost[:, :1])
    temperature = float(cost.mean((1, 2)).nan_to_num(0.0, 0.0).max()) / HEAT
    while temperature > epsilon:
        f, g, _ = _iterate(cost, f, g, temperature, STAGE_ITERATIONS)
        temperature /= COOLING
    for _ in range(-(-limit // _ITERATIONS_PER_CHECK)):
        f, g, error = _iterate(cost, f, g, epsilon, _ITERATIONS_PER_CHECK)
        if not (error > tolerance).any():
            break
    f = _softmin(cost - g, epsilon, 2)
    logits = (f + g - cost) / epsilon
    (x_value, x_own), (y_value, y_own) = (
        _onto_itself(c, epsilon, tolerance, limit) for c in (x, y)
    )
    return SinkhornResult(
        f.mean((1, 2)) + g.mean((1, 2)) - x_value - y_value,
        (x_own - logits.softmax(2) @ y) / x.shape[1],
        (y_own - logits.softmax(1).mT @ x) / y.shape[1],
        error,
    )


def _cost(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x, y).square() / 2


def _softmin(costs: Tensor, epsilon: float, dim: int) -> Tensor:
    return -epsilon * ((costs / -epsilon).logsumexp(dim, True) - math.log(costs.shape[dim]))


def _iterate(
    cost: Tensor, f: Tensor, g: Tensor, epsilon: float, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    bound = epsilon * math.log(LARGEST_OVERSHOOT)
    for _ in range(count):
        step = _softmin(cost - g, epsilon, 2) - f
        f = f + step + (0.75 * step).clamp(-bound, bound)
        step = _softmin(cost - f, epsilon, 1) - g
        g = g + step + (0.75 * step).clamp(-bound, bound)
    return f, g, (step / -epsilon).expm1().abs().mean((1, 2))


def _onto_itself(x: Tensor, epsilon: float, tolerance: float, limit: int) -> tuple[Tensor, Tensor]:
    """Give half the regularized cost, and the barycentres."""
    cost = _cost(x, x)
    g = torch.zeros_like(cost[:, :1])
    for _ in range(limit):
        step = _softmin(cost - g, epsilon, 2).mT - g
        g = g + step / 2
        if not (step.abs().mean((1, 2)) > tolerance * epsilon).any():
            break
    value = (g.mean((1, 2)) + _softmin(cost - g, epsilon, 2).mean((1, 2))) / 2
    return value, ((g - cost) / epsilon).softmax(2) @ x
