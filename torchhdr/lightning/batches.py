"""Batches of rows: their form, loading them whole, and sampling a loader."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

from torchhdr.core.draws import permutation, seeded, uniform
from torchhdr.core.folds import ids_from_values

_SMALL_TABLE = 2000


class Rows(NamedTuple):
    """A batch. A plain ``(x, y)`` pair is taken for one without ids or weights."""

    x: Tensor  # (n_rows, n_features)
    y: Tensor | None = None
    row_id: Tensor | None = None  # (n_rows,), the same for a row in every epoch
    weight: Tensor | None = None  # (n_rows,), with a mean near 1 over the table

    @classmethod
    def of(cls, batch: Any) -> Self:
        """Read what a loader gave."""
        if isinstance(batch, cls):
            return batch
        parts = [batch] if isinstance(batch, Tensor) else batch
        plain = isinstance(parts, Sequence) and len(parts) in (1, 2)
        if not plain or not all(isinstance(part, Tensor) for part in parts):
            raise TypeError(
                "A batch must be a pair of tensors (x, y), or torchhdr.lightning.Rows for one "
                f"with ids or weights; got {type(batch).__name__}."
            )
        return cls(*parts)

    @classmethod
    def join(cls, batches: Sequence[Rows]) -> Self:
        """Put batches end to end."""
        fields = zip(*batches, strict=True)
        return cls._make(None if parts[0] is None else torch.cat(parts) for parts in fields)

    @property
    def target(self) -> Tensor:
        """``y``, which must be there."""
        if self.y is None:
            raise ValueError("This batch has no targets. Training and scoring need (x, y).")
        return self.y

    def take(self, index: Tensor | slice) -> Self:
        """Give the rows at these positions."""
        return self._map(lambda part: part[index])

    def to(self, device: torch.device, **options: Any) -> Self:
        """Give the rows on this device."""
        return self._map(lambda part: part.to(device, **options))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)._make(None if part is None else change(part) for part in self)

    def ids(self) -> Tensor:
        """Give the rows' ids, or else hashes of their values."""
        return ids_from_values(self.x) if self.row_id is None else self.row_id


class _WholeBatches(Dataset[Rows]):
    """Hands a loader each batch in one indexing step, instead of row by row."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows.x)

    def __getitem__(self, index: int) -> Rows:
        return self.rows.take(torch.tensor(index, device="cpu"))

    def __getitems__(self, indices: list[int]) -> Rows:
        index = torch.from_numpy(np.array(indices, np.int64))  # several times torch.tensor's speed
        return self.rows.take(index)


class _Shuffler(RandomSampler):
    """Torch's own sampler fails when the default device is a GPU."""

    def __iter__(self) -> Iterator[int]:
        with torch.device("cpu"):
            return iter(list(super().__iter__()))


def _as_it_is(batch: Any) -> Any:
    return batch


def choose_batch_size(batch_size: int | None, n_rows: int) -> int:
    """Give the size asked for, or else 256, or 64 for a small table."""
    return batch_size or (64 if n_rows < _SMALL_TABLE else 256)


@dataclass(eq=False)
class RowStream(IterableDataset[Rows]):
    """Batches cut from chunks of rows that every process reads alike.

    Each process keeps its share of every batch, so all take the same number of steps.
    """

    chunks: Callable[[], Iterator[Rows]]
    sample: Callable[[], Rows]  # rows from all over the stream
    n_rows: int
    batch_size: int
    rank: int = 0
    n_processes: int = 1
    allow_empty: bool = True  # if not, a last batch too small to share out is dropped

    def __len__(self) -> int:
        n_full, rest = divmod(self.n_rows, self.batch_size * self.n_processes)
        return n_full + self._is_worth_a_batch(rest)

    def _is_worth_a_batch(self, n_rows: int) -> bool:
        return n_rows >= (1 if self.allow_empty else self.n_processes)

    def __iter__(self) -> Iterator[Rows]:
        size = self.batch_size * self.n_processes
        rest: list[Rows] = []
        for chunk in self.chunks():
            rows = Rows.join([*rest, chunk])
            end = len(rows.x) - len(rows.x) % size
            for first in range(0, end, size):
                yield rows.take(slice(first + self.rank, first + size, self.n_processes))
            rest = [rows.take(slice(end, None))]
        if rest and self._is_worth_a_batch(len(rest[0].x)):
            yield rest[0].take(slice(self.rank, None, self.n_processes))

    def loader(self) -> DataLoader[Rows]:
        """Wrap it for Lightning."""
        return DataLoader(self, batch_size=None, collate_fn=_as_it_is)


def load_rows(rows: Rows, batch_size: int | None, *, shuffle: bool) -> DataLoader[Rows]:
    """Make a loader that Lightning can shard."""
    batch_size = choose_batch_size(batch_size, len(rows.x))
    dataset = _WholeBatches(rows)
    sampler = _Shuffler(dataset) if shuffle else None
    return DataLoader(dataset, batch_size=batch_size, sampler=sampler, collate_fn=_as_it_is)


def sample_rows(loader: Iterable[Any], limit: int, seed: int) -> Rows:
    """Draw up to ``limit`` rows evenly from a loader; from an endless one, the first."""
    generator = seeded(seed)
    dataset = getattr(loader, "dataset", loader)
    if isinstance(dataset, RowStream):
        dataset = _WholeBatches(dataset.sample())
    if isinstance(dataset, _WholeBatches):
        return dataset.rows.take(permutation(len(dataset), generator)[:limit])
    # Each row draws a key, and those with the smallest keys stay.
    batches: list[Rows] = []
    keys, n_held = torch.empty(0, device="cpu"), 0
    for batch in loader:
        batches.append(Rows.of(batch))
        n_held += len(batches[-1].x)
        if n_held >= 2 * limit:
            keys, batches = _thin(batches, keys, limit, generator)
            n_held = limit
            if not isinstance(dataset, Sized):
                break
    if not n_held:
        raise ValueError("The training loader gave no rows.")
    return _thin(batches, keys, limit, generator)[1][0]


def _thin(
    batches: list[Rows], keys: Tensor, limit: int, generator: torch.Generator
) -> tuple[Tensor, list[Rows]]:
    rows = Rows.join(batches)
    keys = torch.cat([keys, uniform((len(rows.x) - len(keys),), generator)])
    kept = keys.argsort()[:limit]
    return keys[kept], [rows.take(kept)]
