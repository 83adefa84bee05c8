"""Pruning a forest by the representer theorem: its trees are the atoms."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchhdr.core.chunks import split_rows
from torchhdr.core.fitted import evaluating
from torchhdr.sparse.reduction import reduce_atoms
from torchhdr.trees.exact import ExactTrees
from torchhdr.trees.network import SoftScores, TreeNetwork

_ACTIVATIONS_PER_CHUNK = 2**22


def prune_trees(network: TreeNetwork, x: Any, *, groups: Any = None) -> TreeNetwork:
    """Give a copy with fewer, reweighted trees, and the same scores on the rows ``x``.

    At most one tree remains for each score that is kept. Weights are positive, and their
    sum does not grow. **Scores on other rows change.**

    Args:
        network: Exact or soft; it is left as it was. Of a cascade, the last level is pruned.
        x: Anything that :meth:`TreeNetwork.encode` takes.
        groups: ``(n_rows,)``, integers. If given, what is kept is each group's mean score.

    Example:
        >>> from sklearn.ensemble import GradientBoostingRegressor
        >>> x = torch.arange(8.0)[:, None]
        >>> network = TreeNetwork.from_model(GradientBoostingRegressor().fit(x, x[:, 0] ** 2))
        >>> prune_trees(network, x[2:4]).predict(x[2:4]).round(decimals=2)
        tensor([4., 9.])
    """
    if not isinstance(network, TreeNetwork):
        raise TypeError(
            f"network must be a TreeNetwork; got {type(network).__name__}. "
            "Convert a model with TreeNetwork.from_model."
        )
    rows = network.encode(x).reshape(-1, network.columns.n_features)
    if not len(rows):
        raise ValueError("x must have at least one row, whose scores are to be kept.")
    if not isinstance(groups, Tensor):
        groups = torch.from_numpy(np.arange(len(rows)) if groups is None else np.array(groups))
    if groups.shape != rows.shape[:1] or groups.is_floating_point():
        raise ValueError(
            f"groups must be {len(rows)} integers, one for each row; "
            f"got {groups.dtype} of shape {tuple(groups.shape)}."
        )
    pruned = copy.deepcopy(network)
    trees = pruned.trees
    with evaluating(pruned), torch.autocast(rows.device.type, enabled=False):
        sums = _sum_by_group(pruned, rows, groups.to(rows.device).unique(return_inverse=True)[1])
        output, weights = _output_of_each_tree(trees), sums.new_ones(len(sums))
        for index in output.unique():
            weights[output == index] = reduce_atoms(
                sums[output == index].T, weights[output == index]
            )
        # A network needs a tree, even where all the chosen scores are the bias.
        kept = weights.nonzero()[:, 0] if weights.any() else output.new_zeros(1)
        if isinstance(trees, ExactTrees):
            _keep_exact(trees, kept, weights[kept])
        else:
            _keep_soft(trees, kept, weights[kept])
    return pruned


def _sum_by_group(network: TreeNetwork, rows: Tensor, groups: Tensor) -> Tensor:
    """Give what each tree adds to each group's scores, as ``(n_trees, n_groups * width)``."""
    trees, width = network.trees, network.trees.value.shape[-1]
    shape = (int(groups.max()) + 1, len(_output_of_each_tree(trees)), width)
    sums = rows.new_zeros(shape, dtype=torch.float64)
    widest = max(level.trees.activations_per_row for level in network.levels)
    size = _ACTIVATIONS_PER_CHUNK // (widest * width)
    for chunk, group in zip(split_rows(rows, size), split_rows(groups, size), strict=True):
        coded = network.codes(network.earlier(chunk.double())[-1])
        if isinstance(trees, ExactTrees):
            by_tree = trees.value[trees.splits(coded)]
        else:
            by_tree = (trees.value.mT @ trees.layers(coded.T[None])).permute(2, 0, 1)
        sums.index_add_(0, group, by_tree.double())
    return sums.transpose(0, 1).flatten(1)


def _output_of_each_tree(trees: ExactTrees | SoftScores) -> Tensor:
    return (trees.membership if isinstance(trees, SoftScores) else trees.membership()).argmax(1)


def _keep_exact(trees: ExactTrees, kept: Tensor, weights: Tensor) -> None:
    """Renumber the kept trees' nodes a level at a time, which frees all the others."""
    splits, n_nodes = trees.splits, 0
    nodes, levels = splits.roots[kept].long(), []
    while len(nodes):
        inner = splits.branches[nodes, 0] != nodes
        own = n_nodes + torch.arange(len(nodes), device=nodes.device)
        n_nodes += len(nodes)
        left = torch.where(inner, n_nodes + 2 * (inner.cumsum(0) - 1), own)
        levels.append((nodes, weights, torch.stack([left, left + inner], 1), inner.sum()[None]))
        nodes = splits.branches[nodes[inner]].flatten().long()
        weights = weights[inner].repeat_interleave(2)
    nodes, weights, branches, splits_at_depth = map(torch.cat, zip(*levels, strict=True))
    for name in ("feature", "threshold", "missing_right", "set_start"):
        _replace(splits, name, getattr(splits, name)[nodes])
    _replace(splits, "roots", torch.arange(len(kept)))
    _replace(splits, "branches", branches)
    _replace(splits, "splits_at_depth", splits_at_depth[:-1])
    _replace(trees, "value", trees.value[nodes] * weights[:, None])
    _replace(trees, "group_start", torch.searchsorted(kept, trees.group_start.long()))


def _keep_soft(trees: SoftScores, kept: Tensor, weights: Tensor) -> None:
    layers = trees.layers
    for name, tensor in [*layers.named_parameters(), *layers.named_buffers()]:
        if tensor.ndim >= 2:  # the rest is shared among the trees
            _replace(layers, name, tensor[kept])
    _replace(trees, "value", trees.value[kept] * weights[:, None, None])
    _replace(trees, "membership", trees.membership[kept])


def _replace(module: nn.Module, name: str, values: Tensor) -> None:
    old = getattr(module, name)
    new = values.to(old)
    is_parameter = isinstance(old, nn.Parameter)
    setattr(module, name, nn.Parameter(new, old.requires_grad) if is_parameter else new)
