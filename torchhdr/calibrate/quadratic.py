"""SMP on the quadratic model of the training loss, and approximate leave-one-out.

The virtual row's loss stays exact. It pulls on the row's scores with some force, and the
refitted coefficients are linear in that force, so only ``n_scores`` numbers are unknown.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchhdr.calibrate.logistic import (
    RidgeFit,
    RidgeLoss,
    label_codes,
    partition,
    solve,
)
from torchhdr.calibrate.minimize import dot, minimize
from torchhdr.core.draws import permutation, seeded
from torchhdr.core.matrices import ridged

_TOLERANCE = 1e-9
# Rows to leave out: more would not change which penalty is best, and many classes afford fewer.
_MIN_LEFT_OUT, _MAX_LEFT_OUT, _BUDGET = 100, 2000, 10**7


class _Pulls(NamedTuple):
    """Minimize ``force @ response @ force / 2 + weight * loss(scores + response @ force)``."""

    scores: Tensor  # (n_pairs, n_scores)
    response: Tensor  # (n_pairs, n_scores, n_scores)
    codes: Tensor  # (n_pairs, n_scores)
    weight: float

    def take(self, index: Tensor) -> Self:
        return type(self)(self.scores[index], self.response[index], self.codes[index], self.weight)

    def _move(self, force: Tensor) -> Tensor:
        return dot(self.response, force[:, None])[..., 0]

    def evaluate(self, point: Tensor) -> tuple[Tensor, Tensor]:
        move = self._move(point)
        normalizer, probability = partition(self.scores + move)
        rest = dot(move, point / 2 - self.weight * self.codes)[:, 0]
        gradient = self._move(point + self.weight * (probability - self.codes))
        return torch.stack([self.weight * normalizer, rest], 1), gradient

    def gap(self, point: Tensor, gradient: Tensor) -> Tensor:
        return gradient.abs().amax(1)

    def solve_hessian(self, point: Tensor, gradient: Tensor) -> Tensor:
        return self.newton_step(point)

    def precondition(self, vector: Tensor) -> Tensor:
        return vector

    def newton_step(self, force: Tensor) -> Tensor:
        """Give Newton's step backwards; at the minimum, its derivative is the implicit one."""
        probability = partition(self.scores + self._move(force))[1]
        residual = force + self.weight * (probability - self.codes)
        system = stiffness(probability, self.response, self.weight).detach()
        return solve(system, residual[..., None])[..., 0]


def stiffness(probability: Tensor, response: Tensor, weight: float | Tensor) -> Tensor:
    """Give ``I + weight * curvature(probability) @ response``."""
    scaled = probability[..., None] * response
    product = scaled - probability[..., None] * scaled.sum(-2, keepdim=True)
    return ridged(weight * product, 1.0)


def pull(scores: Tensor, response: Tensor, weight: float, tolerance: float = _TOLERANCE) -> Tensor:
    """Give each label's force on each row, ``(n_rows, n_classes, n_scores)``."""
    codes = label_codes(scores.shape[1], scores)
    with torch.no_grad():
        # The first Newton step has the same matrix for every label.
        probability = partition(scores)[1]
        residual = weight * (codes - probability[:, None])
        start = solve(stiffness(probability, response, weight), residual.mT).mT
        # Far from the data that step overshoots, and no force is the safer start.
        start = start * ((start @ response).abs().amax(2, keepdim=True) < 2)
    pairs = _Pulls(
        scores.repeat_interleave(len(codes), 0),
        response.repeat_interleave(len(codes), 0),
        codes.repeat(len(scores), 1),
        weight,
    )
    with torch.no_grad():
        force = minimize(pairs, start.flatten(0, 1), tolerance=tolerance).solution
    if pairs.scores.requires_grad or pairs.response.requires_grad:
        step = pairs.newton_step(force)
        force = force - (step - step.detach())
    return force.view(len(scores), len(codes), -1)


def label_log_likelihoods(scores: Tensor) -> Tensor:
    """Give each label's log-likelihood under its own scores ``(n_rows, n_classes, n_scores)``."""
    return dot(scores, label_codes(scores.shape[-1], scores))[..., 0] - partition(scores)[0]


def leave_one_out_loss(loss: RidgeLoss, fit: RidgeFit, virtual_weight: float) -> float:
    """Estimate SMP's log loss on new rows, taking each row out by one Newton step."""
    n_rows, n_scores = loss.codes.shape
    n_left_out = min(_MAX_LEFT_OUT, max(_MIN_LEFT_OUT, _BUDGET // n_scores**3))
    chosen = permutation(n_rows, seeded(0))[:n_left_out]
    total = 0.0
    for rows in chosen.to(loss.codes.device).split(fit.rows_per_chunk(n_scores)):
        features, codes = loss.features[rows], loss.codes[rows]
        scores, response = fit.scores(features, loss.offset[rows]), fit.response(features)[1]
        probability = partition(scores)[1]
        response = solve(stiffness(probability, response, -1.0).mT, response)
        scores = scores + dot(response, (probability - codes)[:, None])[..., 0]
        moved = scores[:, None] + pull(scores, response, virtual_weight, 1e-3) @ response
        is_label = (codes[:, None] == label_codes(n_scores, codes)).all(2)
        total -= float(label_log_likelihoods(moved).log_softmax(1)[is_label].sum())
    return total / len(chosen)
