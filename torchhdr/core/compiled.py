"""Running numba loops beside torch, on torch's thread count."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numba
import torch
from torch import Tensor
from torch.autograd import forward_ad

# Everything in numba's fastmath but its assumption that NaN and infinity never occur.
_FAST_MATH = {"nsz", "arcp", "contract", "reassoc"}
_OPTIONS: dict[str, Any] = {
    "cache": True,
    "nogil": True,
    "fastmath": _FAST_MATH,
    "error_model": "numpy",
}
kernel = numba.njit(**_OPTIONS)
# For loops whose indices come from a file, which may be damaged.
checked_kernel = numba.njit(**_OPTIONS, boundscheck=True)
parallel_kernel = numba.njit(cache=True, nogil=True, parallel=True)

_IMPORTING_PROCESS = os.getpid()


def can_run_compiled(x: Tensor) -> bool:
    """Tell whether ``x`` is plain CPU memory, outside any tracer or function transform."""
    return (
        x.device.type == "cpu"
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0  # no_grad does not switch forward derivatives off
    )


@functools.cache
def _threads_on_offer() -> int:
    # Starting numba's pool resets the OpenMP thread count, which torch shares.
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)
    # The work queue, numba's last resort, aborts when two Python threads enter it.
    return 1 if numba.threading_layer() == "workqueue" else numba.get_num_threads()


def count_parts() -> int:
    """Say into how many parts a loop should be cut, one for each thread."""
    # GNU OpenMP does not survive a fork, as in a DataLoader worker.
    if os.getpid() != _IMPORTING_PROCESS:
        return 1
    return min(torch.get_num_threads(), _threads_on_offer())


def as_arrays(*arguments: Any) -> tuple[Any, ...]:
    """View the tensors among a kernel's arguments as arrays."""
    return tuple(
        (a.detach() if a.requires_grad else a).numpy() if isinstance(a, Tensor) else a
        for a in arguments
    )


def run_in_parts(
    one_part: Callable[..., None], all_parts: Callable[..., None], n_parts: int, *arguments: Any
) -> None:
    """Call ``one_part(part, n_parts, arguments)`` for every part, with tensors as arrays.

    ``all_parts(n_parts, arguments)`` is its parallel loop. Each kernel brings its own,
    because numba cannot cache a function that takes another as an argument.
    """
    arrays = as_arrays(*arguments)
    if n_parts == 1:
        one_part(0, 1, arrays)
    else:
        all_parts(n_parts, arrays)
