"""Standard errors of linear coefficients that were estimated from rows with holes."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchhdr.core.matrices import identity
from torchhdr.online.conditional import in_data_units
from torchhdr.online.moments import Moments, inverse_rates

_NUMBERS_PER_CHUNK = 2**18
_SMALLEST_EIGENVALUE = 1e-9


class Estimates(NamedTuple):
    """For each target, the intercept and then the coefficients, in the units of the data."""

    mean: Tensor  # (n_targets, 1 + n_features)
    covariance: Tensor  # (n_targets, 1 + n_features, 1 + n_features)


def sandwich_estimates(x: Tensor, y: Tensor) -> Estimates:
    """Solve the normal equations of the pairwise correlations, and estimate the covariance.

    That is the sandwich of the Hessian and the rows' influence, which counts the means, scales
    and rates being estimated too. It needs cells missing completely at random, but neither
    Gaussian columns nor even noise. On complete rows it is White's.
    """
    (n, d), moments = x.shape, Moments.of(x, y)
    centre, scale = moments.standardization()
    correlation, pair_weights = moments.correlation(), inverse_rates(moments.rates)
    values, vectors = torch.linalg.eigh(correlation[:d, :d])
    constant = not moments.inverse_deviations().diagonal()[:d].all()
    if n <= d + 1 or constant or values[0] < _SMALLEST_EIGENVALUE or moments.counts.min() <= 2:
        raise ValueError(
            f"These {n:,} rows do not determine the coefficients: a column is constant, columns "
            "are collinear, or two are hardly seen together. Pass more rows, or drop a column."
        )
    inverse = vectors / values @ vectors.T
    weight = correlation[d:, :d] @ inverse

    # A standardized row times one of these gives a residual.
    contrasts = torch.cat([-weight, identity(len(weight), weight)], 1)
    units = scale[:, None] * moments.inverse_deviations()
    meat, size = x.new_zeros(len(weight), d + 1, d + 1), max(1, _NUMBERS_PER_CHUNK // d)
    for chunk in zip(x.split(size), y.split(size), strict=True):
        rows = (torch.cat(chunk, 1) - centre) / scale
        seen, rows = rows.isnan().logical_not().to(rows), rows.nan_to_num(0.0)
        squares = rows.square()
        on_scales = (squares - seen) * pair_weights.diagonal() / 2
        for target, contrast in enumerate(contrasts):
            # A row (u, v) moves a correlation r by uv - r (u^2 + v^2) / 2, in the pair's units.
            weighted = contrast[:, None] * pair_weights
            halves = weighted * correlation / 2
            slopes = rows * (rows @ (weighted * units * units.T))
            slopes -= squares * (seen @ (halves * units.T**2)) + seen * (
                squares @ (halves * units**2)
            )
            slopes += on_scales * contrast @ correlation
            influence = torch.cat([rows @ weighted.diagonal()[:, None], slopes[:, :d]], 1)
            meat[target] += influence.T @ influence

    bread = torch.block_diag(inverse.new_ones(1, 1), inverse / scale[:d, None])
    bread[0, 1:] = -centre[:d] @ bread[1:, 1:]
    covariance = bread @ meat @ bread.T * scale[d:, None, None].square() / (n * (n - d - 1))
    coefficients, intercepts = in_data_units(weight, centre, scale)
    return Estimates(torch.cat([intercepts[:, None], coefficients], 1), covariance)
