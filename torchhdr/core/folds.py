"""Assigning rows to folds, in the same way in every batch, epoch and process."""

import torch
from torch import Tensor

_LOW_BITS = 2**31 - 1


def _scramble(values: Tensor) -> Tensor:
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        values = values & _LOW_BITS  # so that the product stays within int64
        values = (values ^ (values >> 15)) * multiplier
    return (values >> 16) & _LOW_BITS


def folds_from_ids(row_id: Tensor, n_folds: int) -> Tensor:
    """Deal each run of ``n_folds`` ids over all folds, from a scrambled start.

    Folds are then even, and none follows a period in the table, such as the weekday.
    """
    return (row_id + _scramble(row_id // n_folds)) % n_folds


def ids_from_values(x: Tensor) -> Tensor:
    """Hash each row of ``x`` to an id; equal rows share one."""
    # NaN has many bit patterns.
    bits = x.detach().flatten(1).float().nan_to_num(-1e30).view(torch.int32).long()
    column = torch.arange(bits.shape[1], device=x.device)
    return _scramble(_scramble(bits + (bits >> 31) + _scramble(column + 1)).sum(1))
