"""What the modules that take their own steps on a stream share."""

from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from torchhdr.core.design import with_indicators
from torchhdr.core.tasks import Task, log_loss
from torchhdr.lightning.scores import Scores
from torchhdr.lightning.stepless import SteplessModule


class StreamModule(SteplessModule):
    """A linear model that takes its sizes from the first batch, and one step on every batch.

    Nothing is read ahead, so a stream that can be read only once loses no rows. Under DDP the
    processes pool their batches and all take the same step, which keeps their means, rates and
    Hessians equal too. A subclass gives :meth:`_learn`, ``forward`` and ``task``.
    """

    def __init__(self) -> None:
        super().__init__()
        self._scores: Scores | None = None

    @property
    def task(self) -> Task | None:
        """The task, if it is known yet."""
        raise NotImplementedError

    def _learn(self, x: Tensor, y: Tensor) -> None:
        """Take a step on rows of the design matrix."""
        raise NotImplementedError

    def _design(self, x: Tensor) -> Tensor:
        """Replace a table's category codes by indicators of every level but the first."""
        return x if self.schema is None else with_indicators(self.schema, x, drop_first=True)

    def predict(self, x: Any) -> Tensor:
        """Give values or probabilities for a tensor, or for a frame like the training table."""
        with torch.no_grad():
            outputs: Tensor = self(self.encode(x))
        return outputs if self.task == "regression" else outputs.exp()

    def setup(self, stage: str) -> None:
        """Remember how a table is encoded."""
        super().setup(stage)
        if stage == TrainerFn.FITTING and self.table is not None:
            self._remember_table()
            self._check_task(self.task)

    def training_step(self, batch: Any, batch_idx: int) -> None:
        """Learn from the batches of all processes."""
        rows = self._without_repeats(batch, batch_idx)
        if rows.weight is not None:
            raise ValueError(f"{type(self).__name__} takes no weights for its rows.")
        x, y = self._pool_rows(rows.x), self._pool_rows(rows.target)
        self._learn(self._design(x), y)
        self._count_step()

    def _is_fitted(self) -> bool:
        """Tell whether any step has been taken."""
        raise NotImplementedError

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        """Score a batch."""
        rows = self._without_repeats(batch, batch_idx)
        if not len(rows.x) or (self.trainer.sanity_checking and not self._is_fitted()):
            return
        outputs, y, task = self(rows.x), rows.target, self.task or "regression"
        if task == "regression":
            losses = (outputs - y.view_as(outputs)).square().view(len(y), -1).mean(1)
        else:
            losses = log_loss(outputs, y.view(-1, 1))
        self._scores = self._scores or Scores(task, self.device)
        self._scores.update(outputs, y, losses, rows.weight)

    def on_validation_epoch_end(self) -> None:
        """Log ``val_loss`` or ``test_loss``, and the task's metrics."""
        scores, self._scores = self._scores, None
        if scores is not None:
            self._log_scores(scores.compute())
