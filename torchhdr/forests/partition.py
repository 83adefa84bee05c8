"""What Mondrian, centred and median forests share: trees that partition the rows at random."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch

from torchhdr.forests import partition_cpu
from torchhdr.forests.draws import make_streams
from torchhdr.forests.holes import route_missing, stand_ins
from torchhdr.trees.columns import SourceColumns
from torchhdr.trees.forest import Forest

MAX_BYTES = 2**32


@dataclass(frozen=True)
class Partitions:
    """Trees laid end to end. Siblings are neighbours, and come after their parent.

    Attributes:
        parent: ``(n_nodes,)``, -1 at a root.
        feature, threshold: ``(n_nodes,)``.
        birth: ``(n_nodes,)``, the time of the cut that made the node, or its depth.
        sums: ``(n_nodes, n_targets + 1)``, the weighted sums of the targets, then the weight.
        stand_in: ``(n_features,)``, what took the place of NaN; NaN in complete columns.
    """

    parent: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    birth: np.ndarray
    sums: np.ndarray
    stand_in: np.ndarray

    @classmethod
    def grow(
        cls,
        x: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray | None,
        *,
        rule: int,
        limit: float,
        n_trees: int,
        seed: int,
    ) -> Self:
        """Grow trees on torch's threads; ``rule`` and ``limit`` are those of the kernel."""
        missing = np.isnan(x)
        stand_in = stand_ins(np.fmin.reduce(x), np.fmax.reduce(x))
        x = np.ascontiguousarray(np.where(missing, stand_in, x))
        low, high = x.min(0), x.max(0)
        box = np.stack([low, high, 1 / np.where(high > low, high - low, np.inf)])
        y = np.array(y, np.float64, order="C")
        weight = np.ones(len(x)) if weight is None else np.array(weight, np.float64)
        # A centred tree keeps cutting around a lone row, but never cuts an empty cell.
        n_cuts = len(x) - 1
        if rule == partition_cpu.CENTRED:
            n_cuts = sum(min(2**depth, len(x)) for depth in range(int(limit)))

        def grow_one(stream: np.ndarray) -> list[np.ndarray]:
            arguments = (x, y, weight, rule, float(limit), box, stream, 2 * n_cuts + 1)
            return [array.copy() for array in partition_cpu.grow_tree(*arguments)]

        streams = make_streams(seed, n_trees)
        trees = [grow_one(streams[0])]
        _check_size(sum(array.nbytes for array in trees[0]), n_trees)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            trees += pool.map(grow_one, streams[1:])
        n_nodes = 0
        for parent, *_ in trees:
            parent[1:] += n_nodes
            n_nodes += len(parent)
        parent, feature, threshold, birth, sums = map(np.concatenate, zip(*trees, strict=True))
        stand_in[~missing.any(0)] = np.nan
        return cls(parent, feature, threshold, birth, sums, stand_in)

    @cached_property
    def n_trees(self) -> int:
        """The number of trees."""
        return int(np.count_nonzero(self.parent < 0))

    def born_by(self, time: float) -> Self:
        """Undo the cuts that came later."""
        kept = self.birth <= time
        number, parent = np.cumsum(kept, dtype=np.int32) - 1, self.parent[kept]
        arrays = {n: getattr(self, n)[kept] for n in ("feature", "threshold", "birth", "sums")}
        return replace(self, parent=np.where(parent < 0, -1, number[parent]), **arrays)

    def means(self) -> np.ndarray:
        """Give each node's mean target; 0 where it is empty."""
        weight = self.sums[:, -1:]
        return np.asarray(self.sums[:, :-1] / np.where(weight > 0, weight, 1.0))

    def to_forest(self, value: np.ndarray) -> Forest:
        """Give the forest that adds up these values, ``(n_nodes, n_outputs)``."""
        children = np.arange(len(self.parent), dtype=np.int32)[:, None].repeat(2, 1)
        siblings = np.flatnonzero(self.parent >= 0).reshape(-1, 2)
        children[self.parent[siblings[:, 0]]] = siblings
        counts = self.sums[:, -1][children]
        return Forest(
            columns=SourceColumns(len(self.stand_in)),
            roots=np.flatnonzero(self.parent < 0),
            children=children,
            feature=self.feature,
            threshold=self.threshold,
            missing_right=route_missing(self.stand_in[self.feature], self.threshold, counts),
            value=value,
            tree_group=np.zeros(self.n_trees, np.int64),
            base=np.zeros(value.shape[1]),
        )


def _check_size(bytes_per_tree: int, n_trees: int) -> None:
    if bytes_per_tree * n_trees > MAX_BYTES:
        raise ValueError(
            f"{n_trees:,} such trees would take {bytes_per_tree * n_trees / 2**30:.1f} GB; the "
            f"limit is {MAX_BYTES >> 30} GB. Use at most {MAX_BYTES // bytes_per_tree:,} trees, or "
            "shallower ones."
        )
