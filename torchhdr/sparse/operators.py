"""Linear maps as pairs of functions, and the linear algebra that needs nothing more.

Vectors are the rows of a ``(n_signals, size)`` tensor. Inner products are real, so a map
from real signals to complex measurements is as linear as any other.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchhdr.core.draws import seeded
from torchhdr.sparse.checks import common_dtype

Map = Callable[[Tensor], Tensor]
LinearMap = Tensor | tuple[Map, Map]  # a matrix, or (forward, adjoint)

_POWER_ITERATIONS = 100
_N_PROBES = 32  # they give each of 100,000 row norms within a factor of 2
_NORM_MARGIN = 1.03  # power iteration approaches the norm from below


class Operator(NamedTuple):
    """A linear map and its adjoint."""

    forward: Map
    adjoint: Map

    @classmethod
    def from_matrix(cls, matrix: Tensor) -> Operator:
        """Multiply by ``matrix``."""
        return cls(lambda x: x @ matrix.mT, lambda y: y @ matrix.conj())

    def transposed(self) -> Operator:
        """Swap the two functions."""
        return Operator(self.adjoint, self.forward)

    def after(self, first: Operator) -> Operator:
        """Apply ``first``, then this map."""
        return Operator(
            lambda x: self.forward(first.forward(x)), lambda y: first.adjoint(self.adjoint(y))
        )

    def divided(self, divisor: float) -> Operator:
        """Divide the map by a number."""
        return Operator(lambda x: self.forward(x) / divisor, lambda y: self.adjoint(y) / divisor)


def inner(a: Tensor, b: Tensor) -> Tensor:
    """Give the real inner product of each pair of rows, as a column."""
    return (a.conj() * b).real.sum(-1, keepdim=True)


def length(a: Tensor) -> Tensor:
    """Give the Euclidean norm of each row, as a column."""
    parts = torch.view_as_real(a.resolve_conj()).flatten(-2) if a.is_complex() else a
    return torch.linalg.vector_norm(parts, dim=-1, keepdim=True)


def nonzero(divisor: Tensor) -> Tensor:
    """Replace zeros by ones, for a quotient whose numerator vanishes with them."""
    return torch.where(divisor == 0, 1.0, divisor)


def as_operator(
    name: str, linear_map: LinearMap, example: Tensor, *, transposed: bool = False
) -> tuple[Operator, Tensor]:
    """Check a user's map, and make it act on flat rows.

    ``example`` is a batch of one of its inputs, or if ``transposed`` of its outputs.
    An example from the other side comes back with the operator.
    """
    if isinstance(linear_map, Tensor):
        size = linear_map.shape[0 if transposed else 1]
        if size != example.numel():
            raise ValueError(
                f"{name} must have {example.numel()} {'rows' if transposed else 'columns'}, to "
                f"match the other arguments; got shape {tuple(linear_map.shape)}."
            )
        example = example.flatten(1)
        given = Operator.from_matrix(linear_map.to(common_dtype(linear_map, example)))
    else:
        given = Operator(*linear_map)
    there, back = given.transposed() if transposed else given
    try:
        with torch.no_grad():
            image = there(example)
            returned = back(image)
    except (RuntimeError, IndexError) as error:
        raise ValueError(
            f"{name} does not accept a {example.dtype} batch of shape {tuple(example.shape)}, "
            f"which the other arguments call for: {error}"
        ) from error
    if returned.shape != example.shape or returned.dtype != example.dtype or len(image) != 1:
        raise ValueError(
            f"The two functions of {name} must keep the batch dimension and undo each other's "
            f"shape and type, but took {tuple(example.shape)}, {example.dtype} to "
            f"{tuple(image.shape)} and back to {tuple(returned.shape)}, {returned.dtype}."
        )
    flat = Operator(_on_rows(there, example), _on_rows(back, image))
    if not isinstance(linear_map, Tensor):
        _check_adjoint(name, flat, _random_row(example, seed=0), _random_row(image, seed=1))
    return flat.transposed() if transposed else flat, image


def _on_rows(function: Map, example: Tensor) -> Map:
    return lambda rows: function(rows.reshape(-1, *example.shape[1:])).reshape(len(rows), -1)


def _random_row(like: Tensor, seed: int) -> Tensor:
    generator = seeded(seed)
    row = torch.randn(1, like.numel(), dtype=like.dtype, generator=generator, device="cpu")
    return row.to(like.device)


@torch.no_grad()
def _check_adjoint(name: str, operator: Operator, x: Tensor, y: Tensor) -> None:
    image = operator.forward(x)
    # Leaning towards the image keeps both products far from zero, and so from rounding.
    y = y / length(y) + 2 * image / nonzero(length(image))
    left, right = float(inner(image, y)), float(inner(x, operator.adjoint(y)))
    if not math.isclose(left, right, rel_tol=1e-3):
        raise ValueError(
            f"The two functions of {name} are not adjoint: <Ax, y> is {left:.4g}, but <x, A*y> "
            f"is {right:.4g}. An FFT needs norm='ortho', and a complex matrix its conjugate."
        )


@torch.no_grad()
def bound_norm(operator: Operator, example: Tensor) -> float:
    """Estimate the spectral norm from above, by power iteration; a zero map gets 1."""
    x = _random_row(example, seed=0)
    x, rounding = x / length(x), 100 * torch.finfo(x.dtype).eps
    for _ in range(_POWER_ITERATIONS):
        # Scaling between the two products keeps fourth powers of the norm out of float32.
        image = operator.forward(x)
        there = nonzero(length(image))
        image = operator.adjoint(image / there)
        back = nonzero(length(image))
        x, previous = image / back, x
        if length(x - previous) <= rounding:
            break
    return _NORM_MARGIN * math.sqrt(float(there) * float(back))


@torch.no_grad()
def estimate_row_norms(operator: Operator, example: Tensor) -> Tensor:
    """Give the norm of each row of the map's matrix, from products with random inputs."""
    images = (operator.forward(_random_row(example, seed)) for seed in range(_N_PROBES))
    energy = functools.reduce(torch.add, (image[0].abs().square() for image in images))
    return (energy / _N_PROBES).sqrt()


def minres(
    symmetric: Map, target: Tensor, *, tolerance: float, max_iterations: int
) -> tuple[Tensor, Tensor]:
    """Solve ``symmetric(x) = target`` for each row (Paige and Saunders, 1975).

    The map has a norm near 1. Where it is singular, ``x`` is a least-squares solution.
    Also tells which rows finished.
    """
    residual = length(target)
    enough, singular = tolerance * residual, torch.finfo(target.dtype).eps ** 0.5
    x = last_basis = direction = last_direction = torch.zeros_like(target)
    beta = sin = last_sin = torch.zeros_like(residual)
    cos = last_cos = torch.ones_like(residual)
    basis, active = target / nonzero(residual), residual > 0
    for _ in range(max_iterations):
        image = symmetric(basis) - beta * last_basis
        alpha = inner(basis, image)
        image = image - alpha * basis
        next_beta = length(image)
        delta, diagonal = cos * last_cos * beta + sin * alpha, cos * alpha - sin * last_cos * beta
        active = active & (diagonal.hypot(cos * next_beta) > singular)
        gamma = nonzero(diagonal.hypot(next_beta))
        step = (basis - delta * direction - last_sin * beta * last_direction) * (active / gamma)
        last_cos, last_sin, cos, sin = cos, sin, diagonal / gamma, next_beta / gamma
        x, residual = x + cos * residual * step, -sin * residual
        active = active & (residual.abs() > enough)
        if not active.any():
            break
        last_direction, direction = direction, step
        last_basis, basis, beta = basis, image / nonzero(next_beta), next_beta
    return x, ~active[:, 0]
