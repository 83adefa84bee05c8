"""Time the stream learners against scikit-learn and river, or follow memory over a long stream."""

import argparse
import resource
from functools import partial

import numpy as np
import pandas as pd
from river import linear_model, optim
from sklearn.linear_model import LinearRegression, LogisticRegression, SGDRegressor

from benchmarks.common import median_times, print_header, print_row
from benchmarks.stream_risk import draw_rows
from torchhdr import DebiasedSGDRegressor, StochasticNewtonClassifier, StochasticNewtonRegressor


def river_pass(rows: list[dict[int, float]], y: list[float]) -> None:
    """Learn from rows that are dictionaries already."""
    model = linear_model.LinearRegression(optim.SGD(1e-3))
    for row, value in zip(rows, y, strict=False):
        model.learn_one(row, value)


def compare(n_rows: int, n_features: int, *, frame: bool = False, block: int = 1) -> None:
    """Time a whole fit. The peers get the rows with their holes filled already."""
    x, y = draw_rows(np.random.default_rng(0), n_rows, np.ones(n_features), block, 0.5)
    filled = np.nan_to_num(x)
    rows = [dict(enumerate(row)) for row in filled[:5000].tolist()]
    if frame:
        x, filled = pd.DataFrame(x), pd.DataFrame(filled)
    peer = partial(SGDRegressor, average=True, max_iter=1, tol=None)
    calls = {
        "ours": partial(DebiasedSGDRegressor().fit, x, y),
        "no moments": partial(DebiasedSGDRegressor(moments=False).fit, x, y),
        "peer": partial(peer().fit, filled, y),
        "unshuffled": partial(peer(shuffle=False).fit, filled, y),
        "river": partial(river_pass, rows, y[:5000].tolist()),
    }
    times = median_times(calls, 5)
    times["river"] *= n_rows / len(rows)
    name = f"{n_rows:,} x {n_features}" + ", frame" * frame + ", blocks" * (block > 1)
    print_row([name, *(1000 * seconds for seconds in times.values())])


def other_jobs() -> None:
    """Time small updates, and Newton against the batch solvers."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(500_000, 20))
    y = x @ generator.normal(size=20) / 3 + generator.normal(size=len(x))
    ours, peer = DebiasedSGDRegressor().fit(x, y), SGDRegressor(average=True).partial_fit(x, y)
    jobs = {
        f"partial_fit, {n:,} x 20; SGDRegressor": (ours.partial_fit, peer.partial_fit, x[:n], y[:n])
        for n in (1, 10_000)
    } | {
        "Newton, 500,000 x 20; LinearRegression": (
            *(StochasticNewtonRegressor().fit, LinearRegression().fit, x, y),
        ),
        "Newton, 500,000 x 20; LogisticRegression": (
            *(StochasticNewtonClassifier().fit, LogisticRegression().fit, x, y > 0),
        ),
    }
    print_header("job; peer", "ours, ms", "peer, ms")
    for name, (first, second, *rows) in jobs.items():
        times = median_times({"ours": partial(first, *rows), "peer": partial(second, *rows)}, 3)
        print_row([name, *(1000 * seconds for seconds in times.values())])


def memory() -> None:
    """Pass 100 million fresh rows of 10 columns, 100,000 at a time."""
    generator, model, truth = np.random.default_rng(0), DebiasedSGDRegressor(), np.ones(10)
    print_header("rows", "peak MB", "largest error of a coefficient")
    for count in range(1, 1001):
        x = generator.random((100_000, 10))
        y = x @ truth + generator.random(len(x))
        model.partial_fit(np.where(generator.random(x.shape) < 0.3, np.nan, x), y)
        if count in (10, 100, 1000):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            print_row([f"{model.n_samples_seen_:,}", peak, abs(model.coef_ - truth).max()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true")
    if parser.parse_args().memory:
        memory()
    else:
        print_header("fit, ms", "ours", "moments=False", "SGDRegressor", "shuffle=False", "river")
        for size in (1_000, 10), (100_000, 10), (1_000_000, 10), (200_000, 100):
            compare(*size)
        compare(1_000_000, 10, frame=True)
        compare(1_000_000, 10, block=5)
        other_jobs()
