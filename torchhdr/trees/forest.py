"""The one form that every source library's trees are read into."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from torchhdr.trees.columns import SourceColumns
from torchhdr.trees.link import Link


@dataclass(frozen=True)
class CategorySets:
    """Splits that test membership of a set, instead of a threshold.

    A level is a closed range of input values, since libraries truncate codes to integers.
    A row goes the way of ``unlisted_right`` unless its level is listed for the node.
    """

    node: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # (n_sets,)
    unlisted_right: np.ndarray = field(default_factory=lambda: np.empty(0, bool))  # (n_sets,)
    size: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # (n_sets,)
    listed: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))  # (sum(size), 2)

    @classmethod
    def concatenate(cls, parts: Sequence[Self], first_nodes: Sequence[int]) -> Self:
        """Join sets whose nodes were each numbered from 0."""
        return cls(
            np.concatenate([p.node + first for p, first in zip(parts, first_nodes, strict=True)]),
            np.concatenate([part.unlisted_right for part in parts]),
            np.concatenate([part.size for part in parts]),
            np.concatenate([part.listed for part in parts]),
        )


@dataclass(frozen=True)
class Forest:
    """Trees as flat arrays over all their nodes.

    There is one rule: a row goes right if ``x[feature] > threshold`` in float64. Readers
    fold each library's casts and ties into the threshold. Nodes that no root leads to
    may remain in the arrays.

    Attributes:
        columns: The input columns.
        roots: ``(n_trees,)``.
        children: ``(n_nodes, 2)``, left then right. A leaf is its own child.
        feature, threshold, missing_right: ``(n_nodes,)``.
        value: ``(n_nodes, width)``, what a leaf adds to the scores.
        tree_group: ``(n_trees,)``; a tree adds to ``width`` outputs from ``group * width``.
        base: ``(n_outputs,)``, the scores before any tree.
        link: From scores to predictions.
        sets: The categorical splits.
        missing_range: ``(n_features, 2)``, closed ranges that count as missing, beside NaN.
    """

    columns: SourceColumns
    roots: np.ndarray
    children: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_right: np.ndarray
    value: np.ndarray
    tree_group: np.ndarray
    base: np.ndarray
    link: Link = field(default_factory=Link)
    sets: CategorySets = field(default_factory=CategorySets)
    missing_range: np.ndarray | None = None

    @property
    def n_features(self) -> int:
        """The number of input columns."""
        return self.columns.n_features

    @property
    def n_trees(self) -> int:
        """The number of trees."""
        return len(self.roots)

    @cached_property
    def splits_at_depth(self) -> list[int]:
        """How many splits all the trees have at each depth; its length is the greatest depth."""
        counts, nodes = [], self.roots
        while len(nodes := nodes[self.children[nodes, 0] != nodes]):
            counts.append(len(nodes))
            nodes = self.children[nodes].ravel()
        return counts

    def select(self, trees: np.ndarray) -> Self:
        """Keep the trees at these positions, which may repeat."""
        return replace(self, roots=self.roots[trees], tree_group=self.tree_group[trees])

    def join(self, *others: Self) -> Self:
        """Append the trees of forests over the same columns and outputs."""
        parts = (self, *others)
        first_nodes = np.cumsum([0, *(len(part.feature) for part in parts[:-1])]).tolist()
        shifted = list(zip(parts, first_nodes, strict=True))
        unchanged: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in ("feature", "threshold", "missing_right", "value", "tree_group")
        }
        return replace(
            self,
            roots=np.concatenate([part.roots + first for part, first in shifted]),
            children=np.concatenate([part.children + first for part, first in shifted]),
            sets=CategorySets.concatenate([part.sets for part in parts], first_nodes),
            **unchanged,
        )


@dataclass(frozen=True)
class Cascade:
    """Forests in series: each reads the input columns, then the scores of the one before it.

    The first level names the columns, and the last gives the link and the prediction.
    """

    levels: tuple[Forest, ...]

    def __post_init__(self) -> None:
        widths = [level.n_features for level in self.levels]
        if not widths or widths[1:] != [widths[0] + len(f.base) for f in self.levels[:-1]]:
            raise ValueError(
                "A cascade needs levels that each read the inputs and the scores of the level "
                f"before; these read {widths} columns."
            )

    @property
    def columns(self) -> SourceColumns:
        """The input columns."""
        return self.levels[0].columns
