"""Matrix completion under a nuclear norm (Mazumder, Hastie and Tibshirani, 2010)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchhdr.core.checks import check_counts, check_positive, check_training_rows
from torchhdr.core.solution import Solution

_N_SPARE = 10  # directions followed beyond the rank, so that the rank can grow
_PATH_STEP, _PATH_LENGTH = 0.7, 20  # down to a thousandth of the largest useful penalty
_PATH_TOLERANCE = 1e-2
_PATIENCE = 2
_LEAST_GAIN = 0.005  # a tall table's error levels off, while smaller penalties take ever longer


class Shrunk(NamedTuple):
    """A matrix of column means plus a part of low rank, ``U diag(values) basis^T``."""

    matrix: Tensor  # (n_rows, n_features)
    mean: Tensor  # (n_features,)
    values: Tensor  # (rank,), falling
    basis: Tensor  # (n_features, rank or a few more), orthonormal


def shrink(x: Tensor, penalty: float, basis: Tensor | None = None) -> Shrunk:
    """Keep the column means, and lower the singular values of the rest by ``penalty``.

    The smaller Gram matrix gives them several times faster than an SVD does. It squares the
    condition number, so ``x`` should be float64. Given the ``basis`` of a similar matrix, only
    the subspace that one power step makes of it is searched.
    """
    mean = x.mean(0)
    centred = x - mean
    if basis is not None:
        basis = torch.linalg.qr(centred.T @ (centred @ basis)).Q
        centred = centred @ basis
    n_rows, width = centred.shape
    squares, vectors = torch.linalg.eigh(
        centred.T @ centred if n_rows >= width else centred @ centred.T
    )
    rank = int(torch.count_nonzero(squares > penalty**2))
    singular, vectors = squares.flip(0)[:rank].sqrt(), vectors[:, -rank - _N_SPARE :].flip(1)
    values, kept = singular - penalty, vectors[:, :rank]
    if n_rows < width:
        basis = functional.normalize(vectors.T @ centred, eps=1e-300).T
        factors = kept * values, basis[:, :rank].T
    else:
        basis = vectors if basis is None else basis @ vectors
        back = (basis[:, :rank] * (values / singular)).T
        # At a high rank, one product with the rows is cheaper than two.
        factors = (centred, kept @ back) if 2 * rank > x.shape[1] else (centred @ kept, back)
    return Shrunk(torch.addmm(mean, *factors), mean, values, basis)


def soft_impute(
    x: Tensor,
    penalty: float,
    *,
    n_bernoulli: int = 0,
    bernoulli_weight: float = 1.0,
    start: Tensor | None = None,
    tolerance: float = 1e-3,
    max_iterations: int = 1000,
) -> Solution:
    """Minimize half the squared error on observed cells plus ``penalty`` times a nuclear norm.

    The norm is of the solution less its column means, which are free. The solver is FISTA,
    whose momentum restarts when it points uphill (O'Donoghue and Candès, 2015).

    Args:
        x: ``(n_rows, n_features)``, with NaN for missing. Columns are taken in their own units.
        penalty: What each singular value is lowered by.
        n_bernoulli: How many of the last columns hold 0 or 1, and have a logistic loss.
            The solution holds their logits.
        bernoulli_weight: The weight of that loss, at most 4.
        start: A guess at the solution.
        tolerance: For the gap: the norm of a subgradient of the objective, as a share of the
            norm of the penalty's subgradient.
        max_iterations: The most steps.

    Example:
        >>> x = torch.arange(6.0)[:, None] * torch.tensor([1.0, 2.0, 3.0])
        >>> x[2, 2] = torch.nan
        >>> soft_impute(x, 0.1).solution[2].round()
        tensor([2., 4., 6.])
    """
    check_training_rows(x)
    check_positive(penalty=penalty, tolerance=tolerance)
    check_counts(max_iterations=max_iterations)
    if not 0 < bernoulli_weight <= 4:  # beyond which a step of 1 is too long
        raise ValueError(f"bernoulli_weight must lie in (0, 4]; got {bernoulli_weight}.")
    target = x.detach().to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    labels = torch.arange(x.shape[1], device=x.device) >= x.shape[1] - n_bernoulli
    # A gradient step lands on the data in every other cell, so only these are carried along.
    cells = (target.isnan() | labels).flatten().nonzero().flatten()
    label = target.take(cells)
    weight = bernoulli_weight * label.isfinite().double()
    label, first = label.nan_to_num(0.0), target.nanmean(0).nan_to_num(0.0)
    first = torch.where(labels, first.logit(1e-6), first)
    point = latest = (first.expand_as(x) if start is None else start.to(target)).take(cells)
    momentum, n_iterations, basis = 1.0, 0, None
    while True:
        stepped = point + weight * (label - point.sigmoid()) if n_bernoulli else point
        target.view(-1).index_copy_(0, cells, stepped)  # put_ is refused in deterministic mode
        shrunk = shrink(target, penalty, basis)
        previous, latest = latest, shrunk.matrix.take(cells)
        subgradient = change = latest - point
        if n_bernoulli:
            subgradient = change - weight * (latest.sigmoid() - point.sigmoid())
        gap = math.sqrt(subgradient @ subgradient) / max(
            float(torch.dist(target, shrunk.matrix)), 1e-300
        )
        converged, n_iterations = gap <= tolerance and basis is None, n_iterations + 1
        if converged or n_iterations >= max_iterations:
            flag = torch.tensor(converged, device=x.device)
            return Solution(shrunk.matrix.to(x.dtype), flag, target.new_tensor(gap), n_iterations)
        # A full decomposition confirms convergence, and renews a basis that the rank has filled.
        rank, width = shrunk.values.shape[0], shrunk.basis.shape[1]
        partial = gap > tolerance and rank < width <= min(x.shape) // 4
        basis = shrunk.basis if partial else None
        stride = latest - previous
        momentum = 1.0 if float(change @ stride) < 0 else momentum
        following = (1 + math.sqrt(1 + 4 * momentum**2)) / 2
        point, momentum = latest.add(stride, alpha=(momentum - 1) / following), following


def choose_penalty(x: Tensor, hidden: Tensor) -> tuple[float, Tensor]:
    """Lower the penalty until the error on the ``hidden`` cells of ``x`` stops falling.

    Returns:
        The best penalty, and its solution without those cells.
    """
    visible = x.masked_fill(hidden, torch.nan)
    centred = (visible - visible.nanmean(0)).nan_to_num(0.0)
    # From this penalty up, the solution is the column means.
    penalty = float(torch.linalg.matrix_norm(centred, 2)) or 1.0
    solution, lowest, n_worse = None, math.inf, 0
    for _ in range(_PATH_LENGTH):
        penalty *= _PATH_STEP
        solution = soft_impute(visible, penalty, start=solution, tolerance=_PATH_TOLERANCE).solution
        if (error := float((solution - x)[hidden].square().sum())) < (1 - _LEAST_GAIN) * lowest:
            best, lowest, n_worse = (penalty, solution), error, 0
        elif (n_worse := n_worse + 1) == _PATIENCE:
            break
    return best
