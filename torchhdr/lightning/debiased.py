"""Training a debiased linear model with Lightning."""

from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor

from torchhdr.core.checks import check_training_rows
from torchhdr.core.tasks import Task
from torchhdr.lightning.stream_module import StreamModule
from torchhdr.online.debiased import DebiasedLinear
from torchhdr.online.minibatch import AveragedDescent


class DebiasedRegression(StreamModule):
    """A :class:`DebiasedLinear`, trained by averaged SGD with a step that needs no tuning.

    One epoch suits a long stream. More help a small table, and are safe: rows that come again
    are not taken for new ones. Validation logs ``val_loss``, ``val_rmse`` and ``val_mae``.

    Args:
        penalty: The layer's.

    Attributes:
        linear: The layer, which holds the average of the iterates. It works without Lightning.
    """

    table_size: Tensor  # (), the most distinct rows that the training data is known to hold

    def __init__(self, *, penalty: float = 0.0) -> None:
        super().__init__()
        self.save_hyperparameters()
        self._keep_plain_hyperparameters()
        self.linear = DebiasedLinear(penalty=penalty)
        self.descent = AveragedDescent()
        self.register_buffer("table_size", torch.zeros((), dtype=torch.long))
        self._epoch_rows = 0

    @property
    def task(self) -> Task:
        """Always regression."""
        return "regression"

    def _is_fitted(self) -> bool:
        return self.linear.n_features > 0

    def forward(self, x: Tensor) -> Tensor:
        """Give ``(n_rows,)``, or ``(n_rows, n_targets)`` for several."""
        return self.linear(self._design(x)).squeeze(-1)

    def mean_and_variance(self, x: Any) -> tuple[Tensor, Tensor]:
        """Give what :meth:`predict` does, and the variance given the cells that a row has."""
        with torch.no_grad():
            mean, variance = self.linear.mean_and_variance(self._design(self.encode(x)))
        return mean.squeeze(-1), variance.squeeze(-1)

    def on_train_epoch_start(self) -> None:
        """Take the size of the table from its dataset, if that has one."""
        self._epoch_rows = 0
        dataset = getattr(self.trainer.train_dataloader, "dataset", None)
        if isinstance(dataset, Sized):
            self.table_size.clamp_(min=len(dataset))

    def _learn(self, x: Tensor, y: Tensor) -> None:
        linear = self.linear
        if not self._is_fitted():
            check_training_rows(x)
            linear = DebiasedLinear(x.shape[1], y.shape[1:].numel(), penalty=linear.penalty)
            linear.to(self.placeholder)
        # A dataset without a size may repeat itself in every epoch.
        linear.table_size = max(int(self.table_size), self._epoch_rows + len(x))
        self.descent.step(linear, x, y)
        self.linear, self._epoch_rows = linear, self._epoch_rows + len(x)
        self.table_size.fill_(linear.table_size)

    def on_train_end(self) -> None:
        """Refuse a column that never had a value."""
        self.linear.check_observed()
