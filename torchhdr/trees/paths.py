"""Laying trees out as the units and weights of a network."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchhdr.trees.exact import HardSplits

MAX_WEIGHTS = 2**27  # 512 MB in float32, and five times that while Adam trains them


class Paths(NamedTuple):
    """Each tree's split units and leaf units, padded to the same count with node -1."""

    split_node: Tensor  # (n_trees, n_units)
    leaf_node: Tensor  # (n_trees, n_units)
    sign: Tensor  # (n_trees, leaf, split): +1 where the leaf lies to the right, -1 to the left

    @property
    def leaf_bias(self) -> Tensor:
        """Give ``1 - depth``: with hard splits, the reached leaf scores +1, the rest at most -1."""
        return 1 - self.sign.abs().sum(-1)


def count_leaves(splits: HardSplits) -> Tensor:
    """Give each tree's number of leaves."""
    counts = torch.ones(len(splits.roots), dtype=torch.long, device=splits.roots.device)
    nodes, tree = splits.roots.long(), torch.arange(len(counts), device=counts.device)
    for _ in splits.splits_at_depth:
        inner = splits.branches[nodes, 0] != nodes
        counts += torch.bincount(tree[inner], minlength=len(counts))
        nodes = splits.branches[nodes[inner]].flatten().long()
        tree = tree[inner].repeat_interleave(2)
    return counts


def trace_paths(splits: HardSplits, *, dtype: torch.dtype, multiple: int = 1) -> Paths:
    """Trace all trees at once, a level at a time; unit counts round up to ``multiple``."""
    n_trees, device = len(splits.roots), splits.roots.device
    n_units = -(-int(count_leaves(splits).max()) // multiple) * multiple
    if n_trees * n_units**2 > MAX_WEIGHTS:
        raise ValueError(
            f"This forest is too large to soften: {n_trees} trees of up to {n_units:,} leaves "
            f"need {n_trees * n_units**2:,} weights, and the limit is {MAX_WEIGHTS:,}. Refit it "
            f"with at most {int((MAX_WEIGHTS / n_trees) ** 0.5) // multiple * multiple} leaves a "
            "tree (max_depth, max_leaf_nodes) or with fewer trees. The exact network has no limit."
        )
    split_node, leaf_node = torch.full((2, n_trees, n_units), -1, device=device)
    sign = torch.zeros(n_trees, n_units, n_units, dtype=dtype, device=device)
    n_splits, n_leaves = torch.zeros(2, n_trees, dtype=torch.long, device=device)

    nodes, tree = splits.roots.long(), torch.arange(n_trees, device=device)
    path_units, path_signs = nodes.new_empty(n_trees, 0), sign.new_empty(n_trees, 0)
    while len(nodes):
        inner = splits.branches[nodes, 0] != nodes
        ending = tree[~inner]
        leaf = _next_units(ending, n_leaves)
        leaf_node[ending, leaf] = nodes[~inner]
        sign[ending[:, None], leaf[:, None], path_units[~inner]] = path_signs[~inner]

        nodes, tree = nodes[inner], tree[inner]
        unit = _next_units(tree, n_splits)
        split_node[tree, unit] = nodes
        sides = sign.new_tensor([[-1.0], [1.0]]).repeat(len(nodes), 1)
        path_units = torch.cat([path_units[inner], unit[:, None]], 1).repeat_interleave(2, 0)
        path_signs = torch.cat([path_signs[inner].repeat_interleave(2, 0), sides], 1)
        nodes, tree = splits.branches[nodes].flatten().long(), tree.repeat_interleave(2)
    return Paths(split_node, leaf_node, sign)


def _next_units(tree: Tensor, n_used: Tensor) -> Tensor:
    """Hand out each tree's next free units to nodes sorted by tree, and count them as used."""
    rank = torch.arange(len(tree), device=tree.device) - torch.searchsorted(tree, tree)
    units = n_used[tree] + rank
    n_used += torch.bincount(tree, minlength=len(n_used))
    return units
