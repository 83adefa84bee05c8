"""Checks on arguments, made once at the public boundary. An option that is None passes."""

import math
from collections.abc import Callable, Collection, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _check_each(values: Mapping[str, Any], holds: Callable[[Any], Any], rule: str) -> None:
    for name, value in values.items():
        if value is not None and (isinstance(value, str) or not holds(value)):
            raise ValueError(f"{name} must be {rule}; got {value!r}.")


def check_counts(**values: int | None) -> None:
    """Raise unless every value is a whole number above zero."""
    _check_each(values, lambda n: isinstance(n, Integral) and int(n) > 0, "a positive integer")


def check_positive(**values: float | None) -> None:
    """Raise unless every value is a finite number above zero."""
    _check_each(values, lambda value: 0 < value < math.inf, "positive and finite")


def check_limits(**values: float | None) -> None:
    """Raise unless every value is above zero; infinity means no limit."""
    _check_each(values, lambda value: value > 0, "positive")


def check_not_negative(**values: float | Tensor | None) -> None:
    """Raise unless every value is a finite number, zero or more."""
    _check_each(values, lambda value: 0 <= value < math.inf, "a finite number, 0 or more")


def check_shares(*, ends: bool = False, **values: float | None) -> None:
    """Raise unless every value lies between 0 and 1; with ``ends``, it may be either."""
    rule = "between 0 and 1" if ends else "strictly between 0 and 1"
    _check_each(values, lambda value: 0 <= value <= 1 if ends else 0 < value < 1, rule)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise unless ``value`` is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}; got {value!r}.")


def check_fitted(module: object, fitted: bool, method: str = "fit") -> None:
    """Raise unless the module has been loaded, or filled by ``method``."""
    if not fitted:
        raise RuntimeError(
            f"This {type(module).__name__} is empty. Call {method}, or load a state dict."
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
    check_no_infinity(x)


def check_no_infinity(x: Tensor) -> None:
    """Raise, naming the columns, if the matrix ``x`` holds an infinity. A tracer cannot look."""
    # A sum shows an infinity several times faster than the search that names its column.
    if torch.compiler.is_compiling() or x.detach().nansum().isfinite():
        return
    if infinite := x.isinf().any(0).nonzero().flatten().tolist():
        raise ValueError(f"Columns {infinite} hold infinite values. Use NaN for missing ones.")


def check_finite(**tensors: Tensor) -> None:
    """Raise unless the tensors hold neither NaN nor infinity."""
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity.")


def check_observed(unobserved: Collection[str | int]) -> None:
    """Raise if a linear model has columns that never held a value."""
    if unobserved:
        raise ValueError(
            f"Columns {list(unobserved)} were never observed, so they have no coefficients. "
            "Drop them, or start with rows that have them."
        )


def as_labels(labels: Any, n_rows: int, n_classes: int | None) -> tuple[Tensor, int]:
    """Give one integer label for each row, and the number of classes; some may be absent."""
    labels = as_floats(labels)
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"Class labels must have shape ({n_rows},); got {tuple(labels.shape)}.")
    if not ((labels >= 0) & (labels == labels.round()) & labels.isfinite()).all():
        raise ValueError("Class labels must be the integers 0, 1, 2 and so on.")
    largest = int(labels.max())
    if n_classes is not None and (n_classes < 2 or largest >= n_classes):
        raise ValueError(f"The label {largest} is too large for {n_classes} classes.")
    return labels.flatten().long(), n_classes or max(2, largest + 1)


def as_weights(name: str, weight: Any, n_rows: int) -> Tensor:
    """Give one float64 weight for each row, from as many, or from one for all."""
    values = as_floats(weight).detach().double()
    if values.shape not in ((), (n_rows,)):
        raise ValueError(f"{name} must have shape ({n_rows},); got {tuple(values.shape)}.")
    if not (values.isfinite() & (values >= 0)).all():
        raise ValueError(f"{name} must be finite, and not negative.")
    if not values.any():
        raise ValueError(f"{name} must hold at least one weight that is not zero.")
    return values.expand(n_rows)


def as_floats(x: Any) -> Tensor:
    """Take a tensor or an array as floating-point numbers, wide enough for its integers."""
    if not isinstance(x, Tensor):
        array = np.array(x)
        try:
            x = torch.from_numpy(array.astype(np.float64) if array.dtype.kind in "OSU" else array)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Modules and functions take numbers, with NaN for missing: {error}. "
                "For a table with text or dates, use an estimator or a TableDataModule."
            ) from error
    if x.is_floating_point():
        return x
    return x.double() if x.element_size() > 2 else x.to(torch.get_default_dtype())
