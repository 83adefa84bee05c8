"""Moving spikes off the grid: the steps of :mod:`torchhdr.sparse.spikes`, in its layout."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchhdr.sparse.operators import inner, nonzero

_OVERSAMPLING = 16
_MAX_SLIDES, _MAX_HALVINGS = 50, 30
_LONGEST_MOVE = 0.5  # in units of 1 / n, as is the next
_SAME_PLACE = 0.002
_ROUNDING = 1e-14
_FLAT = 1e-10  # the least curvature that a Newton step believes


def _slopes(y: Tensor) -> Tensor:
    """Give the slope of each coefficient's phase in ``n * position``."""
    n = y.shape[-1]
    highest = math.pi * (n - 1) / n
    return torch.linspace(highest, -highest, n, dtype=torch.float64, device=y.device)


def _waves(slopes: Tensor, phase: Tensor, position: Tensor) -> Tensor:
    angle = torch.addcmul(phase[..., None], position[..., None], slopes)
    return torch.complex(angle.cos(), angle.sin())  # (n_signals, n_spikes, n)


def _moments(waves: Tensor, residual: Tensor, slopes: Tensor) -> tuple[Tensor, ...]:
    """Correlate the waves with the residual, under the powers 0, 1 and 2 of the slopes."""
    powers = slopes[:, None] ** torch.arange(3, device=slopes.device)
    return (waves @ (residual.conj()[..., None] * powers)).unbind(-1)


class State(NamedTuple):
    """How a measure fits."""

    waves: Tensor  # (n_signals, n_spikes, n), each spike's coefficients at modulus 1
    residual: Tensor  # (n_signals, n)
    value: Tensor  # (n_signals, 1)
    noise: Tensor  # (n_signals, 1), the best s


class Fit(NamedTuple):
    """The least over ``s >= floor`` of ``|r|^2 / (2 n s) + s / 2 + penalty * sum(moduli)``."""

    y: Tensor  # (n_signals, n)
    penalty: Tensor  # (n_signals, 1)
    floor: float

    def select(self, rows: Tensor) -> Fit:
        """Keep these signals."""
        return Fit(self.y[rows], self.penalty[rows], self.floor)

    def evaluate(self, measure: Tensor) -> State:
        """Compare the spikes with ``y``."""
        modulus, phase, position = measure.unbind(1)
        waves = _waves(_slopes(self.y), phase, position)
        residual = self.y - (modulus[..., None] * waves).sum(1)
        power = inner(residual, residual) / residual.shape[-1]
        noise = power.clamp(min=self.floor**2).sqrt()
        value = (power / noise + noise) / 2 + self.penalty * modulus.sum(-1, keepdim=True)
        return State(waves, residual, value, noise)

    def newton_step(self, measure: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """Give a step, and the fall that its slope promises, over ``s``."""
        waves, residual, _, noise = state
        slopes, n, modulus = _slopes(self.y), self.y.shape[-1], measure[:, 0]
        zeroth, first, second = _moments(waves, residual / n, slopes)
        # Derivatives are those of the objective times s.
        misfit = torch.cat([-zeroth.real, modulus * zeroth.imag, modulus * first.imag], 1)
        gradient = torch.cat([self.penalty * noise - zeroth.real, misfit[:, modulus.shape[1] :]], 1)

        with torch.no_grad():
            turning = 1j * modulus[..., None] * waves
            derivatives = torch.cat([waves, turning, turning * slopes], 1)
            jacobian = torch.view_as_real(derivatives).flatten(2)
            bend = [modulus * moment.real for moment in (zeroth, first, second)]
            own = [0 * modulus, zeroth.imag, first.imag]
            own += [zeroth.imag, bend[0], bend[1], first.imag, bend[1], bend[2]]
            blocks = torch.stack(own, 1).unflatten(1, (3, 3)).diag_embed(dim1=2, dim2=4)
            gauss_newton = jacobian @ jacobian.mT / n
            through_noise = misfit * (noise > self.floor) / noise
            hessian = gauss_newton + blocks.reshape_as(gauss_newton)
            hessian = hessian - through_noise[:, :, None] * through_noise[:, None]
            alive, lever = modulus > 0, nonzero(modulus * (modulus + self.penalty * noise)).rsqrt()
            units = torch.cat([alive, alive * lever, alive * lever], 1)[..., None]
            curvature, axes = torch.linalg.eigh(units * hessian * units.mT)
            # Turning negative curvature over makes every step descend.
            axes, curvature = units * axes, curvature.abs().clamp(min=_FLAT)
        step = -((gradient[:, None] @ axes / curvature[:, None]) @ axes.mT)[:, 0]
        return step.view_as(measure), -inner(gradient, step) / noise.square()

    def slide(self, measure: Tensor, tolerance: float) -> Tensor:
        """Descend to a local minimum. A spike whose modulus reaches 0 is gone."""
        result, rows, fit = measure.clone(), torch.arange(len(measure), device=measure.device), self
        state = fit.evaluate(measure)
        for _ in range(_MAX_SLIDES if measure.numel() else 0):
            step, promise = fit.newton_step(measure, state)
            ceiling = state.value + _ROUNDING
            # The quadratic model holds no further than a lobe's width.
            step = step / (step.abs().amax((1, 2), keepdim=True) / _LONGEST_MOVE).clamp(min=1)
            for _ in range(_MAX_HALVINGS):
                trial = measure + step
                trial[:, 0].clamp_(min=0)
                state = fit.evaluate(trial)
                worse = state.value > ceiling
                if not worse.any():
                    break
                step = step.where(~worse[..., None], step / 2)
            result[rows] = measure = measure.where(worse[..., None], trial)
            going = ((promise > tolerance / 10) & ~worse)[:, 0]
            if not going.any():
                break
            if not going.all():
                rows, measure, fit = rows[going], measure[going], fit.select(going)
                state = State(*(part[going] for part in state))
        return result


def find_peaks(dual: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Give the values and places of the highest peaks of ``|F* dual|``; 0 where there are fewer."""
    n, slopes = dual.shape[-1], _slopes(dual)
    height = torch.fft.ifft(dual, _OVERSAMPLING * n).abs()
    before, after = height.roll(1, -1), height.roll(-1, -1)
    is_peak = (height >= before) & (height >= after)
    offset = is_peak * (after - before) / nonzero(2 * (2 * height - before - after))
    best, index = (is_peak * (height + offset * (after - before) / 4)).topk(count)
    place = (index + offset.gather(1, index)) / _OVERSAMPLING
    # The parabola leaves an error near 1e-4, so its square is all that the height misses.
    zeroth, first, second = _moments(_waves(slopes, 0 * place, place), dual, slopes)
    curvature = first.abs().square() - (zeroth.conj() * second).real
    move = (zeroth.conj() * first).imag / curvature.clamp(max=-_FLAT)
    move = move.clamp(-1 / _OVERSAMPLING, 1 / _OVERSAMPLING)
    value = zeroth + 1j * move * first - move.square() / 2 * second
    return value.conj() * (best > 0), place + move


def offsets(position: Tensor, n: int) -> Tensor:
    """Give the shortest way round the circle from each spike to each other."""
    return (position[:, None] - position[..., None] + n / 2) % n - n / 2


def merge_and_sort(measure: Tensor, n: int) -> Tensor:
    """Join spikes that have met, put the rest in order, and trim the padding."""
    modulus, phase, position = measure.unbind(1)
    if not measure.numel():
        return measure
    offset = offsets(position, n)
    # Each spike joins the first living one that is near, which may be itself.
    near = (offset.abs() < _SAME_PLACE) & (modulus > 0)[..., None]
    share = (near & (near.cumsum(1) == 1)) * modulus[:, None]
    amplitude = (share * torch.exp(1j * phase)[:, None]).sum(-1)
    position = (position + (share * offset).sum(-1) / nonzero(share.sum(-1))) % n
    alive = amplitude.abs() > _ROUNDING
    order = position.where(alive, n + 1).argsort(-1)[:, : int(alive.sum(-1).max())]
    merged = torch.stack([amplitude.abs(), amplitude.angle(), position], 1) * alive[:, None]
    return merged.take_along_dim(order[:, None], -1)
