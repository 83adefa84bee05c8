"""R2 of an MLP behind the Sinkhorn layer, beside mean filling; both append the mask."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.common import load_table, print_header, print_row
from benchmarks.masked import load_masked, make_masked_parser
from torchhdr import SinkhornLayer

METHODS = ("mean", "frozen", "joint")
N_STEPS, N_SEEDS = 600, 3


def train_and_score(x: Tensor, y: Tensor, layer: SinkhornLayer | None, *, joint: bool) -> float:
    """Train on 60% of the rows, choose the step on 10%, and give R2 on the last 30%."""
    d, train = x.shape[1], int(0.6 * len(x))
    val, test = slice(train, int(0.7 * len(x))), slice(int(0.7 * len(x)), None)
    mlp = nn.Sequential(
        nn.Linear(2 * d, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)
    )
    groups = [{"params": mlp.parameters()}]
    if layer is None:
        x = torch.cat([x.nan_to_num(0.0), x.isnan().float()], 1)
    elif joint:
        mlp, groups = nn.Sequential(layer, mlp), groups + layer.parameter_groups(0.008)
    else:
        x = layer(x).detach()
    optimizer, best = torch.optim.AdamW(groups, 2e-3), (np.inf, np.nan)
    for step in range(N_STEPS):
        rows = torch.randint(train, (64,))
        loss = (mlp(x[rows])[:, 0] - y[rows]).square().mean()
        optimizer.zero_grad()
        (loss + layer.loss(x[rows]) if joint else loss).backward()
        optimizer.step()
        if step % 20 == 19:
            with torch.no_grad():
                errors = [(mlp(x[part])[:, 0] - y[part]).square().mean() for part in (val, test)]
            best = min(best, (float(errors[0]), float(1 - errors[1] / y[test].var())))
    return best[1]


def main() -> None:
    """Average over masks and splits, with 30% of cells missing completely at random."""
    tables = ["wine_red", "wine_white", "concrete", "yacht", "airfoil"]
    options = make_masked_parser(__doc__, tables).parse_args()
    print_header("table", "mean filling", "layer, frozen", "layer, trained jointly")
    scores = np.empty((len(options.tables), N_SEEDS, len(METHODS)))
    for name, by_seed in zip(options.tables, scores, strict=True):
        for seed, by_method in enumerate(by_seed):
            holes, y = (
                load_masked(options.data, name, "mcar", seed)[1],
                load_table(options.data, name).y,
            )
            order = np.random.default_rng(seed).permutation(len(y))
            columns, n_train = np.c_[holes, y][order], int(0.6 * len(y))
            columns = (columns - np.nanmean(columns[:n_train], 0)) / np.nanstd(columns[:n_train], 0)
            x, y = torch.tensor(columns[:, :-1]).float(), torch.tensor(columns[:, -1]).float()
            fitted = SinkhornLayer(x.shape[1], append_mask=True).fit(x[:n_train])
            for index, method in enumerate(METHODS):
                torch.manual_seed(seed)
                layer = None if method == "mean" else copy.deepcopy(fitted)
                by_method[index] = train_and_score(x, y, layer, joint=method == "joint")
        print_row([name, *by_seed.mean(0).round(3).tolist()])
    print_row(["mean", *scores.mean((0, 1)).round(3).tolist()])


if __name__ == "__main__":
    main()
