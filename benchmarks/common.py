"""Loading the benchmark tables, timing, and printing results."""

import argparse
import json
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch


class Table(NamedTuple):
    """Features, with categories as pandas categories; the target; and the task."""

    x: pd.DataFrame
    y: np.ndarray
    task: str


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Start a command line that takes the data folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a folder of tables, with index.json")
    return parser


def load_table(folder: Path, name: str) -> Table:
    """Read a table as ``index.json`` describes it. Prices are modelled by their logarithm."""
    entry = json.loads((folder / "index.json").read_text())[name]
    frame = pd.read_csv(folder / entry["file"]).drop(columns=entry["drop"])
    if entry["target"] == "price":
        frame = frame[frame.price > 0].assign(price=lambda rows: np.log(rows.price))
    y = frame.pop(entry["target"])
    labels = y.to_numpy(float) if entry["task"] == "regression" else pd.factorize(y, sort=True)[0]
    # XGBoost refuses levels that are floats, as whole numbers with holes are.
    codes = frame[entry["categorical"]].select_dtypes("float").columns
    frame = frame.astype(dict.fromkeys(codes, "Int64")).astype(dict.fromkeys(codes, "str"))
    frame = frame.astype(dict.fromkeys(entry["categorical"], "category"))
    return Table(frame, labels, entry["task"])


def median_times(
    calls: Mapping[str, Callable[[], object]], n_rounds: int, n_calls: int = 1
) -> dict[str, float]:
    """Give seconds per call, after a warm-up. Calls take turns, so drift touches all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(n_rounds + 1):
        for name, call in calls.items():
            time.sleep(0.05)  # lets the last library's threads stop spinning
            start = time.perf_counter()
            for _ in range(n_calls):
                call()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / n_calls)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def print_header(*names: str) -> None:
    """Print the setting, then start a Markdown table."""
    print(f"\n{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print_row(names)
    print_row(["---"] * len(names))


def print_row(cells: Sequence[object]) -> None:
    """Print one row of it."""
    print(
        "|",
        " | ".join(f"{c:.4g}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )
