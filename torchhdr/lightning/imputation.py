"""Training a Sinkhorn layer with Lightning, alone or in front of another module."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import MeanMetric, MetricCollection

from torchhdr.core.checks import check_not_negative, check_positive
from torchhdr.core.draws import seeded
from torchhdr.core.fitted import evaluating
from torchhdr.impute.layer import LEARNING_RATE, SinkhornLayer
from torchhdr.lightning.batches import Rows
from torchhdr.lightning.table_module import TableModule
from torchhdr.metrics import ImputationMAE, ImputationRMSE

_JOINT_RATE_SHARE = 0.1  # of the layer's own rate, once it has been fitted alone
_LAYER_OPTIONS = ("append_mask", "categorical", "integer", "clamp", "bank_size", "sinkhorn_weight")


class SinkhornImputation(TableModule):
    """A :class:`SinkhornLayer`, sized and filled from the training loader when fitting starts.

    Alone, it learns from its own loss, and batches need no targets. With a ``downstream``
    module it is first fitted alone; then both train on the sum of the two losses.
    Validation hides 15% of the observed cells, and logs their standardized ``val_mae`` and
    ``val_rmse``; with a downstream module, also its ``val_loss``. Checkpoints hold the
    layer's bank of training rows.

    Args:
        downstream: Takes the layer's output. Pass it again to ``load_from_checkpoint``.
        criterion: Called as ``criterion(downstream(filled), y)``; needed for training it.
        imputation_weight: The weight of the layer's own loss.
        learning_rate: Of the downstream module.
        append_mask, categorical, integer, clamp, bank_size, sinkhorn_weight: The layer's.
            A TableDataModule's categories need no listing.
        seed: For the bank and the first fit.
    """

    def __init__(
        self,
        downstream: nn.Module | None = None,
        criterion: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        imputation_weight: float = 1.0,
        learning_rate: float = 1e-3,
        append_mask: bool = False,
        categorical: Sequence[int] = (),
        integer: Sequence[int] = (),
        clamp: bool = True,
        bank_size: int | None = None,
        sinkhorn_weight: float = 0.3,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_positive(learning_rate=learning_rate)
        check_not_negative(imputation_weight=imputation_weight)
        self.save_hyperparameters(ignore=["downstream", "criterion"])
        self._keep_plain_hyperparameters()
        self.downstream, self.criterion = downstream, criterion
        # Fitting replaces it, and loading resizes it.
        self.layer = SinkhornLayer(1, bank_size=bank_size, sinkhorn_weight=sinkhorn_weight)
        self.errors = MetricCollection({"mae": ImputationMAE(), "rmse": ImputationRMSE()})
        self.task_loss = MeanMetric(nan_strategy="disable")

    def forward(self, x: Tensor) -> Tensor:
        """Give the filled rows, or what the downstream module makes of them."""
        filled: Tensor = self.layer(x)
        return filled if self.downstream is None else self.downstream(filled)

    def predict(self, x: Any) -> Tensor:
        """Give the same without gradients, also for a frame like the training table."""
        with evaluating(self):
            output: Tensor = self(self.encode(x).to(self.dtype))
        return output

    def setup(self, stage: str) -> None:
        """Fill the bank from the training rows, unless that is done already."""
        super().setup(stage)
        if stage == TrainerFn.FITTING and not self.layer.fitted:
            self._build_once(partial(self._build, self._sample_training_rows(self.hparams["seed"])))

    def _build(self, sample: Rows) -> None:
        options = {name: self.hparams[name] for name in _LAYER_OPTIONS}
        if self.schema is not None:
            options["categorical"] = [*options["categorical"], *self.schema.categorical]
        self.layer = SinkhornLayer(sample.x.shape[-1], **options).fit(
            sample.x.flatten(0, -2),
            n_steps=0 if self.downstream is None else None,
            seed=self.hparams["seed"],
        )

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Use AdamW; alone, with a rate that falls to 0 over the Trainer's steps."""
        if self.downstream is not None:
            groups = self.layer.parameter_groups(_JOINT_RATE_SHARE * LEARNING_RATE)
            groups.append({"params": self.downstream.parameters()})
            return torch.optim.AdamW(groups, self.hparams["learning_rate"])
        optimizer = torch.optim.AdamW(self.layer.parameter_groups())
        n_steps = self.trainer.estimated_stepping_batches
        if not 0 < n_steps < torch.inf:
            return optimizer
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(n_steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, batch: Any) -> Tensor:
        """Give the layer's own loss, plus the task's if there is one."""
        rows = Rows.of(batch)
        loss: Tensor = self.hparams["imputation_weight"] * self.layer.loss(rows.x)
        return loss if self.downstream is None else loss + self._task_loss(rows)

    def on_train_epoch_end(self) -> None:
        """Let the bank's own holes gain from the training."""
        if self.downstream is None:
            self.layer.refresh_bank()

    def _task_loss(self, rows: Rows) -> Tensor:
        if self.criterion is None:
            raise ValueError("A downstream module needs a criterion, such as nn.MSELoss().")
        outputs, y = self(rows.x), rows.target
        # Torch's own losses would broadcast a column against a vector, into a square.
        if self.criterion.__module__.startswith("torch.") and outputs.numel() == y.numel():
            y = y.reshape(outputs.shape).to(torch.promote_types(outputs.dtype, torch.float32))
        return self.criterion(outputs, y)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        """Score a batch, hiding the same cells in every epoch."""
        rows = self._without_repeats(batch, batch_idx)
        if not len(rows.x):
            return
        generator = seeded(batch_idx)
        self.errors.update(*self.layer.refill_hidden(rows.x, generator=generator))
        if self.downstream is not None:
            self.task_loss.update(self._task_loss(rows), len(rows.x))

    def on_validation_epoch_end(self) -> None:
        """Log the metrics."""
        results = self.errors.compute()
        if self.downstream is not None:
            results["loss"] = self.task_loss.compute()
        self._log_scores(results)
        self.errors.reset()
        self.task_loss.reset()
