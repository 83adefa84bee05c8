"""Aggregated Mondrian forests beside river's: rows a second, and test log loss."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from river import forest
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from benchmarks.common import load_table, make_parser, print_header, print_row
from torchhdr import AMFClassifier

N_TRAINING, N_TEST, N_SINGLE = 16_000, 4_000, 300


def timed(call: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Give a call's result and seconds."""
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def as_numbers(x: pd.DataFrame, x_test: pd.DataFrame, *, one_hot: bool) -> list[pd.DataFrame]:
    """Code the categories, and scale each column to its training range, as river needs."""
    both = pd.concat([x, x_test])
    codes = {name: both[name].cat.codes for name in both.select_dtypes("category")}
    both = pd.get_dummies(both, dtype=float) if one_hot else both.assign(**codes)
    low, high = both[: len(x)].min(), both[: len(x)].max()
    both = ((both - low) / (high - low).replace(0, 1)).fillna(0)
    return [both[: len(x)], both[len(x) :]]


def run_ours(x: Any, x_test: Any, y: np.ndarray, seed: int) -> list[Any]:
    """Give probabilities, then rows a second for learning and predicting."""
    model, learning = timed(AMFClassifier(random_state=seed).partial_fit, x, y)
    probabilities, predicting = timed(model.predict_proba, x_test)
    return [probabilities, len(x) / learning, len(x_test) / predicting]


def run_river(x: pd.DataFrame, x_test: pd.DataFrame, y: np.ndarray, seed: int) -> list[Any]:
    """The same for river, whose rows are made into dictionaries beforehand."""
    rows, test_rows = x.to_dict("records"), x_test.to_dict("records")
    n_classes = y.max() + 1
    # It gets our prior: its own default of 0.5 would cost it dearly with many classes.
    dirichlet = 0.5 if n_classes == 2 else min(0.01, 0.1 / n_classes)
    model = forest.AMFClassifier(dirichlet=dirichlet, seed=seed)
    _, learning = timed(list, map(model.learn_one, rows, y.tolist(), strict=True))
    answers, predicting = timed(list, map(model.predict_proba_one, test_rows))
    probabilities = np.array([[answer[k] for k in range(n_classes)] for answer in answers])
    return [probabilities, len(x) / learning, len(x_test) / predicting]


def single_rows(x: pd.DataFrame, y: np.ndarray) -> dict[str, list[float]]:
    """Give rows a second when each row comes in a call of its own."""
    model = AMFClassifier().partial_fit(x[N_SINGLE:], y[N_SINGLE:])
    encoded, labels = model.schema_.encode(x), np.split(y[:N_SINGLE], N_SINGLE)
    interfaces = {
        "estimator": (model.partial_fit, model.predict_proba, x),
        "forest_": (model.forest_.learn, model.forest_.predict, encoded),
    }
    rates = {}
    for name, (learn, predict, table) in interfaces.items():
        rows = [table[i : i + 1] for i in range(N_SINGLE)]
        calls = map(learn, rows, labels, strict=True), map(predict, rows)
        rates[name] = [N_SINGLE / timed(list, call)[1] for call in calls]
    return rates


def main() -> None:
    """Learn the same stream with 10 trees each, and score the rows that follow it."""
    parser = make_parser(__doc__)
    parser.add_argument(
        "--tables", nargs="+", default=["adult", "bank", "blastchar", "covertype", "letter"]
    )
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print_header("table", "method", "log loss", "learns, rows/s", "predicts, rows/s")
    for name in options.tables:
        x, y, _ = load_table(options.data, name)
        x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, random_state=1)
        x, y, x_test, y_test = x[:N_TRAINING], y[:N_TRAINING], x_test[:N_TEST], y_test[:N_TEST]
        run_ours(x, x_test, y, 0)  # loads the kernels
        numbers = as_numbers(x, x_test, one_hot=False)
        methods = {
            "torchhdr": (run_ours, [part.to_numpy() for part in numbers]),
            "river": (run_river, numbers),
        }
        if (x.dtypes == "category").any():
            methods["torchhdr, on the frame"] = run_ours, [x, x_test]
            methods["river, one-hot"] = run_river, as_numbers(x, x_test, one_hot=True)
        for method, (run, tables) in methods.items():
            runs = [run(*tables, y, seed) for seed in range(options.seeds)]
            loss = np.mean([log_loss(y_test, probabilities) for probabilities, *_ in runs])
            rates = np.median([rates for _, *rates in runs], 0).round().astype(int)
            print_row([name, method, float(loss), *rates])
        for interface, single in single_rows(x, y).items():
            print_row([name, f"one row a call, {interface}", "", *map(round, single)])


if __name__ == "__main__":
    main()
