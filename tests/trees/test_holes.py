import pytest
import torch

from torchhdr import ForestMLP


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_only_holes_that_say_nothing_are_multiplied_and_only_in_training(task):
    x = torch.randn(5000, 3)
    y = x[:, 1].clone() if task == "regression" else (x[:, 1] > 0).long()
    x[torch.rand(5000) < 0.2, 0] = torch.nan
    x[x[:, 1] > 1, 1] = torch.nan
    holes = ForestMLP.from_data(x, y, task=task, n_members=1, n_trees=2).holes
    rows = torch.ones(20_000, 3)
    assert holes(rows).isnan().float().mean(0).tolist() == pytest.approx([0.12, 0, 0], abs=0.01)
    assert torch.equal(holes.eval()(rows), rows)
