"""Checks on the batches of a stream, made before any state changes."""

from torch import Tensor

from torchhdr.core.checks import check_training_rows, check_width


def check_batch(x: Tensor, y: Tensor, n_features: int, n_targets: int) -> tuple[Tensor, Tensor]:
    """Give the rows, and their targets as a matrix."""
    # A sum shows an infinity several times faster than the search that names its column.
    if x.ndim != 2 or not x.numel() or not x.detach().nansum().isfinite():
        check_training_rows(x)
    check_width(x, n_features)
    if y.shape != (len(x), n_targets) and (n_targets, *y.shape) != (1, len(x)):
        raise ValueError(f"y must have shape ({len(x)}, {n_targets}); got {tuple(y.shape)}.")
    if not y.isfinite().all():
        raise ValueError("The target holds NaN or infinity. Leave those rows out.")
    return x, y.reshape(len(x), n_targets)


def check_observed(observed: Tensor) -> None:
    """Raise unless every column has had a value."""
    unseen = (~observed).nonzero().flatten().tolist()
    if unseen:
        raise ValueError(
            f"Columns {unseen} were never observed, so they have no coefficients. "
            "Drop them, or train on rows that have them."
        )
