"""Sparse recovery: solvers, what to measure, how much to measure, and reduction to few atoms."""

from torchhdr.sparse.haar import haar_basis, haar_levels
from torchhdr.sparse.pruning import prune_trees
from torchhdr.sparse.pursuit import basis_pursuit, l1_analysis, l1_synthesis
from torchhdr.sparse.rates import circumangle_bound, statistical_dimension, synthesis_dimension
from torchhdr.sparse.reduction import reduce_atoms
from torchhdr.sparse.sampling import SamplingMask, fourier_haar_density, sampling_density
from torchhdr.sparse.spikes import Spikes, beurling_lasso, fourier_coefficients

__all__ = [
    "SamplingMask",
    "Spikes",
    "basis_pursuit",
    "beurling_lasso",
    "circumangle_bound",
    "fourier_coefficients",
    "fourier_haar_density",
    "haar_basis",
    "haar_levels",
    "l1_analysis",
    "l1_synthesis",
    "prune_trees",
    "reduce_atoms",
    "sampling_density",
    "statistical_dimension",
    "synthesis_dimension",
]
