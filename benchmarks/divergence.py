"""Value and gradient for 8 pairs of 128 rows, beside batched float32 geomloss at scaling 0.9."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from geomloss import SamplesLoss
from torch import Tensor

from benchmarks.common import median_times, print_header, print_row
from torchhdr import sinkhorn_divergence


def gradient(divergence: Callable[[Tensor, Tensor], Tensor], clouds: Tensor) -> Tensor:
    """Differentiate with respect to both clouds."""
    clouds = clouds.detach().requires_grad_()
    return torch.autograd.grad(divergence(*clouds).sum(), clouds)[0]


def main() -> None:
    """Time both, and measure their gradients against a converged float64 solution."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    print_header(
        "columns", "epsilon", "torchhdr, ms", "geomloss, ms", "ratio", "our error", "its error"
    )
    for d, epsilon in [(2, 0.06), (13, 0.39), (30, 0.5), (30, 0.03), (300, 9.0)]:
        clouds = torch.randn(2, 8, 128, d)
        ours = partial(sinkhorn_divergence, epsilon=epsilon)
        exact = gradient(partial(ours, max_iterations=100_000), clouds.double()).to(device)
        peer = SamplesLoss("sinkhorn", blur=epsilon**0.5, scaling=0.9, backend="tensorized")
        calls = {"ours": partial(gradient, ours, clouds.to(device))}
        calls["peer"] = partial(gradient, peer, clouds.to(device))
        ms = [1000 * seconds for seconds in median_times(calls, n_rounds=7, n_calls=10).values()]
        errors = [f"{(call() - exact).norm() / exact.norm():.2%}" for call in calls.values()]
        print_row([d, epsilon, *ms, round(ms[1] / ms[0], 1), *errors])


if __name__ == "__main__":
    main()
