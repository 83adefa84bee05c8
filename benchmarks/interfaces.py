"""Every feature through every interface, as a table grows: seconds, and peak memory. Linux only."""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.common import print_header, print_row

START = (1000, 10)
AXES = [[(10_000, 10), (100_000, 10), (1_000_000, 10)], [(1000, 100), (1000, 300)]]
# Each job has a process of its own. These are imported once, and are not in its first call.
LIBRARIES = [
    "torch",
    "torch._dynamo",
    "lightning",
    "pandas",
    "sklearn.ensemble",
    "xgboost",
    "numba",
]

Size = tuple[int, int]


def serve(name: str, pipe: Connection) -> None:
    """Run one job at each size that is asked for."""
    from benchmarks.jobs import JOBS, make_table

    warnings.simplefilter("ignore")
    while size := pipe.recv():
        call = JOBS[name](*make_table(size))
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        before, start = _megabytes("VmRSS"), time.perf_counter()
        pipe.send("started")
        call()
        pipe.send((time.perf_counter() - start, _megabytes("VmHWM") - before))


def _megabytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def measure(name: str, limit: float) -> dict[Size | str, tuple[float, int]]:
    """Grow each axis until a run passes the limit, or in proportion to its last step, would."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    pipe, other_end = context.Pipe()
    process = context.Process(target=serve, args=(name, other_end))
    process.start()
    other_end.close()

    def run(size: Size) -> tuple[float, int]:
        pipe.send(size)
        pipe.recv()
        return pipe.recv()

    results: dict[Size | str, tuple[float, int]] = {"first": run(START), START: run(START)}
    for axis in AXES:
        last, growth = results[START][0], 1.0
        for size in axis:
            if last * growth > limit:
                break
            results[size] = run(size)
            # A jump past tenfold, as when a kernel compiles, is not expected to repeat.
            last, growth = results[size][0], min(10.0, max(2.0, results[size][0] / last))
    pipe.send(None)
    process.join()
    return results


def plot(results: dict[str, dict[Size | str, tuple[float, int]]], path: Path) -> None:
    """Draw each job's seconds at each number of rows."""
    from matplotlib import pyplot

    figure, ax = pyplot.subplots(figsize=(9, 1 + 0.25 * len(results)), layout="constrained")
    for size in (START, *AXES[0]):
        seconds = [job.get(size, [float("nan")])[0] for job in results.values()]
        ax.plot(seconds, list(results), "o", label=f"{size[0]:,} rows")
    ax.set(xscale="log", xlabel="Seconds, at 10 columns", ylim=(len(results), -1))
    ax.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=4)
    figure.savefig(path, dpi=80)


def main() -> None:
    """Print a row for each job."""
    from benchmarks.jobs import JOBS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the jobs' names")
    parser.add_argument("--limit", type=float, default=60, help="in seconds, for one run")
    parser.add_argument("--cold", action="store_true", help="compile anew, in the first call")
    parser.add_argument("--plot", type=Path, help="a picture to write")
    options = parser.parse_args()
    sizes, results = [START, *AXES[0], *AXES[1]], {}
    print_header("seconds (MB added)", "first call", *(f"{n:,} x {d}" for n, d in sizes))
    with tempfile.TemporaryDirectory() as cache:
        if options.cold:
            os.environ["NUMBA_CACHE_DIR"] = cache
        for name in filter(re.compile(options.only).search, JOBS):
            results[name] = runs = measure(name, options.limit)
            cells = [f"{runs[s][0]:.2g} ({runs[s][1]})" if s in runs else "stopped" for s in sizes]
            print_row([name, f"{runs['first'][0]:.2g}", *cells])
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
