"""Tables with cells removed, and the scores of their imputations."""

import argparse
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import load_table, make_parser
from torchhdr.impute import masks
from torchhdr.metrics import ImputationMAE, ImputationRMSE, ImputationWasserstein

TABLES = [
    *("wine_red", "wine_white", "concrete", "ionosphere", "parkinsons", "yacht"),
    *("airfoil", "sonar", "seeds", "glass", "letter"),
]
RATE = 0.3


def make_masked_parser(
    description: str | None, tables: list[str] = TABLES
) -> argparse.ArgumentParser:
    """Start a command line that takes the data folder and the tables."""
    parser = make_parser(description)
    parser.add_argument("--tables", nargs="+", default=tables)
    return parser


def load_masked(
    folder: Path, name: str, mechanism: str, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Give a table's features in their own units, and a copy with holes."""
    truth = torch.tensor(load_table(folder, name).x.to_numpy(float))
    holes = truth.masked_fill(getattr(masks, mechanism)(truth, RATE, seed=seed), torch.nan)
    return truth.numpy(), holes.numpy()


def score(
    filled: np.ndarray, truth: np.ndarray, holes: np.ndarray, scale: np.ndarray
) -> list[float]:
    """Give MAE, RMSE and W2, with each column divided by ``scale``."""
    scale = np.where(scale > 0, scale, 1)
    arguments = [torch.tensor(a) for a in (filled / scale, truth / scale, np.isnan(holes))]
    return [float(m()(*arguments)) for m in (ImputationMAE, ImputationRMSE, ImputationWasserstein)]


def geometric_means(rows: list[list[float]]) -> list[float]:
    """Average each column of results over the tables."""
    return np.exp(np.log(rows).mean(0)).tolist()
