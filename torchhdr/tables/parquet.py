"""Reading a Parquet file whole, or a bounded number of rows at a time."""

from collections.abc import Collection, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchhdr.core.files import StrPath
from torchhdr.tables.cells import marked_numbers

_CELLS_PER_CHUNK = 2**22
_N_MIXED_GROUPS = 16


def is_parquet(table: Any) -> bool:
    """Tell whether this is the path of a Parquet file."""
    return isinstance(table, str | Path) and Path(table).suffix.lower() in (".parquet", ".pq")


class ParquetTable:
    """A Parquet file, or a folder of them. Each frame that it gives is indexed by row number.

    Args:
        path: The file.
        missing: Values that mean missing.
    """

    def __init__(self, path: StrPath, missing: Collection[str] = ()) -> None:
        self.path = path
        self._missing = [*missing, *marked_numbers(missing)]
        import pyarrow.dataset

        try:
            self._dataset = pyarrow.dataset.dataset(path, partitioning="hive")
            files = self._dataset.get_fragments()
            self._groups = [(file, group) for file in files for group in file.row_groups]
        except pyarrow.ArrowInvalid as error:
            raise ValueError(f"{path} is damaged, or is not a Parquet file.") from error
        self._starts = np.cumsum([0, *(group.num_rows for _, group in self._groups)])
        self.n_rows, self.n_columns = int(self._starts[-1]), len(self._dataset.schema)

    def _frame(self, table: Any, numbers: Any) -> pd.DataFrame:
        frame = table.to_pandas()
        indexes = (table.schema.pandas_metadata or {}).get("index_columns", [])
        # pandas stores an evenly spaced index as its rule, which a part of the rows would lose.
        for rule in (index for index in indexes if isinstance(index, dict) and index["name"]):
            frame.index = pd.Index(rule["start"] + rule["step"] * numbers, name=rule["name"])
        frame = frame.reset_index(drop=not any(frame.index.names)).set_axis(numbers)
        return frame.mask(frame.isin(self._missing)) if self._missing else frame

    def _join(self, pieces: list[tuple[Any, np.ndarray]]) -> pd.DataFrame:
        import pyarrow

        batches, numbers = zip(*pieces, strict=True)
        return self._frame(pyarrow.Table.from_batches(batches), np.concatenate(numbers))

    def _pieces(
        self, group: int, n_cells: int, columns: list[str] | None = None
    ) -> Iterator[tuple[Any, np.ndarray]]:
        import pyarrow.dataset
        import pyarrow.parquet

        (fragment, row_group), start = self._groups[group], self._starts[group]
        keys = pyarrow.dataset.get_partition_keys(fragment.partition_expression)
        fields = [f for f in self._dataset.schema if columns is None or f.name in columns]
        stored = [field.name for field in fields if field.name not in keys]
        # A buffer makes it read page by page, however large a row group is.
        with pyarrow.parquet.ParquetFile(
            fragment.path, buffer_size=2**16, pre_buffer=False
        ) as file:
            for batch in file.iter_batches(
                max(1, n_cells // self.n_columns), [row_group.id], stored
            ):
                for field in (field for field in fields if field.name in keys):
                    value = pyarrow.scalar(keys[field.name], field.type)
                    batch = batch.append_column(field, pyarrow.repeat(value, len(batch)))
                yield batch, start + np.arange(len(batch))
                start += len(batch)

    def read(self) -> pd.DataFrame:
        """Give all rows."""
        return self._frame(self._dataset.to_table(), pd.RangeIndex(self.n_rows))

    def chunks(self, columns: list[str] | None = None) -> Iterator[pd.DataFrame]:
        """Give all rows, in order."""
        for group in range(len(self._groups)):
            yield from (self._frame(*p) for p in self._pieces(group, _CELLS_PER_CHUNK, columns))

    def shuffled_chunks(self, generator: np.random.Generator) -> Iterator[pd.DataFrame]:
        """Give all rows. Each chunk mixes several row groups, in case the file is sorted."""
        groups = generator.permutation(len(self._groups))
        for mixed in np.array_split(groups, -(-len(groups) // _N_MIXED_GROUPS)):
            readers = [self._pieces(int(group), _CELLS_PER_CHUNK // len(mixed)) for group in mixed]
            for pieces in zip_longest(*readers):
                yield self._join(list(filter(None, pieces))).sample(frac=1, random_state=generator)

    def sample(self, n_rows: int, generator: np.random.Generator) -> pd.DataFrame:
        """Give about this many rows, drawn evenly from the whole file."""
        if not self.n_rows:
            raise ValueError(f"{self.path} has no rows.")
        pieces = []
        for group in range(len(self._groups)):
            for batch, numbers in self._pieces(group, _CELLS_PER_CHUNK):
                kept = generator.random(len(numbers)) < n_rows / self.n_rows
                pieces.append((batch.filter(kept), numbers[kept]))
        return self._join(pieces)
