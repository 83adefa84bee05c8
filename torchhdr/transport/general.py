"""Weighted or large clouds, through geomloss, shielded from its traps."""

import importlib.util
import math

import torch
from torch import Tensor

# geomloss has no test of convergence: it makes one update at each temperature.
_N_TEMPERATURES = 400
_MAX_DENSE_ROWS = 10_000  # it holds four cost matrices, and as many temporaries


def divergence(
    x: Tensor, y: Tensor, weights: tuple[Tensor, Tensor], epsilon: float, scaling: float | None
) -> Tensor:
    """Give the divergences of centred clouds ``(batch, n, d)`` and ``(batch, m, d)``."""
    from geomloss import SamplesLoss

    n_rows = max(x.shape[1], y.shape[1])
    if n_rows > _MAX_DENSE_ROWS and importlib.util.find_spec("pykeops") is None:
        raise ValueError(
            f"A cloud has {n_rows:,} rows; the limit is {_MAX_DENSE_ROWS:,}. "
            "Compare batches of its rows, or install pykeops."
        )
    low, high = torch.cat([x, y], 1).detach().flatten(0, 1).aminmax(dim=0)
    extent, blur = float((high - low).norm()), math.sqrt(epsilon)
    if not math.isfinite(extent):
        return x.sum((1, 2)) + y.sum((1, 2)) + torch.nan
    diameter = max(extent, 2 * blur)  # identical points would give it an empty schedule
    loss = SamplesLoss(
        "sinkhorn",
        blur=blur,
        diameter=diameter,
        scaling=scaling or (blur / diameter) ** (1 / _N_TEMPERATURES),
        backend="tensorized" if n_rows <= _MAX_DENSE_ROWS else "online",
    )
    tensors = [tensor.contiguous() for tensor in (weights[0], x, weights[1], y)]
    # It leaves gradients switched on, whatever they were.
    wanted = torch.is_grad_enabled()
    with torch.set_grad_enabled(wanted):
        value: Tensor = loss(*(tensors if wanted else [tensor.detach() for tensor in tensors]))
    return value
