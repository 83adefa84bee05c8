"""The representer theorem as an algorithm (Boyer et al., 2019)."""

import math

import torch
from torch import Tensor

from torchhdr.sparse.checks import check_numbers, common_dtype
from torchhdr.sparse.operators import length, nonzero

_DEPENDENT = 1e-13  # a singular value, over the largest
_SPENT = 1e-12  # of a weight that began at 1


@torch.no_grad()
def reduce_atoms(matrix: Tensor, x: Tensor, *, cost: Tensor | None = None) -> Tensor:
    """Give a vector with the same product ``Ax`` and at most ``rank(A)`` non-zeros.

    Entries keep their signs or phases, zeros stay zero, and ``sum(cost * |x|)`` does not
    grow. Complex measurements count twice. The time is linear in the number of atoms.

    Args:
        matrix: ``A``, ``(n_measurements, n_atoms)``. Add a row of ones to keep the sum of ``x``.
        x: ``(*, n_atoms)``.
        cost: ``(n_atoms,)``, none below 0. If None, all are 1, which gives the l1 norm.

    Example:
        >>> moments = torch.tensor([[1.0, 1.0, 1.0], [0.0, 1.0, 2.0]])  # mass and mean
        >>> reduce_atoms(moments, torch.ones(3), cost=torch.tensor([1.0, 0.0, 1.0]))
        tensor([0., 3., 0.])
    """
    check_numbers("matrix", matrix, ndim=2)
    check_numbers("x", x)
    n_atoms = matrix.shape[1]
    if x.shape[-1] != n_atoms:
        raise ValueError(f"x must have {n_atoms} columns, as the matrix; got {tuple(x.shape)}.")
    cost = torch.ones(n_atoms, device=x.device) if cost is None else cost
    if cost.shape != (n_atoms,) or not ((cost >= 0) & cost.isfinite()).all():
        raise ValueError(f"cost must be {n_atoms} finite numbers, none below 0.")
    rows = x.reshape(-1, n_atoms).to(torch.promote_types(x.dtype, torch.float64), copy=True)
    for row in rows:
        support = row.nonzero()[:, 0]
        terms = matrix.mT[support] * row[support, None]
        terms = torch.view_as_real(terms).flatten(1) if terms.is_complex() else terms
        row[support] *= _recombine(terms, cost[support] * row[support].abs())
    return rows.to(common_dtype(x)).view(x.shape)


def _recombine(terms: Tensor, cost: Tensor) -> Tensor:
    """Give few non-negative weights under which the rows of ``terms`` keep their sum.

    Each round pools the terms into twice as many groups as they have entries, and drops half
    of the groups (Litterer and Lyons, 2012).
    """
    weights = torch.ones_like(cost)
    alive = torch.arange(len(cost), device=cost.device)
    while len(alive):
        n_groups = min(len(alive), 2 * terms.shape[1])
        group = torch.arange(len(alive), device=cost.device) % n_groups
        pooled = terms.new_zeros(n_groups, terms.shape[1])
        pooled.index_add_(0, group, terms[alive] * weights[alive, None])
        price = cost.new_zeros(n_groups).index_add_(0, group, cost[alive] * weights[alive])
        weights[alive] *= _eliminate(pooled, price)[group]
        if n_groups == len(alive):
            break
        alive = alive[weights[alive] > 0]
    return weights


def _eliminate(terms: Tensor, cost: Tensor) -> Tensor:
    """Start from weights of 1, and follow each null direction until a weight reaches 0."""
    # Neither a small term nor a measurement in small units may pass for a dependence.
    terms = terms / nonzero(terms.abs().amax(0))
    sizes = nonzero(length(terms))
    left, singular, _ = torch.linalg.svd(terms / sizes, full_matrices=len(terms) > terms.shape[1])
    null = left.mT[int((singular > _DEPENDENT * singular[0]).sum()) :].contiguous()
    weights, cost = sizes[:, 0].clone(), cost / sizes[:, 0]
    while len(null):
        direction = null[0] if cost @ null[0] >= 0 else -null[0]
        if direction.max() < _SPENT:  # it costs nothing, and only its opposite meets a bound
            direction = -direction
        # An entry that is only rounding must not become the pivot.
        steps = torch.where(direction > _SPENT / len(terms), weights / direction, math.inf)
        step, spent = steps.min(0)
        weights = (weights - step * direction).clamp(min=0)
        weights[spent] = 0
        # A reflection leaves the other directions orthonormal, and zero at the spent weight.
        mirror = null[:, spent].clone()
        mirror[0] += mirror.norm().copysign(mirror[0])
        null = null[1:].addr_(mirror[1:], mirror @ null * (-2 / (mirror @ mirror)))
        null[:, spent] = 0
    weights = weights / sizes[:, 0]
    return weights * (weights > _SPENT)
