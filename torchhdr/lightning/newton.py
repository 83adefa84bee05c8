"""Running stochastic Newton with Lightning."""

from torch import Tensor

from torchhdr.core.checks import check_choice
from torchhdr.core.tasks import TASKS, Task, log_probabilities
from torchhdr.lightning.stream_module import StreamModule
from torchhdr.online.newton import StochasticNewton


class NewtonModel(StreamModule):
    """A :class:`StochasticNewton` that takes a block step on each batch. One epoch is enough.

    Validation logs ``val_loss`` and the task's metrics. A checkpoint from early in a stream
    holds its rows, as the layer does.

    Args:
        task: "regression", "binary" or "multiclass"; may be left to a TableDataModule.
        n_classes: For "multiclass"; known to a TableDataModule.
        penalty, averaged: The layer's.

    Attributes:
        model: The layer. It works without Lightning.
    """

    def __init__(
        self,
        task: Task | None = None,
        *,
        n_classes: int | None = None,
        penalty: float | None = None,
        averaged: bool = False,
    ) -> None:
        super().__init__()
        if task is not None:
            check_choice("task", task, TASKS)
        self.save_hyperparameters()
        self._keep_plain_hyperparameters()
        # The first batch replaces it, and loading resizes it.
        self.model = StochasticNewton(penalty=penalty, averaged=averaged)

    @property
    def task(self) -> Task | None:
        """The task, if it is known yet."""
        task: Task | None = self.model.task if self._is_fitted() else self.hparams["task"]
        return task

    def _is_fitted(self) -> bool:
        return self.model.n_rows > 0

    def forward(self, x: Tensor) -> Tensor:
        """Give values ``(n_rows,)`` or ``(n_rows, n_targets)``, or log-probabilities."""
        scores: Tensor = self.model(self._design(x))
        task = self.model.task
        return scores.squeeze(-1) if task == "regression" else log_probabilities(task, scores)

    def _learn(self, x: Tensor, y: Tensor) -> None:
        if not self._is_fitted():
            options = {name: self.hparams[name] for name in ("n_classes", "penalty", "averaged")}
            task = self.task or (self.target.task if self.target else None)
            if task is None:
                raise ValueError(f"Give NewtonModel a task, one of {list(TASKS)}.")
            if self.target is not None:
                options["n_classes"] = len(self.target.classes) or None
            self.model = StochasticNewton(0, task, **options).to(x.device)
        self.model.update(x, y)

    def on_train_end(self) -> None:
        """Refuse a column that never had a value."""
        self.model.check_observed()
