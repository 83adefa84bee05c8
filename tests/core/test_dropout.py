import pytest
import torch

from torchhdr.core.dropout import dropout


def test_drops_at_the_rate_and_units_are_uncorrelated():
    masks = torch.cat([dropout(torch.ones(16, 64), 0.25) for _ in range(200)], 1)
    assert (masks == 0).float().mean() == pytest.approx(0.25, abs=0.005)
    assert masks.mean() == pytest.approx(1, abs=0.01)
    assert (masks.corrcoef() - torch.eye(16)).abs().max() < 0.05
