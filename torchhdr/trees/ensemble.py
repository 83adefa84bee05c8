"""What the trainable networks share: members, folds, loss and prediction."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchhdr.core.checks import as_floats, check_training_rows, check_width
from torchhdr.core.chunks import map_rows
from torchhdr.core.fitted import StatefulModule, evaluating
from torchhdr.core.folds import folds_from_ids
from torchhdr.core.scaling import observed_moments
from torchhdr.core.tasks import Task, count_outputs, log_loss, log_probabilities
from torchhdr.trees.floor import ForestFloor

_HELD_OUT_PARTS = 8  # a member holds out an eighth of the rows, or less among more members


def holds_out(row_id: Tensor, n_members: int) -> Tensor:
    """Tell, as ``(n_rows, n_members)``, which members must not learn from each row.

    Rows are dealt into folds. Member ``m`` holds out folds ``m`` and ``m + 1``, in a ring,
    and higher folds train everyone. So a row is held out by two members or by none, and
    those two show what averaging gains.
    """
    fold = folds_from_ids(row_id, max(n_members, _HELD_OUT_PARTS) * min(n_members, 2))
    member = torch.arange(n_members, device=fold.device)
    return (fold[:, None] == member) | (fold[:, None] == (member + 1) % n_members)


def extrapolate(pair: Tensor, alone: Tensor, n_members: int, task: Task) -> Tensor:
    """Estimate the losses of an average of many members, from those of two and of one.

    The squared error of an average of k is exactly ``a + b / k``. For log loss, that line
    would turn negative where one member is sure and wrong, so it is drawn in logarithms.
    """
    reach = 1 - 2 / n_members
    if task == "regression":
        return pair - (alone - pair) * reach
    return pair.clamp(min=0) * (pair / alone).nan_to_num(1.0).clamp(0, 1) ** reach


class Ensemble(StatefulModule):
    """One or more networks that predict the same target, side by side.

    Shape:
        input: ``(n_rows, n_features)``, or ``(n_rows, n_members, n_features)`` to give each
            member its own rows
        output: ``(n_rows, n_members, n_outputs)``: values in the target's units, or logits
    """

    _settings: tuple[str, ...] = ("task", "n_features", "n_members")
    target_mean: Tensor  # shaped like one row's target; 0 for classes
    target_scale: Tensor
    floor: ForestFloor | None

    def __init__(self) -> None:
        super().__init__()
        self.task: Task = "regression"
        self.n_features, self.n_members = 0, 0
        self.register_empty("target_mean", "target_scale")
        self.register_optional("floor", ForestFloor)

    def _adopt_data(self, x: Tensor, y: Tensor, task: Task, n_classes: int | None) -> int:
        """Check the training data, take the target's units, and give the number of outputs."""
        check_training_rows(x)
        if len(y) != len(x):
            raise ValueError(f"x has {len(x)} rows, but y has {len(y)}.")
        n_outputs = count_outputs(task, y, n_classes)
        self.task, self.n_features = task, x.shape[1]
        if task == "regression":
            self.target_mean, self.target_scale = observed_moments(y.to(x.dtype))
        else:
            self.target_mean, self.target_scale = x.new_zeros(()), x.new_ones(())
        return n_outputs

    def _rows_to_grow_on(self, n_rows: int, row_id: Tensor | None) -> Tensor:
        """Tell, as ``(n_members, n_rows)`` on the CPU, which rows each member may see."""
        if row_id is None:
            return torch.ones(self.n_members, n_rows, dtype=torch.bool, device="cpu")
        held_out = holds_out(row_id.cpu(), self.n_members).T
        return ~held_out | held_out.all(1, keepdim=True)

    def _standardize(self, y: Tensor) -> Tensor:
        return (y.to(self.target_mean.dtype) - self.target_mean) / self.target_scale

    def _score(self, x: Tensor) -> Tensor:
        """Give standardized scores for ``x`` of shape ``(1 or n_members, n_rows, n_features)``."""
        raise NotImplementedError

    @property
    def _activations_per_row(self) -> int:
        raise NotImplementedError

    def parameter_groups(self, learning_rate: float | None = None) -> list[dict[str, Any]]:
        """Give the groups for ``torch.optim.AdamW``, with their rates and weight decays."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        check_width(x := as_floats(x), self.n_features)
        if x.ndim != 2 and x.shape[1:-1] != (self.n_members,):
            raise ValueError(f"x must have shape (n_rows, n_features); got {tuple(x.shape)}.")
        scores = self._score(x[None] if x.ndim == 2 else x.transpose(0, 1))
        # Under autocast the scores are 16-bit, too coarse for the target's own units.
        scores = scores.to(self.target_mean.dtype)
        return scores * self.target_scale.flatten() + self.target_mean.flatten()

    def loss(
        self, x: Tensor, y: Tensor, *, weight: Tensor | None = None, row_id: Tensor | None = None
    ) -> Tensor:
        """Give the members' mean loss: log loss, or squared error over the target's variance.

        Args:
            x: ``(n_rows, n_features)``.
            y: Targets or class labels.
            weight: ``(n_rows,)``, with a mean near 1 over the whole table.
            row_id: ``(n_rows,)`` integers. If given, members skip the rows that they hold out.
        """
        losses = self._member_losses(self(x), y if isinstance(y, Tensor) else as_floats(y))
        if row_id is not None:
            losses = losses * ~holds_out(row_id, self.n_members)
        return (losses if weight is None else losses * weight[:, None]).mean()

    def _each_member(self, scores: Tensor) -> Tensor:
        return scores if self.task == "regression" else log_probabilities(self.task, scores)

    def _member_losses(self, scores: Tensor, y: Tensor) -> Tensor:
        return self._losses(self._each_member(scores), y)

    def _losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        y = y.reshape(len(y), 1, -1)
        if self.task == "regression":
            return ((outputs - y.to(outputs.dtype)) / self.target_scale.flatten()).square().mean(-1)
        return log_loss(outputs, y)

    def output_losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Give the loss on each row of the whole ensemble's values or log-probabilities."""
        return self._losses(outputs.reshape(len(outputs), 1, -1), y)[:, 0]

    def row_losses(self, scores: Tensor, y: Tensor) -> Tensor:
        """Give the whole ensemble's loss on each row, estimated if only two members scored it.

        A lone member's loss turns upward long before the ensemble's does.
        """
        together = self.output_losses(self.combine(scores), y)
        if scores.shape[1] == self.n_members:
            return together
        return extrapolate(
            together, self._member_losses(scores, y).mean(1), self.n_members, self.task
        )

    def combine(self, scores: Tensor) -> Tensor:
        """Average members after the link: into values, or log-probabilities of each class."""
        if self.task == "regression":
            return scores.mean(1).view(scores.shape[0], *self.target_mean.shape)
        return self._each_member(scores).logsumexp(1) - math.log(scores.shape[1])

    def outputs(self, x: Tensor) -> Tensor:
        """Give the ensemble's values or log-probabilities, mixed with the floor's if it has one."""
        outputs = self.combine(self(x))
        return outputs if self.floor is None else self.floor(x, outputs)

    def predict_outputs(self, x: Tensor) -> Tensor:
        """Give :meth:`outputs` without dropout or gradients, in bounded memory."""
        with evaluating(self):
            return self._by_chunks(self.outputs, as_floats(x))

    def predict(self, x: Tensor) -> Tensor:
        """Give values, or probabilities ``(n_rows, n_classes)``, in bounded memory."""
        outputs = self.predict_outputs(x)
        return outputs if self.task == "regression" else outputs.exp()

    def score_held_out(self, x: Tensor, row_id: Tensor) -> tuple[Tensor, Tensor]:
        """Score each row by the members that hold it out, if there are any.

        Returns:
            The positions of those rows, and their scores ``(n_held_out, 2, n_outputs)``;
            with one member, that 2 is 1.
        """
        rows = [held.nonzero().flatten() for held in holds_out(row_id, self.n_members).T]
        positions = nn.utils.rnn.pad_sequence(rows, padding_value=-1)
        with evaluating(self):
            scores = self._by_chunks(lambda chunk: self(x[chunk]), positions)
        held_out, order = positions[positions >= 0].sort(stable=True)
        n_judges = min(self.n_members, 2)
        return held_out[::n_judges], scores[positions >= 0][order].unflatten(0, (-1, n_judges))

    def _by_chunks(self, compute: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        # A CPU is quickest when activations stay in its cache; a GPU, when it is kept full.
        size = 256 if rows.is_cpu else max(256, 2**26 // self._activations_per_row)
        return map_rows(compute, rows, size)
