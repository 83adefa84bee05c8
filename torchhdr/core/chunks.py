"""Working through rows in bounded memory."""

from collections.abc import Callable

import torch
from torch import Tensor

_CACHED_NUMBERS = 2**17


def rows_in_cache(x: Tensor) -> int:
    """Say how many rows of ``x`` to pass over at once: a CPU is quickest within its cache."""
    return max(1, _CACHED_NUMBERS * (1 if x.is_cpu else 64) // max(1, x.shape[1:].numel()))


def split_rows(x: Tensor, size: int) -> tuple[Tensor, ...]:
    """Cut ``x`` into chunks of this many rows, or of one. A tracer gets it whole."""
    return (x,) if torch.compiler.is_compiling() else x.split(max(1, size))


def map_rows(compute: Callable[[Tensor], Tensor], x: Tensor, size: int) -> Tensor:
    """Give ``compute(x)``, for a function that treats each row by itself, a chunk at a time."""
    chunks = split_rows(x, size)
    first = compute(chunks[0])
    if len(chunks) == 1:
        return first
    if torch.is_grad_enabled():  # writing into slices would copy the whole gradient for each
        return torch.cat([first, *map(compute, chunks[1:])])
    # Small results, kept between the large temporaries, would fragment the heap.
    results = first.new_empty(len(x), *first.shape[1:])
    for index, (rows, place) in enumerate(zip(chunks, results.split(len(first)), strict=True)):
        place.copy_(compute(rows) if index else first)
    return results
