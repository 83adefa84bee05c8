"""Test scores of the untuned estimators, beside tuned XGBoost."""

import time
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from sklearn import metrics
from sklearn.model_selection import train_test_split

from benchmarks.common import load_table, make_parser, print_header, print_row
from torchhdr import TreeMLPClassifier, TreeMLPRegressor

PAPER_TABLES = ["housing", "adult", "bank", "diamonds", "blastchar"]


def tuned_xgboost(x: pd.DataFrame, y: np.ndarray, task: str) -> Any:
    """Choose the depth and the number of rounds on a fifth of the training rows."""
    x, x_val, y, y_val = train_test_split(x, y, test_size=0.2, random_state=0)
    many = task == "multiclass"
    candidates = [
        (xgboost.XGBRegressor if task == "regression" else xgboost.XGBClassifier)(
            max_depth=depth,
            learning_rate=0.15 if many else 0.04,
            n_estimators=400 if many else 2000,
            subsample=0.8,
            colsample_bynode=0.7,
            early_stopping_rounds=30,
            enable_categorical=True,
        ).fit(x, y, eval_set=[(x_val, y_val)], verbose=False)
        for depth in ([9] if many else [3, 6, 9])
    ]
    return min(candidates, key=lambda model: model.best_score)


def score(model: Any, x: pd.DataFrame, y: np.ndarray, task: str) -> tuple[float, float | str]:
    """Give MSE or log loss, and for two classes, AUC in percent."""
    if task == "regression":
        return float(metrics.mean_squared_error(y, model.predict(x))), ""
    probabilities = model.predict_proba(x)
    auc = 100 * float(metrics.roc_auc_score(y, probabilities[:, 1])) if task == "binary" else ""
    return float(metrics.log_loss(y, probabilities)), auc


def main() -> None:
    """Fit each method on 80% of each table, and score it on the rest."""
    parser = make_parser(__doc__)
    parser.add_argument("--tables", nargs="+", default=PAPER_TABLES)
    parser.add_argument(
        "--methods",
        nargs="+",
        default=["xgboost", "ensemble"],
        choices=["xgboost", "ensemble", "dense", "random"],
    )
    options = parser.parse_args()
    print_header("table", "method", "MSE or log loss", "AUC", "epochs", "fit, s")
    for name in options.tables:
        x, y, task = load_table(options.data, name)
        x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, random_state=1)
        for method in options.methods:
            start = time.perf_counter()
            if method == "xgboost":
                model = tuned_xgboost(x, y, task)
            else:
                estimator = TreeMLPRegressor if task == "regression" else TreeMLPClassifier
                model = estimator(recipe=method).fit(x, y)
            seconds = time.perf_counter() - start
            epochs = len(getattr(model, "history_", ())) or ""
            print_row(
                [name, method, *score(model, x_test, y_test, task), epochs, round(seconds, 1)]
            )


if __name__ == "__main__":
    main()
