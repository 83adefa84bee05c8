"""Modules whose tensors take their sizes from data."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn


class FittedModule(nn.Module):
    """A module that may start empty, and takes its sizes from the state dict it loads.

    This is what lets a checkpoint reload without the data, also inside another module.
    """

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_resize_to_state)

    def register_empty(self, *names: str, dtype: torch.dtype | None = None) -> None:
        """Declare buffers that fitting or loading will fill."""
        for name in names:
            self.register_buffer(name, torch.empty(0, dtype=dtype))

    def register_optional(self, name: str, build: Callable[[], nn.Module]) -> None:
        """Declare a submodule that is None unless fitting sets it, or a loaded state has it."""
        setattr(self, name, None)
        self.register_load_state_dict_pre_hook(partial(_match_optional, name, build))


class StatefulModule(FittedModule):
    """One that also saves the plain attributes named in ``_settings``."""

    _settings: tuple[str, ...] = ()

    def get_extra_state(self) -> Tensor:
        """Save the settings."""
        return to_json_tensor({name: getattr(self, name) for name in self._settings})

    def set_extra_state(self, state: Tensor) -> None:
        """Load them. One that is newer than the state keeps its default."""
        settings = from_json_tensor(state)
        for name in settings.keys() & self._settings:
            setattr(self, name, settings[name])


class FixedDtypeModule(FittedModule):
    """A module that follows ``to(device)`` but not ``half()``, ``float()`` or ``double()``.

    Rounding a threshold or a category code would send rows down the wrong branch.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)


def _match_optional(
    name: str, build: Callable[[], nn.Module], owner: nn.Module, state: Any, prefix: str, *_: Any
) -> None:
    if not any(key.startswith(f"{prefix}{name}.") for key in state):
        setattr(owner, name, None)
    elif getattr(owner, name) is None:
        like = next(owner.parameters(), torch.empty(0))
        setattr(owner, name, build().to(like).train(owner.training))


def _resize_to_state(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    tensors = {**module._buffers, **module._parameters}
    for name, current in tensors.items():
        incoming = state.get(prefix + name)
        if incoming is None:
            continue
        if current is not None and isinstance(module, FixedDtypeModule):
            setattr(module, name, current := current.to(incoming.dtype))
        if current is not None and current.shape == incoming.shape:
            continue
        # An optional parameter is None until it is needed; it joins its siblings.
        like = next(module.parameters(), incoming) if current is None else current
        resized = like.new_empty(incoming.shape)
        if name in module._parameters:
            resized = nn.Parameter(resized, requires_grad=like.requires_grad or current is None)
        setattr(module, name, resized)


def adopt_weights(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load some of a module's tensors, keeping those that an optimizer may hold if they fit."""
    _resize_to_state(module, state, "")
    with torch.no_grad():
        for name, value in state.items():
            getattr(module, name).copy_(value)


def empty_parameter() -> nn.Parameter:
    """Make a parameter that fitting or loading will replace."""
    return nn.Parameter(torch.empty(0))


def empty_linear() -> nn.Linear:
    """Make a Linear layer that takes its sizes from the state dict it loads."""
    layer = nn.Linear(1, 1, device="meta")  # which draws no random numbers
    layer.weight, layer.bias = empty_parameter(), empty_parameter()
    layer.register_load_state_dict_pre_hook(_resize_to_state)
    layer.register_load_state_dict_post_hook(_update_linear_sizes)
    return layer


def _update_linear_sizes(layer: nn.Linear, *_: Any) -> None:
    if layer.weight.ndim == 2:
        layer.out_features, layer.in_features = layer.weight.shape


def to_json_tensor(value: Any) -> Tensor:
    """Pack plain values as bytes, so that a state dict holds nothing but tensors."""
    return torch.frombuffer(
        bytearray(json.dumps(value, default=lambda v: v.tolist()).encode()), dtype=torch.uint8
    )


def from_json_tensor(tensor: Tensor) -> Any:
    """Undo :func:`to_json_tensor`."""
    return json.loads(bytes(tensor.tolist()))


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Switch off dropout and gradients, then put every submodule back as it was."""
    in_training = [part for part in module.modules() if part.training]
    for part in in_training:
        part.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for part in in_training:
            part.training = True


@contextmanager
def fitting() -> Iterator[None]:
    """Make plain tensors, with no graph, that stay usable in any mode afterwards."""
    with torch.inference_mode(False), torch.no_grad():
        yield
