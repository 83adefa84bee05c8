"""Peak memory and time of filling 1,000,000 rows of 20 columns, each in a process of its own."""

import multiprocessing
import resource
import time

import numpy as np

import torchhdr
from benchmarks.common import print_header, print_row


def fill(method: str) -> None:
    """Fill a correlated Gaussian table with 30% of its cells missing."""
    generator = np.random.default_rng(0)
    truth = generator.normal(size=(1_000_000, 20)) @ generator.normal(size=(20, 20))
    holes = np.where(generator.random(truth.shape) < 0.3, np.nan, truth)
    start = time.perf_counter()
    if method == "sinkhorn_impute":
        filled = torchhdr.sinkhorn_impute(holes).numpy()
    else:
        filled = torchhdr.SinkhornImputer().fit_transform(holes)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    error = np.sqrt(np.mean(((filled - truth) / truth.std(0))[np.isnan(holes)] ** 2))
    print_row([method, peak // 1024, round(seconds), float(error)])


if __name__ == "__main__":
    print_header("method", "peak MB", "s", "RMSE")
    for name in ("sinkhorn_impute", "SinkhornImputer"):
        process = multiprocessing.get_context("spawn").Process(target=fill, args=[name])
        process.start()
        process.join()
