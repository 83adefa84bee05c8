"""Test log loss after calibrating an overfitted MLP on a few rows, beside two peers."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from probmetrics.calibrators import get_calibrator
from probmetrics.distributions import CategoricalLogits
from sklearn.calibration import _TemperatureScaling
from sklearn.datasets import load_digits
from torch import Tensor, nn

from benchmarks.common import load_table, make_parser, print_header, print_row
from torchhdr import SMPCalibrator, SMPHead
from torchhdr.core.tasks import log_loss

SIZES = (20, 50, 200, 1000)
N_TEST = 3000


def tasks(folder: Path) -> Iterator[tuple[str, pd.DataFrame, np.ndarray]]:
    """Give four binary tasks and five with more classes."""
    for name in ("adult", "bank", "blastchar", "covertype", "wine_white", "letter"):
        x, y, _ = load_table(folder, name)
        yield name, x, np.unique(y, return_inverse=True)[1]
    yield "letter, 1 against 7", x[y < 8], (y[y < 8] == 7).astype(int)
    yield "letter, 10 classes", x[y < 10], y[y < 10]
    digits = load_digits(as_frame=True)
    yield "digits", digits.data, digits.target.to_numpy()


def overfit(frame: pd.DataFrame, labels: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """Train on up to 2,000 rows; give the other rows' features, logits and labels."""
    order, n_train = torch.randperm(len(labels)), min(2000, len(labels) - 1500)
    x = torch.tensor(pd.get_dummies(frame).to_numpy(np.float32))[order]
    x = ((x - x[:n_train].nanmean(0)) / x[:n_train].nan_to_num().std(0).clamp(min=0.1)).nan_to_num()
    y = torch.tensor(labels)[order]
    body = nn.Sequential(nn.Linear(x.shape[1], 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
    network = nn.Sequential(body, nn.Linear(64, int(y.max()) + 1))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)
    for _ in range(1000):
        rows = torch.randint(n_train, (128,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        return body(x[n_train:]).double(), network(x[n_train:]).double(), y[n_train:]


def calibrate(logits: Tensor, y: Tensor, test: Tensor) -> dict[str, Tensor]:
    """Give each method's probabilities."""
    mix = get_calibrator("ts-mix")
    mix.fit_torch(CategoricalLogits(logits.float()), y)
    # The class behind CalibratedClassifierCV(method="temperature"), which allows absent classes.
    temperature = _TemperatureScaling().fit(logits.numpy(), y.numpy())
    return {
        "uncalibrated": test.softmax(1),
        "SMPCalibrator": SMPCalibrator().fit(logits, y)(test).exp(),
        "scikit-learn": torch.from_numpy(temperature.predict(test.numpy())),
        "ts-mix": mix.predict_proba_torch(CategoricalLogits(test.float())).get_probs().double(),
    }


def main() -> None:
    """Average over draws of the calibration rows, then over tasks."""
    parser = make_parser(__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--head", action="store_true", help="add SMPHead, on two draws")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    warnings.simplefilter("ignore")
    losses = defaultdict(list)
    for name, frame, labels in tasks(options.data):
        features, logits, y = overfit(frame, labels)
        n_test, kind = min(N_TEST, len(y) - SIZES[-1]), "binary" if y.max() == 1 else "multiclass"
        for size, draw in np.ndindex(len(SIZES), options.draws):
            rows = n_test + torch.randperm(len(y) - n_test)[: SIZES[size]]
            results = calibrate(logits[rows], y[rows], logits[:n_test])
            if options.head and draw < 2:
                head = SMPHead(exact=kind == "binary").fit(features[rows], y[rows], logits[rows])
                results = {
                    "SMPHead, two draws": head(features[:n_test], logits[:n_test]).exp(),
                    "SMPCalibrator, the same two": results["SMPCalibrator"],
                } | results
            for method, probability in results.items():
                loss = log_loss(probability.clamp(min=1e-12).log(), y[:n_test, None]).mean()
                losses[kind, name, method, SIZES[size]].append(float(loss))
    table = pd.Series({key: np.mean(values) for key, values in losses.items()}).unstack()
    print_header("tasks", "method", *(f"{size} rows" for size in SIZES))
    for (kind, method), row in table.groupby(level=[0, 2]).mean().iterrows():
        print_row([kind, method, *row.round(3)])
    for method, row in table.groupby(level=2).mean().iterrows():
        print_row(["all", method, *row.round(3)])


if __name__ == "__main__":
    main()
