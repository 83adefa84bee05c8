"""Deciding, at fit, what each column holds."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from torchhdr.core.schema import (
    MAX_LEVELS,
    RARE,
    Column,
    Schema,
    as_frame,
    check_distinct,
    column_names,
    level_name,
    read_numbers,
)

MAX_COLUMNS = 10_000
_FIRST_ROWS = 100
TEXT_TYPES = ("category", "str", "string")

# With more distinct values than this, text that is nearly all numbers is taken for numbers,
# and text that hardly repeats for an identifier.
_FEW_VALUES = 20
_NEARLY_ALL = 0.9
_OFTEN_NEW, _FEWEST_ROWS = 1 / 3, 3


def as_keys(columns: Any) -> list[Any]:
    """List an option's column names or positions, of which there may be one or none."""
    return [] if columns is None else [columns] if np.isscalar(columns) else list(columns)


def infer_schema(
    table: Any,
    categorical: Collection[str | int] | None = None,
    *,
    keep_empty: bool = False,
    pool_rare: bool = False,
) -> Schema:
    """Give each column a kind, and each category its levels.

    Text, booleans and pandas categories are categories, as are the columns in
    ``categorical``, by name or position. Identifiers are ignored, and so are empty columns
    unless ``keep_empty`` makes numbers of those not typed as text. With ``pool_rare``, an
    unlisted category whose levels are often new gets one level for all those of under 3 rows.
    """
    frame, categorical = as_frame(table), as_keys(categorical)
    n_rows, n_columns = frame.shape
    if not n_rows or not n_columns:
        raise ValueError(
            f"The table has {n_rows} sample(s) and {n_columns} feature(s) (shape={frame.shape}) "
            "while a minimum of 1 is required."
        )
    if n_columns > MAX_COLUMNS:
        raise ValueError(f"The table has {n_columns:,} columns; the limit is {MAX_COLUMNS:,}.")
    given_names = column_names(frame)
    names = given_names or [str(position) for position in range(n_columns)]
    check_distinct(names)
    unknown = [key for key in categorical if key not in names and key not in range(n_columns)]
    if unknown:
        raise ValueError(f"categorical lists {unknown}, which the table lacks.")
    # The first rows nearly always settle this, and taking a column out costs more than the rest.
    maybe_empty, dtypes = frame.iloc[:_FIRST_ROWS].isna().to_numpy().all(0), frame.dtypes.tolist()

    def describe(i: int, name: str) -> Column:
        if maybe_empty[i] and frame.iloc[:, i].isna().all():
            return Column(
                name, "number" if keep_empty and dtypes[i] not in TEXT_TYPES else "ignored"
            )
        listed = name in categorical or i in categorical
        if not listed and dtypes[i].kind in "iufmc":
            return Column(name)
        return _infer_column(name, frame.iloc[:, i], listed, pool_rare)

    columns = tuple(describe(i, name) for i, name in enumerate(names))
    schema = Schema(columns, named=given_names is not None)
    if not schema.features:
        raise ValueError(f"No column can be learned from: {names} are identifiers or empty.")
    return schema


def _infer_column(name: str, cells: pd.Series, listed: bool, pool_rare: bool) -> Column:
    categorical = listed or cells.dtype.kind == "b" or cells.dtype == "category"
    cells = cells.dropna()
    if not categorical:
        content = pd.api.types.infer_dtype(cells)
        if content in ("datetime64", "datetime", "date") or (
            content == "string" and _holds_dates(cells)
        ):
            return Column(name, "date")
        if content != "boolean" and _holds_numbers(name, cells):
            return Column(name)
    levels = sorted({level_name(value) for value in cells.unique()})
    if not categorical and len(levels) > max(_FEW_VALUES, _NEARLY_ALL * len(cells)):
        return Column(name, "ignored")
    if pool_rare and not listed and len(levels) > _FEW_VALUES:
        levels = _pooled(levels, cells)
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"Column {name!r} has {len(levels):,} levels; the limit is {MAX_LEVELS:,}. "
            "Drop it, or group its rare levels."
        )
    return Column(name, "category", tuple(levels))


def _pooled(levels: list[str], cells: pd.Series) -> list[str]:
    """Give rare levels one code, or a model would learn their rows by heart and meet no new one."""
    counts = cells.value_counts(sort=False)
    counts = counts.groupby([level_name(value) for value in counts.index]).sum()
    # The share of rows that are alone in their level is the chance that the next is new (Good).
    if (counts == 1).sum() <= _OFTEN_NEW * len(cells):
        return levels
    return [*sorted(set(counts.index[counts >= _FEWEST_ROWS]) - {RARE}), RARE]


def _holds_dates(cells: pd.Series) -> bool:
    """Tell whether text is all ISO dates, the one form that cannot be misread."""
    texts = cells.drop_duplicates()
    if not all(part.str.match(r"\d{4}-\d\d-\d\d").all() for part in (texts.iloc[:10], texts)):
        return False
    return bool(pd.to_datetime(texts, errors="coerce", utc=True, format="ISO8601").notna().all())


def _holds_numbers(name: str, cells: pd.Series) -> bool:
    distinct = cells.drop_duplicates()
    numbers, unread = read_numbers(distinct)
    if distinct.astype(str).str.fullmatch(r"0\d+|\d{16,}").any():  # zip codes and the like
        return False
    if unread.empty:
        return bool(numbers.notna().any())
    if numbers.count() > _FEW_VALUES and numbers.count() > _NEARLY_ALL * len(distinct):
        raise ValueError(
            f"Column {name!r} holds numbers, but also the text {unread.iloc[0]!r}. Mend that "
            "cell, declare it missing (--missing), or list the column in categorical."
        )
    return False
