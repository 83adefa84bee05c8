"""Recover a 256 x 256 photograph from an eighth of its frequencies, and save a picture.

Usage: python examples/sparse_image.py [PICTURE]. It needs the plot extra.
"""

import sys

import numpy as np
import torch
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image

from torchhdr import sparse

shape = (256, 256)
with cbook.get_sample_data("grace_hopper.jpg") as file:
    photograph = Image.open(file).convert("L").crop((0, 0, 512, 512)).resize(shape)
image = torch.tensor(np.array(photograph)) / 255


def recover(mask: sparse.SamplingMask) -> torch.Tensor:
    """Measure the image through the mask, then recover it from those numbers alone."""

    def forward(x: torch.Tensor) -> torch.Tensor:
        return mask(torch.fft.fft2(x, norm="ortho"))

    def adjoint(y: torch.Tensor) -> torch.Tensor:
        return torch.fft.ifft2(mask.adjoint(y), norm="ortho").real

    haar = sparse.haar_basis(shape)
    return sparse.l1_synthesis((forward, adjoint), haar, forward(image), tolerance=1e-3).solution


uniform = torch.ones(shape)
uniform[0, 0] = uniform.numel()  # any sensible scheme measures the mean
densities = {
    "uniform": uniform,
    "optimal, no prior": sparse.fourier_haar_density(shape),
    "optimal, sparsity in levels": sparse.fourier_haar_density(
        shape, sparsity=[4, 12, 48, 128, 256, 512, 512, 256]
    ),
}
figure = Figure(figsize=(9, 6.4), layout="constrained")
errors = {}
for (top, bottom), (name, density) in zip(figure.subplots(2, 3).T, densities.items(), strict=True):
    mask = sparse.SamplingMask.from_density(density, image.numel() // 8)
    recovered = recover(mask)
    errors[name] = float((recovered - image).norm() / image.norm())
    top.imshow(torch.fft.fftshift(mask.kept).numpy(), cmap="gray")
    top.set(title=name, xticks=[], yticks=[])
    bottom.imshow(recovered.numpy(), cmap="gray", vmin=0, vmax=1)
    bottom.set(title=f"error {errors[name]:.0%}", xticks=[], yticks=[])
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "sparse_image.png", dpi=80)
