"""One training step at batch 256, and prediction: ForestMLP, the paper's network and TabM."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.common import load_table, make_parser, median_times, print_header, print_row
from benchmarks.tabm_peer import make_tabm
from torchhdr import ForestMLP
from torchhdr.core.fitted import evaluating

BATCH_SIZE = 256


def make_step(
    network: nn.Module, x: Tensor, y: Tensor, groups: object = None, *, average: bool = True
) -> Callable[[], None]:
    """Make a step: a batch, forward, backward, fused AdamW, and the moving average."""
    optimizer = torch.optim.AdamW(groups or network.parameters(), 1e-4, fused=True)
    weights = [p.detach() for p in network.parameters()]
    averages = [weight.clone() for weight in weights]

    def step() -> None:
        rows = torch.randint(len(x), (BATCH_SIZE,), device=x.device)
        optimizer.zero_grad()
        (network(x[rows]).flatten(1) - y[rows, None]).square().mean().backward()
        optimizer.step()
        if average:
            torch._foreach_lerp_(averages, weights, 0.01)

    return step


def predict(network: nn.Module, x: Tensor) -> None:
    """Predict without dropout or gradients."""
    with evaluating(network):
        network(x)


def main() -> None:
    """Time them in turns, on housing."""
    parser = make_parser(__doc__)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    frame, target, _ = load_table(options.data, "housing")
    x, y = torch.tensor(frame.to_numpy()).float(), torch.tensor(target).float()
    x = (x - x.mean(0)) / x.std(0)

    ours = ForestMLP.from_data(x, y, task="regression")
    unfused = copy.deepcopy(ours)
    unfused.trees.fused = False
    hidden = [layer for n in (x.shape[1], 2048, 2048) for layer in (nn.Linear(n, 2048), nn.Tanh())]
    networks = {
        "ForestMLP": ours,
        "ForestMLP, kernel off": unfused,
        "dense": nn.Sequential(*hidden, nn.Linear(2048, 1)),
        "TabM": make_tabm(x, 1, []),
    }
    x, y, steps = x.to(options.device), y.to(options.device), {}
    for name, network in networks.items():
        network.to(options.device)
        groups = network.parameter_groups() if isinstance(network, ForestMLP) else None
        steps[name] = make_step(network, x, y, groups, average=name != "dense")
    step = median_times(steps, n_rounds=9, n_calls=10)
    calls = {name: partial(predict, network, x[:BATCH_SIZE]) for name, network in networks.items()}
    forward = median_times(calls, n_rounds=9, n_calls=10)

    print_header("network", "step, ms", "over ForestMLP's", "predict 256 rows, ms")
    for name in networks:
        ratio = round(step[name] / step["ForestMLP"], 2)
        print_row([name, round(1000 * step[name], 1), ratio, round(1000 * forward[name], 1)])


if __name__ == "__main__":
    main()
