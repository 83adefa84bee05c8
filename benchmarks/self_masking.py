"""Imputing values that hide themselves, in simulations and in real tables."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.preprocessing import StandardScaler

from benchmarks.common import print_header, print_row
from benchmarks.masked import geometric_means, load_masked, make_masked_parser
from torchhdr import LowRankImputer, PPCAImputer, SinkhornImputer
from torchhdr.impute.factors import Factors
from torchhdr.impute.self_masking import Mechanism, condition_on_absence

Builder = Callable[[list[int]], Any]
N_NEW_ROWS = 1000
METHODS: dict[str, Builder] = {
    "LowRank": lambda columns: LowRankImputer(mnar_columns=columns),
    "PPCA": lambda columns: PPCAImputer(mnar_columns=columns),
    "PPCA, paper": lambda columns: PPCAImputer(mnar_columns=columns, variant="paper"),
    "softImpute": lambda _: LowRankImputer(),
    "Gaussian mask": lambda _: LowRankImputer(mask_model="gaussian"),
    "Bernoulli mask": lambda _: LowRankImputer(mask_model="bernoulli"),
    "Sinkhorn": lambda _: SinkhornImputer(),
}


class Setting(NamedTuple):
    """A low-rank table with noise, whose first columns lose half of their values."""

    n_rows: int
    n_columns: int
    rank: int
    noise: float
    n_masked: int
    slope: float = 3.0


SETTINGS = [
    Setting(100, 4, 1, 0.8**0.5, 1),
    Setting(100, 20, 4, 0.5**0.5, 10),
    Setting(300, 20, 2, 0.5, 5),
    Setting(1000, 10, 2, 0.1, 7),
    Setting(1000, 10, 2, 0.7, 7),
    Setting(1000, 10, 2, 0.7, 7, slope=0.7),
    Setting(1000, 10, 2, 0.7, 7, slope=0.0),
]


class Problem(NamedTuple):
    """A table, its copy with holes, and how many of its first rows are for training."""

    truth: np.ndarray
    holes: np.ndarray
    n_train: int
    columns: list[int]

    def errors(self, filled: np.ndarray) -> np.ndarray:
        """Sum the squared errors, in standard deviations, over training rows and over new ones."""
        scale = StandardScaler().fit(self.truth).scale_
        squares = np.square((filled - self.truth) / scale)
        return np.array([part.sum() for part in np.split(squares, [self.n_train])])

    def peer_errors(self) -> np.ndarray:
        """Give those of IterativeImputer, which needs standardized columns."""
        scaler = StandardScaler().fit(self.holes[: self.n_train])
        z = scaler.transform(self.holes)
        filled = IterativeImputer().fit(z[: self.n_train]).transform(z)
        return self.errors(scaler.inverse_transform(filled))

    def mean_error(self, mean: np.ndarray) -> float:
        """Give the mean distance, in standard deviations, from the training rows' true means."""
        truth = self.truth[: self.n_train, self.columns]
        return float(np.mean(abs(mean[self.columns] - truth.mean(0)) / truth.std(0)))


def simulate(setting: Setting, seed: int) -> tuple[Problem, np.ndarray]:
    """Give a problem with shifted, unequally scaled columns, and the true model's filling."""
    n_train, d, rank, noise, n_masked, slope = setting
    generator, n_rows = np.random.default_rng(seed), n_train + N_NEW_ROWS
    loadings = generator.normal(size=(d, rank))
    z = generator.normal(size=(n_rows, rank)) @ loadings.T + generator.normal(0, noise, (n_rows, d))
    slopes = slope * generator.choice([-1.0, 1.0], n_masked)
    holes, hidden = z.copy(), generator.logistic(size=(n_rows, n_masked)) < slopes * z[:, :n_masked]
    holes[:, :n_masked][hidden] = np.nan
    factors = Factors(*map(torch.tensor, (np.zeros(d), loadings, np.full(d, noise**2))))
    mechanism = Mechanism(torch.arange(n_masked), torch.tensor(slopes), torch.zeros(n_masked))
    best = condition_on_absence(torch.tensor(holes), factors, mechanism).values.numpy()
    scale, shift = generator.lognormal(0, 1.5, d), generator.normal(0, 10, d)
    truth, holes, best = (table * scale + shift for table in (z, holes, best))
    return Problem(truth, holes, n_train, list(range(n_masked))), best


def fit(method: str, problem: Problem) -> Any:
    """Give the fitted imputer, or None if it refuses the problem."""
    try:
        return METHODS[method](problem.columns).fit(problem.holes[: problem.n_train])
    except ValueError:
        return None


def run_simulations(methods: Sequence[str], n_seeds: int) -> None:
    """Print each method's errors as shares of the peer's, and of the observed means'."""
    print_header("setting", "method", "training rows", "new rows", "means", "refused")
    for setting in SETTINGS:
        results = defaultdict(list)
        for seed in range(n_seeds):
            problem, best = simulate(setting, seed)
            observed = np.nanmean(problem.holes[: problem.n_train], 0)
            baseline = [*problem.peer_errors(), problem.mean_error(observed)]
            best_mean = problem.mean_error(best[: problem.n_train].mean(0))
            results["True model"].append([[*problem.errors(best), best_mean], baseline])
            for method in methods:
                if (imputer := fit(method, problem)) is not None:
                    errors = problem.errors(imputer.transform(problem.holes))
                    results[method].append([[*errors, problem.mean_error(imputer.mean_)], baseline])
        for method in ["True model", *methods]:
            rows = results[method]
            shares = np.divide(*np.sum(rows, 0)).round(3) if rows else ["-"] * 3
            print_row([" ".join(f"{v:.4g}" for v in setting), method, *shares, n_seeds - len(rows)])


def real_problems(folder: Path, tables: Sequence[str], masked: str) -> Iterator[Problem]:
    """Mask every other column, or all, by their own values; or all completely at random."""
    for name in tables:
        truth, holes = load_masked(
            folder, name, "mcar" if masked == "mcar" else "mnar_self_masking"
        )
        varying = np.flatnonzero(truth.std(0) > 0)
        columns = varying[:: 2 if masked == "half" else 1].tolist()
        holes = np.where(np.isin(np.arange(truth.shape[1]), columns), holes, truth)
        order = np.random.default_rng(0).permutation(len(truth))
        listed = [] if masked == "mcar" else columns
        yield Problem(truth[order], holes[order], int(0.7 * len(truth)), listed)


def run_tables(folder: Path, tables: Sequence[str], methods: Sequence[str], masked: str) -> None:
    """Print each method's errors as shares of the peer's, and its time to fit."""
    print_header("masked", "table", "method", "training rows", "new rows", "fit, s")
    results = defaultdict(list)
    for name, problem in zip(tables, real_problems(folder, tables, masked), strict=True):
        baseline = problem.peer_errors()
        for method in methods:
            start, imputer = time.perf_counter(), fit(method, problem)
            seconds = time.perf_counter() - start
            if imputer is None:
                print_row([masked, name, method, "refused", "-", "-"])
                continue
            shares = problem.errors(imputer.transform(problem.holes)) / baseline
            results[method].append([*shares, seconds])
            print_row([masked, name, method, *results[method][-1]])
    for method, rows in results.items():
        print_row([masked, f"geometric mean of {len(rows)}", method, *geometric_means(rows)])


def main() -> None:
    """Run the simulations, or the tables. Every imputer has its defaults."""
    parser = make_masked_parser(__doc__)
    parser.add_argument("part", choices=["simulations", "half", "all", "mcar"])
    parser.add_argument("--methods", nargs="+", choices=METHODS)
    parser.add_argument("--seeds", type=int, default=10, help="of each simulation")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    if options.part == "simulations":
        run_simulations(options.methods or [m for m in METHODS if m != "Sinkhorn"], options.seeds)
    else:
        methods = options.methods or ["LowRank", "PPCA", "Sinkhorn"]
        run_tables(options.data, options.tables, methods, options.part)


if __name__ == "__main__":
    main()
