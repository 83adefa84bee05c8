"""A table as Lightning data."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from torchhdr.core.checks import check_choice, check_positive
from torchhdr.core.schema import Schema, as_frame
from torchhdr.core.tasks import TASKS, Task
from torchhdr.lightning.batches import Rows, load_rows
from torchhdr.tables.infer import infer_schema
from torchhdr.tables.read import read_table
from torchhdr.tables.target import Target, looks_like_classes, split_target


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
        seed: int = 0,
        read_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_positive(batch_size=batch_size)
        if task is not None:
            check_choice("task", task, TASKS)
        if min(val_fraction, test_fraction) < 0 or val_fraction + test_fraction > 1:
            raise ValueError(
                "val_fraction and test_fraction must be at least 0, and at most 1 together; "
                f"got {val_fraction} and {test_fraction}."
            )
        self.table, self.target_name, self.task = table, target, task
        self.categorical, self.drop = list(categorical), list(drop)
        self.val_fraction, self.test_fraction = val_fraction, test_fraction
        self.batch_size, self.seed, self.read_options = batch_size, seed, read_options or {}
        self._frame: pd.DataFrame | None = None
        self._schema: Schema | None = None
        self._target: Target | None = None

    def adopt(self, schema: Schema, target: Target | None) -> None:
        """Encode the table as a fitted model expects, instead of inferring how."""
        if schema != self._schema:
            self._schema, self._frame = schema, None
        self._target = target or self._target

    @property
    def frame(self) -> pd.DataFrame:
        """The table, read on first use."""
        if self._frame is None:
            if isinstance(self.table, str | os.PathLike):
                frame = read_table(self.table, schema=self._schema, **self.read_options)
            else:
                frame = as_frame(self.table)
            absent = [name for name in self.drop if name not in frame.columns]
            if absent and self._schema is None:
                raise ValueError(f"drop lists {absent}, which the table lacks.")
            self._frame = frame.drop(columns=self.drop, errors="ignore").reset_index(drop=True)
        return self._frame

    @property
    def features(self) -> pd.DataFrame:
        """The table without its target."""
        return self.frame.drop(columns=[self.target_name], errors="ignore")

    @property
    def schema(self) -> Schema:
        """The kinds and levels of the features, inferred from the training rows."""
        if self._schema is None:
            rows = self.features.iloc[self._positions("train")]
            self._schema = infer_schema(rows, self.categorical, keep_empty=not self.target_name)
        return self._schema

    @property
    def target(self) -> Target | None:
        """The target's task and classes."""
        if self._target is None and (name := self.target_name) is not None:
            cells = split_target(self.frame, name)[1]
            model = self.trainer and self.trainer.lightning_module
            task = self.task or getattr(model, "task", None)
            classes = looks_like_classes(cells) if task is None else task != "regression"
            self._target = Target.of_classes(name, cells) if classes else Target(name)
        return self._target

    def _positions(self, part: str) -> np.ndarray:
        usable = self.frame
        if self.target_name is not None:
            usable = split_target(usable, self.target_name)[0]
        order = np.random.default_rng(self.seed).permutation(usable.index)
        n_test, n_val = (round(len(order) * f) for f in (self.test_fraction, self.val_fraction))
        rows = np.split(order, [n_test, n_test + n_val])[("test", "val", "train").index(part)]
        if not len(rows):
            raise ValueError(f"No rows are left for {part}. Change val_fraction or test_fraction.")
        return np.sort(rows)

    def _loader(self, part: str) -> DataLoader[Rows]:
        positions, target, y = self._positions(part), self.target, None
        x = torch.from_numpy(self.schema.encode_finite(self.features.iloc[positions]))
        if target is not None:
            encoded = target.encode(self.frame[target.name].iloc[positions])
            y = torch.tensor(encoded, dtype=torch.long if target.classes else torch.float32)
        rows = Rows(x, y, row_id=torch.arange(len(x)))
        return load_rows(rows, self.batch_size, shuffle=part == "train")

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
        x = self.schema.encode_finite(self.features)
        return load_rows(Rows(torch.from_numpy(x)), self.batch_size, shuffle=False)
