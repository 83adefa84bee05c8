"""Encoded rows as the design matrix of a linear model."""

import numpy as np
import torch

from torchhdr.core.design import with_indicators
from torchhdr.core.schema import Schema


def design_names(schema: Schema, *, drop_first: bool = False) -> list[str]:
    """Name the columns of :func:`design_matrix`: ``age``, ``colour=red``."""
    names = []
    for column in schema.features:
        indicators = [f"{column.name}={level}" for level in column.levels[drop_first:]]
        names += indicators if column.kind == "category" else [column.name]
    return names


def design_matrix(schema: Schema, x: np.ndarray, *, drop_first: bool = False) -> np.ndarray:
    """Give :func:`with_indicators` of an array of encoded rows."""
    return with_indicators(schema, torch.from_numpy(x), drop_first=drop_first).numpy()
