"""Predicting from a data frame: TreeMLP beside TabM and XGBoost.

The networks train for one epoch, since their cost does not depend on their weights.
"""

import argparse
from functools import partial

from benchmarks.accuracy import tuned_xgboost
from benchmarks.common import load_table, make_parser, median_times, print_header, print_row
from benchmarks.tabm_peer import TabMPeer
from torchhdr import TreeMLPClassifier, TreeMLPRegressor

N_ROWS = 2048


def main() -> None:
    """Build the models for each table, then time them in turns."""
    parser = make_parser(__doc__)
    parser.add_argument("--tables", nargs="+", default=["housing", "adult"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    print_header("table", "method", "rows a second", "one row, ms")
    for name in options.tables:
        x, y, task = load_table(options.data, name)
        estimator = TreeMLPRegressor if task == "regression" else TreeMLPClassifier
        models = {"TreeMLP": estimator(max_epochs=1, device=options.device).fit(x, y)}
        if options.peers:
            models["TabM"] = TabMPeer(task, options.device, max_epochs=1).fit(x[::10], y[::10])
            models["XGBoost"] = tuned_xgboost(x, y, task)
        many, one = (
            median_times({k: partial(m.predict, rows) for k, m in models.items()}, 15, n_calls)
            for rows, n_calls in ((x[:N_ROWS], 1), (x[:1], 30))
        )
        for method in models:
            rate = round(len(x[:N_ROWS]) / many[method])
            print_row([name, method, rate, round(1000 * one[method], 2)])


if __name__ == "__main__":
    main()
