"""Debiased averaged SGD on mini-batches, with a step that needs no tuning."""

import torch
from torch import Tensor

from torchhdr.core.fitted import FixedDtypeModule
from torchhdr.online.batches import as_batch
from torchhdr.online.debiased import DebiasedLinear
from torchhdr.online.moments import carry_over, inverse_rates
from torchhdr.online.sgd import falling_step, gradient_noise


class AveragedDescent(FixedDtypeModule):
    """The iterate of SGD on a :class:`DebiasedLinear`, which is given the iterates' average.

    Rows are centred by their running means, which leaves no bias to learn.
    """

    iterate: Tensor  # (n_targets, n_features), in the layer's standard units
    average: Tensor  # the same shape
    scale: Tensor  # those units

    def __init__(self) -> None:
        super().__init__()
        self.register_empty("iterate", "average", "scale", dtype=torch.float64)

    def step(self, linear: DebiasedLinear, x: Tensor, y: Tensor) -> None:
        """Observe a batch, take one step on its loss, and update the layer's weights."""
        x, y = as_batch(x, y, linear.n_features, len(linear.bias))
        linear.observe(x, y)
        known, d = linear.statistics, linear.n_features
        if not self.iterate.numel():
            self.iterate = self.average = linear.weight.detach().to(torch.float64, copy=True)
            self.scale = known.scale.clone()
        factors = carry_over(self.scale, known.scale, d)

        x, y = known.standardize(x, y)
        n_rows, rates = known.moments.n_rows, known.rates_for(x)
        with torch.enable_grad():
            iterate = (self.iterate * factors).requires_grad_()
            loss = linear.loss_at(iterate, y.new_zeros(()), x, y, rates)
            (gradient,) = torch.autograd.grad(loss, iterate)

        with torch.no_grad():
            direction = gradient * rates.diagonal()  # so that a rare column slows no other
            step = min(
                0.5 / (float(known.largest_curvature) + linear.penalty + 2 * d / len(x)),
                len(x) * falling_step(gradient_noise(rates), d, n_rows),
            )
            # A batch of outliers may not push past the minimum of its own loss.
            moves = x.nan_to_num(0.0) @ (direction * inverse_rates(rates.diagonal())).T
            longest = (gradient * direction).sum(1) / moves.square().mean(0)
            self.iterate = iterate - longest.nan_to_num(step).clamp(max=step)[:, None] * direction
            # Each row weighs in proportion to its place in the stream.
            share = 1 - (1 - len(x) / n_rows) ** 2
            self.average = (self.average * factors).lerp(self.iterate, share)
            self.scale = known.scale.clone()
            linear.weight.copy_(self.average)
