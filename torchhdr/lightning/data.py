"""A table as Lightning data."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from torchhdr.core.checks import check_choice, check_counts
from torchhdr.core.schema import Schema, as_frame
from torchhdr.core.tasks import MAX_CLASSES, TASKS, Task
from torchhdr.lightning.batches import Rows, RowStream, choose_batch_size, load_rows
from torchhdr.tables.infer import as_keys, infer_schema
from torchhdr.tables.parquet import ParquetTable, is_parquet
from torchhdr.tables.read import ReadOptions, read_source
from torchhdr.tables.target import Target, looks_like_classes, split_target

_MAX_HELD_CELLS = 10**8
_SAMPLED_ROWS, _SAMPLED_CELLS = 250_000, 2 * 10**7
_PARTS = ("test", "val", "train")
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Split(NamedTuple):
    """A table's size, and which share of it is for validation and testing."""

    n_rows: int
    seed: int
    held_out: float

    def avoids_training_rows_of(self, other: Split) -> bool:
        """Tell whether every row held out here was held out there too."""
        return self.seed == other.seed and self.held_out <= other.held_out + 1e-9


class TableDataModule(LightningDataModule):
    """Split a table, and serve it as :class:`Rows` with NaN for missing and codes for text.

    Rows without a target are left out, except in prediction, which covers the whole table.

    Args:
        table: A file for :func:`torchhdr.read_table`, or a data frame.
        target: The column to predict, if there is one.
        task: If None, the model's task, or else a guess from the target's values.
        categorical: Numeric columns that hold categories.
        drop: Columns to leave out.
        val_fraction: The share of rows for validation. :class:`TreeMLP` needs none, as it
            holds out rows by itself.
        test_fraction: The share of rows for testing.
        batch_size: If None, 256, or 64 under 2,000 rows.
        stream: Whether to read a Parquet file a chunk at a time, instead of holding it. If
            None, files of over 100 million cells are streamed. Levels, trees and banks then
            come from a sample of the whole file.
        seed: For the split.
        read_options: Passed to :func:`torchhdr.read_table`.
    """

    def __init__(
        self,
        table: Any,
        target: str | None = None,
        *,
        task: Task | None = None,
        categorical: Sequence[str] = (),
        drop: Sequence[str] = (),
        val_fraction: float = 0.0,
        test_fraction: float = 0.2,
        batch_size: int | None = None,
        stream: bool | None = None,
        seed: int = 0,
        read_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_counts(batch_size=batch_size)
        if task is not None:
            check_choice("task", task, TASKS)
        if min(val_fraction, test_fraction) < 0 or val_fraction + test_fraction > 1:
            raise ValueError(
                "val_fraction and test_fraction must be at least 0, and at most 1 together; "
                f"got {val_fraction} and {test_fraction}."
            )
        self.table, self.target_name, self.task = table, target, task
        self.categorical, self.drop = as_keys(categorical), as_keys(drop)
        self.val_fraction, self.test_fraction = val_fraction, test_fraction
        self.batch_size, self.seed, self.read_options = batch_size, seed, read_options or {}
        if stream and not is_parquet(table):
            raise ValueError("Only a Parquet file can be streamed.")
        self.stream = stream
        self._sizes: dict[str, int] = {}
        self._frame: pd.DataFrame | None = None
        self._schema: Schema | None = None
        self._target: Target | None = None

    def adopt(self, schema: Schema, target: Target | None) -> None:
        """Encode the table as a fitted model expects, instead of inferring how."""
        if schema != self._schema:
            self._schema, self._frame = schema, None
        self._target = target or self._target

    @cached_property
    def _streamed(self) -> ParquetTable | None:
        if self.stream is False or not is_parquet(self.table):
            return None
        file = ParquetTable(self.table, ReadOptions(**self.read_options).markers)
        return file if self.stream or file.n_rows * file.n_columns > _MAX_HELD_CELLS else None

    @property
    def frame(self) -> pd.DataFrame:
        """The table, read on first use; of a streamed one, a sample."""
        if self._frame is None:
            if (file := self._streamed) is not None:
                n_rows = min(_SAMPLED_ROWS, _SAMPLED_CELLS // file.n_columns)
                frame = file.sample(n_rows, np.random.default_rng(self.seed))
            elif isinstance(self.table, str | os.PathLike):
                # Empty rows stay, so that predictions line up with the file.
                options = ReadOptions(schema=self._schema, **self.read_options)
                frame = read_source(self.table, options, keep_empty=True).frame
            else:
                frame = as_frame(self.table).reset_index(drop=True)
            absent = [name for name in self.drop if name not in frame.columns]
            if absent and self._schema is None:
                raise ValueError(f"drop lists {absent}, which the table lacks.")
            self._frame = frame.drop(columns=self.drop, errors="ignore")
        return self._frame

    @property
    def features(self) -> pd.DataFrame:
        """The table without its target."""
        return self.frame.drop(columns=[self.target_name], errors="ignore")

    @property
    def schema(self) -> Schema:
        """The kinds and levels of the features, inferred from the training rows."""
        if self._schema is None:
            rows = self._select(self.frame, "train").drop(
                columns=[self.target_name], errors="ignore"
            )
            _check_not_empty(len(rows), "train")
            learns = self.target_name is not None
            self._schema = infer_schema(
                rows, self.categorical, keep_empty=not learns, pool_rare=learns
            )
            if learns:
                self._schema = self._schema.recentred(self._schema.encode(rows))
        return self._schema

    @property
    def target(self) -> Target | None:
        """The target's task and classes."""
        if self._target is None and (name := self.target_name) is not None:
            cells = split_target(self.frame, name)[1]
            model = self.trainer and self.trainer.lightning_module
            task = self.task or getattr(model, "task", None)
            classes = looks_like_classes(cells) if task is None else task != "regression"
            if classes and self._streamed is not None:  # the sample may lack a rare class
                chunks = (rows[name].drop_duplicates() for rows in self._streamed.chunks([name]))
                cells = pd.concat(chunk[: MAX_CLASSES + 2] for chunk in chunks)
            self._target = Target.of_classes(name, cells) if classes else Target(name)
        return self._target

    @property
    def split(self) -> Split:
        """What decides which rows are held out."""
        n_rows = len(self.frame) if self._streamed is None else self._streamed.n_rows
        return Split(n_rows, self.seed, self.val_fraction + self.test_fraction)

    def _select(self, frame: pd.DataFrame, part: str) -> pd.DataFrame:
        """Give the rows of one part; for "predict", all."""
        if part == "predict":
            return frame
        sizes = [self.test_fraction, self.val_fraction]
        if self._streamed is None:
            if self.target_name is not None:
                frame = frame.loc[split_target(frame, self.target_name)[1].index]
            place = np.random.default_rng(self.seed).permutation(len(frame)).argsort()
            sizes = [round(len(frame) * f) for f in sizes]
        else:
            if self.target_name is not None:
                frame = frame[frame[self.target_name].notna()]
            # Multiples of an irrational number spread evenly, and follow no period in the rows.
            place = (frame.index.to_numpy() + self.seed * 2**0.5) * _GOLDEN_RATIO % 1
        return frame[np.digitize(place, np.cumsum(sizes)) == _PARTS.index(part)]

    def _encode(self, frame: pd.DataFrame, part: str) -> Rows:
        features = frame.drop(columns=[self.target_name, *self.drop], errors="ignore")
        x, y = torch.from_numpy(self.schema.encode_finite(features)), None
        if part != "predict" and (target := self.target) is not None:
            encoded = target.encode(frame[target.name])
            dtype = torch.long if target.classes else torch.float32
            y = torch.tensor(encoded, dtype=dtype, device="cpu")
        ids = np.arange(len(x)) if self._streamed is None else frame.index.to_numpy(np.int64)
        return Rows(x, y, torch.tensor(ids, device="cpu"))

    def _loader(self, part: str) -> DataLoader[Rows]:
        if self._streamed is not None:
            return self._stream(self._streamed, part).loader()
        rows = self._select(self.frame, part)
        _check_not_empty(len(rows), part)
        return load_rows(self._encode(rows, part), self.batch_size, shuffle=part == "train")

    def _stream(self, file: ParquetTable, part: str) -> RowStream:
        if part != "predict" and self.target_name is not None:
            split_target(self.frame, self.target_name)  # which names a target that is absent

        def chunks() -> Iterator[Rows]:
            epoch = self.trainer.current_epoch if self.trainer else 0
            generator = np.random.default_rng([self.seed, epoch])
            frames = file.shuffled_chunks(generator) if part == "train" else file.chunks()
            return (self._encode(self._select(frame, part), part) for frame in frames)

        if part not in self._sizes:
            names = [self.target_name] if self.target_name and part != "predict" else []
            self._sizes[part] = sum(len(self._select(rows, part)) for rows in file.chunks(names))
        n_processes = self.trainer.world_size if self.trainer else 1
        _check_not_empty(self._sizes[part] // n_processes, part)
        return RowStream(
            chunks,
            lambda: self._encode(self._select(self.frame, part), part),
            self._sizes[part],
            choose_batch_size(self.batch_size, self._sizes[part]),
            self.trainer.global_rank if self.trainer else 0,
            n_processes,
            allow_empty=part != "train",
        )

    def train_dataloader(self) -> DataLoader[Rows]:
        """Serve the training rows, shuffled."""
        return self._loader("train")

    def val_dataloader(self) -> DataLoader[Rows] | list[DataLoader[Rows]]:
        """Serve the validation rows, if there are any."""
        return self._loader("val") if self.val_fraction else []

    def test_dataloader(self) -> DataLoader[Rows]:
        """Serve the test rows."""
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[Rows]:
        """Serve every row, in order; the table need not have the target."""
        return self._loader("predict")


def _check_not_empty(n_rows: int, part: str) -> None:
    if not n_rows:
        raise ValueError(f"No rows are left for {part}. Change val_fraction or test_fraction.")
