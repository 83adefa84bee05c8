"""What the estimators of linear models on incomplete rows share."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhdr.core.schema import Schema, as_frame
from torchhdr.estimators.design import design_matrix


def check_columns_observed(schema: Schema, table: Any) -> None:
    """Raise if a column is empty, where a schema would ignore it for the rest of a stream."""
    ignored = [i for i, column in enumerate(schema.columns) if column.kind == "ignored"]
    if not ignored:
        return
    frame = as_frame(table)
    empty = [schema.columns[i].name for i in ignored if frame.iloc[:, i].isna().all()]
    if empty:
        raise ValueError(
            f"Columns {empty} were never observed, so they have no coefficients. "
            "Drop them, or start with rows that have them."
        )


def design_tensor(schema: Schema, x: np.ndarray) -> Tensor:
    """Give the design matrix, with each category's first level as its baseline."""
    matrix = design_matrix(schema, x, drop_first=True)
    if not matrix.shape[1]:
        raise ValueError("No column can be learned from: each is a category of one level.")
    return torch.from_numpy(matrix)
