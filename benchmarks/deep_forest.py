"""Test scores of Deep Forest, beside one of scikit-learn's random forests."""

import time

import numpy as np
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.model_selection import train_test_split

from benchmarks.common import load_table, make_parser, print_header, print_row
from torchhdr import DeepForestClassifier, DeepForestRegressor

TABLES = ["housing", "diamonds", "airbnb", "adult", "bank", "blastchar", "covertype"]


def score(model: object, x: object, y: np.ndarray, task: str) -> list[float | str]:
    """Give MSE or the Brier score; then for classes, accuracy and AUC in percent."""
    if task == "regression":
        return [float(metrics.mean_squared_error(y, model.predict(x))), "", ""]
    probabilities = model.predict_proba(x)
    brier = np.square(probabilities - np.eye(probabilities.shape[1])[y]).sum(1).mean()
    auc = 100 * float(metrics.roc_auc_score(y, probabilities[:, 1])) if task == "binary" else ""
    return [float(brier), 100 * float((probabilities.argmax(1) == y).mean()), auc]


def main() -> None:
    """Fit both with their defaults on 80% of each table. The forest gets our encoding."""
    parser = make_parser(__doc__)
    parser.add_argument("--tables", nargs="+", default=TABLES)
    options = parser.parse_args()
    print_header("table", "method", "MSE or Brier", "accuracy", "AUC", "levels", "fit, CPU s")
    for name in options.tables:
        x, y, task = load_table(options.data, name)
        x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, random_state=1)
        start = time.process_time()
        deep = (DeepForestRegressor if task == "regression" else DeepForestClassifier)().fit(x, y)
        seconds = round(time.process_time() - start, 1)
        print_row(
            [name, "Deep Forest", *score(deep, x_test, y_test, task), deep.n_levels_, seconds]
        )

        x, x_test = deep.schema_.encode(x), deep.schema_.encode(x_test)
        start = time.process_time()
        cls = RandomForestRegressor if task == "regression" else RandomForestClassifier
        single = cls(n_jobs=-1, random_state=0).fit(x, y)
        seconds = round(time.process_time() - start, 1)
        print_row([name, "random forest", *score(single, x_test, y_test, task), "", seconds])


if __name__ == "__main__":
    main()
