"""Checks on the solvers' tensors, and on their answers."""

import warnings

import torch
from torch import Tensor

from torchhdr.core.checks import check_finite


def check_numbers(name: str, values: object, *, ndim: int | None = None) -> None:
    """Raise unless ``values`` is a tensor of finite numbers, with ``ndim`` dimensions if given."""
    if not isinstance(values, Tensor) or values.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got {type(values).__name__}.")
    if values.ndim == 0 or values.shape[-1] == 0:
        raise ValueError(f"{name} must have a last dimension above 0; got {tuple(values.shape)}.")
    if ndim is not None and (values.ndim != ndim or values.numel() == 0):
        raise ValueError(
            f"{name} must have {ndim} dimensions, all above 0; got shape {tuple(values.shape)}."
        )
    check_finite(**{name: values})


def common_dtype(*tensors: Tensor) -> torch.dtype:
    """Give the type that holds all these, of single precision at least."""
    dtype = torch.float32
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    return dtype


def judge_gaps(gap: Tensor, tolerance: float, remedy: str, stacklevel: int) -> Tensor:
    """Tell which signals converged, and warn of the others, with the ``remedy``."""
    converged = gap <= tolerance
    if not converged.all():
        warnings.warn(
            f"{int((~converged).sum())} of {gap.numel()} signals did not converge: the gap is up "
            f"to {float(gap.max()):.2g}, and the tolerance is {tolerance:.2g}. {remedy}",
            RuntimeWarning,
            stacklevel=stacklevel + 1,
        )
    return converged
