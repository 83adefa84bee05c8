"""Running Lightning on an estimator's behalf, quietly and without side effects."""

import signal
import threading
import time
from contextlib import nullcontext
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer
from rich import progress
from rich.console import Console
from torch.utils.data import DataLoader

from torchhdr.core.logs import quietly


class _Deadline(Callback):
    def __init__(self, moment: float) -> None:
        self.moment = moment

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop |= time.monotonic() >= self.moment


class _Watcher(Callback):
    """Shows progress, and keeps each epoch's held-out metrics."""

    def __init__(self, bar: progress.Progress) -> None:
        self.bar, self.task = bar, bar.add_task("preparing", total=None)
        self.history: list[dict[str, float]] = []

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._record(trainer)
        best = min((metrics["loss"] for metrics in self.history), default=None)
        text = f"epoch {trainer.current_epoch + 1}"
        text += "" if best is None else f", best held-out loss {best:.4f}"
        self.bar.update(
            self.task, description=text, completed=0, total=trainer.num_training_batches
        )

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        # The bar never fills, since rich would then stop its clock.
        self.bar.update(self.task, completed=index)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._record(trainer)

    def _record(self, trainer: Trainer) -> None:
        metrics = {k.removeprefix("val_"): float(v) for k, v in trainer.callback_metrics.items()}
        if metrics:
            self.history.append(metrics)


def train(
    module: LightningModule,
    loader: DataLoader[Any],
    validation: DataLoader[Any] | None,
    *,
    device: torch.device,
    max_epochs: int,
    deadline: float | None,
    show_progress: bool | None,
    seed: int,
) -> list[dict[str, float]]:
    """Fit the module, and give each epoch's held-out metrics.

    ``deadline`` is a reading of ``time.monotonic``.
    """
    console = Console(stderr=True)
    if show_progress is None:
        show_progress = console.is_terminal or console.is_jupyter
    bar = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        console=console,
        refresh_per_second=4,
    )
    watcher, on_interrupt = _Watcher(bar), signal.getsignal(signal.SIGINT)
    gpus = []
    if device.type == "cuda":
        gpus.append(torch.cuda.current_device() if device.index is None else device.index)
    with (
        quietly("lightning.pytorch", "lightning.fabric"),
        torch.random.fork_rng(gpus),
        torch.cuda.device(gpus[0]) if gpus else nullcontext(),  # Lightning leaves its own current
        torch.enable_grad(),
        bar if show_progress else nullcontext(),
    ):
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        trainer = Trainer(
            accelerator=device.type,
            devices=gpus or 1,
            max_epochs=max_epochs,
            callbacks=[watcher] if deadline is None else [watcher, _Deadline(deadline)],
            # A fit inside a cluster job is still one process.
            plugins=[LightningEnvironment()],
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(module, loader, validation)
        except SystemExit as error:  # Lightning's answer to Ctrl-C
            if isinstance(error.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, on_interrupt)  # which it leaves ignored
    return watcher.history
