"""SMP's time per query and its error, beside one warm-started scikit-learn refit per label."""

import argparse
import copy
import time
from functools import partial

import numpy as np
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from benchmarks.common import median_times, print_header, print_row
from torchhdr import SMPHead

# Rows, features, classes, and the number of queries that torchhdr answers at once.
SETTINGS = [(2000, 32, 2, 2000), (10_000, 256, 2, 500), (2000, 32, 10, 200), (100, 50, 2, 2000)]
N_REFITTED = 3


def refit(
    start: LogisticRegression, x: np.ndarray, y: np.ndarray, queries: np.ndarray
) -> np.ndarray:
    """Give SMP's probabilities by its definition."""
    scores = np.empty((len(queries), len(start.classes_)))
    for i, label in np.ndindex(scores.shape):
        model = copy.deepcopy(start).fit(np.r_[x, queries[i : i + 1]], np.r_[y, label])
        penalty = (model.coef_**2).sum() / (2 * len(x) + 2)
        scores[i, label] = model.predict_log_proba(queries[i : i + 1])[0, label] - penalty
    return softmax(scores, 1)


def main() -> None:
    """Time each on Gaussian features, with a penalty of 1."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    print_header(
        "rows x features, classes", "method", "fit, ms", "per query, us", "speed-up", "error"
    )
    for n_rows, n_features, n_classes, n_queries in SETTINGS:
        rows = torch.randn(n_rows + n_queries, n_features, dtype=torch.float64)
        logits = rows @ torch.randn(n_features, n_classes).double() * 1.5 / n_features**0.5
        y = torch.distributions.Categorical(logits=logits[:n_rows]).sample()
        x, queries = rows.to(device).split([n_rows, n_queries])
        data = (x.cpu().numpy(), y.numpy())
        peer = partial(LogisticRegression, fit_intercept=False, warm_start=True, max_iter=1000)
        few = queries[:N_REFITTED].cpu().numpy()
        truth = refit(peer(solver="newton-cholesky", tol=1e-12).fit(*data), *data, few)
        calls, fit_times = {}, {}
        for solver in ("lbfgs", "newton-cholesky"):
            calls[solver] = partial(refit, peer(solver=solver, tol=1e-6).fit(*data), *data, few)
            # On small problems its two thread pools get in each other's way.
            calls[f"{solver}, one thread"] = threadpool_limits.wrap(1)(calls[solver])
        peers = list(calls)
        for name, exact in (("exact", True), ("quadratic", False)):
            options = {"virtual_weight": 1, "fit_intercept": False, "standardize": False}
            start = time.perf_counter()
            head = SMPHead(penalty=1.0, exact=exact, **options).fit(x, y)
            fit_times[name] = round(1000 * (time.perf_counter() - start))
            calls[name] = partial(lambda head, rows: head(rows).exp().cpu().numpy(), head, queries)
        answers = {name: call() for name, call in calls.items()}
        times = {name: t / len(answers[name]) for name, t in median_times(calls, 3).items()}
        best = min(peers, key=times.__getitem__)
        for name in (best, "exact", "quadratic"):
            error = np.abs(answers[name][:N_REFITTED] - truth).max()
            figures = [1e6 * times[name], round(times[best] / times[name]), f"{error:.0e}"]
            setting = f"{n_rows} x {n_features}, {n_classes}"
            print_row([setting, name, fit_times.get(name, ""), *figures])


if __name__ == "__main__":
    main()
