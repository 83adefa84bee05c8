"""The stochastic Newton recursion (Boyer and Godichon-Baggioni), and its start.

Steps use the inverse Hessian that includes their own rows, where the paper's use the one
before. For squared loss that makes the recursion exact.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchhdr.core.tasks import Task
from torchhdr.online.curvature import Curvature, absorb, inverse_root, residuals, safe_length

_REGRESSION_PENALTY = 1e-6
_PENALTIES = [10.0 ** (power / 4) for power in range(-24, 9)]
_MAX_ITERATIONS = 50
_TOLERANCE = 1e-3  # on the last step, in standard errors
_MAX_RETUNINGS = 4
_FLOOR, _FLOOR_DECAY = 0.01, 0.49
_GAIN_GROWTH = 0.25


class NewtonState(NamedTuple):
    """Parameters ``(n_outputs, width)`` over rows whose first column is 1."""

    iterate: Tensor
    average: Tensor  # the estimate; without averaging, the iterate itself
    root: Tensor  # of the inverse of the summed Hessian, plus the penalty
    ridge: Tensor  # (1,), that penalty

    @classmethod
    def fit(
        cls, task: Task, rows: Tensor, y: Tensor, n_outputs: int, penalty: float | None
    ) -> Self:
        """Solve for the first rows in full, since Hessians taken far from the answer linger.

        Without a penalty, a classifier's is that of greatest evidence.
        """
        weights = rows.new_zeros(n_outputs, rows.shape[1])
        if task == "regression":
            weights[:, 0] = y.mean(0)
            ridge = penalty or _REGRESSION_PENALTY
            root = inverse_root(rows.T @ rows, ridge)
            weights += (y - y.mean(0)).T @ rows @ root @ root.T
            return cls(weights, weights, root, rows.new_tensor([ridge]))

        ridge, n_retunings = penalty or 1.0, 0 if penalty else _MAX_RETUNINGS
        for _ in range(_MAX_ITERATIONS):
            scores = rows @ weights.T
            root = inverse_root(Curvature.at(task, rows, scores, 0.0).matrix(), ridge)
            whitened = (residuals(task, scores, y).T @ rows + ridge * weights).flatten() @ root
            step = -(root @ whitened).view_as(weights)
            parabola = ridge * float((weights * step).sum()), ridge * float(step.square().sum())
            weights = weights + safe_length(task, scores, rows @ step.T, y, *parabola) * step
            state = cls(weights, weights, root, rows.new_tensor([ridge]))
            if n_retunings and whitened.norm() < 1:
                likeliest = float(state.retuned().ridge)
                ridge, n_retunings = likeliest, 0 if likeliest == ridge else n_retunings - 1
            elif whitened.norm() < _TOLERANCE:
                break
        return state

    def retuned(self, *, averaged: bool = False) -> Self:
        """Change to the penalty of greatest evidence, taking the loss so far to be quadratic.

        Weak directions show only as rows arrive, so an early choice would hold them back.
        Averaging forgets the penalty by itself, and so needs only the new Hessian.
        """
        vectors, spreads, _ = torch.linalg.svd(self.root)
        pull = self.average.flatten() @ vectors / spreads.square()
        penalties = spreads.new_tensor(_PENALTIES)[:, None]
        curvatures = (spreads**-2 - self.ridge).clamp(min=0) + penalties
        # Measured from the first penalty's, because the terms themselves may be huge.
        fit = pull.square() * (penalties[0] - penalties) / (curvatures * curvatures[0])
        best = (fit + (penalties / curvatures).log()).sum(1).argmax()
        state = self._replace(root=vectors * curvatures[best].rsqrt(), ridge=penalties[best])
        weights = (vectors @ (pull / curvatures[best])).view_as(self.average)
        return state if averaged else state._replace(iterate=weights, average=weights)

    def stepped(self, task: Task, rows: Tensor, y: Tensor, n_before: int, averaged: bool) -> Self:
        """Give the state after one step on a block of rows."""
        n_rows = n_before + len(rows)
        scores = rows @ self.iterate.T
        steady = rows @ self.average.T if averaged else scores
        block = Curvature.at(task, rows, steady, _FLOOR / n_rows**_FLOOR_DECAY)
        gain = n_rows**_GAIN_GROWTH if averaged else 1.0
        root, whitened = absorb(self.root, block, residuals(task, scores, y), gain)
        step = -(whitened @ self.root.T).view_as(self.iterate)
        resistance = float(whitened.square().sum()) / gain
        iterate = self.iterate + safe_length(task, scores, rows @ step.T, y, 0.0, resistance) * step
        if not averaged:
            return type(self)(iterate, iterate, root, self.ridge)
        share = 1 - _summed_weight(n_before) / _summed_weight(n_rows)
        return type(self)(iterate, self.average.lerp(iterate, share), root, self.ridge)


def _summed_weight(n_rows: int) -> float:
    """Integrate the paper's weights, ``log(k + 1)^2``, up to this row."""
    logarithm = math.log1p(n_rows)
    return (n_rows + 1) * ((logarithm - 1) ** 2 + 1) - 2
