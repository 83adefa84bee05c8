"""Encoded rows as the design matrix of a linear model."""

import numpy as np

from torchhdr.core.schema import Schema

MAX_WIDTH = 5000


def design_names(schema: Schema, *, drop_first: bool = False) -> list[str]:
    """Name the columns of :func:`design_matrix`: ``age``, ``colour=red``."""
    names = []
    for column in schema.features:
        indicators = [f"{column.name}={level}" for level in column.levels[drop_first:]]
        names += indicators if column.kind == "category" else [column.name]
    return names


def design_matrix(schema: Schema, x: np.ndarray, *, drop_first: bool = False) -> np.ndarray:
    """Replace each category by indicators of its levels, all NaN where it is missing.

    Without categories, this is ``x`` itself.
    """
    widths = [len(c.levels) - drop_first if c.kind == "category" else 1 for c in schema.features]
    if sum(widths) > MAX_WIDTH:
        widest = schema.features[int(np.argmax(widths))].name
        raise ValueError(
            f"With a column for each level, the table has {sum(widths):,} columns, {max(widths):,} "
            f"of them for {widest!r}; the limit is {MAX_WIDTH:,}. Drop some, or group rare levels."
        )
    if not schema.categorical:
        return x
    parts = list(x.T[:, :, None])
    for i in schema.categorical:
        indicators = parts[i] == np.arange(widths[i]) + drop_first
        parts[i] = np.where(np.isnan(parts[i]), np.nan, indicators)
    return np.concatenate(parts, 1)
