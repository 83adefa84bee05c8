"""Filling a table in place: sinkhorn_impute beside the paper's recipe on geomloss."""

import time
from collections import defaultdict

import numpy as np
import torch
from geomloss import SamplesLoss

from benchmarks.common import print_header, print_row
from benchmarks.masked import geometric_means, load_masked, make_masked_parser, score
from torchhdr import sinkhorn_impute


def reference(holes: np.ndarray) -> np.ndarray:
    """Follow Muzellec et al. (2020), with nothing of torchhdr's in the way."""
    torch.manual_seed(0)
    mean, scale = np.nanmean(holes, 0), np.nanstd(holes, 0)
    scale[scale == 0] = 1
    z = torch.tensor((holes - mean) / scale)
    missing, z = z.isnan(), z.nan_to_num(0.0)
    costs = torch.pdist(z[torch.randperm(len(z))[:2000]]).square() / 2
    blur = 0.05 * float(costs[costs > 0].median())
    loss = SamplesLoss("sinkhorn", blur=blur, scaling=0.9, backend="tensorized")
    size = min(128, 2 ** int(np.log2(len(z) // 2)))
    guesses = (0.1 * torch.randn(int(missing.sum()), dtype=z.dtype)).requires_grad_()
    optimizer = torch.optim.RMSprop([guesses], 0.01)
    for _ in range(3000):
        filled = z.masked_scatter(missing, guesses)
        optimizer.zero_grad()
        loss(*(filled[torch.randperm(len(z))[:size]] for _ in range(2))).backward()
        optimizer.step()
    return z.masked_scatter(missing, guesses.detach()).numpy() * scale + mean


def main() -> None:
    """Fill each whole table, with 30% of its cells missing completely at random."""
    methods = {"sinkhorn_impute": lambda x: sinkhorn_impute(x).numpy(), "reference": reference}
    parser = make_masked_parser(__doc__)
    parser.add_argument("--methods", nargs="+", default=list(methods), choices=methods)
    options = parser.parse_args()
    sinkhorn_impute(np.where(np.eye(9), np.nan, 1))  # compiles the kernels, or loads them
    print_header("table", "method", "MAE", "RMSE", "W2", "s")
    results = defaultdict(list)
    for name in options.tables:
        truth, holes = load_masked(options.data, name, "mcar")
        for method in options.methods:
            start = time.perf_counter()
            filled = methods[method](holes)
            seconds = time.perf_counter() - start
            results[method].append([*score(filled, truth, holes, truth.std(0)), seconds])
            print_row([name, method, *results[method][-1]])
    for method, rows in results.items():
        print_row(["geometric mean", method, *geometric_means(rows)])


if __name__ == "__main__":
    main()
