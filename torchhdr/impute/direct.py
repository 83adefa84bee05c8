"""Direct Sinkhorn imputation: every missing cell is a parameter."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from torchhdr.core.checks import (
    as_floats,
    check_choice,
    check_counts,
    check_positive,
    check_training_rows,
)
from torchhdr.core.draws import normal, permutation, seeded
from torchhdr.core.gaussian import fit_gaussian
from torchhdr.impute.base import batch_divergence, sample_for_fitting
from torchhdr.impute.codec import ColumnCodec
from torchhdr.transport.divergence import sinkhorn_divergence

_WHITENING_FLOOR = 0.05
_CELLS_PER_CHUNK = 2**20
_RMS_DECAY = 0.99


def default_batch_size(n_rows: int) -> int:
    """Give 128, or for a small table the largest power of two up to half its rows."""
    return min(128, 1 << max(0, n_rows.bit_length() - 2))


def sinkhorn_impute(
    x: Any,
    *,
    variant: Literal["whitened", "paper"] = "whitened",
    n_steps: int | None = None,
    learning_rate: float | None = None,
    epsilon: float | None = None,
    batch_size: int | None = None,
    categorical: Sequence[int] = (),
    integer: Sequence[int] = (),
    clamp: bool = True,
    seed: int = 0,
) -> Tensor:
    """Fill a table so that its random batches look alike (Muzellec et al., 2020).

    It fills these rows only; for new rows, see :class:`SinkhornLayer`.

    ========== ============================== ==========================================
    variant    "whitened"                     "paper"
    ========== ============================== ==========================================
    start      Gaussian conditional means     column means, plus noise of 0.1
    cost       after whitening                on standardized columns
    a step     all rows, in disjoint pairs    one pair of batches
    RMSprop    50 steps at 0.03               3,000 steps at 0.01
    epsilon    0.03 times the columns         the square of 0.05 times the median cost
    solver     torchhdr's, in float32         geomloss at scaling 0.9, in float64
    result     the mean of the last half      the last step
    ========== ============================== ==========================================

    Args:
        x: ``(n_rows, n_features)``, a tensor or an array in any units, with NaN for missing.
        n_steps, learning_rate, epsilon: If None, the variant's own.
        batch_size: If None, 128, or the largest power of two up to half the rows.
        categorical, integer, clamp: As in :class:`SinkhornLayer`.
        seed: For the batches.

    Returns:
        A filled copy, with the observed values as they were.
    """
    check_choice("variant", variant, ("whitened", "paper"))
    check_counts(n_steps=n_steps, batch_size=batch_size)
    check_positive(learning_rate=learning_rate, epsilon=epsilon)
    x = as_floats(x).detach()
    check_training_rows(x)
    codec = ColumnCodec(x.shape[1], categorical, integer, clamp).to(x.device)
    if not x.isnan().any():
        return x.clone()
    generator = seeded(seed)
    size = max(1, min(batch_size or default_batch_size(len(x)), len(x) // 2))
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        codec.fit(x.to(torch.promote_types(x.dtype, torch.float32)))
        if variant == "paper":
            z = codec.encode(x).double()
            z = _as_in_paper(z, size, n_steps or 3000, learning_rate or 0.01, epsilon, generator)
        else:
            z = codec.encode(x).float()
            z = _whitened(z, size, n_steps or 50, learning_rate or 0.03, epsilon, generator)
        return codec.decode(z, x)


def _gradient(pairs: Tensor, divergence: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Differentiate the divergences within ``(n_pairs, 2, size, d)``."""
    with torch.enable_grad():
        total = divergence(*pairs.requires_grad_().unbind(1)).sum()
        return torch.autograd.grad(total, pairs)[0]


def _whitened(
    z: Tensor,
    size: int,
    n_steps: int,
    rate: float,
    epsilon: float | None,
    generator: torch.Generator,
) -> Tensor:
    (n_rows, d), missing = z.shape, z.isnan()
    gaussian = fit_gaussian(sample_for_fitting(z, 1, generator))
    z = gaussian.complete(z)
    if n_rows < 2:
        return z
    variances, axes = torch.linalg.eigh(gaussian.covariance)
    gains = (variances + _WHITENING_FLOOR).rsqrt()
    gains *= (variances.sum() / (variances * gains.square()).sum()).sqrt()
    whiten = (axes * gains).float()

    square, average = torch.zeros_like(z), torch.zeros_like(z)
    rows_per_chunk = 2 * size * max(1, _CELLS_PER_CHUNK // (2 * size * d))
    for step in range(n_steps):
        order = permutation(n_rows, generator).to(z.device)
        for rows in order[: n_rows - n_rows % (2 * size)].split(rows_per_chunk):
            # Whole rows are copied several times faster by these methods than by indexing.
            points, holes, mean_square = (t.index_select(0, rows) for t in (z, missing, square))
            pairs = (points @ whiten).view(-1, 2, size, d)
            gradient = _gradient(pairs, partial(batch_divergence, epsilon=epsilon))
            gradient = (gradient.view(-1, d) @ whiten.T) * holes
            square.index_copy_(0, rows, mean_square.lerp_(gradient.square(), 1 - _RMS_DECAY))
            points.addcdiv_(gradient, mean_square.sqrt_() + 1e-8, value=-rate)
            z.index_copy_(0, rows, points)
        if step >= n_steps // 2:
            average.lerp_(z, 1 / (step - n_steps // 2 + 1))
    return average


def _as_in_paper(
    z: Tensor,
    size: int,
    n_steps: int,
    rate: float,
    epsilon: float | None,
    generator: torch.Generator,
) -> Tensor:
    missing, z = z.isnan(), z.nan_to_num(0.0)
    costs = torch.pdist(z[permutation(len(z), generator)[:2000]]).square() / 2
    # The authors pass 0.05 times the median as geomloss's blur, which it squares.
    epsilon = epsilon or (0.05 * float(costs[costs > 0].median().nan_to_num(1.0))) ** 2
    z = z + 0.1 * missing * normal(z.shape, generator).to(z)
    divergence = partial(sinkhorn_divergence, epsilon=epsilon, scaling=0.9)
    optimizer = torch.optim.RMSprop([z], rate, alpha=_RMS_DECAY)
    for _ in range(n_steps):
        rows = torch.cat([permutation(len(z), generator)[:size] for _ in range(2)])
        gradient = _gradient(z[rows].view(1, 2, size, -1), divergence)
        z.grad = (
            torch.zeros_like(z).index_add_(0, rows.to(z.device), gradient.flatten(0, 2)) * missing
        )
        optimizer.step()
    return z
