"""Replaying a training step as CUDA graphs: a small network's time goes on kernel launches."""

import gc
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer

_Known = tuple[Tensor, tuple[Tensor, ...]]  # a loss, and its gradients

_MAX_GRAPHS = 2  # for full batches, and for an epoch's last
_STEP_HOOKS = (
    *("on_before_zero_grad", "on_before_backward", "on_after_backward"),
    "on_before_optimizer_step",
)
_STEP_METHODS = (
    *("configure_optimizers", "training_step", "optimizer_zero_grad", "backward"),
    *("configure_gradient_clipping", "optimizer_step"),
)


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
        self._module, self._trained = _LossModule(loss, owner), list[str]()
        self._weights = dict(self._module.named_parameters())

    def __call__(self, *batch: Tensor) -> Tensor:
        # A callback may freeze weights, or thaw them, at any step.
        trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        if list(trained) != self._trained:
            self._trained = list(trained)
            self._replayed = Replayed(partial(self._module.differentiate, trained))
        loss: Tensor = _Differentiated.apply(self._replayed(*batch), *trained.values())
        return loss


class _LossModule(nn.Module):
    def __init__(self, loss: Callable[..., Tensor], owner: nn.Module) -> None:
        super().__init__()
        self.forward, self.owner = loss, owner

    def differentiate(self, weights: Mapping[str, Tensor], *batch: Tensor) -> _Known:
        # An earlier loss, if it was kept, ties the weights themselves to an uncaptured stream.
        twins = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        value = torch.func.functional_call(self, twins, batch)
        return value.detach(), torch.autograd.grad(value, [*twins.values()], materialize_grads=True)


class _Differentiated(torch.autograd.Function):
    """A loss whose gradients are known already."""

    @staticmethod
    def forward(ctx: Any, known: _Known, *weights: Tensor) -> Tensor:
        loss, ctx.grads = known
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *torch._foreach_mul(ctx.grads, scale)


class WholeSteps:
    """Take optimizer steps on ``loss``, each replayed as one graph if ``replay`` is set."""

    def __init__(self, loss: Callable[..., Tensor], optimizer: Optimizer, *, replay: bool) -> None:
        groups = optimizer.param_groups

        def step(*batch: Tensor) -> Tensor:
            optimizer.zero_grad()
            (value := loss(*batch)).backward()
            # Set only for the capture, it neither warns nor reaches a checkpoint.
            for group in groups:
                group["capturable"] = value.is_cuda and torch.cuda.is_current_stream_capturing()
            optimizer.step()
            for group in groups:
                group["capturable"] = False
            return value.detach()

        self.take = Replayed(step) if replay else step
        self._optimizer, self._captured = optimizer, _settings(optimizer)

    def is_stale(self) -> bool:
        """Tell whether a rate has changed or a weight been frozen, which a replay would miss."""
        return _settings(self._optimizer) != self._captured


def _settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        group | {"params": [weight.requires_grad for weight in group["params"]]}
        for group in optimizer.param_groups
    ]


def is_step_watched(trainer: Trainer, author: type[LightningModule]) -> bool:
    """Tell whether anything but ``author``'s own code acts between the loss and the update."""
    module, callbacks = trainer.lightning_module, trainer.callbacks  # type: ignore[attr-defined]
    return bool(
        trainer.gradient_clip_val
        or trainer.lr_scheduler_configs
        or not trainer.optimizers[0].defaults.get("fused")  # LightningCLI can swap it unseen
        or trainer.accumulate_grad_batches != 1
        or any(isinstance(c, GradientAccumulationScheduler) for c in callbacks)
        or any(is_overridden(hook, c, Callback) for hook in _STEP_HOOKS for c in callbacks)
        or any(is_overridden(hook, module, author) for hook in (*_STEP_HOOKS, *_STEP_METHODS))
    )


def can_replay(trainer: Trainer) -> bool:
    """Tell whether a step may be captured under these settings.

    A replay bypasses autocast's cache and the hooks of distributed training. Capture itself is
    broken by anomaly detection or a loader's pinning thread, and torch keeps one stream for it.
    """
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
    )
