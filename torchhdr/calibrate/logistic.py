"""Penalized logistic and softmax regression, for many sets of coefficients at once.

A row's scores are ``offset + coefficients @ features``. There is one score for two classes,
and one for each class otherwise. Coefficients are flat: ``(batch, n_scores * n_features)``.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from torchhdr.calibrate.minimize import dot, minimize
from torchhdr.core.matrices import identity

# Plain SMP is the limit of no penalty, which this stands for. It exists on separable rows too.
PLAIN_PENALTY = 1e-6
MAX_PARAMETERS = 8192
MAX_CLASSES = 100  # a query costs their fourth power
NUMBERS_PER_CHUNK = 2**22
_CPU_ROWS = 2**14

FIT_TOLERANCE = 1e-8
_JITTER = 1e-13  # of the diagonal; it covers rounding where features are collinear


def _most_rows(like: Tensor) -> int:
    # More would leave a CPU's cache, and save nothing on the cost of calls.
    return _CPU_ROWS if like.is_cpu else NUMBERS_PER_CHUNK


def partition(scores: Tensor, dim: int = -1) -> tuple[Tensor, Tensor]:
    """Give the log of the normalizer, without ``dim``, and its gradient, the probabilities."""
    if scores.shape[dim] == 1:
        return functional.softplus(scores, threshold=40).squeeze(dim), scores.sigmoid()
    top = scores.detach().amax(dim, keepdim=True)
    shares = (scores - top).exp()
    total = shares.sum(dim, keepdim=True)
    return (total.log() + top).squeeze(dim), shares / total


def curvature(probability: Tensor) -> Tensor:
    """Give the loss's Hessian in the scores, ``(*, n_scores, n_scores)``."""
    return probability.diag_embed() - probability[..., None] * probability[..., None, :]


def label_codes(n_scores: int, like: Tensor) -> Tensor:
    """Give ``(n_classes, n_scores)``, the probabilities that each label stands for."""
    return identity(max(2, n_scores), like)[:, -n_scores:]


def solve(matrices: Tensor, right: Tensor) -> Tensor:
    """Solve small systems; those of size one, quickly."""
    if matrices.shape[-1] == 1:
        return right / matrices
    solution: Tensor = torch.linalg.solve_ex(matrices, right).result
    return solution


@dataclass(frozen=True)
class RidgeLoss:
    """The sum of the rows' log losses, plus ``penalty * |coefficients|^2 / 2``; in float64."""

    features: Tensor  # (n_rows, n_features)
    codes: Tensor  # (n_rows, n_scores), of the labels
    offset: Tensor  # (n_rows, n_scores)
    weight: Tensor  # (n_rows,), how many times each row counts
    penalty: Tensor  # ()

    @property
    def n_scores(self) -> int:
        """One for two classes, or else the number of classes."""
        return self.codes.shape[1]

    @property
    def n_parameters(self) -> int:
        """The length of one set of coefficients."""
        return self.n_scores * self.features.shape[1]

    @cached_property
    def _label_sums(self) -> Tensor:
        return (self.codes.T * self.weight @ self.features).flatten()

    @cached_property
    def _offset_by_score(self) -> Tensor:
        return self.offset.T.contiguous()

    def project(self, vectors: Tensor) -> Tensor:
        """Give what coefficients add to the scores, ``(batch, n_scores, n_rows)``."""
        products = vectors.reshape(-1, self.features.shape[1]) @ self.features.T
        return products.view(len(vectors), self.n_scores, -1)

    def pull_back(self, by_row: Tensor) -> Tensor:
        """Apply the weighted transpose of :meth:`project`."""
        return (by_row.flatten(0, 1) * self.weight @ self.features).view(len(by_row), -1)

    def partition(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Give log-normalizers ``(batch, n_rows)``, and probabilities shaped like the scores."""
        scores = self.project(coefficients).add_(self._offset_by_score)
        if self.n_scores > 1 or scores.requires_grad:
            return partition(scores, 1)
        # Softplus would take longer than all the rest of an evaluation.
        probability = scores.sigmoid()
        likelier = (probability - 0.5).abs_().add_(0.5)
        return scores.relu_().sub_(likelier.log_())[:, 0], probability

    def evaluate(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Give the values, up to a constant and as two terms, and the gradients."""
        normalizer, probability = self.partition(point)
        rest = dot(point, self.penalty * point / 2 - self._label_sums)[:, 0]
        gradient = self.pull_back(probability) - self._label_sums + self.penalty * point
        return torch.stack([normalizer @ self.weight, rest], 1), gradient

    def hessian(self, point: Tensor) -> Tensor:
        """Give ``(batch, n_parameters, n_parameters)``."""
        (n_rows, n_features), n_scores = self.features.shape, self.n_scores
        probability, codes = self.partition(point)[1].mT, identity(n_scores, point)
        total = point.new_zeros(len(point), self.n_parameters, self.n_parameters)
        size = min(max(256, NUMBERS_PER_CHUNK // point.numel()), _most_rows(point))
        for first in range(0, n_rows, size):
            rows = slice(first, first + size)
            for score in range(n_scores):
                # Only the blocks on and below the diagonal are computed.
                own, end = (
                    (probability[:, rows, score] * self.weight[rows])[..., None],
                    (score + 1) * n_features,
                )
                weights = own * (codes[score] - probability[:, rows])[..., : score + 1]
                spread = (weights[..., None] * self.features[rows, None]).flatten(2)
                total[:, end - n_features : end, :end] += self.features[rows].T @ spread
        lower = total.tril(-1)
        return lower + lower.mT + (total.diagonal(dim1=1, dim2=2) + self.penalty).diag_embed()

    def take(self, index: Tensor) -> Self:
        """Give the loss itself, which is the same for the whole batch."""
        return self

    def gap(self, point: Tensor, gradient: Tensor) -> Tensor:
        """Bound the distance to the minimum, in the norm of the Hessian."""
        return torch.sqrt(dot(gradient, gradient)[:, 0] / self.penalty)

    def solve_hessian(self, point: Tensor, gradient: Tensor) -> Tensor:
        """Multiply the gradient by the inverse Hessian."""
        return solve_positive(self.hessian(point), gradient)

    def precondition(self, vector: Tensor) -> Tensor:
        """Leave the vector as it is."""
        return vector

    def with_penalty(self, penalty: float | Tensor) -> Self:
        """Change the penalty; 0 is that of plain SMP."""
        strength = torch.as_tensor(penalty or PLAIN_PENALTY, dtype=torch.float64)
        return replace(self, penalty=strength.to(self.features.device))

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Apply a function to every tensor."""
        return replace(self, **{f.name: change(getattr(self, f.name)) for f in fields(self)})


def _factor(hessian: Tensor) -> Tensor:
    jitter = _JITTER * hessian.diagonal(dim1=-2, dim2=-1).detach()
    factor: Tensor = torch.linalg.cholesky_ex(hessian + jitter.diag_embed()).L
    return factor


def solve_positive(hessian: Tensor, vector: Tensor) -> Tensor:
    """Multiply vectors by the inverses of positive definite matrices."""
    return torch.cholesky_solve(vector[..., None], _factor(hessian))[..., 0]


class RidgeFit(NamedTuple):
    """The minimum of a :class:`RidgeLoss`, and its quadratic model there."""

    coefficients: Tensor  # (n_parameters,)
    hessian: Tensor  # (n_parameters, n_parameters)
    inverse_hessian: Tensor

    def scores(self, features: Tensor, offset: Tensor) -> Tensor:
        """Give the fitted scores, ``(n_rows, n_scores)``."""
        return offset + features @ self.coefficients.view(-1, features.shape[1]).T

    def response(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Say how a unit pull on each score of a row would move the fit.

        Returns:
            The move of the coefficients, ``(n_rows, n_scores, n_parameters)``, and that of the
            row's own scores, ``(n_rows, n_scores, n_scores)``.
        """
        n_rows, n_features = features.shape
        by_feature = self.inverse_hessian.view(-1, n_features, len(self.coefficients))
        moves = (features @ by_feature).transpose(0, 1)
        n_scores = moves.shape[1]
        own = moves.reshape(n_rows, n_scores**2, n_features) @ features[:, :, None]
        return moves, own.view(n_rows, n_scores, n_scores)

    def rows_per_chunk(self, n_scores: int) -> int:
        """Say how many rows' responses, and their labels' small systems, fit in memory."""
        size = NUMBERS_PER_CHUNK // (n_scores * (len(self.coefficients) + n_scores**2))
        return min(max(1, size), _most_rows(self.coefficients))


def fit_ridge(loss: RidgeLoss, start: Tensor | None = None) -> RidgeFit:
    """Minimize by damped Newton steps. The result is differentiable in the loss's tensors."""
    if loss.n_parameters > MAX_PARAMETERS or loss.n_scores > MAX_CLASSES:
        raise ValueError(
            f"{loss.features.shape[1]:,} features and {max(2, loss.n_scores):,} classes make "
            f"{loss.n_parameters:,} coefficients; the limit is {MAX_PARAMETERS:,}, "
            f"and {MAX_CLASSES} classes. Use fewer, or SMPCalibrator, which needs only logits."
        )
    start = loss.features.new_zeros(loss.n_parameters) if start is None else start
    point = minimize(loss.map(Tensor.detach), start.detach()[None], tolerance=FIT_TOLERANCE)[0]
    if torch.is_grad_enabled() and any(t.requires_grad for t in vars(loss).values()):
        # A Newton step from the minimum goes nowhere, but carries its implicit derivative.
        gradient = loss.evaluate(point)[1]
        point = point - solve_positive(loss.hessian(point).detach(), gradient - gradient.detach())
    inverse = torch.cholesky_inverse(_factor(hessian := loss.hessian(point)[0]))
    if loss.n_scores > 1:
        # Adding the same to every class changes nothing, and no gradient points that way.
        blocks = inverse.view(loss.n_scores, loss.features.shape[1], loss.n_scores, -1)
        blocks = blocks - blocks.mean(0, keepdim=True)
        inverse = (blocks - blocks.mean(2, keepdim=True)).reshape(inverse.shape)
    return RidgeFit(point[0], hessian, inverse.contiguous())
