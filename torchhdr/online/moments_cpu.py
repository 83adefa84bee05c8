"""The compiled form of :func:`torchhdr.online.moments.sum_rows`."""

from typing import Any

import numba
import numpy as np
from torch import Tensor

from torchhdr.core.compiled import count_parts, kernel, parallel_kernel, run_in_parts

_ROWS_PER_BLOCK = 256
_WORDS_PER_BLOCK = 32
_FEWEST_SHARED_ROWS = 4096
_FEW_COLUMNS = 16  # too few to vectorize along a row, so that summing all pairs is faster


def dense(x: Tensor) -> Tensor:
    """Keep a matrix that is stored by rows or, as a data frame is, by columns; copy any other."""
    return x if x.T.is_contiguous() else x.contiguous()


def sum_rows(x: Tensor, y: Tensor, origin: Tensor, with_pairs: bool) -> tuple[Tensor, ...]:
    """Give the counts, totals and pairs of ``Moments``."""
    n_parts, size = count_parts() if len(x) > _FEWEST_SHARED_ROWS else 1, len(origin)
    rows = dense(x), y.contiguous(), origin
    if with_pairs or size <= _FEW_COLUMNS:
        sums = origin.new_zeros(n_parts, 4, size, size)
        run_in_parts(_pairs_part, _pairs_parts, n_parts, *rows, sums)
        sums = sums.sum(0)
        return sums[0], sums[1:3].diagonal(dim1=1, dim2=2), sums[1 : 1 + 3 * with_pairs]
    counts, totals = origin.new_zeros(n_parts, size, size), origin.new_zeros(n_parts, 2, size)
    run_in_parts(_columns_part, _columns_parts, n_parts, *rows, counts, totals)
    return counts.sum(0), totals.sum(0), origin.new_empty(0, size, size)


@kernel
def _pairs_part(part: Any, n_parts: int, arrays: tuple[Any, ...]) -> None:
    x, y, origin, all_sums = arrays
    counts, sums, squares, products = all_sums[part]
    first, last = len(x) * part // n_parts, len(x) * (part + 1) // n_parts
    n_features, size = x.shape[1], len(origin)
    values, seen = np.empty((size, _ROWS_PER_BLOCK)), np.empty((size, _ROWS_PER_BLOCK))
    for start in range(first, last, _ROWS_PER_BLOCK):
        stop = min(start + _ROWS_PER_BLOCK, last)
        for j in range(n_features):
            _load_column(x[start:stop, j], origin[j], values[j], seen[j])
        for j in range(n_features, size):
            _load_column(y[start:stop, j - n_features], origin[j], values[j], seen[j])
        for j in range(size):
            for k in range(j + 1):
                count = product = sum_j = sum_k = square_j = square_k = 0.0
                for row in range(stop - start):
                    u, v = values[j, row] * seen[k, row], values[k, row] * seen[j, row]
                    count += seen[j, row] * seen[k, row]
                    product += u * v
                    sum_j, square_j = sum_j + u, square_j + u * u
                    sum_k, square_k = sum_k + v, square_k + v * v
                counts[j, k] = counts[k, j] = counts[j, k] + count
                products[j, k] = products[k, j] = products[j, k] + product
                sums[j, k], sums[k, j] = sums[j, k] + sum_j, sums[k, j] + sum_k
                squares[j, k], squares[k, j] = squares[j, k] + square_j, squares[k, j] + square_k


@kernel
def _load_column(cells: np.ndarray, origin: float, values: np.ndarray, seen: np.ndarray) -> None:
    for row in range(len(cells)):
        values[row] = cells[row]
    # A loop of its own is vectorized, so that holes cost no mispredicted branches.
    for row in range(len(cells)):
        present = not np.isnan(values[row])
        values[row], seen[row] = values[row] - origin if present else 0.0, present


@kernel
def _columns_part(part: Any, n_parts: int, arrays: tuple[Any, ...]) -> None:
    """Sum each column, and count pairs from masks that hold 64 rows to a word."""
    x, y, origin, all_counts, all_totals = arrays
    counts, sums, squares = all_counts[part], all_totals[part, 0], all_totals[part, 1]
    first, last = len(x) * part // n_parts, len(x) * (part + 1) // n_parts
    d, size = x.shape[1], len(origin)
    word, masks = np.empty(size, np.uint64), np.empty((size, _WORDS_PER_BLOCK), np.uint64)
    for block in range(first, last, 64 * _WORDS_PER_BLOCK):
        starts = range(block, min(block + 64 * _WORDS_PER_BLOCK, last), 64)
        for place, start in enumerate(starts):
            stop = min(start + 64, last)
            word[:] = 0
            _add_cells(x, start, stop, origin[:d], sums[:d], squares[:d], word[:d])
            _add_cells(y, start, stop, origin[d:], sums[d:], squares[d:], word[d:])
            masks[:, place] = word
        for j in range(size):
            for k in range(j + 1):
                count = 0
                for place in range(len(starts)):
                    count += _count_bits(masks[j, place] & masks[k, place])  # type: ignore[call-arg]
                counts[j, k] = counts[k, j] = counts[j, k] + count


@kernel
def _add_cells(
    table: np.ndarray,
    start: int,
    stop: int,
    origin: np.ndarray,
    sums: np.ndarray,
    squares: np.ndarray,
    word: np.ndarray,
) -> None:
    for row in range(start, stop):
        cells = table[row]
        for j in range(len(origin)):
            present, shifted = not np.isnan(cells[j]), cells[j] - origin[j]
            value = shifted if present else 0.0
            sums[j] += value
            squares[j] += value * value
            word[j] = word[j] << np.uint64(1) | np.uint64(present)


@numba.extending.intrinsic
def _count_bits(_: Any, word: Any) -> Any:
    return numba.int64(word), lambda context, builder, signature, words: builder.ctpop(words[0])


@parallel_kernel
def _pairs_parts(n_parts: int, arrays: tuple[Any, ...]) -> None:
    for part in numba.prange(n_parts):
        _pairs_part(np.int64(part), n_parts, arrays)


@parallel_kernel
def _columns_parts(n_parts: int, arrays: tuple[Any, ...]) -> None:
    for part in numba.prange(n_parts):
        _columns_part(np.int64(part), n_parts, arrays)
