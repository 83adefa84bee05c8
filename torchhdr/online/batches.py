"""Checking the batches of a stream, before any state changes."""

from torch import Tensor

from torchhdr.core.checks import as_floats, check_finite, check_training_rows, check_width


def as_batch(x: Tensor, y: Tensor, n_features: int, n_targets: int) -> tuple[Tensor, Tensor]:
    """Give the rows, and their targets as a matrix."""
    x, y = as_floats(x), as_floats(y)
    check_training_rows(x)
    check_width(x, n_features)
    if y.shape != (len(x), n_targets) and (n_targets, *y.shape) != (1, len(x)):
        raise ValueError(f"y must have shape ({len(x)}, {n_targets}); got {tuple(y.shape)}.")
    check_finite(y=y)
    return x, y.reshape(len(x), n_targets)
