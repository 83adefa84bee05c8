"""Fill the moons, circles and S shape of Muzellec et al. (2020), and save a picture.

Usage: python examples/shapes.py [PICTURE]. It needs the plot extra.
"""

import sys

import torch
from matplotlib.figure import Figure
from sklearn import datasets

from torchhdr import SinkhornLayer, sinkhorn_impute
from torchhdr.impute.masks import mcar

shapes = {
    "moons": datasets.make_moons(600, noise=0.05, random_state=0)[0],
    "circles": datasets.make_circles(600, noise=0.04, factor=0.5, random_state=0)[0],
    "S": datasets.make_s_curve(600, noise=0.05, random_state=0)[0][:, ::2],
}
figure = Figure(figsize=(10, 7.5), layout="constrained")
for row, (name, points) in zip(
    figure.subplots(3, 4, sharex="row", sharey="row"), shapes.items(), strict=True
):
    truth = torch.tensor(points).float()
    mask = mcar(truth, 0.2)
    truth, mask = truth[~mask.all(1)], mask[~mask.all(1)]
    x, incomplete = truth.masked_fill(mask, torch.nan), mask.any(1)
    layer = SinkhornLayer(2).fit(x).requires_grad_(False)
    panels = {
        "truth": truth,
        "sinkhorn_impute": sinkhorn_impute(x),
        "layer: the mean": layer(x),
        "layer: one draw": layer.draw(x, generator=torch.Generator().manual_seed(0)),
    }
    for axes, (title, filled) in zip(row, panels.items(), strict=True):
        axes.scatter(*filled[~incomplete].T, s=6, color="silver")
        axes.scatter(*filled[incomplete].T, s=8, color="tab:orange")
        axes.set(title=title if name == "moons" else "", xticks=[], yticks=[])
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "shapes.png", dpi=90)
