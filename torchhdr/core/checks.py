"""Checks on arguments, made once at the public boundary."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise unless ``value`` is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}; got {value!r}.")


def check_positive(**values: float | None) -> None:
    """Raise unless every value that is given is above zero."""
    for name, value in values.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be positive; got {value!r}.")


def check_fitted(module: object, fitted: bool) -> None:
    """Raise unless the module has been fitted or loaded."""
    if not fitted:
        raise RuntimeError(
            f"This {type(module).__name__} is empty. Call fit, or load a state dict."
        )


def check_width(x: Tensor, n_features: int) -> None:
    """Raise unless the last dimension of ``x`` holds ``n_features`` columns."""
    if n_features == 0:
        raise RuntimeError("This module is empty. Build it from data, or load a state dict.")
    if x.ndim == 0 or x.shape[-1] != n_features:
        raise ValueError(f"x must have {n_features} columns; got shape {tuple(x.shape)}.")


def check_training_rows(x: Tensor) -> None:
    """Raise unless ``x`` is a matrix with at least one cell and no infinity."""
    if x.ndim != 2 or x.numel() == 0:
        raise ValueError(
            f"x must have shape (n_rows, n_features), both above 0; got {tuple(x.shape)}."
        )
    check_finite(x)


def check_finite(x: Tensor) -> None:
    """Raise, naming the columns, if the matrix ``x`` holds an infinity."""
    infinite = x.isinf().any(0).nonzero().flatten().tolist()
    if infinite:
        raise ValueError(f"Columns {infinite} hold infinite values. Use NaN for missing ones.")


def check_not_negative(**values: float | Tensor | None) -> None:
    """Raise unless every value that is given is a finite number, zero or more."""
    for name, value in values.items():
        if isinstance(value, str) or (value is not None and not 0 <= value < math.inf):
            raise ValueError(f"{name} must be a finite number, 0 or more; got {value!r}.")


def check_real(**tensors: Tensor) -> None:
    """Raise unless the tensors hold neither NaN nor infinity."""
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity.")


def check_labels(labels: Any, n_rows: int, n_classes: int | None) -> tuple[Tensor, int]:
    """Give one integer label for each row, and the number of classes; some may be absent."""
    labels = as_floats(labels)
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"labels must have shape ({n_rows},); got {tuple(labels.shape)}.")
    if not ((labels >= 0) & (labels == labels.round()) & labels.isfinite()).all():
        raise ValueError("Class labels must be the integers 0, 1, 2 and so on.")
    largest = int(labels.max())
    if n_classes is not None and (n_classes < 2 or largest >= n_classes):
        raise ValueError(f"The label {largest} does not suit {n_classes} classes.")
    return labels.flatten().long(), n_classes or max(2, largest + 1)


def as_floats(x: Any) -> Tensor:
    """Take a tensor or an array as floating-point numbers, wide enough for its integers."""
    if not isinstance(x, Tensor):
        array = np.array(x)
        x = torch.from_numpy(array.astype(np.float64) if array.dtype == object else array)
    if x.is_floating_point():
        return x
    return x.double() if x.element_size() > 2 else x.to(torch.get_default_dtype())
