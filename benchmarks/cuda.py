"""On a GPU: default fits beside TabM's, and the other features as a table grows."""

import time
import warnings
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from lightning.pytorch import Trainer
from sklearn.model_selection import train_test_split

from benchmarks.accuracy import fit
from benchmarks.common import load_table, make_parser, median_times, print_header, print_row
from benchmarks.jobs import JOBS, make_table
from torchhdr.core.logs import quietly
from torchhdr.lightning import TableDataModule, TreeMLP

SIZES = [(1000, 10), (100_000, 10), (1000, 100)]
FEATURES = [
    *("TreeNetwork: module", "TreeMLP's prediction: module", "sinkhorn_divergence: function"),
    *("sinkhorn_impute: function", "SinkhornLayer: module", "LowRankLayer: module"),
    *("PPCALayer: module", "SMPCalibrator: module", "SMPHead: module", "GaussianSMPHead: module"),
]


def fit_module(table: pd.DataFrame) -> None:
    """Fit as a Lightning script does, with nothing shown or written."""
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    with quietly("lightning.pytorch", "lightning.fabric"):
        torch.manual_seed(0)
        trainer = Trainer(accelerator="cuda", max_epochs=100, **dict.fromkeys(quiet, False))
        trainer.fit(TreeMLP(), TableDataModule(table, "y", test_fraction=0))


def time_fits(folder: Path, tables: list[str]) -> None:
    """Fit in turns on the training rows of ``benchmarks.accuracy``; give medians of three."""
    print_header("table", "estimator, s", "module, s", "TabM, s")
    for name in tables:
        x, y, task = load_table(folder, name)
        x, _, y, _ = train_test_split(x, y, test_size=0.2, random_state=1)
        calls = {m: partial(fit, m, x, y, task, "cuda") for m in ("ensemble", "tabm")}
        calls["module"] = partial(fit_module, x.assign(y=y))
        times = median_times(calls, n_rounds=3)
        print_row([name, *(times[m] for m in ("ensemble", "module", "tabm"))])


def time_job(name: str, size: tuple[int, int]) -> float:
    """Run a job of ``benchmarks.interfaces`` once, with its table on the GPU."""
    call = JOBS[name](*(tensor.cuda() for tensor in make_table(size)))
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def time_features() -> None:
    """Time each at each size, after a first call at the smallest."""
    print_header("seconds", "first call", *(f"{n:,} x {d}" for n, d in SIZES))
    for name in FEATURES:
        print_row([name, *(f"{time_job(name, size):.2g}" for size in (SIZES[0], *SIZES))])


def main() -> None:
    """Run one of the two."""
    parser = make_parser(__doc__)
    parser.add_argument("part", choices=["fits", "features"])
    parser.add_argument("--tables", nargs="+", default=["housing", "adult"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(torch.cuda.get_device_name())
    if options.part == "fits":
        time_fits(options.data, options.tables)
    else:
        time_features()


if __name__ == "__main__":
    main()
