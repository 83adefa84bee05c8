"""Leverage scores, and the minimax risk of least squares (Mourtada, 2019)."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchhdr.core.checks import (
    as_floats,
    check_counts,
    check_finite,
    check_limits,
    check_not_negative,
)
from torchhdr.core.draws import permutation, seeded

_EPSILON = torch.finfo(torch.float64).eps
_BLOCK_ROWS = 4096
_FULL_LEVERAGE = 1 - 1e-9


class Whitening(NamedTuple):
    """A factor ``W`` of ``(X^T X + diag(penalty))^-1``, for float64 designs of any rank.

    Where the design spans nothing, ``W`` is huge but finite: rows that lean that way get an
    enormous score, as they would under a vanishing penalty, and other rows are untouched.
    """

    factor: Tensor  # (*, n_features, n_features)
    spanned: Tensor  # (*, n_features), which columns of the factor the design spans

    @classmethod
    def of(cls, x: Tensor, penalty: Tensor) -> Self:
        """Factor ``x`` by QR and then SVD, which never square its condition number."""
        roots = penalty.sqrt().diag_embed().expand(*x.shape[:-2], -1, -1)
        # Blocks that fit in the cache factor several times faster than the whole.
        blocks = x.split(max(_BLOCK_ROWS, 8 * x.shape[-1]), -2)
        stacked = torch.cat([roots, *(torch.linalg.qr(rows, "r").R for rows in blocks)], -2)
        triangle = torch.linalg.qr(stacked, "r").R
        # Rank must not depend on the columns' units.
        norms = triangle.norm(dim=-2, keepdim=True)
        norms = torch.where(norms > 0, norms, 1.0)
        _, values, vectors = torch.linalg.svd(triangle / norms)
        spanned = values > _EPSILON * max(x.shape[-2:]) * values[..., :1]
        values = torch.where(spanned, values, _EPSILON**0.5)
        return cls((vectors / norms / values[..., None]).mT, spanned)

    @property
    def basis(self) -> Tensor:
        """The factor of the pseudo-inverse."""
        return self.factor * self.spanned[..., None, :]


def _as_design(x: Any, name: str = "x") -> Tensor:
    design = as_floats(x)
    if design.ndim < 2 or not design.shape[-1]:
        raise ValueError(
            f"{name} must have shape (*, n_rows, n_features); got {tuple(design.shape)}."
        )
    check_finite(**{name: design})
    return design


def leverage_scores(x: Any, *, penalty: float = 0.0, queries: Any = None) -> Tensor:
    """Give each row's ``x^T (X^T X + penalty I)^-1 x``, the diagonal of the hat matrix.

    Only ``X^T X`` matters for ``queries``, so over a stream, pass its running QR factor as ``x``.

    Args:
        x: ``(*, n_rows, n_features)``, of any rank. Append a column of ones for an intercept.
        penalty: Of ridge regression.
        queries: New rows to score instead. A score ``s`` may then exceed 1; the row's leverage,
            were it added, would be ``s / (1 + s)``.

    Example:
        >>> leverage_scores(torch.tensor([[1.0, 0], [0, 1], [0, 1]]))
        tensor([1.0000, 0.5000, 0.5000])
    """
    check_not_negative(penalty=penalty)
    x = _as_design(x)
    design = x.double()
    rows = design if queries is None else _as_design(queries, "queries").double()
    if rows.shape[-1] != x.shape[-1]:
        raise ValueError(f"x has {x.shape[-1]} columns, but queries has {rows.shape[-1]}.")
    whitening = Whitening.of(design.detach(), design.new_full(x.shape[-1:], penalty))
    white = rows @ (whitening.basis if queries is None else whitening.factor)
    scores = torch.einsum("...i,...i", white, white)
    if design.requires_grad and torch.is_grad_enabled():
        # The whitened Gram matrix is the identity, so its inverse changes by minus its change.
        # An SVD's own derivative would be infinite at repeated singular values.
        gram = (design @ whitening.basis).mT @ (design @ whitening.basis)
        scores = scores - (white @ (gram - gram.detach()) * white).sum(-1)
    return scores.to(x.dtype)


def minimax_risk(x: Any, n_rows: int | None = None, *, n_draws: int = 200, seed: int = 0) -> Tensor:
    """Estimate the excess risk of least squares, which no method beats in the worst case.

    It is the mean of ``l / (1 - l)`` over the leverages of ``n_rows + 1`` rows, in units of the
    noise variance. It is infinite if some row alone spans a direction, as rare levels do.

    Args:
        x: ``(*, n, n_features)``, drawn independently of whatever computed the features.
        n_rows: The training size to estimate it for; ``n - 1`` at most, and by default.
        n_draws: For a smaller size, the number of subsamples to average over.
        seed: For the subsamples.
    """
    x = _as_design(x)
    available = x.shape[-2] - 1
    check_counts(n_rows=n_rows, n_draws=n_draws)
    if not 0 < (n_rows or available) <= available:
        raise ValueError(f"The risk at {n_rows or 1} rows needs one more; x has {available + 1}.")

    def risk(rows: Tensor) -> Tensor:
        scores = leverage_scores(rows.double())
        return torch.where(scores < _FULL_LEVERAGE, scores / (1 - scores), torch.inf).mean(-1)

    if n_rows is None or n_rows == available:
        return risk(x).to(x.dtype)
    generator = seeded(seed)
    draws = (permutation(available + 1, generator) for _ in range(n_draws))
    return torch.stack([risk(x[..., d[: n_rows + 1], :]) for d in draws]).mean(0).to(x.dtype)


def risk_lower_bound(n_rows: int, n_features: int, signal_to_noise: float = math.inf) -> float:
    """Give an excess risk, over the noise variance, that no method beats on any design.

    It is ``d / (n - d + 1)``. With a finite ratio of the signal's variance to the noise's, it
    bounds the Bayes risk under a Gaussian prior instead.

    Example:
        >>> risk_lower_bound(20, 5)
        0.3125
    """
    check_counts(n_rows=n_rows, n_features=n_features)
    check_limits(signal_to_noise=signal_to_noise)
    prior = n_features / signal_to_noise
    spare = n_rows + 1 - n_features + prior
    denominator = spare + math.sqrt(spare**2 + 4 * prior * n_features)
    return 2 * n_features / denominator if denominator > 0 else math.inf
