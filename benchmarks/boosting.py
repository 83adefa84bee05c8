"""Boosting on the absolute loss: test error and fitting time, beside scikit-learn and XGBoost."""

import time
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.model_selection import train_test_split
from xgboost import XGBRegressor

from benchmarks.common import load_table, make_parser, print_header, print_row
from torchhdr import ProximalBoostingRegressor

SIZES = {"n_estimators": 100, "max_depth": 3, "learning_rate": 0.1}  # scikit-learn's defaults


def as_numbers(x: pd.DataFrame) -> pd.DataFrame:
    """Give codes for categories and -1 for missing, since scikit-learn's booster takes neither."""
    return x.assign(**{name: x[name].cat.codes for name in x.select_dtypes("category")}).fillna(-1)


def main() -> None:
    """Fit on 80% of each table, and score the rest."""
    parser = make_parser(__doc__)
    parser.add_argument("--tables", nargs="+", default=["housing", "diamonds", "airbnb"])
    options = parser.parse_args()
    ours = ProximalBoostingRegressor("absolute", patience=None, min_samples_leaf=1, **SIZES)
    # For each method: the model, whether it gets the plain numbers, and how often it is timed.
    methods: dict[str, tuple[Any, bool, int]] = {
        "scikit-learn": (GradientBoostingRegressor(loss="absolute_error", **SIZES), True, 1),
        "XGBoost": (XGBRegressor(objective="reg:absoluteerror", **SIZES), True, 5),
        "torchhdr": (ours, True, 5),
        "torchhdr, on the frame": (ours, False, 5),
        **{
            f"torchhdr, defaults, {variant}": (ProximalBoostingRegressor(variant=variant), False, 1)
            for variant in ("plain", "residual", "accelerated")
        },
    }
    print_header("table", "method", "mean absolute error", "rounds", "fit, s")
    for name in options.tables:
        frame, y, _ = load_table(options.data, name)
        training, test = train_test_split(np.arange(len(y)), test_size=0.2, random_state=1)
        for method, (model, plain, n_runs) in methods.items():
            x = as_numbers(frame) if plain else frame
            rows, times = x.iloc[training], []
            for _ in range(n_runs):
                start = time.perf_counter()
                fitted = clone(model).set_params(random_state=0).fit(rows, y[training])
                times.append(time.perf_counter() - start)
            error = float(np.abs(fitted.predict(x.iloc[test]) - y[test]).mean())
            n_rounds = getattr(fitted, "n_estimators_", fitted.n_estimators)
            print_row([name, method, error, n_rounds, float(np.median(times))])


if __name__ == "__main__":
    main()
