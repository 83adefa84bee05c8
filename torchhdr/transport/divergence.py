"""The Sinkhorn divergence between point clouds."""

import functools
import importlib.util
import os
import shutil
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchhdr.core.checks import as_floats, check_counts, check_positive, check_shares
from torchhdr.transport import cpu, general, plain
from torchhdr.transport.schedule import SinkhornResult

_MAX_OWN_ROWS = 4096
_WORRYING_ERROR = 0.01
_MAX_FUSED_ROWS = 128  # a larger cost matrix does not fit in one program's registers

Solver = Callable[[Tensor, Tensor, float, float, int], SinkhornResult]


def sinkhorn_divergence(
    x: Tensor,
    y: Tensor,
    *,
    epsilon: float = 0.05,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    tolerance: float | None = None,
    max_iterations: int = 1000,
    scaling: float | None = None,
) -> Tensor:
    """Give ``OT(x, y) - OT(x, x) / 2 - OT(y, y) / 2`` (Feydy et al., 2019).

    ``OT`` is optimal transport with cost ``|x - y|^2 / 2``, plus ``epsilon`` times the plan's
    relative entropy. Gradients are in closed form, and first-order only. A NaN gives NaN.

    Unweighted clouds of up to 4,096 rows take torchhdr's own solvers. The rest go to geomloss,
    which anneals through 400 temperatures.

    Args:
        x: ``(*, n, d)``.
        y: ``(*, m, d)``; the leading dimensions broadcast.
        epsilon: The temperature, in squared units of ``x``: geomloss's ``blur`` squared.
        x_weights: ``(*, n)``, not negative; they are rescaled to sum to 1.
        y_weights: ``(*, m)``, likewise.
        tolerance: The share of mass that the own solvers may misplace; if None, 1e-3, or
            1e-9 in float64.
        max_iterations: The most iterations that they make at ``epsilon``.
        scaling: If given, geomloss solves, with this ratio between successive blurs.

    Returns:
        ``(*,)``, in float32 or float64.

    Example:
        >>> x = torch.randn(100, 2)
        >>> round(sinkhorn_divergence(x, x + torch.tensor([3.0, 4.0]), epsilon=0.5).item(), 2)
        12.5
    """
    check_positive(epsilon=epsilon, tolerance=tolerance)
    check_counts(max_iterations=max_iterations)
    check_shares(scaling=scaling)
    x, y = as_floats(x), as_floats(y)
    if min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1] or 0 in x.shape[-2:] + y.shape[-2:]:
        raise ValueError(
            "x and y must have shapes (*, n, d) and (*, m, d), with n, m and d above 0; "
            f"got {tuple(x.shape)} and {tuple(y.shape)}."
        )
    batch = torch.broadcast_tensors(x[..., 0, 0], y[..., 0, 0])[0].shape
    dtype = torch.promote_types(torch.result_type(x, y), torch.float32)
    x, y = (c.to(dtype).expand(*batch, -1, -1).reshape(-1, *c.shape[-2:]) for c in (x, y))
    if not len(x):
        return x.sum((1, 2)).view(batch)
    with torch.autocast(x.device.type, enabled=False):
        # Costs come from products, which lose their digits far from the origin.
        centre = x.detach().mean(1, keepdim=True)
        x, y = x - centre, y - centre
        solver = _own_solver(x, y)
        if solver is None or any(option is not None for option in (x_weights, y_weights, scaling)):
            weights = _normalize(x_weights, x, batch), _normalize(y_weights, y, batch)
            return general.divergence(x, y, weights, epsilon, scaling).view(batch)
        tolerance = tolerance or (1e-9 if dtype == torch.float64 else 1e-3)
        settings = (float(epsilon), float(tolerance), int(max_iterations))
        value: Tensor = _Divergence.apply(x, y, solver, settings)
    return value.view(batch)


def _own_solver(x: Tensor, y: Tensor) -> Solver | None:
    n_rows = max(x.shape[1], y.shape[1])
    if n_rows > _MAX_OWN_ROWS:
        return None
    if x.is_cuda and x.dtype == torch.float32 and n_rows <= _MAX_FUSED_ROWS and _fuses(x.device):
        from torchhdr.transport import fused

        return fused.solve
    return cpu.solve if x.is_cpu else plain.solve


@functools.cache
def _fuses(device: torch.device) -> bool:
    """Tell whether Triton runs here: it wants an Ampere GPU or later, and a C compiler."""
    compilers = (os.environ.get("CC"), shutil.which("gcc"), shutil.which("clang"))
    recent = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return recent and any(compilers) and importlib.util.find_spec("triton") is not None


def _normalize(weights: Tensor | None, cloud: Tensor, batch: torch.Size) -> Tensor:
    n_rows = cloud.shape[1]
    weights = cloud.new_ones(n_rows) if weights is None else weights.to(cloud)
    usable = (weights >= 0).all() and weights.isfinite().all() and (weights.sum(-1) > 0).all()
    if weights.shape[-1:] != (n_rows,) or not usable:
        raise ValueError(
            f"A cloud's weights must be {n_rows} finite numbers: none below 0, not all 0."
        )
    return (weights / weights.sum(-1, keepdim=True)).expand(*batch, -1).reshape(-1, n_rows)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, solver: Solver, settings: tuple[Any, ...]
    ) -> Tensor:
        result = solver(x, y, *settings)
        # On a GPU, this look would make every call wait.
        if x.is_cpu and (result.marginal_error > max(2 * settings[1], _WORRYING_ERROR)).any():
            warnings.warn(
                "Sinkhorn did not converge: raise epsilon or max_iterations.", stacklevel=4
            )
        ctx.save_for_backward(result.x_gradient, result.y_gradient)
        return result.divergence.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad[:, None, None] * gradient for gradient in ctx.saved_tensors), None, None
