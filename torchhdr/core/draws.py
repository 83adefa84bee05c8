"""Random numbers, drawn on the CPU whatever the default device, so that a seed means one thing."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor


def seeded(seed: int) -> Generator:
    """Make a generator. Where one is optional, None is torch's own."""
    return Generator().manual_seed(seed)


def permutation(size: int, generator: Generator | None) -> Tensor:
    """Give the numbers below ``size``, in a random order."""
    return torch.randperm(size, generator=generator, device="cpu")


def integers(bound: int, shape: Sequence[int], generator: Generator | None) -> Tensor:
    """Draw numbers below ``bound``."""
    return torch.randint(bound, shape, generator=generator, device="cpu")


def uniform(shape: Sequence[int], generator: Generator | None) -> Tensor:
    """Draw from 0 to 1."""
    return torch.rand(shape, generator=generator, device="cpu")


def normal(shape: Sequence[int], generator: Generator | None) -> Tensor:
    """Draw from the standard normal law."""
    return torch.randn(shape, generator=generator, device="cpu")
