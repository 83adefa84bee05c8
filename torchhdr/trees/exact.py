"""The infinitely sharp network, computed by walking its trees."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from torchhdr.core.compiled import can_run_compiled
from torchhdr.core.fitted import FittedModule, FixedDtypeModule, empty_parameter
from torchhdr.core.interpolation import count_below
from torchhdr.trees import walk_cpu
from torchhdr.trees.forest import Forest
from torchhdr.trees.inputs import InputCodes


class HardSplits(FixedDtypeModule):
    """Find the leaf that each row reaches in each tree.

    With hard splits, the network's first two layers single out one leaf of each tree.
    Walking finds it at a cost that follows the depth, not the number of nodes.
    The buffers are those of :class:`Forest` and :meth:`InputCodes.route_levels`.

    Shape:
        input: ``(n_rows, n_features)``, in float64 and coded by :class:`InputCodes`
        output: ``(n_rows, n_trees)``, node numbers
    """

    roots: Tensor
    branches: Tensor
    feature: Tensor
    threshold: Tensor
    missing_right: Tensor
    set_start: Tensor
    slot_right: Tensor
    splits_at_depth: Tensor  # its length bounds the walk, with no look at a tensor's values

    def __init__(self) -> None:
        super().__init__()
        self.register_empty("roots", "branches", "feature", "set_start", dtype=torch.int32)
        self.register_empty("splits_at_depth", dtype=torch.long)
        self.register_empty("threshold", dtype=torch.float64)
        self.register_empty("missing_right", "slot_right", dtype=torch.bool)

    @classmethod
    def from_forest(cls, forest: Forest, codes: InputCodes) -> Self:
        """Copy the forest's splits to the device of ``codes``."""
        splits, device = cls(), codes.categorical.device
        splits.roots, splits.branches, splits.feature = (
            torch.tensor(array, dtype=torch.int32, device=device)
            for array in (forest.roots, forest.children, forest.feature)
        )
        splits.threshold = torch.tensor(forest.threshold, device=device)
        splits.missing_right = torch.tensor(forest.missing_right, device=device)
        splits.set_start, splits.slot_right = codes.route_levels(forest)
        counts = forest.splits_at_depth
        splits.splits_at_depth = torch.tensor(counts, dtype=torch.long, device=device)
        return splits

    def forward(self, x: Tensor) -> Tensor:
        if not can_run_compiled(x):
            return self.walk(x)
        nodes = (self.branches, self.feature, self.threshold, self.missing_right, self.set_start)
        return walk_cpu.find_leaves(
            x, len(self.splits_at_depth), self.roots, *nodes, self.slot_right
        )

    def walk(self, x: Tensor) -> Tensor:
        """Walk with tensor operations, on any device: every tree one level down at a time."""
        nodes = self.roots.long().expand(x.shape[0], -1)
        for _ in range(len(self.splits_at_depth)):
            value = x.gather(1, self.feature[nodes].long())
            right = (value > self.threshold[nodes]).long()  # ONNX Runtime cannot select booleans
            if self.slot_right.numel():
                start = self.set_start[nodes]
                slot = torch.where(start >= 0, start + value.nan_to_num(0.0), 0.0).long()
                right = torch.where(start >= 0, self.slot_right[slot].long(), right)
            right = torch.where(value.isnan(), self.missing_right[nodes].long(), right)
            nodes = self.branches[nodes, right].long()
        return nodes


class ExactTrees(FittedModule):
    """Add up the values of the leaves that each row reaches. Only those values can train.

    Shape:
        input: ``(n_rows, n_features)``, as for :class:`HardSplits`
        output: ``(n_rows, n_outputs)``
    """

    group_start: Tensor  # (n_groups,); trees are sorted by the outputs they add to

    def __init__(self) -> None:
        super().__init__()
        self.splits = HardSplits()
        self.value = empty_parameter()  # (n_nodes, width)
        self.register_empty("group_start", dtype=torch.int32)

    @classmethod
    def from_forest(
        cls, forest: Forest, codes: InputCodes, dtype: torch.dtype | None = None
    ) -> Self:
        """Copy the forest to the device of ``codes``, with values of this or the default type."""
        dtype = dtype or torch.get_default_dtype()
        forest = forest.select(np.argsort(forest.tree_group, kind="stable"))
        trees, device = cls(), codes.categorical.device
        trees.splits = HardSplits.from_forest(forest, codes)
        # Going through a flat copy gives the unit stride of embedding_bag's quick path.
        value = torch.tensor(forest.value.ravel(), dtype=dtype, device=device)
        trees.value = nn.Parameter(value.view(forest.value.shape))
        groups = np.arange(len(forest.base) // forest.value.shape[1])
        first_trees = np.searchsorted(forest.tree_group, groups)
        trees.group_start = torch.as_tensor(first_trees, dtype=torch.int32, device=device)
        return trees

    @property
    def activations_per_row(self) -> int:
        """How many numbers a row takes up in a forward pass."""
        return len(self.splits.roots)

    def membership(self) -> Tensor:
        """Give ``(n_trees, n_groups)``, 1 where a tree adds to a group of outputs."""
        every_tree = torch.arange(len(self.splits.roots), device=self.value.device)
        group = count_below(self.group_start, every_tree, or_equal=True) - 1
        return functional.one_hot(group, len(self.group_start)).to(self.value.dtype)

    def forward(self, x: Tensor) -> Tensor:
        leaves = self.splits(x.detach())
        if torch.compiler.is_exporting():  # ONNX would loop over the bags
            return torch.einsum("ntw,tg->ngw", self.value[leaves], self.membership()).flatten(1)
        n_rows, n_trees = leaves.shape
        row_start = n_trees * torch.arange(n_rows, dtype=leaves.dtype, device=x.device)
        bags = (row_start[:, None] + self.group_start).flatten()
        sums = functional.embedding_bag(leaves.flatten(), self.value, bags, mode="sum")
        return sums.view(n_rows, len(self.group_start) * self.value.shape[1])
