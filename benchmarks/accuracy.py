"""Test scores of the untuned estimators, beside tuned XGBoost and TabM."""

import time
from typing import Any

import numpy as np
import pandas as pd
import torch
import xgboost
from sklearn import metrics
from sklearn.model_selection import train_test_split

from benchmarks.common import load_table, make_parser, print_header, print_row
from benchmarks.intervals import coverage
from torchhdr import TreeMLPClassifier, TreeMLPRegressor

TABLES = [
    *("adult", "bank", "blastchar", "concrete", "covertype"),
    *("diamonds", "housing", "letter", "wine_white"),
]
METHODS = ["xgboost", "ensemble", "tabm", "dense", "random"]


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


def fit(method: str, x: pd.DataFrame, y: np.ndarray, task: str, device: str) -> Any:
    """Fit one method with its defaults."""
    if method == "xgboost":
        return tuned_xgboost(x, y, task)
    if method == "tabm":
        from benchmarks.tabm_peer import TabMPeer

        return TabMPeer(task, device).fit(x, y)
    estimator = TreeMLPRegressor if task == "regression" else TreeMLPClassifier
    return estimator(recipe=method, device=device).fit(x, y)


def calibration(model: Any, x: pd.DataFrame, y: np.ndarray) -> str:
    """Give the coverage of 90% intervals, or the log loss without the calibrator."""
    if isinstance(model, TreeMLPRegressor):
        return f"covers {coverage(model.predict_interval(x), y):.1f}"
    if getattr(model, "calibrator_", None) is None:
        return ""
    rows = torch.tensor(model.schema_.encode(x)).to(model.network_.target_mean)
    return f"raw {metrics.log_loss(y, model.network_.predict(rows).cpu()):.4g}"


def main() -> None:
    """Fit each method on 80% of each table, and score it on the rest."""
    parser = make_parser(__doc__)
    parser.add_argument("--tables", nargs="+", default=TABLES)
    parser.add_argument("--methods", nargs="+", default=METHODS[:2], choices=METHODS)
    parser.add_argument("--missing", type=float, default=0.0, help="the share of cells to remove")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    print_header("table", "method", "MSE or log loss", "AUC", "calibration", "epochs", "fit, s")
    for name in options.tables:
        x, y, task = load_table(options.data, name)
        x = x.mask(np.random.default_rng(0).random(x.shape) < options.missing)
        x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, random_state=1)
        for method in options.methods:
            start = time.perf_counter()
            model = fit(method, x, y, task, options.device)
            seconds = round(time.perf_counter() - start, 1)
            quality = [*score(model, x_test, y_test, task), calibration(model, x_test, y_test)]
            print_row([name, method, *quality, len(getattr(model, "history_", ())) or "", seconds])


if __name__ == "__main__":
    main()
