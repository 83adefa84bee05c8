"""Prediction with expert advice: weights over a fixed set of experts, from their losses."""

import math

import torch
from torch import Tensor

from torchhdr.core.checks import as_floats, check_counts, check_finite, check_fitted
from torchhdr.core.chunks import split_rows
from torchhdr.core.fitted import FixedDtypeModule, fitting
from torchhdr.online import experts_cpu

_LOSSES_PER_CHUNK = 2**16  # on a CPU, so that every pass over a chunk finds it in the cache


class ExpertRule(FixedDtypeModule):
    """Weights that follow the experts' losses. The state is float64, and nothing in it trains.

    Shape:
        input: forecasts ``(*, n_experts)``
        output: ``(*)``, their weighted mean
    """

    n_rounds: Tensor  # (), how many have been played

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("n_rounds", torch.zeros((), dtype=torch.long))

    @property
    def n_experts(self) -> int:
        """The number of experts present."""
        raise NotImplementedError

    @property
    def weights(self) -> Tensor:
        """The weights for the next round, ``(n_experts,)``; they sum to 1."""
        raise NotImplementedError

    def add_experts(self, count: int = 1) -> None:
        """Let ``count`` more experts join, after the present ones."""
        raise NotImplementedError

    def _play(self, losses: Tensor) -> Tensor:
        """Take in checked losses ``(n_rounds, n_experts)``, and give the weights played."""
        raise NotImplementedError

    def _check_experts(self, name: str, values: Tensor) -> None:
        check_fitted(self, self.n_experts > 0, "add_experts")
        if values.shape[-1:] != (self.n_experts,):
            raise ValueError(
                f"{name} must end in {self.n_experts} experts; got shape {tuple(values.shape)}."
            )

    def _check_losses(self, losses: Tensor) -> None:
        check_finite(losses=torch.stack(losses.aminmax()))

    def forward(self, forecasts: Tensor) -> Tensor:
        self._check_experts("forecasts", forecasts)
        # A product of matrices would be rounded to 16 bits under autocast.
        forecasts = as_floats(forecasts)
        return (forecasts * self.weights.to(forecasts)).sum(-1)

    def update(self, losses: Tensor) -> Tensor:
        """Play one round, or many.

        Args:
            losses: ``(n_experts,)``, or ``(n_rounds, n_experts)``.

        Returns:
            The weights that each round was played with, before its losses were known; in
            float64, and shaped like ``losses``.
        """
        losses = as_floats(losses).detach().to(self.n_rounds.device)
        self._check_experts("losses", losses)
        if losses.ndim > 2:
            raise ValueError(f"losses must be (n_rounds, n_experts); got {tuple(losses.shape)}.")
        if not losses.numel():
            return losses.double()
        self._check_losses(losses)
        with fitting():
            rounds = losses.reshape(-1, self.n_experts)
            played = self._play(rounds)
            self.n_rounds = self.n_rounds + len(rounds)
        return played.view(losses.shape)


class _FixedExperts(ExpertRule):
    """A rule whose experts all start together."""

    total_loss: Tensor  # (n_experts,)

    def __init__(self, n_experts: int = 0) -> None:
        super().__init__()
        self.register_empty("total_loss", dtype=torch.float64)
        if n_experts:
            self.add_experts(n_experts)

    @property
    def n_experts(self) -> int:
        return len(self.total_loss)

    def add_experts(self, count: int = 1) -> None:
        """Let ``count`` more experts join, before the first round."""
        check_counts(count=count)
        if self.n_rounds > 0:
            raise RuntimeError(
                f"{type(self).__name__} takes no expert after its first round. "
                "GrowingMarkovHedge and the other growing rules do."
            )
        with fitting():
            self.total_loss = self.total_loss.new_zeros(self.n_experts + count)


class DecreasingHedge(_FixedExperts):
    """Exponential weights at the rate ``2 * sqrt(log(n_experts) / round)``, for losses in [0, 1].

    The regret is at most ``sqrt(n_rounds * log(n_experts))``, and stays bounded when losses are
    independent with one best expert (Mourtada and Gaïffas, 2019).

    Args:
        n_experts: How many there are; with 0, add them later or load a state dict.

    Example:
        >>> rule = DecreasingHedge(2)
        >>> rule.update(torch.tensor([[0.0, 1.0], [0.0, 1.0]])).float()
        tensor([[0.5000, 0.5000],
                [0.7645, 0.2355]])
    """

    def _rates(self, rounds: Tensor) -> Tensor:
        return 2 * (math.log(self.n_experts) / rounds.double()).sqrt()

    @property
    def weights(self) -> Tensor:
        return (-self._rates(self.n_rounds + 1) * self.total_loss).softmax(0)

    def _check_losses(self, losses: Tensor) -> None:
        low, high = (float(end) for end in losses.aminmax())
        if not 0 <= low <= high <= 1:
            raise ValueError(
                f"DecreasingHedge needs losses in [0, 1]; these run from {low:g} to {high:g}. "
                "Rescale them, or use AdaHedge, which takes any finite losses."
            )

    def _play(self, losses: Tensor) -> Tensor:
        rates = self._rates(self.n_rounds + 1 + torch.arange(len(losses), device=losses.device))
        played, self.total_loss = exponential_weights(self.total_loss, losses, rates)
        return played


class AdaHedge(_FixedExperts):
    """Exponential weights at a rate learned from the losses, whatever their scale.

    The rate is ``log(n_experts) / gap``, and the regret is at most ``2 * gap`` (de Rooij, van
    Erven, Grünwald and Koolen, 2014).

    Args:
        n_experts: How many there are; with 0, add them later or load a state dict.
    """

    gap: Tensor  # (), the mixability gap so far

    def __init__(self, n_experts: int = 0) -> None:
        super().__init__(n_experts)
        self.register_buffer("gap", torch.zeros((), dtype=torch.float64))

    @property
    def weights(self) -> Tensor:
        behind = self.total_loss - self.total_loss.min()
        # With no gap yet the rate is infinite, and the leaders share all the weight.
        scores = torch.where(behind > 0, -math.log(self.n_experts) * behind / self.gap, 0.0)
        return scores.softmax(0)

    def _play(self, losses: Tensor) -> Tensor:
        played, self.total_loss, self.gap = experts_cpu.run(
            experts_cpu.ada_hedge, losses, self.total_loss, self.gap
        )
        return played


def exponential_weights(total: Tensor, losses: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
    """Give each round's ``softmax(-rate * total loss before it)``, and the total after them all."""
    played = torch.empty(losses.shape, dtype=torch.float64, device=losses.device)
    size = _LOSSES_PER_CHUNK // losses.shape[1] if losses.is_cpu else len(losses)
    chunks = (split_rows(values, size) for values in (losses, rates, played))
    for own_losses, own_rates, own_played in zip(*chunks, strict=True):
        totals = torch.cat([total[None], own_losses]).cumsum_(0)
        total = totals[-1].clone()
        torch.softmax(totals[:-1].mul_(-own_rates[:, None]), 1, out=own_played)
    return played, total
