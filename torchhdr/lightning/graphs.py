"""Replaying a training step as CUDA graphs: a small network's time goes on kernel launches."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import Tensor, nn


class _Step(nn.Module):
    """What gets captured. Capturing replaces ``forward``, so the user's module is kept out."""

    def __init__(self, loss: Callable[..., Tensor], owner: nn.Module) -> None:
        super().__init__()
        self.loss, self.weights = loss, nn.ParameterList(owner.parameters())

    def forward(self, *batch: Tensor) -> Tensor:
        return self.loss(*batch)


class GraphedLoss:
    """Call ``loss``, replaying its forward and backward passes for batches like the first.

    ``loss`` must not wait for the GPU, and ``owner`` must hold all that it trains.
    """

    def __init__(self, loss: Callable[..., Tensor], owner: nn.Module) -> None:
        self._loss, self._owner = loss, owner
        self._replay: Any = None
        self._layout: list[tuple[torch.Size, torch.dtype]] = []

    def __call__(self, *batch: Tensor) -> Tensor:
        layout = [(tensor.shape, tensor.dtype) for tensor in batch]
        if self._replay is None:
            # The graph reads later batches from these tensors, so they must be its own.
            inputs = tuple(tensor.clone() for tensor in batch)
            step = _Step(self._loss, self._owner)
            gc.collect()  # an earlier graph must not be destroyed during the capture
            self._replay = torch.cuda.make_graphed_callables(step, inputs, allow_unused_input=True)
            self._layout = layout
        return self._replay(*batch) if layout == self._layout else self._loss(*batch)


def can_replay(trainer: Trainer) -> bool:
    """Tell whether a step may be captured under these settings.

    A replay overwrites the last gradients, so they cannot accumulate, and it bypasses
    autocast's cache and the hooks of distributed training. Capture itself is broken by
    anomaly detection or a loader's pinning thread, and torch keeps one stream for it.
    """
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    device, stream = trainer.strategy.root_device, torch.cuda.graph.default_capture_stream
    loader = trainer.train_dataloader
    return (
        device.type == "cuda"
        and (stream is None or stream.device == device)
        and not (getattr(loader, "pin_memory", False) and getattr(loader, "num_workers", 0))
        and not torch.is_anomaly_enabled()
        and trainer.world_size == 1
        and trainer.model is trainer.lightning_module
        and trainer.precision == "32-true"
        and trainer.accumulate_grad_batches == 1
        and not any(isinstance(c, GradientAccumulationScheduler) for c in callbacks)
    )
