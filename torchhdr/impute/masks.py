"""Masks for experiments, by the mechanisms of Muzellec et al. (2020).

Each takes a complete table ``(n_rows, n_features)`` in any units, and gives a boolean
tensor of that shape, true where a cell is to go missing: ``x.masked_fill(mask, torch.nan)``.
"""

import torch
from torch import Tensor

from torchhdr.core.checks import as_floats, check_shares, check_training_rows
from torchhdr.core.draws import normal, permutation, seeded, uniform
from torchhdr.core.scaling import observed_moments, standardized


def mcar(x: Tensor, rate: float, *, seed: int = 0) -> Tensor:
    """Mask every cell with probability ``rate``."""
    z, generator = _start(x, rate, seed)
    return _draw(torch.full_like(z, rate), generator).to(as_floats(x).device)


def mar(x: Tensor, rate: float, *, driver_share: float = 0.3, seed: int = 0) -> Tensor:
    """Keep a share of the columns complete, and mask the others by logistic models of those.

    ``rate`` is the missing share in each of the other columns.
    """
    z, generator = _start(x, rate, seed)
    return _draw(_driven(z, rate, driver_share, 0.0, generator), generator).to(as_floats(x).device)


def mnar_logistic(x: Tensor, rate: float, *, driver_share: float = 0.3, seed: int = 0) -> Tensor:
    """Mask as :func:`mar` does, then mask the driving columns too, completely at random."""
    z, generator = _start(x, rate, seed)
    return _draw(_driven(z, rate, driver_share, rate, generator), generator).to(as_floats(x).device)


def mnar_self_masking(x: Tensor, rate: float, *, seed: int = 0) -> Tensor:
    """Mask each cell by a logistic model of its own value, rising or falling at random."""
    z, generator = _start(x, rate, seed)
    signs = normal((z.shape[1],), generator).sign()
    return _draw(_logistic(z * signs, rate), generator).to(as_floats(x).device)


def mnar_quantile(x: Tensor, rate: float, *, quantile: float = 0.25, seed: int = 0) -> Tensor:
    """Mask only the outer ``quantile`` at each end of a column; ``rate`` is over all cells."""
    z, generator = _start(x, rate, seed)
    if not rate <= 2 * quantile <= 1:
        raise ValueError(f"quantile must lie between rate / 2 and 0.5; got {quantile}.")
    ordered, n_outer = z.sort(0).values, max(1, round(quantile * len(z)))
    outer = (z <= ordered[n_outer - 1]) | (z >= ordered[-n_outer])
    return _draw(outer * rate / outer.double().mean(0), generator).to(as_floats(x).device)


def _start(x: Tensor, rate: float, seed: int) -> tuple[Tensor, torch.Generator]:
    check_training_rows(x := as_floats(x))
    check_shares(rate=rate, ends=True)
    z = standardized(x.detach().cpu().double())
    return z.nan_to_num(0.0), seeded(seed)


def _draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    return uniform(probabilities.shape, generator) < probabilities


def _driven(
    z: Tensor, rate: float, share: float, driver_rate: float, generator: torch.Generator
) -> Tensor:
    d = z.shape[1]
    n_drivers = max(1, int(share * d))
    if share <= 0 or n_drivers >= d:
        raise ValueError(f"driver_share={share} must leave some of the {d} columns on each side.")
    drivers, driven = permutation(d, generator).tensor_split([n_drivers])
    scores = z[:, drivers] @ normal((n_drivers, len(driven)), generator).double()
    probabilities = torch.full_like(z, driver_rate)
    probabilities[:, driven] = _logistic(scores / observed_moments(scores)[1], rate)
    return probabilities


def _logistic(scores: Tensor, rate: float) -> Tensor:
    """Give probabilities whose mean in each column is ``rate``, by bisection on the intercept."""
    intercept = scores.new_zeros(scores.shape[1])
    for halving in range(32):
        excess = (scores + intercept).sigmoid().mean(0) - rate
        intercept -= excess.sign() * 32 / 2**halving
    return (scores + intercept).sigmoid()
