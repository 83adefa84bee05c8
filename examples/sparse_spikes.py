"""Recover spikes and the noise level from 61 noisy Fourier coefficients, and save a picture.

Usage: python examples/sparse_spikes.py [PICTURE]. It needs the plot extra.
"""

import sys

import torch
from matplotlib.figure import Figure

from torchhdr import sparse

torch.manual_seed(0)
max_frequency, noise = 30, 0.5
positions = torch.tensor([0.113, 0.141, 0.402, 0.655, 0.689, 0.871])
amplitudes = torch.tensor([1.0, 0.8, -1.2, 1.5, -0.7, 0.5])
y = sparse.fourier_coefficients(positions, amplitudes, max_frequency)
y += noise * torch.randn_like(y)

spikes = sparse.beurling_lasso(y).solution

grid = torch.linspace(0, 1, 1000)
waves = sparse.fourier_coefficients(grid[:, None], torch.ones(1), max_frequency)
figure = Figure(figsize=(9, 3.6), layout="constrained")
axes = figure.subplots()
axes.plot(grid, (waves.conj() @ y).real / len(y), color="silver", label="what was measured")
axes.stem(positions, amplitudes, basefmt=" ", label="truth")
axes.plot(spikes.positions, spikes.amplitudes.real, "x", color="tab:orange", ms=11, label="found")
axes.set(xlabel="position", title=f"noise: {noise} true, {spikes.noise:.2f} found")
axes.legend()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "sparse_spikes.png", dpi=80)
