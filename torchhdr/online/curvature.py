"""Losses of generalized linear models, and updates of an inverse Hessian.

The inverse is kept as a square root, ``root @ root.T``. Unlike the inverse itself, that stays
positive definite under rounding, however long the stream is.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchhdr.core.matrices import identity, ridged
from torchhdr.core.tasks import Task, log_loss, log_probabilities

_JITTER = 1e-13
_MAX_HALVINGS = 40


def residuals(task: Task, scores: Tensor, y: Tensor) -> Tensor:
    """Give the gradient of each row's loss in its scores ``(n_rows, n_outputs)``."""
    if task == "multiclass":
        return scores.softmax(1).scatter_add(1, y.long(), -torch.ones_like(y))
    return (scores.sigmoid() if task == "binary" else scores) - y


class Curvature(NamedTuple):
    """The Hessian of a block of rows. In regression it serves every target."""

    rows: Tensor  # (n_rows, width)
    weights: Tensor  # (n_rows, 1), each row's variance; or (n_rows, n_classes), its probabilities

    @classmethod
    def at(cls, task: Task, rows: Tensor, scores: Tensor, floor: float) -> Self:
        """Take it at these scores; the floor keeps confident rows from adding nothing."""
        if task == "regression":
            return cls(rows, torch.ones_like(rows[:, :1]))
        if task == "binary":
            return cls(rows, (scores.sigmoid() * (-scores).sigmoid()).clamp(min=floor / 4))
        return cls(rows, (1 - floor) * scores.softmax(1) + floor / scores.shape[1])

    def matrix(self) -> Tensor:
        """Give it as ``(n_parameters, n_parameters)``."""
        weighted = self.weights[:, :, None] * self.rows[:, None, :]
        blocks = weighted.flatten(1).T @ self.rows
        if self.weights.shape[1] == 1:
            return blocks
        diagonal = torch.block_diag(*blocks.split(self.rows.shape[1]))
        return diagonal - weighted.flatten(1).T @ weighted.flatten(1)

    def factor(self) -> Tensor:
        """Give ``F`` with ``F.T @ F`` the Hessian: a row for each of the block's weights."""
        roots = self.weights.sqrt()
        if roots.shape[1] == 1:
            return roots * self.rows
        mixing = roots.diag_embed() - roots[:, :, None] * self.weights[:, None, :]
        return (mixing[..., None] * self.rows[:, None, None, :]).flatten(2).flatten(0, 1)


def absorb(root: Tensor, block: Curvature, residual: Tensor, gain: float) -> tuple[Tensor, Tensor]:
    """Add a block's Hessian ``H`` to ``S``, the inverse of ``root @ root.T``, and find its step.

    Few rows take a low-rank update, which for one row is Sherman and Morrison's. Many rows are
    summed first. Either way the cost is quadratic in the parameters for each row.

    Returns:
        The new root, and ``step`` such that ``step @ root.T``, with the old root, is
        ``(S / gain + H)^-1`` times the gradient. Leaving ``H`` unscaled by the gain keeps a row
        of high leverage from being overshot.
    """
    if block.weights.numel() >= len(root):
        gram = root.T @ block.matrix() @ root
        lower, damped = _factorize(gram, gain)
        gradient = (residual.T @ block.rows).view(-1, len(root)) @ root
        step = torch.cholesky_solve(gradient.T, damped).T
        return torch.linalg.solve_triangular(lower.T, root, upper=True, left=False), step

    factor = block.factor() @ root
    lower, damped = _factorize(factor @ factor.T, gain)
    scaled = (residual / block.weights.sqrt()).view(len(factor), -1)
    step = torch.cholesky_solve(scaled, damped).T @ factor
    # The square-root form of Woodbury's identity.
    left = torch.linalg.solve_triangular(lower, factor, upper=False) @ root.T
    right = torch.linalg.solve_triangular(ridged(lower, 1.0), factor, upper=False)
    return root.addmm(left.T, right, alpha=-1), step


def inverse_root(hessian: Tensor, penalty: float) -> Tensor:
    """Give a root of the inverse of ``hessian + penalty * I``."""
    lower = _cholesky(hessian, penalty)
    return torch.linalg.solve_triangular(lower.T, identity(len(lower), lower), upper=True)


def safe_length(
    task: Task, scores: Tensor, change: Tensor, y: Tensor, slope: float, curvature: float
) -> float:
    """Halve a Newton step while that lowers the rows' loss, plus a parabola for all else.

    Args:
        task, scores, y: As for :func:`residuals`.
        change: What the whole step adds to the scores.
        slope, curvature: Those of the parabola, along the whole step.
    """
    # Over a unit of score, the curvature of a log loss changes too little to matter.
    if task == "regression" or change.abs().max() < 1:
        return 1.0

    def objective(length: float) -> float:
        loss = log_loss(log_probabilities(task, scores + length * change), y).sum()
        return float(loss) + length * (slope + length * curvature / 2)

    length, value = 1.0, objective(1.0)
    for _ in range(_MAX_HALVINGS):
        if (shorter := objective(length / 2)) >= value:
            break
        length, value = length / 2, shorter
    return length


def _factorize(gram: Tensor, gain: float) -> tuple[Tensor, Tensor]:
    lower = _cholesky(gram, 1.0)
    return lower, lower if gain == 1 else _cholesky(gram, 1 / gain)


def _cholesky(gram: Tensor, ridge: float) -> Tensor:
    # The jitter matters only where rounding has swallowed the ridge.
    return torch.linalg.cholesky(ridged(gram, ridge + _JITTER * gram.diagonal().abs()))
