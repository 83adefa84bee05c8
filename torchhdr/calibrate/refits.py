"""The exact refits of SMP: one problem for each query and label, sharing the training rows."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torchhdr.calibrate.logistic import (
    FIT_TOLERANCE,
    NUMBERS_PER_CHUNK,
    RidgeFit,
    RidgeLoss,
    curvature,
    partition,
    solve_positive,
)
from torchhdr.calibrate.minimize import dot

_LEAST_SLOPE = 0.02  # which keeps any log-probability within 200 tolerances
_CG_TOLERANCE = 1e-20  # of the squared residual, in the preconditioner's norm


def score_reach(response: Tensor) -> Tensor:
    """Bound how far a row's log-odds move when the coefficients move 1 in the Hessian's norm."""
    own = response.diagonal(dim1=-2, dim2=-1)
    if response.shape[-1] > 1:
        own = (own[..., None] + own[..., None, :] - 2 * response).flatten(-2)
    return own.amax(-1).clamp(min=0).sqrt()


def _norm(vectors: Tensor, matrix: Tensor) -> Tensor:
    return dot(vectors @ matrix, vectors)[:, 0].clamp(min=0).sqrt()


@dataclass(frozen=True)
class Refits:
    """The training loss plus ``weight`` times the loss of one virtual row, for many such rows."""

    loss: RidgeLoss
    weight: float
    features: Tensor  # (n_pairs, n_features)
    offset: Tensor  # (n_pairs, n_scores)
    codes: Tensor  # (n_pairs, n_scores)
    fit: RidgeFit
    row_reach: Tensor  # (), the largest score_reach among the training rows
    reach: Tensor  # (n_pairs,), that of the virtual row
    correction: Tensor  # (n_pairs, n_scores, n_scores), Woodbury's term for the virtual row

    def take(self, index: Tensor | slice) -> Self:
        """Keep some of the pairs."""
        names = ("features", "offset", "codes", "reach", "correction")
        return replace(self, **{name: getattr(self, name)[index] for name in names})

    def _project(self, vectors: Tensor) -> Tensor:
        return dot(vectors.view(*self.codes.shape, -1), self.features[:, None])[..., 0]

    def _pull_back(self, by_score: Tensor) -> Tensor:
        return (by_score[:, :, None] * self.features[:, None]).flatten(1)

    def _virtual_row(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Give the virtual row's loss, and its probabilities."""
        scores = self.offset + self._project(point)
        normalizer, probability = partition(scores)
        return normalizer - dot(scores, self.codes)[:, 0], probability

    @property
    def _score_penalty(self) -> Tensor:
        return self.loss.penalty / (self.loss.weight.sum() + 1)

    def score(self, point: Tensor) -> Tensor:
        """Give the log of each pair's numerator in the predictor."""
        return -self._virtual_row(point)[0] - self._score_penalty * dot(point, point)[:, 0] / 2

    def evaluate(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Give the values, as two terms, and the gradients."""
        (value, gradient), (own, probability) = self.loss.evaluate(point), self._virtual_row(point)
        value = value + self.weight * own[:, None] / 2
        return value, gradient + self.weight * self._pull_back(probability - self.codes)

    def gap(self, point: Tensor, gradient: Tensor) -> Tensor:
        """Bound the error in any probability, given the gradient."""
        distance = gradient.norm(dim=1) / self.loss.penalty
        return self._bound(point, _norm(gradient, self.fit.inverse_hessian), distance)

    def gap_unseen(self, point: Tensor, tolerance: float) -> Tensor:
        """Bound it without a pass over the rows, given every label of each query.

        With many rows, this is enough.
        """
        move = point - self.fit.coefficients
        own = self.weight * self._pull_back(self._virtual_row(point)[1] - self.codes)
        modelled = _norm(move @ self.fit.hessian + own, self.fit.inverse_hessian)
        swing = self.row_reach * _norm(move, self.fit.hessian)
        decrement = modelled + (swing.expm1() - swing) / self.row_reach + FIT_TOLERANCE
        gap = self._bound(point, decrement, torch.full_like(decrement, torch.inf))
        n_labels = max(2, self.loss.n_scores)
        # Those bounds are for even odds, which far queries seldom have. A probability's slope is
        # p (1 - p), and changes by at most exp(t) while log-odds move by t, here 4 * widest.
        widest = gap.view(-1, n_labels).amax(1)
        likeliest = self.score(point).view(-1, n_labels).softmax(1).amax(1).clamp(min=0.5)
        slope = 4 * likeliest * (1 - likeliest) * torch.exp(4 * widest)
        whole = (widest * slope.clamp(min=_LEAST_SLOPE)).repeat_interleave(n_labels)
        return torch.where(whole <= tolerance, whole.minimum(gap), gap)

    def _bound(self, point: Tensor, decrement: Tensor, distance: Tensor) -> Tensor:
        """Give half of a bound on the error in each pair's score.

        Strong convexity bounds the ``distance`` to the minimum. A second bound is far smaller
        away from separation. A loss's curvature changes by at most a factor ``exp(t)`` when its
        log-odds move by ``t`` (Bach, 2010), so near the first fit, the objective is close to that
        fit's quadratic model. ``decrement`` is the gradient's norm under its inverse Hessian.
        """
        error = distance * self.features.norm(dim=1) * min(self.loss.n_scores, 2) ** 0.5
        swing = self.row_reach * _norm(point - self.fit.coefficients, self.fit.hessian)
        share = self.row_reach * decrement * swing.exp()
        radius = (-torch.log1p(-share) / self.row_reach).nan_to_num(torch.inf, torch.inf)
        error = error.fmin(radius * self.reach)
        distance = distance.fmin(radius / self.loss.penalty.sqrt())
        error = error + self._score_penalty * distance * (point.norm(dim=1) + distance / 2)
        return (error / 2).nan_to_num(torch.inf, torch.inf)

    def precondition(self, vector: Tensor) -> Tensor:
        """Invert the first fit's Hessian plus the virtual row's, at the starting point."""
        plain = vector @ self.fit.inverse_hessian
        force = dot(self.correction, self._project(plain)[:, None])[..., 0]
        return plain - self._pull_back(force) @ self.fit.inverse_hessian

    def solve_hessian(self, point: Tensor, gradient: Tensor) -> Tensor:
        """Multiply by the inverse of each pair's own Hessian."""
        size, steps = self.loss.n_parameters, []
        for first in range(0, len(point), n_pairs := max(1, NUMBERS_PER_CHUNK // size**2)):
            rows = slice(first, first + n_pairs)
            pairs = self.take(rows)
            own = self.weight * curvature(pairs._virtual_row(point[rows])[1])
            own = torch.einsum("bkl,bi,bj->bkilj", own, pairs.features, pairs.features)
            hessian = self.loss.hessian(point[rows]) + own.reshape(-1, size, size)
            steps.append(solve_positive(hessian, gradient[rows]))
        return torch.cat(steps)

    def differentiable_score(self, point: Tensor) -> Tensor:
        """Give the scores at the minima ``point``, with their implicit first derivatives."""
        gradient = self.evaluate(point)[1]
        with torch.no_grad():
            pull = self._pull_back(self._virtual_row(point)[1] - self.codes)
            adjoint = self._conjugate_gradients(point, pull + self._score_penalty * point)
        return self.score(point) + dot(adjoint, gradient - gradient.detach())[:, 0]

    def _conjugate_gradients(self, point: Tensor, residual: Tensor) -> Tensor:
        """Multiply by the inverse Hessians without forming them."""
        by_row, own = self.loss.partition(point)[1], self._virtual_row(point)[1]

        def bend(probability: Tensor, move: Tensor) -> Tensor:
            return probability * (move - (probability * move).sum(1, keepdim=True))

        solution, direction = torch.zeros_like(residual), self.precondition(residual)
        size = first_size = dot(residual, direction)
        for _ in range(20 + 4 * self.loss.n_parameters):
            going = size > _CG_TOLERANCE * first_size.abs()
            if not going.any():
                break
            product = self.loss.pull_back(bend(by_row, self.loss.project(direction)))
            product += self.weight * self._pull_back(bend(own, self._project(direction)))
            product += self.loss.penalty * direction
            length = torch.where(going, size / dot(direction, product), 0.0)
            solution, residual = solution + length * direction, residual - length * product
            improved = self.precondition(residual)
            size, previous = dot(residual, improved), size
            direction = improved + torch.where(going, size / previous, 0.0) * direction
        return solution
