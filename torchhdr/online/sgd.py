"""Debiased averaged SGD (Sportisse et al., 2020), a row at a time, on the CPU.

The paper's constant step can diverge on collinear features, where a row's Hessian is
indefinite, and its bound on the rows' norms makes heavy tails slow. So here the step falls as
``1 / sqrt(rows)``, a vanishing ridge cancels the growth that masks cause, an outlying row gets
a shorter step, and the weights stay within the reach of gradient descent. None of these
changes the limit. Later iterates weigh more in the average.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchhdr.core.compiled import kernel
from torchhdr.core.draws import permutation, seeded
from torchhdr.online.moments import (
    Moments,
    carry_over,
    inverse_rates,
    mask_noise,
    rates_have_moved,
)
from torchhdr.online.moments_cpu import dense

_LONGEST_RUN = 128
_FEWEST_RUNS = 4096
_STEP_DECAY = 0.7
_NOISE_OF_COMPLETE_ROWS = 0.01  # for each feature; lets the step fall without holes too


class DebiasedSGD(NamedTuple):
    """The state of the recursion. Weights are in the standard units of ``moments``."""

    moments: Moments
    iterate: Tensor  # (n_targets, n_features)
    average: Tensor  # the same shape

    @classmethod
    def start(cls, n_features: int, n_targets: int, *, pairs: bool = True) -> Self:
        """Begin at zero; ``pairs`` keeps the moments that conditional prediction needs."""
        zeros = torch.zeros(n_targets, n_features, dtype=torch.float64, device="cpu")
        moments = Moments.empty(n_features + n_targets, pairs=pairs, device="cpu")
        return cls(moments, zeros, zeros.clone())

    def updated(self, x: Tensor, y: Tensor, *, penalty: float = 0.0, seed: int = 0) -> Self:
        """Give the state after one pass over more rows, which are float64 and on the CPU.

        The rows first update the means, scales and observation rates. They are then visited
        in random order, in short runs that suit the cache.
        """
        d, n_before = x.shape[1], self.moments.n_rows
        moments = self.moments.updated(x, y)
        centre, scale = moments.standardization()
        factors = carry_over(self.moments.standardization()[1], scale, d)
        iterate = self.iterate * factors
        total = self.average * factors * _sum_to(n_before)

        masks, latest = moments, moments._replace(counts=moments.counts - self.moments.counts)
        if n_before and rates_have_moved(moments.rates.diag(), latest.rates.diag(), len(x)):
            masks = latest
        rates = masks.rates[:d, :d]
        own = rates.diagonal().contiguous()
        # Weighting each pair costs d^2 a row, so it is kept for masks that need it.
        dependent = masks.masks_are_dependent()
        pair_weights = inverse_rates(rates) if dependent else rates.new_empty(0, 0)
        noise = gradient_noise(rates if dependent else own.outer(own).diagonal_scatter(own))

        run = min(max(len(x) // _FEWEST_RUNS, 1), _LONGEST_RUN)
        generator = seeded(seed + n_before)
        starts = run * permutation(-(-len(x) // run), generator)
        tensors = dense(x), y.contiguous(), starts, centre, 1 / scale, own, pair_weights
        arguments: list[Any] = [tensor.numpy() for tensor in (*tensors, iterate, total)]
        arguments += run, n_before, noise, float(penalty)
        _descend(*arguments)
        return type(self)(moments, iterate, total / _sum_to(moments.n_rows))


def gradient_noise(rates: Tensor) -> float:
    """Give the most variance that masks add to a row's step, for a unit of weight."""
    own = rates.diagonal()
    return (own * (mask_noise(rates) @ own)).max().item()


@kernel
def falling_step(noise: float, n_features: int, n_rows: int) -> float:
    """Give the longest step for a row, once ``n_rows`` have passed."""
    return _STEP_DECAY / np.sqrt((noise + _NOISE_OF_COMPLETE_ROWS * n_features) * (n_rows + 1))


def _sum_to(n: int) -> float:
    return n * (n + 1) / 2


@kernel
def _descend(
    x: np.ndarray,
    y: np.ndarray,
    starts: np.ndarray,
    centre: np.ndarray,
    inverse_scale: np.ndarray,
    rates: np.ndarray,
    pair_weights: np.ndarray,
    iterate: np.ndarray,
    total: np.ndarray,
    run: int,
    n_before: int,
    noise: float,
    penalty: float,
) -> None:
    """Step along ``rates * gradient``, so that a rare column does not slow the others.

    With ``u`` a standardized row, 0 in its holes, the gradient is
    ``(u u^T / pair_rates) w - y u / rates``. Centring leaves no intercept to learn.
    """
    d, count = x.shape[1], n_before
    inverse = np.array([1 / rate if rate > 0 else 0.0 for rate in rates])
    rows, values, keep = np.zeros((run, d)), np.empty(run), np.empty(d)
    # One long loop over a run's cells is vectorized, however few the features are.
    cells, column = rows.reshape(-1), np.arange(run * d) % d
    centres, inverse_scales = centre[column], inverse_scale[column]
    for start in starts:
        n_rows = min(run, len(x) - start)
        for i in range(n_rows):
            for j in range(d):
                rows[i, j] = x[np.uint64(start + i), j]
        for j in range(len(cells)):
            value = (cells[j] - centres[j]) * inverse_scales[j]
            cells[j] = 0.0 if np.isnan(value) else value
        step = min(0.25 / d, falling_step(noise, d, count))
        for j in range(d):
            keep[j] = 1 / (1 + step * (rates[j] * penalty + step * noise / 4))
        for target in range(y.shape[1]):
            for i in range(n_rows):
                values[i] = (y[start + i, target] - centre[d + target]) * inverse_scale[d + target]
            state = iterate[target], total[target]
            if len(pair_weights):
                _paired_steps(rows, values[:n_rows], pair_weights, rates, keep, step, count, state)
            else:
                _independent_steps(rows, values[:n_rows], inverse, keep, step, count, state)
            _confine(iterate[target], 1 + step * count)
        count += n_rows


@kernel
def _independent_steps(
    rows: np.ndarray,
    values: np.ndarray,
    inverse_rates: np.ndarray,
    keep: np.ndarray,
    step: float,
    count: int,
    state: tuple[np.ndarray, np.ndarray],
) -> None:
    """Take the paper's steps, at a cost linear in the features."""
    weights, total = state
    for i in range(len(values)):
        residual, norm = -values[i], 0.0
        for j in range(len(weights)):
            z = rows[i, j] * inverse_rates[j]
            residual += z * weights[j]
            norm += z * rows[i, j]
        own_step, share = step if step * norm <= 1 else 1 / norm, float(count + i + 1)
        for j in range(len(weights)):
            u, weight = rows[i, j], weights[j]
            slope = u * (residual - (inverse_rates[j] - 1) * u * weight)
            weights[j] = weight = keep[j] * (weight - own_step * slope)
            total[j] += share * weight


@kernel
def _paired_steps(
    rows: np.ndarray,
    values: np.ndarray,
    pair_weights: np.ndarray,
    rates: np.ndarray,
    keep: np.ndarray,
    step: float,
    count: int,
    state: tuple[np.ndarray, np.ndarray],
) -> None:
    """Take the steps for masks that depend on each other."""
    weights, total = state
    pull = np.empty(len(weights))
    for i in range(len(values)):
        pull[:], norm = 0.0, 0.0
        for k in range(len(weights)):
            if rows[i, k] != 0:
                norm += rows[i, k] ** 2 * pair_weights[k, k]
                term = rows[i, k] * weights[k]
                for j in range(len(weights)):
                    pull[j] += pair_weights[k, j] * term
        own_step, share = step if step * norm <= 1 else 1 / norm, float(count + i + 1)
        for j in range(len(weights)):
            slope = rows[i, j] * (rates[j] * pull[j] - values[i])
            weights[j] = weight = keep[j] * (weights[j] - own_step * slope)
            total[j] += share * weight


@kernel
def _confine(weights: np.ndarray, squared_radius: float) -> None:
    """Project on a ball: descent moves by at most sqrt(sum of steps * fall in the loss)."""
    norm = 0.0
    for weight in weights:
        norm += weight * weight
    if norm > squared_radius:
        weights *= np.sqrt(squared_radius / norm)
