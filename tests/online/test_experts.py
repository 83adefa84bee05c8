import math
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from torch import nn
from torch.testing import assert_close

from torchhdr.online.experts import AdaHedge, DecreasingHedge
from torchhdr.online.experts_growing import (
    FreshMarkovHedge,
    GrowingHedge,
    GrowingMarkovHedge,
    GrowingSleepingMarkovHedge,
)
from torchhdr.online.experts_mixture import ExpertMixture

GROWING = [GrowingHedge, FreshMarkovHedge, GrowingMarkovHedge, GrowingSleepingMarkovHedge]
RULES = [DecreasingHedge, AdaHedge, *GROWING]
GENERATOR = np.random.default_rng(0)
SEQUENCES = {
    "random": GENERATOR.random((900, 100)),
    "one best": (GENERATOR.random((2000, 5)) < [0.3, 0.5, 0.5, 0.5, 0.6]).astype(float),
    "leaders alternate": np.array([[0.5, 0.0], *[[0, 1], [1, 0]] * 500]),
}


def regret(played, losses):
    return (played * losses).sum() - losses.sum(0).min()


@pytest.mark.parametrize("name", SEQUENCES)
def test_decreasing_hedge_matches_a_loop_and_keeps_its_bound(name, device):
    losses = SEQUENCES[name]
    n_rounds, log_count = len(losses), math.log(losses.shape[1])
    rule = DecreasingHedge(losses.shape[1]).to(device)
    played = rule.update(torch.tensor(losses, device=device)).cpu().numpy()
    rates = 2 * np.sqrt(log_count / np.arange(1, n_rounds + 1))
    assert_allclose(played, [softmax(-rate * losses[:t].sum(0)) for t, rate in enumerate(rates)])
    assert regret(played, losses) <= math.sqrt(n_rounds * log_count)


def test_decreasing_hedge_has_constant_regret_with_one_best_expert():
    gaps = np.array([0, 0.2, 0.2, 0.2, 0.3])
    losses = np.random.default_rng(1).random((100_000, 5)) < 0.3 + gaps
    excess = DecreasingHedge(5).update(losses).numpy() @ gaps
    assert excess.sum() <= (4 * math.log(5) + 25) / 0.2
    assert excess[10_000:].sum() < 1e-6


@pytest.mark.parametrize("name", SEQUENCES)
def test_ada_hedge_matches_a_loop_keeps_its_bounds_and_ignores_units(name, device):
    losses = SEQUENCES[name][:400]
    count, gap, expected = losses.shape[1], 0.0, []

    def mix(total):
        if gap == 0:
            return (total == total.min()) / (total == total.min()).sum(), total.min()
        rate = math.log(count) / gap
        return softmax(-rate * total), -logsumexp(-rate * total, b=1 / count) / rate

    for t, loss in enumerate(losses):
        (weights, before), (_, after) = mix(losses[:t].sum(0)), mix(losses[: t + 1].sum(0))
        expected.append(weights)
        gap += max(0, weights @ loss - (after - before))
    rule = AdaHedge(count).to(device)
    played = rule.update(losses).cpu().numpy()
    assert_allclose(played, expected, atol=1e-9)
    assert float(rule.gap) == pytest.approx(gap)
    ranges = np.ptp(losses, axis=1)
    bound = math.sqrt(ranges @ ranges * math.log(count)) + ranges.max() * (
        4 * math.log(count) / 3 + 2
    )
    assert regret(played, losses) <= min(2 * gap, bound)
    assert_allclose(AdaHedge(count).update(1e6 * losses - 7), played, atol=1e-9)


ARRIVALS = [2, 0, 1, 0, 1, 0]
PRESENT = np.cumsum(ARRIVALS)
PRIOR = np.array([1 / 2, 1 / 2, 1 / 3, 1 / 5])
LOSSES = GENERATOR.exponential(size=(6, 4))


def play(rule, losses, arrivals):
    played = np.zeros_like(losses)
    for t, count in enumerate(arrivals):
        if count:
            rule.add_experts(count)
        played[t, : rule.n_experts] = rule.update(losses[t, : rule.n_experts]).cpu()
    return played


@pytest.mark.parametrize("cls", [FreshMarkovHedge, GrowingHedge, GrowingMarkovHedge])
def test_weights_are_the_posterior_over_all_sequences_of_experts(cls, device):
    def transition(t, old, new):
        """From round t - 1 to round t, counting from 0."""
        total, share = PRIOR[: PRESENT[t]].sum(), (cls is GrowingMarkovHedge) / (t + 1)
        if new >= PRESENT[t - 1]:
            return PRIOR[new] / total
        stay = (1 - share) * PRIOR[: PRESENT[t - 1]].sum() * (old == new)
        return (stay + share * PRIOR[new]) / total

    expected = np.zeros((6, 4))
    for last in range(6):
        for experts in product(*map(range, PRESENT[: last + 1])):
            steps = [transition(t, *pair) for t, pair in enumerate(pairwise(experts), 1)]
            likelihood = math.exp(-sum(LOSSES[t, expert] for t, expert in enumerate(experts[:-1])))
            expected[last, experts[-1]] += PRIOR[experts[0]] * math.prod(steps) * likelihood
    played = play(cls().to(device), LOSSES, ARRIVALS)
    assert_allclose(played, expected / expected.sum(1, keepdims=True), atol=1e-14)


def test_sleeping_weights_are_the_posterior_over_all_sequences_of_naps():
    played = play(GrowingSleepingMarkovHedge(), LOSSES, ARRIVALS)
    mix_loss = -np.log((played * np.exp(-LOSSES)).sum(1))
    expected = np.zeros((6, 4))
    for expert, last in product(range(4), range(6)):
        first = int(np.argmax(expert < PRESENT))
        for naps in product([False, True], repeat=last - first) if last >= first else ():
            mass = PRIOR[expert] / 2
            for t, (asleep, following) in enumerate(pairwise([*naps, False]), first):
                mass *= 1 if asleep else math.exp(mix_loss[t] - LOSSES[t, expert])
                mass *= 1 - 1 / (t + 2) if asleep == following else 1 / (t + 2)
            expected[last, expert] += mass
    assert_allclose(played, expected / expected.sum(1, keepdims=True), atol=1e-14)


class Constant(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.register_buffer("value", torch.as_tensor(value, dtype=torch.float64))

    def forward(self, x):
        return self.value.expand(len(x), *self.value.shape)


def test_growing_hedge_credits_newcomers_with_its_own_loss_and_keeps_its_bound():
    y = torch.linspace(0, 10, 400).double() + torch.randn(400).clamp(-1, 1)
    values, mixture = torch.arange(10.0), ExpertMixture(rule=GrowingHedge(), bounds=(-1, 11))
    predictions = []
    for value, part in zip(values, y.split(40), strict=True):
        mixture.add(Constant(value))
        predictions.append(mixture.update(part, part))
    own = (torch.cat(predictions) - y).square() / (2 * 12**2)
    prior = 1 / (1 + 40 * values.double())
    regrets = torch.stack(
        [
            (own - (value - y).square() / (2 * 12**2))[40 * i :].sum()
            for i, value in enumerate(values)
        ]
    )
    assert_close(mixture.rule.weights, (prior.log() + regrets).softmax(0))
    assert (regrets <= (prior.sum() / prior).log()).all()


@pytest.mark.parametrize("cls", RULES)
def test_batches_single_rounds_and_a_reload_agree(cls, device):
    losses = torch.rand(30, 4, device=device)
    whole, first, second = (rule.to(device) for rule in (cls(4), cls(4), cls()))
    expected, played = whole.update(losses), []
    for loss in losses[:10]:
        announced = first.weights
        played.append(first.update(loss))
        assert_close(played[-1], announced)
    second.half().load_state_dict(first.state_dict())
    assert_close(torch.cat([torch.stack(played), second.update(losses[10:])]), expected)
    assert_close(second(losses), losses @ whole.weights.float())
    assert second.update(losses[:0]).shape == (0, 4)


@pytest.mark.parametrize("cls", RULES[1:])
@pytest.mark.parametrize("n_experts", [1, 2])
def test_enormous_losses_leave_proper_weights(cls, n_experts):
    losses = 1e8 * torch.tensor([[0.0, 1.0]] * 50 + [[1.0, 0.0]] * 200)[:, -n_experts:]
    rule = cls(n_experts)
    assert_close(rule.update(losses).sum(1), torch.ones(250).double())
    assert rule.weights[-1] > 0.9


@pytest.mark.parametrize("cls", RULES)
def test_bad_losses_are_refused_and_change_nothing(cls):
    rule = cls(2)
    for losses in ([[0.0, 1.0], [torch.nan, 0]], [0.0, torch.inf], [0.0] * 3, [[[0.0, 1.0]]]):
        with pytest.raises(ValueError, match="losses"):
            rule.update(torch.tensor(losses))
    assert_close(rule.state_dict(), cls(2).state_dict())
    with pytest.raises(RuntimeError, match="Call add_experts"):
        cls().update(torch.ones(2))


def test_failing_own_loss_changes_nothing():
    rule = GrowingHedge(2)
    with pytest.raises(ValueError, match="own_loss gave NaN"):
        rule.update(torch.rand(2), lambda weights: torch.nan * weights)
    assert_close(rule.state_dict(), GrowingHedge(2).state_dict())


def test_mixture_of_classifiers_is_bayesian_model_averaging(device):
    models = [nn.Linear(3, 2), nn.Linear(3, 1), nn.Sequential(nn.Dropout(), nn.Linear(3, 2))]
    mixture = ExpertMixture(models, rule=FreshMarkovHedge()).to(device)
    x, y = torch.randn(25, 3, device=device), torch.randint(2, (25,), device=device)
    own = nn.functional.nll_loss(mixture.update(x, y), y, reduction="sum")
    assert models[2].training
    logits = [models[0](x), nn.functional.pad(models[1](x), (1, 0)), models[2][1](x)]
    each = torch.stack([nn.functional.cross_entropy(z, y, reduction="sum") for z in logits])
    assert_close(own, math.log(3) - (-each).logsumexp(0))
    assert_close(mixture(x).exp(), torch.stack(logits, -1).softmax(1) @ (-each).softmax(0))


def test_checkpoint_stays_as_it_was_while_the_model_trains():
    model, x, mixture = nn.Linear(1, 1), torch.ones(1, 1), ExpertMixture(bounds=(-5, 5))
    mixture.add_checkpoint(model)
    before = mixture(x)
    nn.init.constant_(model.bias, 3)
    assert torch.equal(mixture(x), before)


def test_expert_that_rules_out_the_truth_is_survived():
    mixture = ExpertMixture([Constant([0, -torch.inf]), Constant([0, 0])])
    assert mixture.update(torch.zeros(3), torch.ones(3))[:, 1].isfinite().all()


def test_misuse_of_a_mixture_is_named():
    x = torch.zeros(2)
    mixture = ExpertMixture([Constant(0.5)], rule=DecreasingHedge(), bounds=(0, 1))
    with pytest.raises(ValueError, match=r"beyond bounds=\(0, 1\)"):
        mixture.update(x, x + 2)
    mixture.update(x, x)
    with pytest.raises(RuntimeError, match="takes no expert after its first round"):
        mixture.add(Constant(0.1))
    assert len(mixture.models) == 1
    with pytest.raises(ValueError, match="needs a bounded loss"):
        ExpertMixture(rule=DecreasingHedge())
    with pytest.raises(ValueError, match="logits for the same classes"):
        ExpertMixture([Constant([0, 0]), Constant([0, 0, 0])])(x)
    with pytest.raises(RuntimeError, match="no model yet"):
        ExpertMixture()(x)


@pytest.mark.parametrize(
    ("rule", "name"),
    [(AdaHedge, "gap"), (GrowingMarkovHedge, "mass"), (GrowingSleepingMarkovHedge, "asleep")],
)
def test_a_damaged_state_is_refused_before_the_compiled_loop(rule, name):
    damaged = rule()
    damaged.load_state_dict(rule(3).state_dict() | {name: torch.ones(0, dtype=torch.float64)})
    with pytest.raises(ValueError, match="does not fit 3 experts"):
        damaged.update(torch.rand(2, 3))


def test_the_weights_follow_the_forecasts_to_their_device():
    x = torch.empty(5, 4, device="meta")
    assert ExpertMixture([nn.Linear(4, 3, device="meta")])(x).shape == (5, 3)
    assert AdaHedge(4)(x).shape == (5,)
