"""Combine a stream's models as they are added: a learner, its checkpoints, and a fresh start.

The stream has two seasons with different rules. When one returns, the learner has forgotten
it, but a checkpoint has not.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, nll_loss

from torchhdr.online.experts_growing import GrowingMarkovHedge
from torchhdr.online.experts_mixture import ExpertMixture

N_BATCHES, SEASON, BATCH_SIZE = 360, 60, 32

torch.manual_seed(0)
seasons = torch.randn(2, 8, 3)
mixture = ExpertMixture(rule=GrowingMarkovHedge())
learners: list[tuple[nn.Module, torch.optim.Optimizer]] = []
totals = {"first learner": 0.0, "mixture": 0.0}

for step in range(N_BATCHES):
    if step in (0, N_BATCHES // 4):
        learner = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
        learners.append((learner, torch.optim.Adam(learner.parameters(), 0.01)))
        mixture.add(learner)
    elif step % 25 == 0:
        mixture.add_checkpoint(learners[0][0])

    x = torch.randn(BATCH_SIZE, 8)
    y = (x @ seasons[step // SEASON % 2]).argmax(1)
    # Every model is judged on the batch before any of them trains on it.
    totals["mixture"] += nll_loss(mixture.update(x, y), y).item()
    for position, (learner, optimizer) in enumerate(learners):
        loss = cross_entropy(learner(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if position == 0:
            totals["first learner"] += loss.item()

for name, total in totals.items():
    print(f"{name}: log loss {total / N_BATCHES:.3f}")
print(f"{len(mixture.models)} experts, with weights", mixture.rule.weights.numpy().round(2))
