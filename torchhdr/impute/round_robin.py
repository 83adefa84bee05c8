"""The paper's parametric imputer: one model for each column, trained in turn."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from torchhdr.core.checks import check_choice, check_counts, check_fitted
from torchhdr.core.draws import integers, permutation, uniform
from torchhdr.core.fitted import adopt_weights, empty_parameter
from torchhdr.impute.base import ImputationLayer, batch_divergence, sample_for_fitting
from torchhdr.impute.direct import default_batch_size

_N_STEPS, _N_PAIRS, _LEARNING_RATE, _WEIGHT_DECAY = 15, 10, 0.01, 1e-5
_LARGEST_SCORE = 10.0  # cycles feed on their own output, and must not run away


class RoundRobinLayer(ImputationLayer):
    """Predict each column from the others, in cycles (Muzellec et al., 2020).

    The models learn from Sinkhorn divergences between batches alone. Unlike the paper, the
    temperature is 0.03 times the number of columns. It must be fitted before use; the
    ``n_steps`` of :meth:`fit`, 15 by default, counts Adam's steps for each column and cycle.

    Args:
        n_features: The number of columns.
        model: "linear", or "mlp" for ReLU layers of widths ``2 (d - 1)`` and ``d - 1``.
        n_cycles: The passes over the columns, in fitting and in filling.
        **options: As in :class:`ImputationLayer`.
    """

    def __init__(
        self,
        n_features: int,
        *,
        model: Literal["linear", "mlp"] = "linear",
        n_cycles: int = 15,
        **options: Any,
    ) -> None:
        super().__init__(n_features, **options)
        check_choice("model", model, ("linear", "mlp"))
        check_counts(n_cycles=n_cycles)
        self.n_cycles, self.n_layers = n_cycles, 1 if model == "linear" else 3
        for layer in range(self.n_layers):
            # (width, n_in + 1, n_out): every coordinate's matrix, with the bias as its last row.
            self.register_parameter(f"layer_{layer}", empty_parameter())

    def _refill(self, z: Tensor, missing: Tensor, column: int, layers: Sequence[Tensor]) -> Tensor:
        units = z * (self.codec.source != self.codec.source[column])
        for depth, layer in enumerate(layers):
            units = (units.relu() if depth else units) @ layer[:-1] + layer[-1]
        here = missing & (torch.arange(z.shape[-1], device=z.device) == column)
        return torch.where(here, units.clamp(-_LARGEST_SCORE, _LARGEST_SCORE), z)

    def _fill(self, z: Tensor) -> Tensor:
        check_fitted(self, self.fitted)
        missing, z = z.isnan(), z.nan_to_num(0.0)
        models = list(zip(*(layer.unbind() for layer in self.parameters()), strict=True))
        for _ in range(self.n_cycles):
            for column, layers in enumerate(models):
                z = self._refill(z, missing, column, layers)
        return z

    def loss(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Give the divergence between two random halves of the filled batch."""
        z = self._fill(self._encode(self._rows(x).detach()))
        z = z[permutation(len(z), generator).to(z.device)]
        first, second = z[: (len(z) + 1) // 2], z[len(z) // 2 :]
        return batch_divergence(first, second)

    def _fit(self, x: Tensor, n_steps: int | None, generator: torch.Generator) -> None:
        z = self._encode(sample_for_fitting(x, 1, generator))
        missing, z = z.isnan(), z.nan_to_num(0.0)
        d, size = z.shape[1], default_batch_size(len(z))
        hidden = [] if self.n_layers == 1 else [2 * max(1, d - 1), max(1, d - 1)]
        models = [_random_layers([d, *hidden, 1], generator, like=z) for _ in range(d)]
        optimizers = [
            torch.optim.Adam(layers, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True)
            for layers in models
        ]
        for _ in range(self.n_cycles):
            for column in missing.logical_not().any(0).nonzero().flatten().tolist():
                observed = missing[:, column].logical_not().nonzero().flatten()
                for _ in range(_N_STEPS if n_steps is None else n_steps):
                    draws = integers(2**62, (2, _N_PAIRS, size), generator)
                    rows, donors = draws.to(z.device)
                    rows, donors = rows % len(z), observed[donors % len(observed)]
                    # A complete column has no holes to learn from, but new rows may.
                    holes = missing[rows] | (len(observed) == len(z))
                    with torch.enable_grad():
                        batch = self._refill(z[rows], holes, column, models[column])
                        batch_divergence(batch, z[donors]).mean().backward()
                    optimizers[column].step()
                    optimizers[column].zero_grad()
                with torch.no_grad():
                    z = self._refill(z, missing, column, models[column])
        stacks = (torch.stack(layers).detach() for layers in zip(*models, strict=True))
        adopt_weights(self, {f"layer_{depth}": stack for depth, stack in enumerate(stacks)})


def _random_layers(widths: list[int], generator: torch.Generator, like: Tensor) -> list[Tensor]:
    layers = [
        (2 * uniform((n_in + 1, n_out), generator) - 1) / n_in**0.5
        for n_in, n_out in pairwise(widths)
    ]
    layers[-1].zero_()  # so that a model starts by giving the column's mean
    return [layer.to(like).requires_grad_() for layer in layers]
