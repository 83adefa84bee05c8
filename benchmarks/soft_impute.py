"""softImpute beside a plain SVD loop that is run to the same objective."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from benchmarks.common import median_times, print_header, print_row
from torchhdr.core.scaling import observed_moments
from torchhdr.impute.soft_impute import choose_penalty, soft_impute

SHAPES = [(100, 20), (2000, 100), (5000, 20), (300, 300), (100, 1000)]
RANK, NOISE, RATE = 5, 0.5, 0.3


def make_table(n_rows: int, n_columns: int) -> Tensor:
    """Give shifted, unequally scaled columns with holes, standardized as the layer would."""
    normal = partial(torch.randn, dtype=torch.float64)
    x = normal(n_rows, RANK) @ normal(RANK, n_columns) + NOISE * normal(n_rows, n_columns)
    x = x * normal(n_columns).exp() + 10 * normal(n_columns)
    x = x.masked_fill(torch.rand(x.shape) < RATE, torch.nan)
    mean, scale = observed_moments(x)
    return (x - mean) / scale


def objective(x: Tensor, solution: Tensor, penalty: float) -> float:
    """Give what both minimize."""
    norm = torch.linalg.svdvals(solution - solution.mean(0)).sum()
    return float((x - solution).square().nansum() / 2 + penalty * norm)


def plain_loop(x: Tensor, penalty: float) -> Iterator[Tensor]:
    """Give the iterates of Mazumder, Hastie and Tibshirani's algorithm, with free column means."""
    missing, solution = x.isnan(), x.nanmean(0)
    while True:
        filled = torch.where(missing, solution, x)
        mean = filled.mean(0)
        # LAPACK is faster on a tall matrix.
        wide = x.shape[0] < x.shape[1]
        u, s, vh = torch.linalg.svd((filled - mean).T if wide else filled - mean, False)
        rank = int((s > penalty).sum())
        product = u[:, :rank] * (s[:rank] - penalty) @ vh[:rank]
        solution = mean + (product.T if wide else product)
        yield solution


def run_plain_loop(x: Tensor, penalty: float, n_iterations: int) -> Tensor:
    """Run it for a count that is known beforehand, so that it pays for no test of convergence."""
    return next(islice(plain_loop(x, penalty), n_iterations - 1, None))


def main() -> None:
    """Time both from the column means, at the penalty that held-out cells choose."""
    torch.manual_seed(0)
    print_header("table", "iterations", "the loop's", "ms", "the loop's", "ratio")
    for shape in SHAPES:
        x = make_table(*shape)
        penalty = choose_penalty(x, (torch.rand(x.shape) < 0.15) & x.isfinite())[0]
        ours = soft_impute(x, penalty)
        reached = objective(x, ours.solution, penalty)
        iterates = enumerate(plain_loop(x, penalty), 1)
        n_plain = next(i for i, solution in iterates if objective(x, solution, penalty) <= reached)
        calls = {
            "ours": partial(soft_impute, x, penalty),
            "plain": partial(run_plain_loop, x, penalty, n_plain),
        }
        own, plain = (1e3 * seconds for seconds in median_times(calls, 5).values())
        print_row([f"{shape[0]} x {shape[1]}", ours.n_iterations, n_plain, own, plain, plain / own])


if __name__ == "__main__":
    main()
