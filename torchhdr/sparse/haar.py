"""The Haar wavelet basis, for signals and images."""

import math
from collections.abc import Sequence
from types import EllipsisType

import torch
from torch import Tensor

from torchhdr.sparse.operators import Operator

_ROOT_HALF = math.sqrt(0.5)


def haar_basis(shape: Sequence[int]) -> Operator:
    """Give the orthonormal Haar basis as a dictionary, a pair ``(forward, adjoint)``.

    ``forward`` makes signals ``(*, *shape)`` from coefficients of the same shape, and
    ``adjoint`` is its inverse. Coarse coefficients come first along each axis.

    Args:
        shape: Powers of two, one for each axis.

    Example:
        >>> haar_basis((4,)).adjoint(torch.tensor([1.0, 1.0, 0.0, 0.0]))
        tensor([1.0000, 1.0000, 0.0000, 0.0000])
    """
    corners = _corners(shape)

    def run(values: Tensor, inverse: bool) -> Tensor:
        if values.shape[-len(shape) :] != tuple(shape):
            raise ValueError(
                f"The basis needs a shape that ends in {tuple(shape)}; got {tuple(values.shape)}."
            )
        values = values.to(torch.result_type(values, _ROOT_HALF), copy=True)
        for corner in corners if inverse else corners[::-1]:
            window: tuple[EllipsisType | slice, ...] = (..., *map(slice, corner))
            part, axes = values[window], [a for a in range(-len(shape), 0) if corner[a] > 1]
            for axis in axes:
                part = _interleave(part, axis) if inverse else _separate(part, axis)
            values[window] = part * _ROOT_HALF ** len(axes)
        return values

    return Operator(lambda z: run(z, inverse=True), lambda x: run(x, inverse=False))


def haar_levels(shape: Sequence[int]) -> Tensor:
    """Give each coefficient's level. Level 0 holds the constant and the coarsest wavelets.

    ``shape`` is as in :func:`haar_basis`, and is that of the result.
    """
    levels = torch.zeros(tuple(shape), dtype=torch.long)
    for level, corner in reversed(list(enumerate(_corners(shape)))):
        levels[tuple(map(slice, corner))] = level
    return levels


def _corners(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """Give the shape that holds each level and all coarser ones."""
    if not shape or any(size < 1 or size & (size - 1) for size in shape):
        raise ValueError(f"Haar wavelets need sizes that are powers of two; got {tuple(shape)}.")
    depths = reversed(range(max(shape).bit_length() - 1))
    return [tuple(max(1, size >> depth) for size in shape) for depth in depths]


def _separate(values: Tensor, axis: int) -> Tensor:
    even, odd = values.unflatten(axis, (-1, 2)).unbind(axis)
    return torch.cat([even + odd, even - odd], axis)


def _interleave(values: Tensor, axis: int) -> Tensor:
    sums, differences = values.chunk(2, axis)
    return torch.stack([sums + differences, sums - differences], axis).flatten(axis - 1, axis)
