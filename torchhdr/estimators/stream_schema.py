"""A schema that grows with a stream, whose first rows may lack values and levels."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from torchhdr.core.schema import MAX_LEVELS, Column, Schema, as_frame, level_name
from torchhdr.tables.infer import TEXT_TYPES, as_keys, infer_schema


def first_schema(
    table: Any, categorical: Collection[str | int] | None, *, pool_rare: bool
) -> Schema:
    """Do as :func:`infer_schema` does, but take an empty category for one with no level yet."""
    frame, listed = as_frame(table), as_keys(categorical)
    is_text = [dtype in TEXT_TYPES for dtype in frame.dtypes]
    empty = frame.isna().all().tolist()
    if any(empty):
        frame = frame.copy(deep=False)
        for position in np.flatnonzero(empty).tolist():
            frame.isetitem(position, np.full(len(frame), np.nan))
    schema = infer_schema(frame, categorical, keep_empty=True, pool_rare=pool_rare)
    columns = (
        Column(column.name, "category")
        if empty[i] and (is_text[i] or i in listed or column.name in listed)
        else column
        for i, column in enumerate(schema.columns)
    )
    return replace(schema, columns=tuple(columns))


def add_levels(schema: Schema, table: Any, x: np.ndarray) -> Schema:
    """Give the ``table``'s new levels the next codes, or else the same schema.

    ``x`` is the table as ``schema`` encodes it. Past the limit, levels stay missing.
    """
    # A level that is new was read as missing, or as rare.
    places = schema.categorical
    uncoded = np.isnan(x[:, places]) | (
        x[:, places] == [schema.features[i].rare_code for i in places]
    )
    if not uncoded.any():
        return schema
    grown, cells = {}, schema.select(table)
    for place, rows in zip(places, uncoded.T, strict=True):
        if rows.any() and len(unseen := cells[place][rows].dropna()):
            column = schema.features[place]
            levels = tuple(dict.fromkeys([*column.levels, *map(level_name, unseen.unique())]))
            grown[column.name] = replace(column, levels=levels[:MAX_LEVELS])
    if not grown:
        return schema
    return replace(schema, columns=tuple(grown.get(c.name, c) for c in schema.columns))
