"""Rounds a second of each expert rule on a batch, beside decreasing Hedge as a NumPy loop."""

import math
from functools import partial

import numpy as np
import torch

from benchmarks.common import median_times, print_header, print_row
from torchhdr.online.experts import AdaHedge, DecreasingHedge
from torchhdr.online.experts_growing import (
    GrowingHedge,
    GrowingMarkovHedge,
    GrowingSleepingMarkovHedge,
)

RULES = (DecreasingHedge, AdaHedge, GrowingHedge, GrowingMarkovHedge, GrowingSleepingMarkovHedge)


def numpy_loop(losses: np.ndarray) -> np.ndarray:
    """Give the weights of decreasing Hedge, one round at a time."""
    played, total = np.empty_like(losses), np.zeros(losses.shape[1])
    log_count = math.log(len(total))
    for turn, loss in enumerate(losses):
        weights = np.exp(2 * math.sqrt(log_count / (turn + 1)) * (total.min() - total))
        np.divide(weights, weights.sum(), out=played[turn])
        total += loss
    return played


def play(rule: type, losses: torch.Tensor) -> torch.Tensor:
    """Give the weights of a new rule over all these rounds."""
    return rule(losses.shape[1]).update(losses)


def main() -> None:
    """Time every rule on uniform losses, in float64."""
    print_header("experts", "rounds", "NumPy loop", *(rule.__name__ for rule in RULES))
    for n_experts, n_rounds in ((10, 20_000), (100, 20_000), (1000, 4_000)):
        losses = np.random.default_rng(0).random((n_rounds, n_experts))
        calls = {rule.__name__: partial(play, rule, torch.from_numpy(losses)) for rule in RULES}
        np.testing.assert_allclose(calls["DecreasingHedge"](), numpy_loop(losses))
        seconds = median_times({"loop": partial(numpy_loop, losses), **calls}, n_rounds=5)
        print_row([n_experts, n_rounds, *(f"{n_rounds / s:,.0f}" for s in seconds.values())])


if __name__ == "__main__":
    main()
