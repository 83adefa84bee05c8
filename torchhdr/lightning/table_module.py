"""What the modules that are built from their training table share."""

import copy
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler
from torchmetrics.utilities.distributed import gather_all_tensors

from torchhdr.core.checks import as_floats
from torchhdr.core.fitted import from_json_tensor, to_json_tensor
from torchhdr.core.schema import Schema
from torchhdr.core.tasks import Task
from torchhdr.lightning.batches import Rows, sample_rows
from torchhdr.lightning.data import Split, TableDataModule
from torchhdr.tables.target import Target

_MAX_SAMPLED_ROWS = 200_000


class TableModule(LightningModule):
    """A module that samples its training rows, and remembers how they were encoded.

    Attributes:
        schema, target: How a TableDataModule encoded the training table, or None.
    """

    def __init__(self) -> None:
        super().__init__()
        self.schema: Schema | None = None
        self.target: Target | None = None
        self.split: Split | None = None

    @property
    def table(self) -> TableDataModule | None:
        """The Trainer's data, if it is a table."""
        data = getattr(self._trainer, "datamodule", None)
        return data if isinstance(data, TableDataModule) else None

    def setup(self, stage: str) -> None:
        """Have a new table coded as the training table was."""
        if self.table is not None and self.schema is not None:
            self.table.adopt(self.schema, self.target)

    def _sample_training_rows(self, seed: int) -> Rows:
        """Draw up to 200,000 rows, from all processes' shares."""
        # Lightning has no public way to the loader this early, and later is too late for DDP.
        loader = self.trainer.fit_loop._data_source.dataloader()
        return sample_rows(loader, _MAX_SAMPLED_ROWS, seed)

    def _has_validation_rows(self) -> bool:
        """Tell whether fitting will validate, even before Lightning has opened that loader."""
        source = self.trainer.fit_loop.epoch_loop.val_loop._data_source
        return self.trainer.enable_validation and source.dataloader() != []

    def _remember_table(self) -> None:
        """Note how the Trainer's table, if it has one, is encoded and split."""
        if (table := self.table) is not None:
            self.schema, self.target, self.split = table.schema, table.target, table.split

    def _check_task(self, task: Task | None) -> None:
        """Raise if the model is for regression and the table has classes, or the reverse."""
        if task and self.target and (task == "regression") == bool(self.target.classes):
            raise ValueError(f"The model's task is {task}; the data's, {self.target.task}.")

    def _build_once(self, build: Callable[[], None]) -> None:
        """Build in the first process and copy to the others, unless a checkpoint is coming."""
        if _is_resuming():
            return
        self._remember_table()
        if self.trainer.is_global_zero:
            build()
        if self.trainer.world_size > 1:
            state = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
            self.load_state_dict(self.trainer.strategy.broadcast(state))

    def _without_repeats(self, batch: Any, batch_idx: int) -> Rows:
        """Drop the row that DistributedSampler repeats to give the processes equal shares."""
        rows, trainer = Rows.of(batch), self.trainer
        loader: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        loader = trainer.train_dataloader if trainer.training else loader
        sampler = getattr(loader, "sampler", None)
        if not isinstance(sampler, DistributedSampler) or not loader.batch_size:
            return rows
        n_own = max(1, len(range(sampler.rank, len(loader.dataset), sampler.num_replicas)))
        return rows.take(slice(n_own - batch_idx * loader.batch_size))

    def _pool_rows(self, rows: Tensor) -> Tensor:
        """Join every process's rows, of which some may have fewer."""
        if self.trainer.world_size == 1:
            return rows
        return torch.cat(gather_all_tensors(rows))

    def encode(self, x: Any) -> Tensor:
        """Take a tensor as it is, and code a frame or an array like the training table."""
        if not isinstance(x, Tensor):
            x = as_floats(x if self.schema is None else self.schema.encode_finite(x))
        return x.to(self.device)

    def predict(self, x: Any) -> Tensor:
        """Give values or probabilities for a tensor, or for a frame like the training table."""
        raise NotImplementedError

    def predict_step(self, batch: Any) -> Tensor:
        """Give what :meth:`predict` does."""
        return self.predict(Rows.of(batch).x)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        """Score a batch as validation does."""
        self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        """Log as validation does."""
        self.on_validation_epoch_end()

    def _log_scores(self, scores: Mapping[str, Tensor]) -> None:
        """Log metrics as ``test_...`` in a test, and otherwise as ``val_...``."""
        prefix = "test" if self.trainer.testing else "val"
        named = {f"{prefix}_{name}": value for name, value in scores.items()}
        self.log_dict(named, prog_bar=True, sync_dist=True)

    def get_extra_state(self) -> Tensor:
        """Save the encoding."""
        parts = {"schema": self.schema, "target": self.target}
        plain = {name: part and part.to_dict() for name, part in parts.items()}
        return to_json_tensor(plain | {"split": self.split})

    def set_extra_state(self, state: Tensor) -> None:
        """Load it."""
        parts = from_json_tensor(state)
        self.schema = parts["schema"] and Schema.from_dict(parts["schema"])
        self.target = parts["target"] and Target.from_dict(parts["target"])
        self.split = Split(*parts["split"]) if parts.get("split") else None
        TableModule.setup(self, "load")

    def _keep_plain_hyperparameters(self, **replacements: Any) -> None:
        """Leave only plain values, so that checkpoints load with ``weights_only=True``."""
        for name, value in (dict(self.hparams) | replacements).items():
            self.hparams[name] = _plain(value)
        self._hparams_initial = copy.deepcopy(self.hparams)


def _is_resuming() -> bool:
    # Lightning reveals the checkpoint only after setup, and has no later hook before DDP starts.
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(f.f_locals.get("ckpt_path") for f in frames if f.f_code is Trainer._run.__code__)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
