"""The supervised tasks: their targets, losses and links."""

from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional

from torchhdr.core.checks import check_choice

Task = Literal["regression", "binary", "multiclass"]
TASKS: tuple[Task, ...] = get_args(Task)

MAX_CLASSES = 1000


def count_outputs(task: Task, y: Tensor, n_classes: int | None = None) -> int:
    """Check the targets, and say how many scores a network must give for each row."""
    check_choice("task", task, TASKS)
    if not y.isfinite().all():
        raise ValueError("The target holds NaN or infinity. Leave those rows out.")
    n_targets = y.shape[1:].numel()
    if task == "regression":
        return n_targets
    if n_targets != 1 or (y < 0).any() or (y != y.long()).any():
        raise ValueError("Class labels must be one column of the integers 0, 1, 2 and so on.")
    largest = int(y.max())
    if largest == y.min():
        raise ValueError(f"The target holds one class only, {largest}. Two are needed.")
    n_classes = 2 if task == "binary" else n_classes or largest + 1
    if largest >= n_classes:
        raise ValueError(f"The label {largest} is too large for {n_classes} classes ({task}).")
    if n_classes > MAX_CLASSES:
        raise ValueError(
            f"The target has {n_classes} classes; the limit is {MAX_CLASSES}. "
            "If it is a quantity, use regression."
        )
    return 1 if task == "binary" else n_classes


def log_probabilities(task: Task, scores: Tensor) -> Tensor:
    """Turn scores ``(*, n_outputs)`` into log-probabilities ``(*, n_classes)``."""
    if task == "binary":
        return functional.logsigmoid(torch.cat([-scores, scores], -1))
    return scores.log_softmax(-1)


def log_loss(log_probability: Tensor, y: Tensor) -> Tensor:
    """Give the loss of each prediction ``(*, n_classes)``; ``y`` broadcasts to ``(*, 1)``."""
    index = y.long().expand(*log_probability.shape[:-1], 1)
    return -log_probability.gather(-1, index).squeeze(-1)
