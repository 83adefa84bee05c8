"""Replaying a training step as CUDA graphs: a small network's time goes on kernel launches."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import Tensor, nn

_MAX_GRAPHS = 2  # for full batches, and for an epoch's last


class Replayed:
    """Call a function of tensors, from the second call with the same shapes as a CUDA graph.

    The function must not wait for the GPU. A replay overwrites the last one's results.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._replays: dict[tuple[Any, ...], tuple[list[Tensor], Callable[[], Any]] | None] = {}

    def __call__(self, *tensors: Tensor) -> Any:
        layout = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        if layout not in self._replays:
            if len(self._replays) < _MAX_GRAPHS:
                self._replays[layout] = None
            return self._function(*tensors)  # which also compiles, as a capture could not
        if (known := self._replays[layout]) is None:
            # The graph reads later batches from these tensors, so they must be its own.
            inputs = [tensor.clone() for tensor in tensors]
            known = self._replays[layout] = inputs, capture(partial(self._function, *inputs))
        for own, tensor in zip(known[0], tensors, strict=True):
            own.copy_(tensor)
        return known[1]()


def capture(work: Callable[[], Any]) -> Callable[[], Any]:
    """Record the kernels that ``work`` launches, and give the call that runs them."""
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # an earlier graph must not be destroyed during the capture
    try:
        with torch.cuda.graph(graph):
            results = work()
    finally:
        if collecting:
            gc.enable()

    def replay() -> Any:
        graph.replay()
        return results

    return replay


class GraphedLoss:
    """Call ``loss``, replaying its forward and backward passes as one graph.

    ``owner`` must hold all that it trains.
    """

    def __init__(self, loss: Callable[..., Tensor], owner: nn.Module) -> None:
        self.weights = weights = [p for p in owner.parameters() if p.requires_grad]

        def differentiate(*batch: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
            value = loss(*batch)
            return value.detach(), torch.autograd.grad(value, weights, materialize_grads=True)

        self.differentiate = Replayed(differentiate)

    def __call__(self, *batch: Tensor) -> Tensor:
        loss: Tensor = _Differentiated.apply(self.differentiate(*batch), *self.weights)
        return loss


class _Differentiated(torch.autograd.Function):
    """A loss whose gradients are known already."""

    @staticmethod
    def forward(ctx: Any, known: tuple[Tensor, tuple[Tensor, ...]], *weights: Tensor) -> Tensor:
        loss, ctx.grads = known
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *torch._foreach_mul(ctx.grads, scale)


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
