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
    def between(cls, values: Tensor, slopes: Tensor, left: Tensor, width: Tensor | None) -> Self:
        """Join the knots ``left`` and ``left + 1``, which index the last axis.

        They are ``width`` apart, or if that is None, 1.
        """
        right = left + 1
        start, first, last = (
            values.gather(-1, left),
            slopes.gather(-1, left),
            slopes.gather(-1, right),
        )
        if width is not None:
            first, last = width * first, width * last
        rise = values.gather(-1, right) - start
        cube = (first + last).sub(rise, alpha=2)
        return cls(start, first, rise - first - cube, cube)

    def at(self, share: Tensor) -> Tensor:
        """Give the values."""
        inner = self.linear.addcmul(share, self.square.addcmul(share, self.cube))
        return self.constant.addcmul(share, inner)

    def invert(self, value: Tensor) -> Tensor:
        """Give the shares at which gently curved, rising pieces reach ``value``; else an end."""
        rise = (self.linear + self.square + self.cube).clamp(min=1e-20)
        share, least_slope = ((value - self.constant) / rise).clamp(0, 1), rise / 9
        for _ in range(2):
            bend = self.square.addcmul(share, self.cube, value=1.5)
            slope = self.linear.addcmul(share, bend, value=2).maximum(least_slope)
            share = share.addcdiv(value - self.at(share), slope).clamp(0, 1)
        return share
