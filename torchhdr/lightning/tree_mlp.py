"""Training a tree-initialized MLP with Lightning."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from torchhdr.core.checks import check_choice, check_counts, check_positive
from torchhdr.core.chunks import map_rows
from torchhdr.core.fitted import evaluating
from torchhdr.core.tasks import TASKS, Task
from torchhdr.forests.deep import grow_cascade
from torchhdr.impute.base import ImputationLayer
from torchhdr.lightning.averaging import AveragedModule
from torchhdr.lightning.batches import Rows
from torchhdr.lightning.graphs import GraphedLoss, WholeSteps, can_replay, is_step_watched
from torchhdr.lightning.scores import Scores
from torchhdr.lightning.table_module import TableModule
from torchhdr.trees.floor import SHARES, ForestFloor
from torchhdr.trees.forest import Cascade
from torchhdr.trees.network import TreeNetwork
from torchhdr.trees.readers import read_cascade
from torchhdr.trees.recipes import RECIPES, Recipe

_FITTED = "fitted"  # stands for the user's model among the hyperparameters
_N_PROBES = 64
_TRAINER_DEFAULT_EPOCHS = 1000


class TreeMLP(AveragedModule, TableModule):
    """An MLP initialized from trees, for regression or classification.

    When fitting starts it samples the training loader, grows its forests and builds its
    network. Each member holds out an eighth of the rows, which gives ``val_loss`` and early
    stopping without a validation set. If there is a validation loader, that decides instead.
    Training ends on the best moving average of the weights.

    Args:
        task: "regression", "binary" or "multiclass"; may be left to a TableDataModule.
        recipe: "ensemble" for :class:`ForestMLP`, "dense" for the paper's network, or "random"
            for that network with ReLU units and no trees.
        forest: "xgboost" or "random_forest" to grow one, or a fitted model for
            :meth:`TreeNetwork.from_model`. A fitted model may have seen any training row, so
            only a validation loader can then stop training early. Predictions are then mixed
            with the forest's, so that they are never worse on those rows. With the dense
            recipe, it may also be "deep_forest".
        categorical: The columns of ``x`` that hold category codes; known to a TableDataModule.
        n_classes: If None, the largest label plus one.
        n_members, n_trees, depth, width, dropout: As in :meth:`ForestMLP.from_data`.
            If None, the recipe's own.
        learning_rate: If None, the recipe's own.
        patience: Epochs without a gain of 0.1% before stopping, an epoch counting as at least 40
            steps. A long run also waits 40% of the steps that led to its last gain.
            If None, training runs to the Trainer's limit and keeps the last average.
        seed: For the forests and the initial weights. Dropout follows torch's generator.
        input_module: Applied to ``x`` first, and trained too; trees are grown on its output.
            An imputation layer is fitted first, and its own loss is kept. Pass the module
            again to ``load_from_checkpoint``.
        cuda_graphs: Whether steps on one GPU may be replayed as CUDA graphs.

    Attributes:
        network: The :class:`ForestMLP` or dense network, usable without Lightning.
    """

    def __init__(
        self,
        task: Task | None = None,
        *,
        recipe: Recipe = "ensemble",
        forest: Any = "xgboost",
        categorical: Sequence[int] = (),
        n_classes: int | None = None,
        n_members: int | None = None,
        n_trees: int | None = None,
        depth: int | None = None,
        width: int | None = None,
        dropout: float | None = None,
        learning_rate: float | None = None,
        patience: int | None = 5,
        seed: int = 0,
        input_module: nn.Module | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        check_choice("recipe", recipe, RECIPES)
        check_positive(learning_rate=learning_rate)
        check_counts(patience=patience)
        if task is not None:
            check_choice("task", task, TASKS)
        super().__init__(average_decay=RECIPES[recipe].average_decay, patience=patience)
        self.save_hyperparameters(ignore=["input_module"])
        self._source: Cascade | None = None
        if not isinstance(forest, str):
            self._source, forest = read_cascade(forest), _FITTED
        # As a submodule under LightningCLI, it has been handed its owner's arguments instead.
        own = inspect.signature(TreeMLP).parameters.keys() - {"input_module"}
        self._keep_plain_hyperparameters(**{k: v for k, v in locals().items() if k in own})
        RECIPES[recipe].check_options(self.hparams)
        check_choice("forest", forest, (*RECIPES[recipe].forest_kinds, _FITTED))

        self.input_module = nn.Identity() if input_module is None else input_module
        self.network = RECIPES[recipe].network()
        self._sample: Rows | None = None
        self._scores: Scores | None = None
        self._unmixed: list[tuple[Tensor, Tensor, Rows]] = []
        self._loss: Callable[..., Tensor] = self._network_loss
        self._steps: WholeSteps | None = None
        # Set by an estimator, whose batches then hold several steps and share Lightning's cost.
        self._rows_per_step: int | None = None

    @property
    def task(self) -> Task | None:
        """The task, if it is known yet."""
        task: Task | None = self.network.task if self.network.n_features else self.hparams["task"]
        return task

    def forward(self, x: Tensor) -> Tensor:
        """Give values shaped like the target, or log-probabilities ``(n_rows, n_classes)``."""
        return self.network.outputs(self.input_module(x))

    def predict(self, x: Any) -> Tensor:
        """Give values or probabilities for a tensor, or for a frame like the training table."""
        with evaluating(self):
            return self.network.predict(self.input_module(self.encode(x)))

    def setup(self, stage: str) -> None:
        """Build the network from the training rows, unless it is built already."""
        super().setup(stage)
        if stage != TrainerFn.FITTING:
            return
        self._check_will_stop()
        data, built = self.table, self.network.n_features > 0
        if data is not None and self._source is not None and not built:
            data.adopt(self._source.columns.schema_for(data.features), None)
        sample = self._sample_training_rows(self.hparams["seed"])
        if not built:
            self._build_once(partial(self._build, sample))
        self._sample = None if self.hparams["forest"] == _FITTED else sample

    def _check_will_stop(self) -> None:
        trainer, judged = self.trainer, self.hparams["forest"] != _FITTED
        unlimited = trainer.max_epochs == _TRAINER_DEFAULT_EPOCHS and trainer.max_steps < 0
        if unlimited and self.patience is not None and not (judged or self._has_validation_rows()):
            raise ValueError(
                "A fitted forest may have seen any training row, so none can decide when to stop. "
                "Pass a validation loader of rows that it never saw, or set max_epochs "
                f"to other than the default of {_TRAINER_DEFAULT_EPOCHS}."
            )

    def _build(self, sample: Rows) -> None:
        options, layer = dict(self.hparams), self.input_module
        if self.schema is not None and self.target is not None:
            self._check_task(self.task)
            options |= {"task": self.task or self.target.task}
            options["n_classes"] = len(self.target.classes) or None
            if isinstance(layer, nn.Identity | ImputationLayer):
                options["categorical"] = sorted({*options["categorical"], *self.schema.categorical})
        elif self.schema is not None:
            raise ValueError("The TableDataModule needs a target (--data.target).")
        if options["task"] is None:
            raise ValueError(f"Give TreeMLP a task, one of {list(TASKS)}.")
        if isinstance(layer, ImputationLayer):
            _prepare_imputer(layer, sample.x, options["categorical"], options["seed"])
        layer.to(self.device)
        recipe = RECIPES[options["recipe"]]
        x, forest = self._inputs(sample.x.to(self.device)).cpu(), self._source or options["forest"]
        options["forest"] = grow_cascade if forest == "deep_forest" else forest
        network = recipe.build(x, sample.target.cpu(), options, sample.weight, sample.ids())
        if self._source is not None and self._has_validation_rows():
            network.floor = ForestFloor.for_outputs(
                TreeNetwork.from_model(self._source, "cpu"),
                x[:_N_PROBES],
                network.predict(x[:_N_PROBES]),
                classifies=network.task != "regression",
            )
        self.network.load_state_dict(network.state_dict())

    def _inputs(self, x: Tensor) -> Tensor:
        if isinstance(self.input_module, nn.Identity):
            return x
        with evaluating(self.input_module):
            return map_rows(self.input_module, x.to(self.dtype), 1024)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Use AdamW, with the network's own groups."""
        groups = self.network.parameter_groups(self.hparams["learning_rate"])
        upstream = [p for p in self.input_module.parameters() if p.requires_grad]
        if upstream:
            groups.append({"params": upstream, "lr": groups[-1]["lr"], "weight_decay": 0.0})
        # Under mixed precision, Lightning cannot clip the gradients of a fused optimizer.
        return torch.optim.AdamW(groups, fused=not self.trainer.gradient_clip_val)

    def on_train_start(self) -> None:
        """Choose how steps run, and which rows judge them."""
        super().on_train_start()
        # An input module of unknown code may not be safe to capture.
        plain = isinstance(self.input_module, nn.Identity)
        replay = self.hparams["cuda_graphs"] and plain and can_replay(self.trainer)
        self._loss = GraphedLoss(self._network_loss, self.network) if replay else self._network_loss
        self._steps = None
        if self._rows_per_step or (replay and not is_step_watched(self.trainer, TreeMLP)):
            self._steps = WholeSteps(self._network_loss, self.trainer.optimizers[0], replay=replay)
        if self._has_validation_rows():
            self._sample = None

    def _network_loss(self, x: Tensor, y: Tensor, row_id: Tensor, *weight: Tensor) -> Tensor:
        return self.network.loss(x, y, row_id=row_id, weight=weight[0] if weight else None)

    def training_step(self, batch: Any) -> Tensor:
        """Give the loss. Nothing is logged here: that would cost more than a step on a GPU."""
        rows = Rows.of(batch)
        weight = () if rows.weight is None else (rows.weight,)
        tensors = (self.input_module(rows.x), rows.target, rows.ids(), *weight)
        if self._steps is not None:
            size = self._rows_per_step or len(rows.x)
            for part in zip(*(tensor.split(size) for tensor in tensors), strict=True):
                loss: Tensor = self._steps.take(*part)
                self._move_average()
            return loss
        loss = self._loss(*tensors)
        if isinstance(self.input_module, ImputationLayer):
            loss = loss + self.input_module.loss(rows.x)
        return loss

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """Differentiate, unless the step was taken whole."""
        if self._steps is None:
            super().backward(*args, **kwargs)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        """Leave the update to ``training_step``, for as long as that can take steps whole."""
        if self._steps is not None and self._steps.is_stale():
            self._steps = None
        if self._steps is None:
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        else:
            optimizer_closure()

    def on_train_epoch_end(self) -> None:
        """Score each sampled row by the members that hold it out."""
        if self._sample is None:
            return
        rows = self._sample.to(self.device)
        with self._averaged():
            held_out, scores = self.network.score_held_out(self._inputs(rows.x), rows.ids())
        if len(held_out):
            rows = rows.take(held_out)
            losses = self.network.row_losses(scores, rows.target)
            self._update_scores(self.network.combine(scores), rows, losses)
            self._report()

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        """Score a batch."""
        rows = self._without_repeats(batch, batch_idx)
        if not len(rows.x):
            return
        x, network = self.input_module(rows.x), self.network
        if network.floor is not None and self.trainer.state.fn == TrainerFn.FITTING:
            self._unmixed.append((network.combine(network(x)), network.floor.predict(x), rows))
        else:
            self._update_scores(network.outputs(x), rows)

    def on_validation_epoch_end(self) -> None:
        """Log ``val_loss`` and the task's metrics."""
        if self._unmixed and self.network.floor is not None:
            self._choose_share(self.network.floor)
        self._report()

    def _choose_share(self, floor: ForestFloor) -> None:
        batches, self._unmixed = list(zip(*self._unmixed, strict=True)), []
        outputs, own, rows = torch.cat(batches[0]), torch.cat(batches[1]), Rows.join(batches[2])
        losses = [
            self.network.output_losses(floor.mix(outputs, own, s), rows.target) for s in SHARES
        ]
        totals = (torch.stack(losses) * (1 if rows.weight is None else rows.weight)).sum(1)
        if not self.trainer.sanity_checking:
            floor.share.fill_(SHARES[self.trainer.strategy.reduce(totals).argmin()])
        self._update_scores(floor.mix(outputs, own, floor.share), rows)

    def _update_scores(self, outputs: Tensor, rows: Rows, losses: Tensor | None = None) -> None:
        if self._scores is None:
            self._scores = Scores(self.network.task, self.device)
        losses = self.network.output_losses(outputs, rows.target) if losses is None else losses
        self._scores.update(outputs, rows.target, losses, rows.weight)

    def _report(self) -> None:
        scores, self._scores = self._scores, None
        if scores is not None:
            self._log_scores(results := scores.compute())
            self._review(float(results["loss"]))

    def teardown(self, stage: str) -> None:
        """Let go of the training rows and the graphs."""
        self._sample, self._steps, self._loss = None, None, self._network_loss


def _prepare_imputer(layer: ImputationLayer, x: Tensor, categorical: list[int], seed: int) -> None:
    """Fit the layer if need be; it must not fill a category with a value between two codes."""
    unknown = sorted(set(categorical) - set(layer.codec.categorical))
    if not layer.fitted:
        layer.codec.categorical += [column for column in unknown if column < layer.n_features]
        layer.fit(x, seed=seed)
    elif unknown:
        raise ValueError(f"Columns {unknown} are categorical, but the fitted layer took numbers.")
