"""The supervised tasks: their targets, losses and links."""

from collections.abc import Collection
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional

from torchhdr.core.checks import as_labels, check_choice, check_finite

Task = Literal["regression", "binary", "multiclass"]
TASKS: tuple[Task, ...] = get_args(Task)

MAX_CLASSES = 1000


def count_outputs(task: Task, y: Tensor, n_classes: int | None = None) -> int:
    """Check the targets, and say how many scores a network must give for each row."""
    check_choice("task", task, TASKS)
    check_finite(y=y)
    if task == "regression":
        return y.shape[1:].numel()
    labels, n_classes = as_labels(y, len(y), 2 if task == "binary" else n_classes)
    check_classes("y", labels.unique().tolist(), n_classes)
    return 1 if task == "binary" else n_classes


def check_classes(name: str, present: Collection[object], n_classes: int) -> None:
    """Raise if a target holds too few classes to learn from, or has too many."""
    if len(present) < 2:
        raise ValueError(f"The target {name!r} holds one class only, {present}. Two are needed.")
    if n_classes > MAX_CLASSES:
        raise ValueError(
            f"The target {name!r} has {n_classes:,} classes; the limit is {MAX_CLASSES:,}. "
            "If it is a quantity, use regression."
        )


def log_probabilities(task: Task, scores: Tensor) -> Tensor:
    """Turn scores ``(*, n_outputs)`` into log-probabilities ``(*, n_classes)``."""
    if task == "binary":
        return functional.logsigmoid(torch.cat([-scores, scores], -1))
    return scores.log_softmax(-1)


def log_loss(log_probability: Tensor, y: Tensor) -> Tensor:
    """Give the loss of each prediction ``(*, n_classes)``; ``y`` broadcasts to ``(*, 1)``."""
    index = y.long().expand(*log_probability.shape[:-1], 1)
    return -log_probability.gather(-1, index).squeeze(-1)
