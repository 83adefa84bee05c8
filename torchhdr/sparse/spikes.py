"""The Concomitant Beurling Lasso (Boyer, De Castro and Salmon, 2017).

The paper solves a semidefinite program. This is sliding Frank-Wolfe (Denoyelle, Duval, Peyré and
Soubies, 2019) with Newton steps. Inside, ``y`` has a mean square of 1, and a measure is a tensor
``(n_signals, 3, n_spikes)`` of moduli, phases and ``n * positions``; modulus 0 marks padding.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchhdr.core.checks import check_counts, check_positive
from torchhdr.core.chunks import rows_in_cache
from torchhdr.core.solution import Solution
from torchhdr.sparse.checks import check_numbers, common_dtype, judge_gaps
from torchhdr.sparse.operators import inner, length, nonzero
from torchhdr.sparse.sliding import Fit, find_peaks, merge_and_sort, offsets

_NOISE_FLOOR = 1e-4  # without one, the objective has a kink wherever the fit is exact
_STRONG_PEAK = 0.5  # share of the highest peak; side lobes reach 0.22
_STRONG_EXCESS = 0.05  # share of its excess over 1; less is the rounding of earlier slides
_PATIENCE = 3  # iterations that barely lower the objective, as around spikes too close to part
# Easy signals end within these iterations. Close spikes lie in flat valleys, where the gap falls
# only as the root of the objective's error, so later slides are tighter.
_EASY_ITERATIONS, _TIGHTER = 2, 1e-5
_CROWDED = 1.5  # a distance between spikes, in units of 1 / n
_REMEDY = "Raise max_iterations; or if spikes are closer than 1 / n, tolerance or penalty."
_HANKEL_ROWS, _HANKEL_CELLS = 257, 2**19  # at most, which bounds time and memory


class Spikes(NamedTuple):
    """Spikes in order of position, then padding with position and amplitude 0."""

    positions: Tensor  # (*, n_spikes), from 0 to 1
    amplitudes: Tensor  # (*, n_spikes), complex
    noise: Tensor  # (*,), the root of E|noise|^2 in one coefficient
    penalty: Tensor  # (*,), as given or chosen


def fourier_coefficients(positions: Tensor, amplitudes: Tensor, max_frequency: int) -> Tensor:
    """Give ``sum_j amplitudes[j] * exp(-2 pi i k positions[j])``, for ``|k| <= max_frequency``.

    Args:
        positions: On the circle of length 1.
        amplitudes: Real or complex.
        max_frequency: The highest ``k``.

    Shape:
        positions, amplitudes: ``(*, n_spikes)``
        output: ``(*, 2 * max_frequency + 1)``, from the lowest ``k`` to the highest
    """
    frequencies = torch.arange(-max_frequency, max_frequency + 1, device=positions.device)
    waves = torch.exp(-2j * math.pi * (frequencies[:, None] * positions[..., None, :]))
    return (waves * amplitudes[..., None, :]).sum(-1)


def beurling_lasso(
    y: Tensor,
    *,
    penalty: float | None = None,
    refit: bool = True,
    tolerance: float = 1e-6,
    max_iterations: int = 100,
) -> Solution[Spikes]:
    """Find spikes on the circle, off any grid, and the noise in their Fourier coefficients.

    Minimizes ``|y - F mu|_2 / sqrt(n) + penalty * sum(|amplitudes|)`` over measures ``mu``.
    The solution is a :class:`Spikes`, with first derivatives in ``y``.

    Args:
        y: ``(*, n)`` with ``n`` odd, laid out as by :func:`fourier_coefficients`.
        penalty: Above ``1 / sqrt(n)``; lower finds more spikes. If None, it is chosen for
            each signal so that noise alone seldom passes.
        refit: Whether to finish with least squares over the spikes found. The penalty shrinks
            amplitudes and inflates the noise, and splits close spikes into clusters; this undoes
            all three.
        tolerance: On the relative duality gap, before any refit.
        max_iterations: Each adds spikes, then moves them all. Signals that need more come back
            with ``converged`` false, and a warning.

    Example:
        >>> y = fourier_coefficients(torch.tensor([0.2, 0.7]), torch.tensor([1.0, -2.0]), 20)
        >>> beurling_lasso(y).solution.positions
        tensor([0.2000, 0.7000])
    """
    check_numbers("y", y)
    check_positive(tolerance=tolerance)
    check_counts(max_iterations=max_iterations)
    batch, n, dtype = y.shape[:-1], y.shape[-1], common_dtype(y).to_real()
    if n % 2 == 0 or n < 3:
        raise ValueError(
            f"y must hold the frequencies -m to m, an odd number from 3 up; got {n} of them."
        )
    if penalty is not None and not 1 / math.sqrt(n) < penalty < math.inf:
        raise ValueError(
            f"penalty must be finite and above 1 / sqrt(n) = {n**-0.5:.4g}, or the spikes would "
            f"fit the noise exactly; got {penalty}."
        )
    rows = y.reshape(-1, n).to(torch.complex128)
    size = length(rows) / math.sqrt(n)
    rows = rows / nonzero(size)
    chosen = _choose_penalty(rows.detach()) if penalty is None else torch.full_like(size, penalty)
    fit = Fit(rows, chosen, _NOISE_FLOOR)
    last_fit = Fit(rows, torch.zeros_like(chosen), floor=1.0) if refit else fit
    with torch.inference_mode():  # which, unlike no_grad, also quickens small operations
        parts = [
            _solve(
                fit.select(part),
                last_fit.select(part) if refit else None,
                tolerance,
                max_iterations,
            )
            for part in torch.arange(len(rows), device=rows.device).split(rows_in_cache(rows))
        ]
    measures, gaps, iterations = zip(*parts, strict=True)
    width, gap, n_iterations = max(m.shape[-1] for m in measures), torch.cat(gaps), max(iterations)
    measure = torch.cat([functional.pad(m, (0, width - m.shape[-1])) for m in measures])
    if rows.requires_grad and measure.numel():
        # A Newton step from the optimum is nothing, but its derivative is the solution's.
        step = last_fit.newton_step(measure, last_fit.evaluate(measure))[0]
        measure = measure + (step - step.detach())

    modulus, phase, position = measure.unbind(1)
    noise = size * length(fit.evaluate(measure).residual) / _freedom(refit * modulus, n).sqrt()
    shape = (*batch, measure.shape[-1])
    amplitudes = (size * modulus * torch.exp(1j * phase)).to(dtype.to_complex()).reshape(shape)
    positions = (position / n).to(dtype).reshape(shape) % 1  # rounding may have reached 1
    spikes = Spikes(positions, amplitudes, *(t.to(dtype).view(batch) for t in (noise, chosen)))
    gap = gap.view(batch)
    converged = judge_gaps(gap, tolerance, _REMEDY, stacklevel=2)
    return Solution(spikes, converged, gap.to(dtype), n_iterations)


def _solve(
    fit: Fit, refit: Fit | None, tolerance: float, max_iterations: int
) -> tuple[Tensor, Tensor, int]:
    measure, gap, n_iterations = _frank_wolfe(fit, tolerance, max_iterations)
    if refit is not None:
        measure = _refit(refit, measure, tolerance * _NOISE_FLOOR)
    return measure, gap, n_iterations


def _refit(fit: Fit, measure: Tensor, tolerance: float) -> Tensor:
    """Finish by least squares, and thin each cluster while it fits as well with a spike fewer."""
    n = fit.y.shape[-1]
    clustered = _crowded(measure, n)  # before the slide, in which spare spikes drift off
    measure = fit.slide(measure, tolerance)
    rows = torch.arange(len(measure), device=measure.device)
    while len(rows := rows[(clustered[rows] & (measure[rows, 0] > 0)).sum(-1) > 1]):
        own, full = fit.select(rows), measure[rows]
        thinned = full.clone()
        moduli = full[:, 0].where(clustered[rows] & (full[:, 0] > 0), math.inf)
        thinned[:, 0].scatter_(1, moduli.argmin(1, keepdim=True), 0.0)
        thinned = own.slide(thinned, tolerance)
        before, after = (length(own.evaluate(m).residual).square() for m in (full, thinned))
        variance = (before / _freedom(full[:, 0], n)).clamp(min=_NOISE_FLOOR**2)
        needless = (after - before <= 2 * math.log(n) * variance)[:, 0]
        rows = rows[needless]
        measure[rows] = thinned[needless]
    return merge_and_sort(measure, n)


def _crowded(measure: Tensor, n: int) -> Tensor:
    """Mark the spikes that have another close by."""
    alive = measure[:, 0] > 0
    near = (offsets(measure[:, 2], n).abs() < _CROWDED) & alive[:, None]
    return alive & (near.sum(-1) > 1)


def _freedom(modulus: Tensor, n: int) -> Tensor:
    """Count the coefficients left to the noise: each spike takes three of 2n real numbers."""
    return (n - 1.5 * (modulus > 0).sum(-1, keepdim=True).double()).clamp(min=1)


def _choose_penalty(y: Tensor) -> Tensor:
    """Aim for a threshold of ``sqrt(2 log(n) / n)`` times the true noise.

    The threshold is the penalty times the residual, and each spike's shrinkage adds to the
    residual. So count the spikes first, as singular values of a Hankel matrix.
    """
    n, counts = y.shape[-1], []
    n_rows, margin = min(n // 2 + 1, _HANKEL_ROWS), 2 * math.log(n)
    for part in y[:, : 2 * n_rows - 1].split(_HANKEL_CELLS // max(n_rows, 16) ** 2):
        hankel = part.unfold(1, n_rows, 1)
        power = torch.linalg.eigvalsh(hankel @ hankel.mH)
        noise = power[:, (n_rows - 1) // 2, None].clamp(min=n_rows * _NOISE_FLOOR**2)
        counts.append((power > margin * noise).sum(-1, keepdim=True))
    n_spikes = torch.cat(counts).double()
    return ((n - 1.5 * n_spikes) / margin + n_spikes).rsqrt()


def _frank_wolfe(fit: Fit, tolerance: float, max_iterations: int) -> tuple[Tensor, Tensor, int]:
    """Add spikes where the dual polynomial passes 1, and retire each signal once it is solved."""
    n_signals, n = fit.y.shape
    result, gaps = fit.y.real.new_zeros(n_signals, 3, n), fit.y.real.new_zeros(n_signals)
    rows, measure, iteration = torch.arange(n_signals, device=gaps.device), result[..., :0], 0
    last_value, n_stalls = torch.full_like(fit.penalty, math.inf), torch.zeros_like(fit.penalty)
    while len(rows):
        _, residual, value, noise = fit.evaluate(measure)
        dual = residual / (n * fit.penalty * noise)
        peaks, places = find_peaks(dual, min(n, 2 * measure.shape[-1] + 8))
        heights = peaks.abs()
        highest = heights.amax(-1, keepdim=True)
        dual = fit.penalty * dual / highest.clamp(min=1)
        bound = inner(fit.y, dual) + fit.floor / 2 * (1 - n * inner(dual, dual))
        gaps[rows] = gap = ((value - bound) / value).abs()[:, 0]
        result[rows] = functional.pad(measure, (0, n - measure.shape[-1]))
        n_stalls = n_stalls + (last_value - value < tolerance / 100 * value)
        going = (gap > tolerance) & (n_stalls[:, 0] < _PATIENCE)
        if iteration == max_iterations or not going.any():
            break
        iteration += 1
        wanted = heights >= _STRONG_PEAK * highest
        wanted &= heights - 1 > _STRONG_EXCESS * (highest - 1)
        moduli = fit.penalty * noise * (heights - 1).clamp(min=0) * wanted
        measure = torch.cat([measure, torch.stack([moduli, peaks.angle(), places], 1)], -1)
        rows, fit = rows[going], fit.select(going)
        last_value, n_stalls = value[going], n_stalls[going]
        precision = tolerance * (1 if iteration <= _EASY_ITERATIONS else _TIGHTER)
        measure = fit.slide(merge_and_sort(measure[going], n), precision)
        measure = merge_and_sort(measure, n)[..., :n]  # a minimizer needs no more than n spikes
    return result[..., : int((result[:, 0] > 0).any(0).sum())], gaps, iteration
