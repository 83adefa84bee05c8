"""The rules in which each round needs the one before. On a GPU, they would be all launches."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchhdr.core.compiled import kernel


def run(rule: Callable[..., None], losses: Tensor, *state: Tensor) -> list[Tensor]:
    """Give the weights played, then the new state, on the device of ``losses``.

    The state is some vectors with an entry for each expert, and then one number.
    """
    # Compiled code does not look, and a loaded state dict may have brought any shapes.
    shapes = [tuple(part.shape) for part in state]
    if shapes[-1] != () or any(shape != losses.shape[1:] for shape in shapes[:-1]):
        raise ValueError(f"The state does not fit {losses.shape[1]} experts; got shapes {shapes}.")
    copies = [part.to("cpu", copy=True) for part in state]
    played = torch.empty(losses.shape, dtype=torch.float64, device="cpu")
    rounds = losses.to("cpu", torch.float64).contiguous()
    rule(rounds.numpy(), played.numpy(), *(part.view(-1).numpy() for part in copies))
    return [part.to(losses.device) for part in (played, *copies)]


@kernel
def ada_hedge(losses: np.ndarray, played: np.ndarray, total: np.ndarray, gap: np.ndarray) -> None:
    """Play the rounds, updating the total losses and the mixability gap."""
    n_experts = len(total)
    after = np.empty(n_experts)
    for turn in range(len(losses)):
        temperature = gap[0] / np.log(n_experts) if n_experts > 1 else 0.0
        before = _soft_minimum(total, temperature, played[turn])
        own_loss = 0.0
        for expert in range(n_experts):
            own_loss += played[turn, expert] * losses[turn, expert]
            total[expert] += losses[turn, expert]
        gap[0] += max(0.0, own_loss - (_soft_minimum(total, temperature, after) - before))
        total -= total.min()  # only differences count, and small numbers keep them precise


@kernel
def _soft_minimum(total: np.ndarray, temperature: float, weights: np.ndarray) -> float:
    """Give ``-temperature * log(mean(exp(-total / temperature)))``, and fill in the weights."""
    least, mass = total.min(), 0.0
    for expert in range(len(total)):
        behind = total[expert] - least
        weights[expert] = np.exp(-behind / temperature) if behind > 0 else 1.0
        mass += weights[expert]
    weights /= mass
    return float(least - temperature * np.log(mass / len(total)))


@kernel
def markov_hedge(
    losses: np.ndarray, played: np.ndarray, mass: np.ndarray, prior: np.ndarray, past: np.ndarray
) -> None:
    """After each posterior update, hand a share ``1 / (round + 1)`` back to the prior."""
    for turn in range(len(losses)):
        _reweigh(mass, losses[turn], played[turn])
        share = 1 / (past[0] + turn + 2)
        for expert in range(len(mass)):
            mass[expert] += share * (prior[expert] - mass[expert])


@kernel
def sleeping_hedge(
    losses: np.ndarray, played: np.ndarray, awake: np.ndarray, asleep: np.ndarray, past: np.ndarray
) -> None:
    """After each update of the awake masses, exchange a share ``1 / (round + 1)`` with sleep."""
    for turn in range(len(losses)):
        _reweigh(awake, losses[turn], played[turn])
        share = 1 / (past[0] + turn + 2)
        for expert in range(len(awake)):
            moved = share * (asleep[expert] - awake[expert])
            awake[expert] += moved
            asleep[expert] -= moved


@kernel
def _reweigh(mass: np.ndarray, loss: np.ndarray, played: np.ndarray) -> None:
    """Record the weights, and then apply Bayes' rule, keeping the total mass."""
    before, least = mass.sum(), loss.min()
    for expert in range(len(mass)):
        played[expert] = mass[expert] / before
        mass[expert] *= np.exp(least - loss[expert])
    mass *= before / mass.sum()
