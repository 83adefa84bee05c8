"""Measure where basis pursuit starts to succeed, draw the predicted curve, and save a picture.

Usage: python examples/sparse_transition.py [PICTURE]. It needs the plot extra.
"""

import sys

import torch
from matplotlib.figure import Figure

from torchhdr import sparse

torch.manual_seed(0)
n_features, n_trials = 100, 10
sparsities, sizes = range(2, n_features, 4), range(2, n_features, 4)

success = torch.zeros(len(sizes), len(sparsities))
for row, n_measurements in zip(success, sizes, strict=True):
    matrix = torch.randn(n_measurements, n_features, dtype=torch.float64)
    x = torch.randn(len(sparsities), n_trials, n_features, dtype=torch.float64)
    x *= torch.rand_like(x).argsort() < torch.tensor(sparsities)[:, None, None]
    found = sparse.basis_pursuit(matrix, x @ matrix.T).solution
    row[:] = ((found - x).norm(dim=-1) < 1e-5 * x.norm(dim=-1)).float().mean(-1)
predicted = [sparse.statistical_dimension(s, n_features) for s in sparsities]

figure = Figure(figsize=(6, 4.8), layout="constrained")
axes = figure.subplots()
figure.colorbar(
    axes.pcolormesh(sparsities, sizes, success.numpy(), cmap="gray"), label="share recovered"
)
axes.plot(sparsities, predicted, color="tab:orange", linewidth=2, label="statistical_dimension")
axes.set(xlabel=f"non-zeros, of {n_features}", ylabel="Gaussian measurements")
axes.legend(loc="lower right")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "sparse_transition.png", dpi=80)
