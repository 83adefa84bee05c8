import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from torchhdr.lightning import TableDataModule
from torchhdr.lightning.batches import sample_rows


def test_parts_are_disjoint_and_cover_the_rows_with_a_target():
    frame = pd.DataFrame({"x": np.arange(110), "y": np.r_[np.arange(100) / 2, [np.nan] * 10]})
    data = TableDataModule(frame, "y", val_fraction=0.1, batch_size=16)
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    parts = [torch.cat([rows.x[:, 0] for rows in loader]) for loader in loaders]
    assert [len(part) for part in parts] == [70, 10, 20]
    assert torch.cat(parts).sort().values.tolist() == list(range(100))
    assert all(torch.equal(rows.x[:, 0], 2 * rows.y) for rows in loaders[0])
    assert torch.cat([rows.x[:, 0] for rows in data.predict_dataloader()]).tolist() == [*range(110)]


@pytest.mark.parametrize(
    ("values", "task"),
    [
        (["no", "yes"], "binary"),
        ([-1, 1], "binary"),
        ([1, 2, 3, 5], "multiclass"),
        ([3, 4, 5, 8], "regression"),
        ([0, 0.5, 1], "regression"),
    ],
)
def test_task_follows_the_target(values, task):
    assert TableDataModule(pd.DataFrame({"x": 1, "y": values}), "y").target.task == task


def test_sample_spreads_over_a_sorted_loader_and_ends_on_an_endless_one():
    values = torch.arange(10_000.0)
    sample = sample_rows(DataLoader(TensorDataset(values[:, None], values), 100), 500, seed=0)
    assert torch.equal(sample.x[:, 0], sample.y)
    assert len(sample.y.unique()) == 500
    assert (sample.y.histc(5, 0, 10_000) - 100).abs().max() < 30
    assert len(sample_rows(itertools.repeat((values[:, None], values)), 500, seed=0).x) == 500
