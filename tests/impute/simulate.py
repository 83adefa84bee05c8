"""Low-rank tables in shifted, unequal units, with columns that mask themselves."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchhdr.core.scaling import observed_moments


class Simulation(NamedTuple):
    truth: Tensor
    x: Tensor
    covariance: Tensor
    noise: Tensor
    slopes: Tensor  # per unit of each masked column

    def error(self, filled, rows=slice(None)):
        squares = ((filled.detach().cpu() - self.truth[rows]) / self.truth.std(0)).square()
        return float(squares[self.x[rows].isnan()].mean())

    def standardized(self):
        mean, scale = observed_moments(self.x)
        return (self.x - mean) / scale


def simulate(n_rows, n_features=8, *, n_masked=3, rank=2, noise=0.6, slope=3.0, mcar=0.0, seed=0):
    """The first columns lose their high values and their low ones by turns."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    loadings = torch.nn.functional.normalize(normal(n_features, rank))
    z = normal(n_rows, rank) @ loadings.T + noise * normal(n_rows, n_features)
    slopes = slope * (-1.0) ** torch.arange(n_masked)
    chance = torch.full_like(z, mcar)
    chance[:, :n_masked] = (slopes * z[:, :n_masked]).sigmoid()
    scale = (1.5 * normal(n_features)).exp()
    truth = (z + 5 + 3 * normal(n_features)) * scale
    x = truth.masked_fill(torch.rand(z.shape, generator=generator) < chance, torch.nan)
    covariance = (loadings @ loadings.T + noise**2 * torch.eye(n_features)) * scale.outer(scale)
    return Simulation(truth, x, covariance, noise * scale, slopes / scale[:n_masked])
