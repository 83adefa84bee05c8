"""Calibrating a trained classifier with Lightning."""

from typing import Any, Literal

import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from torchhdr.calibrate.calibrator import SMPCalibrator, as_class_logits
from torchhdr.calibrate.head import SMPHead
from torchhdr.core.checks import check_choice
from torchhdr.core.fitted import evaluating
from torchhdr.lightning.batches import Rows
from torchhdr.lightning.stepless import SteplessModule
from torchhdr.lightning.table_module import TableModule
from torchhdr.metrics.calibration import CalibrationScores


class SMPCalibration(SteplessModule):
    """A trained classifier, followed by an :class:`SMPCalibrator` or an :class:`SMPHead`.

    ``Trainer.fit`` makes one pass over held-out rows, from all processes, and leaves the
    classifier as it is. The rows are the validation loader's if there is one; a lone loader
    is taken to be held out. Validation and testing log ``log_loss``, ``brier`` and
    ``calibration_error``, each also with the suffix ``_before``.

    Args:
        module: Gives logits or log-probabilities. Pass it again to ``load_from_checkpoint``.
        weights: A checkpoint to load into ``module`` when fitting starts.
        last_layer: The name of a submodule. If given, its inputs are the features of an
            :class:`SMPHead`, and checkpoints hold those of the held-out rows.
        penalty, virtual_weight: If None, the calibrator's or the head's own.

    Attributes:
        head: The calibrator or the head, usable without Lightning.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        weights: str | None = None,
        last_layer: str | None = None,
        penalty: float | Literal["loo", "theory"] | None = None,
        virtual_weight: float | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=["module"])
        self._keep_plain_hyperparameters(weights=weights and str(weights))
        if last_layer is not None:
            check_choice("last_layer", last_layer, [name for name, _ in module.named_modules()][1:])
        options: dict[str, Any] = {} if penalty is None else {"penalty": penalty}
        build = SMPCalibrator if last_layer is None else SMPHead
        self.module, self.head = module, build(virtual_weight=virtual_weight, **options)
        self.before, self.after = CalibrationScores(), CalibrationScores()
        self._held_out: dict[str, list[Tensor]] = {}

    def _head_inputs(self, x: Any) -> dict[str, Tensor]:
        inputs: dict[str, Tensor] = {}

        def keep(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            inputs["features"] = arguments[0].flatten(1)

        name = self.hparams["last_layer"]
        if name is None:
            return {"logits": as_class_logits(self.module(x))}
        with self.module.get_submodule(name).register_forward_pre_hook(keep):
            inputs["logits"] = as_class_logits(self.module(x))
        return inputs

    def forward(self, x: Any) -> Tensor:
        """Give calibrated log-probabilities, ``(n_rows, n_classes)``."""
        calibrated: Tensor = self.head(**self._head_inputs(x))
        return calibrated

    def predict(self, x: Any) -> Tensor:
        """Give probabilities for a tensor, or for a frame like the training table."""
        rows = self.encode(x)
        with evaluating(self):
            calibrated: Tensor = self(rows.to(self.dtype) if rows.is_floating_point() else rows)
        return calibrated.exp()

    def setup(self, stage: str) -> None:
        """Code a table as the classifier expects, and point fitting at the held-out rows."""
        if stage == TrainerFn.FITTING:
            if self.hparams["weights"] is not None:
                saved = torch.load(self.hparams["weights"], "cpu", weights_only=True)
                self.module.load_state_dict(saved.get("state_dict", saved))
            if getattr(self.module, "task", None) == "regression":
                raise ValueError(
                    "This calibrates classifiers. For regression, use GaussianSMPHead."
                )
            if isinstance(self.module, TableModule):
                self.schema, self.target = self.module.schema, self.module.target
        super().setup(stage)
        if stage == TrainerFn.FITTING:
            self._fit_on_validation_rows()

    def _fit_on_validation_rows(self) -> None:
        loop = self.trainer.fit_loop
        training, validation = loop._data_source, loop.epoch_loop.val_loop._data_source
        if validation.is_defined() and validation.dataloader() != []:
            training.instance, training.name = validation.instance, validation.name
        elif self.trainer.datamodule is not None:  # type: ignore[attr-defined]
            raise ValueError(
                "Calibration needs rows that the classifier never saw, and this data module has "
                "no validation rows. Set val_fraction before training, or pass a held-out loader."
            )
        # It may have no epochs left, and its callbacks would delete the classifier's checkpoint.
        if loop.total_batch_idx >= 0:
            raise ValueError("This Trainer has fitted a model already. Calibrate with a new one.")
        self._remember_table()
        now, then = self.split, getattr(self.module, "split", None)
        if now and then and now.n_rows == then.n_rows and not now.avoids_training_rows_of(then):
            raise ValueError(
                f"The classifier was trained on some of these validation rows: it held out "
                f"{then.held_out:.0%} of this table, with seed {then.seed}. Split it in the same "
                "way, with val_fraction set in training too."
            )

    def on_train_start(self) -> None:
        """Start with no rows."""
        self._held_out = {}

    def training_step(self, batch: Any, batch_idx: int) -> None:
        """Keep the classifier's outputs."""
        self._count_step()
        rows, n_own = Rows.of(batch), len(self._without_repeats(batch, batch_idx).x)
        if not len(rows.x):
            return
        with evaluating(self.module):
            parts = self._head_inputs(rows.x) | {"labels": rows.target.flatten()}
        if rows.weight is not None:
            if isinstance(self.head, SMPHead):
                raise ValueError("With last_layer, rows cannot have weights.")
            parts["weight"] = rows.weight
        for name, part in parts.items():
            self._held_out.setdefault(name, []).append(part[:n_own])

    def on_train_epoch_end(self) -> None:
        """Fit on the rows of all processes, and stop."""
        if self._held_out:
            rows: dict[str, Any] = {
                name: self._pool_rows(torch.cat(parts)) for name, parts in self._held_out.items()
            }
            self.head.fit(**rows)
            self._held_out, self.trainer.should_stop = {}, True

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        """Score a batch before and after. Rows that are being fitted on would flatter both."""
        if self.trainer.state.fn != TrainerFn.FITTING:
            if batch_idx == 0:
                self.before.reset()
                self.after.reset()
            rows = self._without_repeats(batch, batch_idx)
            if len(rows.x):
                inputs = self._head_inputs(rows.x)
                self.before.update(inputs["logits"].log_softmax(1), rows.target)
                self.after.update(self.head(**inputs), rows.target)

    def on_validation_epoch_end(self) -> None:
        """Log the scores."""
        if self.trainer.state.fn != TrainerFn.FITTING:
            before = {f"{name}_before": value for name, value in self.before.compute().items()}
            self._log_scores(before | self.after.compute())

    def plot_reliability(self, ax: Any = None) -> Any:
        """Draw the last validation's or test's reliability diagram, and give its figure."""
        figure, ax = self.before.plot(ax, "before")
        self.after.plot(ax, "after")
        return figure
