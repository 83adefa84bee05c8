"""The Concomitant Beurling Lasso on three spikes, beside its semidefinite dual in cvxpy."""

import argparse
import time
from functools import partial

import torch

from benchmarks.common import median_times, print_header, print_row
from tests.sparse.oracle import semidefinite_dual
from torchhdr.sparse import beurling_lasso, fourier_coefficients

CLARABEL_LIMIT = 16  # it is far behind SCS there already


def main() -> None:
    """Time one problem of each size, and compare optimal values."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-frequencies", type=int, nargs="+", default=[8, 16, 32, 80])
    torch.manual_seed(0)
    positions = torch.tensor([0.1, 0.4, 0.75], dtype=torch.float64)
    amplitudes = torch.tensor([1, -1.5, 2j])
    semidefinite_dual(fourier_coefficients(positions, amplitudes, 2), 0.8, "SCS")  # a warm-up
    print_header("n", "torchhdr, ms", "in a batch", "solver", "ms", "ratio", "values differ by")
    for max_frequency in parser.parse_args().max_frequencies:
        clean = fourier_coefficients(positions, amplitudes, max_frequency)
        batch, n = clean + 0.5 * torch.randn(256, len(clean), dtype=clean.dtype), len(clean)
        calls = {"one": partial(beurling_lasso, batch[0]), "all": partial(beurling_lasso, batch)}
        one, many = (1000 * seconds for seconds in median_times(calls, n_rounds=5).values())
        spikes = beurling_lasso(batch[0], refit=False).solution
        value = float(spikes.noise + spikes.penalty * spikes.amplitudes.abs().sum())
        for solver in ["SCS", "CLARABEL"] if max_frequency <= CLARABEL_LIMIT else ["SCS"]:
            start = time.perf_counter()
            bound, _ = semidefinite_dual(batch[0], float(spikes.penalty), solver)
            peer = 1000 * (time.perf_counter() - start)
            difference = f"{abs(bound / value - 1):.0e}"
            print_row([n, one, many / len(batch), solver, peer, peer / one, difference])


if __name__ == "__main__":
    main()
