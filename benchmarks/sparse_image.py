"""Recover a 256 x 256 image from an eighth of its frequencies, without forming the matrix."""

import resource
import time

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image

from benchmarks.common import print_header, print_row
from torchhdr import sparse

SHAPE = (256, 256)


def measure_and_recover(image: torch.Tensor, density: torch.Tensor) -> list[object]:
    """Give the seconds, iterations, gap, relative error and the process's peak memory."""
    mask = sparse.SamplingMask.from_density(density, image.numel() // 8)
    operator = (
        lambda x: mask(torch.fft.fft2(x, norm="ortho")),
        lambda y: torch.fft.ifft2(mask.adjoint(y), norm="ortho").real,
    )
    start = time.perf_counter()
    result = sparse.l1_synthesis(operator, sparse.haar_basis(SHAPE), operator[0](image))
    seconds, error = time.perf_counter() - start, (result.solution - image).norm() / image.norm()
    return [seconds, result.n_iterations, f"{result.gap:.0e}", float(error), peak_megabytes()]


def peak_megabytes() -> int:
    """Give the most memory that the process has held, on Linux."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main() -> None:
    """Try a photograph, and its 2,000 largest wavelets, under uniform and optimal sampling."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photograph = Image.open(file).convert("L").crop((0, 0, 512, 512)).resize(SHAPE)
    image, haar = torch.tensor(np.array(photograph)) / 255, sparse.haar_basis(SHAPE)
    coefficients = haar.adjoint(image)
    largest = coefficients.abs() >= coefficients.abs().flatten().topk(2000).values[-1]
    images = {"2,000 wavelets": haar.forward(coefficients * largest), "photograph": image}
    uniform = torch.ones(SHAPE)
    uniform[0, 0] = uniform.numel()  # so that it measures the mean too
    print(f"Before solving, the process's peak is {peak_megabytes()} MB.")
    densities = {"uniform": uniform, "optimal, no prior": sparse.fourier_haar_density(SHAPE)}
    print_header("image", "density", "seconds", "iterations", "gap", "error", "peak, MB")
    for name, truth in images.items():
        for scheme, density in densities.items():
            print_row([name, scheme, *measure_and_recover(truth, density)])


if __name__ == "__main__":
    main()
