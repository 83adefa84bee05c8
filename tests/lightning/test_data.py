import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.lightning.common import SMALL, make_trainer
from torchhdr.lightning import TableDataModule, TreeMLP
from torchhdr.lightning import data as data_module
from torchhdr.lightning.batches import Rows, RowStream, load_rows, sample_rows
from torchhdr.tables import parquet


def test_rows_are_shuffled_as_torch_shuffles_them_whatever_the_default_device():
    x = torch.arange(30.0)
    torch.manual_seed(0)
    expected = list(DataLoader(x, 8, shuffle=True))
    torch.manual_seed(0)
    batches = iter(load_rows(Rows(x), 8, shuffle=True))
    with torch.device("meta"):
        torch.testing.assert_close([rows.x for rows in batches], expected)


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


@pytest.fixture
def sorted_file(tmp_path, monkeypatch):
    """3,000 rows in order, with a class that occurs once; chunks and the sample are small."""
    monkeypatch.setattr(parquet, "_CELLS_PER_CHUNK", 900)
    monkeypatch.setattr(data_module, "_SAMPLED_ROWS", 400)
    number = np.arange(3000)
    frame = pd.DataFrame({"number": number, "wood": np.where(number < 2000, "oak", "ash")})
    frame["y"] = np.where(number % 100 == 0, None, np.where(number < 1500, "low", "top"))
    frame.loc[1234, "y"] = "rare"
    frame.to_parquet(tmp_path / "sorted.parquet", row_group_size=500)
    return tmp_path / "sorted.parquet"


def test_stream_serves_each_row_once_mixed_and_never_holds_the_table(sorted_file):
    data = TableDataModule(sorted_file, "y", stream=True, val_fraction=0.1, batch_size=50)
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    parts = [Rows.join(list(loader)) for loader in loaders]
    assert [len(loader) for loader in loaders] == [len(list(loader)) for loader in loaders]
    assert [len(part.x) / 2970 for part in parts] == pytest.approx([0.7, 0.1, 0.2], abs=0.01)
    rows = Rows.join(parts)
    assert rows.row_id.sort().values.tolist() == [i for i in range(3000) if i % 100]
    assert torch.equal(rows.x, torch.stack([rows.row_id, rows.row_id < 2000], 1).float())
    assert data.target.classes == ("low", "rare", "top")
    assert torch.equal(rows.y, 2 * (rows.row_id >= 1500) + (rows.row_id == 1234))
    assert all(batch.x[:, 0].std() > 500 for batch in list(loaders[0])[:-1])
    assert len(data.frame) < 500
    assert torch.isin(sample_rows(loaders[0], 200, seed=0).row_id, parts[0].row_id).all()
    assert Rows.join(list(data.predict_dataloader())).x[:, 0].tolist() == [*range(3000)]


def test_large_files_stream_by_themselves_and_train(sorted_file, monkeypatch):
    monkeypatch.setattr(data_module, "_MAX_HELD_CELLS", 5000)
    data, model = TableDataModule(sorted_file, "y"), TreeMLP(**SMALL)
    trainer = make_trainer(5)
    trainer.fit(model, data)
    assert len(data.frame) < 500
    assert trainer.test(model, data, verbose=False)[0]["test_accuracy"] > 0.95


@pytest.mark.parametrize("n_rows", [24, 25, 29])
@pytest.mark.parametrize("allow_empty", [False, True])
def test_processes_take_equal_steps_over_disjoint_rows(n_rows, allow_empty):
    def chunks():
        return map(Rows, torch.arange(n_rows).split(7))

    streams = [RowStream(chunks, None, n_rows, 4, rank, 3, allow_empty) for rank in range(3)]
    assert len({len(list(stream)) for stream in streams} | {len(streams[0])}) == 1
    served = torch.cat([rows.x for stream in streams for rows in stream]).sort().values
    assert served.tolist() == list(range(24 if n_rows == 25 and not allow_empty else n_rows))


@pytest.mark.parametrize("layout", ["named index", "folder"])
def test_stream_reads_what_is_read_whole(layout, tmp_path):
    frame = pd.DataFrame({"a": np.arange(300) / 2, "site": np.repeat(["x", "y", "z"], 100)})
    frame["y"], path = frame.a.mask(frame.site == "y"), tmp_path / "table.parquet"
    if layout == "folder":
        frame.to_parquet(path, partition_cols=["site"])
    else:
        frame.set_axis(pd.RangeIndex(5, 605, 2, name="id")).to_parquet(path, row_group_size=50)
    whole, streamed = (TableDataModule(path, "y", stream=s) for s in (False, True))
    expected, actual = (Rows.join(list(d.predict_dataloader())).x for d in (whole, streamed))
    assert expected.shape == (300, 2 if layout == "folder" else 3)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert Rows.join(list(streamed.test_dataloader())).row_id.dtype == torch.long
