"""Basis pursuits with a Gaussian 128 x 512 matrix, beside scikit-learn's LARS and spgl1."""

import argparse
import logging
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import spgl1
import torch
from sklearn.linear_model import lars_path

from benchmarks.common import median_times, print_header, print_row
from torchhdr.sparse import basis_pursuit

Solver = Callable[[np.ndarray, np.ndarray], np.ndarray]


def lars(matrix: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Follow each path to its end. Column order is quicker than row order, or a Gram matrix."""
    columns = np.asfortranarray(matrix)
    return np.array([lars_path(columns, row, method="lasso", return_path=False)[2] for row in y])


def spectral_gradient(matrix: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Run spgl1 with its defaults."""
    return np.array([spgl1.spg_bp(matrix, row)[0] for row in y])


def ours(matrix: np.ndarray, y: np.ndarray, *, as_functions: bool, device: str) -> np.ndarray:
    """Solve the batch at once."""
    a = torch.as_tensor(matrix, device=device)
    operator = (lambda x: x @ a.mT, lambda v: v @ a.conj()) if as_functions else a
    return basis_pursuit(operator, torch.as_tensor(y, device=device)).solution.cpu().numpy()


def compare(solvers: dict[str, Solver], n_signals: int, n_nonzero: int, dtype: torch.dtype) -> None:
    """Print each solver's time, and its worst errors over the batch."""
    matrix, x = torch.randn(128, 512, dtype=dtype), torch.randn(n_signals, 512, dtype=dtype)
    x *= torch.rand(x.shape).argsort() < n_nonzero
    matrix, x, y = matrix.numpy(), x.numpy(), (x @ matrix.T).numpy()
    found: dict[str, np.ndarray] = {}
    calls = {
        name: lambda name=name: found.update({name: solvers[name](matrix, y)}) for name in solvers
    }
    seconds = median_times(calls, n_rounds=3)
    for name, solution in found.items():
        errors = [
            f"{max(np.linalg.norm(got - true, axis=1) / np.linalg.norm(true, axis=1)):.0e}"
            for got, true in ((solution, x), (solution @ matrix.T, y))
        ]
        timing = [1000 * seconds[name], seconds[name] / seconds["torchhdr"]]
        print_row([n_signals, n_nonzero, matrix.dtype, name, *timing, *errors])


def main() -> None:
    """Time sparse signals, then signals too dense to recover, one signal, and complex ones."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    solvers: dict[str, Solver] = {
        "torchhdr": partial(ours, as_functions=False, device=device),
        "torchhdr, given functions": partial(ours, as_functions=True, device=device),
        "lars_path": lars,
        "spgl1": spectral_gradient,
    }
    print_header("signals", "non-zeros", "type", "solver", "ms", "ratio", "error in x", "in y")
    compare(solvers, 256, 20, torch.float64)
    compare(solvers, 8, 100, torch.float64)
    compare(solvers, 1, 20, torch.float64)
    del solvers["lars_path"]
    compare(solvers, 32, 20, torch.complex128)


if __name__ == "__main__":
    main()
