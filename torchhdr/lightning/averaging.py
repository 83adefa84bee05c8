"""Weight averaging and early stopping, as a LightningModule to inherit from."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

_CHECKPOINT_KEY = "torchhdr_averaging"
# An epoch of a small table is a few steps, too few for the average to move.
_MIN_STEPS_PER_EPOCH = 40
_MIN_GAIN = 1e-3  # the share by which the loss must fall to renew patience
_EXTRA_PATIENCE = 0.4  # a run waits at least this share of the steps before its last gain


@dataclass
class _Run:
    """The state of one training run."""

    spare: list[Tensor]  # the average; or the trained weights, while the average is in use
    n_steps: int = 0
    best_state: dict[str, Tensor] | None = None
    best_loss: float = math.inf
    loss_at_gain: float = math.inf
    step_at_gain: int = 0
    n_reviews_since_gain: int = 0


class AveragedModule(LightningModule):
    """Keep a moving average of the weights, stop when it no longer improves, keep its best.

    Validation and checkpoints see the average. A subclass reports each held-out loss to
    :meth:`_review`. Lightning's own callbacks cannot do this for a module that is sized in
    ``setup``, since they copy it before that.
    """

    def __init__(self, *, average_decay: float, patience: int | None) -> None:
        super().__init__()
        self.average_decay, self.patience = average_decay, patience
        self._run: _Run | None = None
        self._resumed: dict[str, Any] | None = None
        self._weights: list[Tensor] = []
        self._average_in_use = False

    def on_train_start(self) -> None:
        """Start the average, or take up that of the checkpoint."""
        self._weights = [p.detach() for p in self.parameters() if p.requires_grad]
        self._run, self._average_in_use = _Run([w.clone() for w in self._weights]), False
        if self._resumed is not None:
            # The module was loaded with the average, and the trained weights were set aside.
            self._run = _Run(**self._resumed)
            self._run.spare = [tensor.to(self.device) for tensor in self._run.spare]
            self._resumed, self._average_in_use = None, True
            self._use_average(False)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Step, then move the average."""
        super().optimizer_step(*args, **kwargs)
        self._move_average()

    def _move_average(self) -> None:
        """Count a step. The average forgets quickly at first."""
        if self._run is not None:
            self._run.n_steps += 1
            decay = min(self.average_decay, self._run.n_steps / (self._run.n_steps + 9))
            torch._foreach_lerp_(self._run.spare, self._weights, 1 - decay)

    def _use_average(self, wanted: bool) -> None:
        if self._run is not None and wanted != self._average_in_use:
            # Values are copied, since CUDA graphs hold on to the parameters' addresses.
            previous = list(torch._foreach_mul(self._weights, 1))
            torch._foreach_copy_(self._weights, self._run.spare)
            self._run.spare, self._average_in_use = previous, wanted

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        """Put the average in the place of the trained weights, for a while."""
        was_in_use = self._average_in_use
        self._use_average(True)
        try:
            yield
        finally:
            self._use_average(was_in_use)

    def on_validation_start(self) -> None:
        """Validate the average."""
        self._use_average(True)

    def on_validation_end(self) -> None:
        """Go back to the trained weights."""
        self._use_average(False)

    def _review(self, loss: float) -> None:
        """Note the average's held-out loss, which must be the same in every process."""
        run = self._run
        if run is None or self.patience is None:
            return
        if not math.isfinite(loss) and run.best_state is None:
            raise FloatingPointError("Training diverged. Lower the learning rate.")
        run.n_reviews_since_gain += 1
        if loss < run.best_loss:
            run.best_state, run.best_loss = self._copy_average(), loss
        if loss < (1 - _MIN_GAIN) * run.loss_at_gain:
            run.loss_at_gain, run.step_at_gain, run.n_reviews_since_gain = loss, run.n_steps, 0
        long_epochs = (run.n_steps - run.step_at_gain) / _MIN_STEPS_PER_EPOCH
        # The longer a run has taken to get here, the slower its gains come.
        waited = run.n_steps >= (1 + _EXTRA_PATIENCE) * run.step_at_gain
        if min(run.n_reviews_since_gain, long_epochs) >= self.patience and waited:
            self.trainer.should_stop = True

    def _copy_average(self) -> dict[str, Tensor]:
        with self._averaged():
            return {name: tensor.clone() for name, tensor in self.state_dict().items()}

    def on_train_end(self) -> None:
        """Keep the best average, or the last if none was reviewed."""
        if self._run is not None:
            self.load_state_dict(self._run.best_state or self._copy_average())
        self._run, self._weights, self._average_in_use = None, [], False

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Save the weights that would be used: the average, or at the end, the best one."""
        run = self._run
        if run is None:
            return
        with self._averaged():
            checkpoint["state_dict"] = self._copy_average()
            if "optimizer_states" in checkpoint:
                checkpoint[_CHECKPOINT_KEY] = vars(run) | {"spare": [t.clone() for t in run.spare]}
        if run.best_state is not None and self._is_ending():
            checkpoint["state_dict"] = run.best_state

    def _is_ending(self) -> bool:
        trainer = self.trainer
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs and trainer.is_last_batch
        return trainer.should_stop or last_epoch or trainer.global_step == trainer.max_steps

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Hold on to the run's state, if training is about to resume."""
        if self._trainer is not None and self.trainer.state.fn == "fit":
            self._resumed = checkpoint.get(_CHECKPOINT_KEY)
