"""Looking values up in a table, in ways that export to ONNX."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


def count_below(ordered: Tensor, values: Tensor, *, or_equal: bool = False) -> Tensor:
    """Do what ``torch.searchsorted`` does, for ``(*, n_knots)`` and ``(*, n_values)``."""
    if torch.compiler.is_exporting():
        compare = torch.le if or_equal else torch.lt
        return compare(ordered[..., None, :], values[..., None]).sum(-1)
    return torch.searchsorted(ordered.contiguous(), values.contiguous(), right=or_equal)


class Cubic(NamedTuple):
    """Pieces of a Hermite spline, each as a polynomial in the share of its interval."""

    constant: Tensor
    linear: Tensor
    square: Tensor
    cube: Tensor

    @classmethod
    def between(cls, values: Tensor, slopes: Tensor, left: Tensor, width: Tensor | float) -> Self:
        """Join the knots ``left`` and ``left + 1``, which index the last axis."""
        start, end = values.gather(-1, left), values.gather(-1, left + 1)
        first, last = width * slopes.gather(-1, left), width * slopes.gather(-1, left + 1)
        cube = first + last - 2 * (end - start)
        return cls(start, first, end - start - first - cube, cube)

    def at(self, share: Tensor) -> Tensor:
        """Give the values."""
        return self.constant + share * (self.linear + share * (self.square + share * self.cube))

    def invert(self, value: Tensor) -> Tensor:
        """Give the shares at which gently curved, rising pieces reach ``value``; else an end."""
        rise = (self.linear + self.square + self.cube).clamp(min=1e-20)
        share = ((value - self.constant) / rise).clamp(0, 1)
        for _ in range(2):
            slope = (self.linear + share * (2 * self.square + 3 * share * self.cube)).maximum(
                rise / 9
            )
            share = (share - (self.at(share) - value) / slope).clamp(0, 1)
        return share
