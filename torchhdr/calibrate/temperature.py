"""SMP on one inverse temperature, at a cost linear in the number of classes.

A refit is the root of ``F'(t) + weight * (E_t[z] - z[label])``, where ``F`` is the training
loss and ``E_t`` averages the query's logits under ``softmax(t z)``. ``F'`` is tabulated when
fitting, and ``E_t[z]`` on the same knots for each query; all labels then share one curve.
"""

import bisect
import functools
import math
from typing import Self

import torch
from torch import Tensor

from torchhdr.calibrate.logistic import PLAIN_PENALTY
from torchhdr.core.chunks import map_rows
from torchhdr.core.fitted import FixedDtypeModule
from torchhdr.core.interpolation import Cubic, count_below

# Knots are 5% apart, and even around 0. Only those that some refit can reach are kept.
_KNOTS = [math.sinh(0.05 * step) / 50 for step in range(-300, 301)]
_NUMBERS_PER_CHUNK = 2**19


def _moments(z: Tensor, knots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give ``logsumexp(t z)`` and its two derivatives in ``t``, each ``(n_rows, n_knots)``."""
    scores = knots[:, None] * z[:, None]
    top = scores.detach().amax(2, keepdim=True)
    shares = (scores - top).exp()
    total, first, second = shares.bmm(torch.stack([torch.ones_like(z), z, z * z], 2)).unbind(2)
    mean = first / total
    return total.log() + top[..., 0], mean, (second / total - mean * mean).clamp(min=0)


class TemperatureCurve(FixedDtypeModule):
    """Standardized logits, each row's largest being 0, to log-probabilities."""

    knots: Tensor  # (n_knots,), inverse temperatures
    gradient: Tensor  # of the training loss there
    curvature: Tensor
    virtual_weight: Tensor  # ()
    score_penalty: Tensor  # ()
    widest: Tensor  # (), how far below the largest a logit may lie

    def __init__(self) -> None:
        super().__init__()
        self.register_empty("knots", "gradient", "curvature", dtype=torch.float64)
        self.register_empty("virtual_weight", "score_penalty", "widest", dtype=torch.float64)

    def fit(
        self, z: Tensor, labels: Tensor, weight: Tensor, penalty: float, virtual_weight: float
    ) -> Self:
        """Tabulate the training loss's derivatives."""
        penalty, n_classes = penalty or PLAIN_PENALTY, z.shape[1]
        widest = max(100, 3 * n_classes**0.5)
        z = z.clamp(min=-widest)
        observed = z.gather(1, labels[:, None])
        size = max(1, _NUMBERS_PER_CHUNK // n_classes)

        @functools.cache
        def derivatives(knot: float) -> tuple[float, float]:
            parts = [
                torch.cat(_moments(rows, z.new_tensor([knot]))[1:], 1) for rows in z.split(size)
            ]
            mean, variance = torch.cat(parts).split(1, 1)
            return float(weight @ (mean - observed)) + penalty * knot, float(
                weight @ variance
            ) + penalty

        def is_reachable(knot: float) -> bool:
            # At a root, t F'(t) is at most the weight times the entropy of softmax(t z).
            pull = derivatives(knot)[0]
            most = virtual_weight * math.log(n_classes)
            return abs(pull) <= virtual_weight * widest and knot * pull <= most

        last = len(_KNOTS) - 1
        high = bisect.bisect(_KNOTS, 0.0, 1, last, key=lambda knot: derivatives(knot)[0])
        low = high - 1
        while low > 0 and is_reachable(_KNOTS[low]):
            low -= 1
        while high < last and is_reachable(_KNOTS[high]):
            high += 1
        table = z.new_tensor([(knot, *derivatives(knot)) for knot in _KNOTS[low : high + 1]])
        self.knots, self.gradient, self.curvature = (column.clone() for column in table.T)
        self.virtual_weight, self.widest = z.new_tensor(virtual_weight), z.new_tensor(widest)
        self.score_penalty = penalty / (weight.sum() + 1)
        return self

    def forward(self, z: Tensor) -> Tensor:
        budget = _NUMBERS_PER_CHUNK * (1 if z.is_cpu else 64)
        return map_rows(self._solve, z, budget // (z.shape[1] * len(self.knots)))

    def _solve(self, z: Tensor) -> Tensor:
        z, knots, weight = (
            z.maximum(-self.widest.to(z)),
            self.knots.to(z),
            self.virtual_weight.to(z),
        )
        normalizer, mean, variance = _moments(z, knots)
        pull, bend = self.gradient.to(z) + weight * mean, self.curvature.to(z) + weight * variance
        left = count_below(pull, level := weight * z).clamp(1, len(knots) - 1) - 1
        width = knots.diff()[left]
        share = Cubic.between(pull, bend, left, width).invert(level)
        refit = knots[left].addcmul(share, width)
        scores = refit * z - Cubic.between(normalizer, mean, left, width).at(share)
        return (scores - self.score_penalty.to(z) * refit * refit / 2).log_softmax(1)
