"""Reading a table from a file, as people save them."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchhdr.core.checks import check_choice
from torchhdr.core.files import StrPath
from torchhdr.core.schema import RARE, Schema, level_name
from torchhdr.tables.cells import Cells
from torchhdr.tables.columns import split_columns
from torchhdr.tables.grid import Grid, read_excel_rows, read_text_rows, split_header
from torchhdr.tables.parquet import ParquetTable, is_parquet

_EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class ReadOptions(NamedTuple):
    """The options of :func:`read_table`."""

    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    missing: Collection[str | float] = ()
    day_first: bool | None = None
    text: Collection[str] = ()
    schema: Schema | None = None

    @property
    def markers(self) -> list[str]:
        """The values that mean missing, as text."""
        missing = self.missing
        return [str(m) for m in ([missing] if isinstance(missing, str | int | float) else missing)]


class Source(NamedTuple):
    """A table, and how its file spelled it; Parquet has no spelling, and so no grid."""

    frame: pd.DataFrame
    grid: Grid | None = None
    columns: Collection[Cells] = ()
    separator: str = ","


def read_table(
    path: StrPath,
    *,
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    missing: Collection[str | float] = (),
    day_first: bool | None = None,
    text: Collection[str] = (),
    schema: Schema | None = None,
) -> pd.DataFrame:
    """Read CSV (also .gz, .bz2, .xz or .zip), Parquet, or the first table in a workbook.

    Title rows, empty rows and padding are dropped, and each column becomes numbers, dates
    or text. Options left at None are inferred; where the file is ambiguous, the error names
    the option that settles it.

    Args:
        path: The file.
        separator: The character between cells.
        decimal: "." or ",".
        header: Whether a row names the columns. If not, they are ``column_1`` and so on.
        missing: Values that mean missing, such as -200, beside the usual spellings.
        day_first: Whether 01/02/2024 is in February.
        text: Columns to keep as text, whatever they hold.
        schema: A fitted model's ``schema_``. Its categories are then read as they were at
            fit, even where these rows alone would pass for numbers or dates.
    """
    options = ReadOptions(separator, decimal, header, missing, day_first, text, schema)
    return read_source(path, options).frame


def read_source(path: StrPath, options: ReadOptions, *, keep_empty: bool = False) -> Source:
    """Read as :func:`read_table` does, and keep the cells as they were typed."""
    path, (separator, decimal, header, _, day_first, text, schema) = Path(path), options
    if decimal is not None:
        check_choice("decimal", decimal, (".", ","))
    markers = options.markers
    if is_parquet(path):
        return Source(ParquetTable(path, markers).read())
    if path.suffix.lower() in _EXCEL:
        rows, decimal = read_excel_rows(path), decimal or "."
    else:
        rows, separator = read_text_rows(path, separator)
    grid = split_header(rows, header, keep_empty=keep_empty)
    del rows  # the largest thing in memory
    known, names = {}, list(grid.positions)
    if schema and schema.named:
        found = schema.locate(names)
        known = {names[found[c.name]]: c for c in schema.features if c.name in found}
    labels = {name for name, column in known.items() if any(map(_needs_text, column.levels))}
    as_text = labels | {name for name in grid.positions if name in text}
    columns = split_columns(grid, markers, as_text)
    # Columns that read one way only tell how to read the others.
    marks = {c.decimals[0] for c in columns if len(c.decimals) == 1 and c.name not in text}

    def read(cells: Cells) -> pd.Series | np.ndarray:
        column = known.get(cells.name)
        if cells.name in as_text:
            return cells.as_text(keep_na=column is not None and "NA" in column.levels)
        if len(cells.decimals) == 1:
            return cells.as_numbers(cells.decimals[0])
        if cells.decimals:
            return cells.as_numbers(decimal or _settle_decimal(cells, marks, separator))
        # A column that the model will not read must not stop it by being ambiguous.
        dates = None if known and column is None else cells.as_dates(day_first)
        return cells.as_text() if dates is None else dates

    frame = pd.DataFrame({cells.name: read(cells) for cells in columns})
    return Source(frame, grid, columns, separator or ",")


def _settle_decimal(cells: Cells, marks: set[str], separator: str | None) -> str:
    value = cells.ambiguous_number()
    if len(marks) == 1:
        return next(iter(marks))
    if value is None or (not marks and (separator == "," or ("." in value and separator != ";"))):
        return "."
    raise ValueError(
        f"In column {cells.name!r}, {value!r} may hold a decimal mark or a thousands separator. "
        "Pass decimal='.' or decimal=',' (--decimal)."
    )


def _needs_text(level: str) -> bool:
    """Tell whether a level would be lost by reading it as a number, as 1.50 would."""
    try:
        return level_name(float(level)) != level or len(level) > 15
    except ValueError:
        return level != RARE
