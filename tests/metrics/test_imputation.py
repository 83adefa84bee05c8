from itertools import permutations

import pytest
import torch

from torchhdr.metrics import ImputationMAE, ImputationRMSE, ImputationWasserstein


def test_metrics_match_their_definitions_across_batches():
    truth, mask = torch.randn(7, 3), torch.rand(7, 3) < 0.6
    mask[0] = False
    filled = torch.where(mask, torch.randn(7, 3), truth)
    errors, a, b = (filled - truth)[mask], filled[mask.any(1)], truth[mask.any(1)]
    best = min((a[list(p)] - b).square().sum(1).mean() / 2 for p in permutations(range(len(a))))
    for metric, expected in [
        (ImputationMAE(), errors.abs().mean()),
        (ImputationRMSE(), errors.square().mean().sqrt()),
        (ImputationWasserstein(), best),
    ]:
        for rows in (slice(1), slice(1, 3), slice(3, None)):
            metric.update(filled[rows], truth[rows], mask[rows])
        assert metric.compute().item() == pytest.approx(expected.item(), 1e-5)
        with pytest.raises(ValueError, match="one shape"):
            metric.update(filled, truth, mask[0])
