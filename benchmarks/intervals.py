"""The share of test rows inside 90% prediction intervals, and the intervals' mean width."""

import numpy as np
from sklearn.model_selection import KFold

from benchmarks.common import load_table, make_parser, print_header, print_row
from torchhdr import SMPRegressor

TABLES = ["housing", "diamonds", "airbnb", "wine_red", "wine_white", "concrete", "airfoil", "yacht"]
METHODS = ("empirical", "classical", "smp")


def coverage(ends: np.ndarray, y: np.ndarray) -> float:
    """Give the percentage of targets between their ends."""
    return 100 * float(np.mean((ends[:, 0] <= y) & (y <= ends[:, 1])))


def main() -> None:
    """Score SMPRegressor on every row, by five folds."""
    folder = make_parser(__doc__).parse_args().data
    print_header("table", *(f"{method}: coverage, width" for method in METHODS))
    for name in TABLES:
        x, y, _ = load_table(folder, name)
        ends = np.empty((len(METHODS), len(y), 2))
        for train, test in KFold(5, shuffle=True, random_state=1).split(x):
            model = SMPRegressor().fit(x.iloc[train], y[train])
            ends[:, test] = [model.predict_interval(x.iloc[test], method=m) for m in METHODS]
        print_row([name, *(f"{coverage(e, y):.1f}, {np.diff(e).mean():.3g}" for e in ends)])


if __name__ == "__main__":
    main()
