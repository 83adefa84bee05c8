"""Checks on arguments, made once at the public boundary."""

from collections.abc import Collection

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
