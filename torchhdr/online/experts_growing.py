"""Rules for a set of experts that grows (Mourtada and Maillard, 2017).

Their regret bounds need ``exp(-loss)`` to be concave in the forecast. Log loss is. So is
squared error on ``[low, high]``, once divided by ``2 * (high - low) ** 2``.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchhdr.core.checks import as_floats, check_counts
from torchhdr.core.fitted import fitting
from torchhdr.online import experts_cpu
from torchhdr.online.experts import ExpertRule, exponential_weights


class _GrowingExperts(ExpertRule):
    """A rule that experts may join at any round."""

    prior: Tensor  # (n_experts,), not normalized

    def __init__(self, n_experts: int, *buffers: str) -> None:
        super().__init__()
        self.register_empty("prior", *buffers, dtype=torch.float64)
        if n_experts:
            self.add_experts(n_experts)

    def _entries(self, prior: Tensor) -> dict[str, Tensor]:
        """Give what newcomers with these priors add to each buffer."""
        raise NotImplementedError

    @property
    def n_experts(self) -> int:
        return len(self.prior)

    def add_experts(self, count: int = 1, *, prior: float | None = None) -> None:
        """Let experts join the next round.

        Args:
            count: How many.
            prior: Each one's weight before normalizing; if None, ``1 / (round * count)``.
        """
        check_counts(count=count)
        prior = 1 / ((int(self.n_rounds) + 1) * count) if prior is None else prior
        if not 1e-100 < prior < 1e100:
            raise ValueError(f"prior must be positive, from 1e-100 to 1e100; got {prior!r}.")
        with fitting():
            priors = self.prior.new_full((count,), prior)
            for name, values in (self._entries(priors) | {"prior": priors}).items():
                setattr(self, name, torch.cat([getattr(self, name), values]))


class FreshMarkovHedge(_GrowingExperts):
    """Competes with every sequence of experts that switches only to newcomers.

    A newcomer enters with its prior's share of the weight. In between, this is Bayes' rule.

    Args:
        n_experts: How many start. More may join at any round.
    """

    penalty: Tensor  # (n_experts,), minus the log of each weight, on the scale of the priors

    def __init__(self, n_experts: int = 0) -> None:
        super().__init__(n_experts, "penalty")

    def _entries(self, prior: Tensor) -> dict[str, Tensor]:
        return {"penalty": -prior.log()}

    @property
    def weights(self) -> Tensor:
        return (-self.penalty).softmax(0)

    def _play(self, losses: Tensor) -> Tensor:
        played, total = exponential_weights(self.penalty, losses, self.prior.new_ones(len(losses)))
        # Take away the mix loss, -log(sum(weights * exp(-losses))), of all these rounds.
        self.penalty = total + ((-total).logsumexp(0) - (-self.penalty).logsumexp(0))
        return played


class GrowingHedge(FreshMarkovHedge):
    """Competes with each expert since its arrival, to within ``log(all priors / its prior)``.

    A newcomer is credited with the loss that the mixture itself has suffered so far.

    Args:
        n_experts: How many start. More may join at any round.

    Example:
        >>> rule = GrowingHedge(1)
        >>> _ = rule.update(torch.ones(3, 1))
        >>> rule.add_experts()
        >>> rule.weights.float()
        tensor([0.8000, 0.2000])
    """

    def update(self, losses: Tensor, own_loss: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Play rounds, as :meth:`ExpertRule.update` does.

        Args:
            losses: ``(n_experts,)``, or ``(n_rounds, n_experts)``.
            own_loss: From the weights played to the mixture's loss in each round. If None, the
                mix loss: that is the same for log loss, and otherwise a bound on it.
        """
        penalty, n_rounds = self.penalty, self.n_rounds
        played = super().update(losses)
        if own_loss is not None and played.numel():
            with fitting():
                n_played = self.n_rounds
                self.penalty, self.n_rounds = penalty, n_rounds  # in case own_loss fails
                suffered = float(as_floats(own_loss(played)).double().sum())
                if not math.isfinite(suffered):
                    raise ValueError("own_loss gave NaN or infinity.")
                totals = as_floats(losses).to(penalty).reshape(-1, self.n_experts).sum(0)
                self.penalty, self.n_rounds = penalty + totals - suffered, n_played
        return played


class GrowingMarkovHedge(_GrowingExperts):
    """Competes with every sequence of experts, paying a logarithm for each switch.

    Args:
        n_experts: How many start. More may join at any round.
    """

    mass: Tensor  # (n_experts,), the weights, scaled to the sum of the priors

    def __init__(self, n_experts: int = 0) -> None:
        super().__init__(n_experts, "mass")

    def _entries(self, prior: Tensor) -> dict[str, Tensor]:
        return {"mass": prior}

    @property
    def weights(self) -> Tensor:
        return self.mass / self.mass.sum()

    def _play(self, losses: Tensor) -> Tensor:
        state = self.mass, self.prior, self.n_rounds
        played, self.mass, *_ = experts_cpu.run(experts_cpu.markov_hedge, losses, *state)
        return played


class GrowingSleepingMarkovHedge(_GrowingExperts):
    """For sequences that return to a few experts, each keeping weight asleep in between.

    Sleeping weight is charged the mix loss.

    Args:
        n_experts: How many start. More may join at any round.
    """

    awake: Tensor  # (n_experts,)
    asleep: Tensor

    def __init__(self, n_experts: int = 0) -> None:
        super().__init__(n_experts, "awake", "asleep")

    def _entries(self, prior: Tensor) -> dict[str, Tensor]:
        return {"awake": prior / 2, "asleep": prior / 2}

    @property
    def weights(self) -> Tensor:
        return self.awake / self.awake.sum()

    def _play(self, losses: Tensor) -> Tensor:
        state = self.awake, self.asleep, self.n_rounds
        played, self.awake, self.asleep, _ = experts_cpu.run(
            experts_cpu.sleeping_hedge, losses, *state
        )
        return played
