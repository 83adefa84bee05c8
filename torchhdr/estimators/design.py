"""Encoded rows as the design matrix of a linear model with named coefficients.

Each category's first level is its baseline, and has no column.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhdr.core.checks import check_observed
from torchhdr.core.design import with_indicators
from torchhdr.core.schema import Schema, as_frame


def design_matrix(schema: Schema, x: np.ndarray | Tensor) -> Tensor:
    """Give the numbers, and indicators of the levels."""
    matrix = with_indicators(schema, torch.as_tensor(x, device="cpu"), drop_first=True)
    if not matrix.shape[1]:
        raise ValueError("No column can be learned from: each is a category of one level.")
    return matrix


def design_names(schema: Schema) -> list[str]:
    """Name its columns: ``age``, ``colour=red``."""
    names = []
    for column in schema.features:
        indicators = [f"{column.name}={level}" for level in column.levels[1:]]
        names += indicators if column.kind == "category" else [column.name]
    return names


def check_no_empty_column(schema: Schema, table: Any) -> None:
    """Raise if a column is empty, where a schema would ignore it for the rest of a stream."""
    if ignored := [i for i, column in enumerate(schema.columns) if column.kind == "ignored"]:
        frame = as_frame(table)
        check_observed([schema.columns[i].name for i in ignored if frame.iloc[:, i].isna().all()])
