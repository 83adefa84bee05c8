"""Filling new rows: the Sinkhorn imputer beside MissForest, KNNImputer and IterativeImputer."""

import time
import warnings
from collections import defaultdict

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from benchmarks.common import print_header, print_row
from benchmarks.masked import geometric_means, load_masked, make_masked_parser, score
from torchhdr import SinkhornImputer

METHODS = {
    "SinkhornImputer": SinkhornImputer,
    "SinkhornImputer, no Sinkhorn term": lambda: SinkhornImputer(sinkhorn_weight=0),
    "MissForest": lambda: IterativeImputer(
        ExtraTreesRegressor(100, n_jobs=-1, random_state=0), max_iter=5
    ),
    "KNNImputer": KNNImputer,
    "IterativeImputer": IterativeImputer,
}


def fill_new_rows(
    method: str, train: np.ndarray, test: np.ndarray
) -> tuple[np.ndarray, float, float]:
    """Give the filled rows, and the seconds of fitting and of filling."""
    # The peers need standardized columns; ours sees the table's own units, and so its integers.
    peer = not method.startswith("Sinkhorn")
    scaler = StandardScaler(with_mean=peer, with_std=peer).fit(train)
    train, test = scaler.transform(train), scaler.transform(test)
    start = time.perf_counter()
    imputer = METHODS[method]().fit(train)
    fitted = time.perf_counter()
    filled = imputer.transform(test)
    done = time.perf_counter()
    return scaler.inverse_transform(filled), fitted - start, done - fitted


def main() -> None:
    """Fit on 70% of each masked table, and fill the rest."""
    parser = make_masked_parser(__doc__)
    mechanisms = ["mcar", "mar", "mnar_logistic", "mnar_self_masking"]
    parser.add_argument("--mechanisms", nargs="+", default=mechanisms)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    SinkhornImputer(n_steps=3).fit(np.eye(9))  # compiles the kernels, or loads them
    print_header("mask", "table", "method", "MAE", "RMSE", "W2", "fit, s", "fill, s")
    for mechanism in options.mechanisms:
        results = defaultdict(list)
        for name in options.tables:
            truth, holes = load_masked(options.data, name, mechanism)
            train, test, _, answer = train_test_split(holes, truth, test_size=0.3, random_state=0)
            for method in options.methods:
                filled, *seconds = fill_new_rows(method, train, test)
                results[method].append([*score(filled, answer, test, truth.std(0)), *seconds])
                print_row([mechanism, name, method, *results[method][-1]])
        for method, rows in results.items():
            print_row([mechanism, "geometric mean", method, *geometric_means(rows)])


if __name__ == "__main__":
    main()
