"""Tree-based initialization of an ordinary MLP."""

from itertools import pairwise
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from torchhdr.core.checks import check_positive
from torchhdr.trees.exact import ExactTrees
from torchhdr.trees.network import TreeNetwork
from torchhdr.trees.paths import count_leaves, trace_paths
from torchhdr.trees.soft import SoftTrees

MLP = TypeVar("MLP", bound=nn.Module)


@torch.no_grad()
def init_mlp_(
    mlp: MLP,
    model: Any,
    x: Any,
    *,
    sharpness: float | Tensor | None = None,
    leaf_sharpness: float = 4.0,
    scaled: Tensor | None = None,
) -> MLP:
    """Write a forest's splits and leaves into the first two Linear layers of a tanh MLP.

    This is the initialization of Lutz, Arnould, Boyer and Scornet (2023). The first units
    of the two layers become the splits and the leaves, tree after tree; their other weights
    start at 0. Spare units and deeper layers keep their values, since units that are all
    zero would never train.

    Args:
        mlp: Any module whose first two Linear layers are each followed by tanh.
        model: Anything that :meth:`TreeNetwork.from_model` takes.
        x: Training rows, as the model reads them.
        sharpness: As in :meth:`TreeNetwork.soften`, in the units of the MLP's input.
        leaf_sharpness: The slope of the leaves.
        scaled: The same rows as the MLP will receive them, if that is after an increasing
            map of each column, such as standardizing.

    Returns:
        ``mlp``, changed in place. On an error it is left as it was.

    Example:
        >>> from sklearn.tree import DecisionTreeRegressor
        >>> x = torch.tensor([[0.0], [1.0]])
        >>> tree = DecisionTreeRegressor().fit(x, [10.0, 20.0])
        >>> mlp = nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 2), nn.Tanh())
        >>> init_mlp_(mlp, tree, x)(x).detach().round()
        tensor([[ 1., -1.],
                [-1.,  1.]])
    """
    check_positive(leaf_sharpness=leaf_sharpness)
    first, second = _first_two_layers(mlp)
    network = TreeNetwork.from_model(model, first.weight.device)
    rows = network.codes(network.encode(x).double())
    if network.codes.categorical.numel() or rows.isnan().any():
        cause = "category sets" if network.codes.categorical.numel() else "missing values"
        raise ValueError(
            f"Plain Linear layers cannot route {cause}. "
            "Use TreeNetwork.from_model(model).soften(x), which can."
        )
    if not len(rows) or (scaled is not None and scaled.shape != rows.shape):
        raise ValueError("x must have at least one row, and scaled, if given, the shape of x.")
    splits = cast(ExactTrees, network.trees).splits
    _check_widths(first, second, rows.shape[1], count_leaves(splits))

    paths = trace_paths(splits, dtype=torch.float64)
    soft = SoftTrees.from_splits(
        splits,
        paths,
        rows,
        scaled=None if scaled is None else scaled.to(rows.device),
        sharpness=sharpness,
        leaf_sharpness=leaf_sharpness,
        route_sharpness=leaf_sharpness,
    )
    is_split, is_leaf = paths.split_node >= 0, paths.leaf_node >= 0
    split_unit, leaf_unit = (m.flatten().cumsum(0).view_as(m) - 1 for m in (is_split, is_leaf))
    units, slope = split_unit[is_split], soft.sharpness[is_split]
    first.weight[units] = 0
    first.weight[units, soft.feature[is_split]] = slope.to(first.weight)
    first.bias[units] = (-slope * soft.centre[is_split]).to(first.bias)

    tree, leaf, split = paths.sign.nonzero().T
    signs = paths.sign[tree, leaf, split].to(second.weight)
    second.weight[leaf_unit[is_leaf]] = 0
    second.weight[leaf_unit[tree, leaf], split_unit[tree, split]] = leaf_sharpness * signs
    second.bias[leaf_unit[is_leaf]] = leaf_sharpness * paths.leaf_bias[is_leaf].to(second.bias)
    return mlp


def _first_two_layers(mlp: nn.Module) -> tuple[nn.Linear, nn.Linear]:
    linear = [module for module in mlp.modules() if isinstance(module, nn.Linear)][:2]
    if len(linear) < 2 or linear[0].out_features != linear[1].in_features:
        raise ValueError("The MLP must start with two Linear layers, one feeding the other.")
    if any(layer.bias is None for layer in linear):
        raise ValueError("The first two Linear layers need biases, to hold the thresholds.")
    # Only a Sequential shows what follows a layer.
    for steps in (module for module in mlp.modules() if isinstance(module, nn.Sequential)):
        # Iterating keeps a module that is used twice, which children() would skip.
        kept = [step for step in steps if not isinstance(step, nn.Dropout | nn.Identity)]
        for layer, follower in pairwise(kept):
            if layer in linear and not isinstance(follower, nn.Tanh):
                raise ValueError(
                    "The first two Linear layers must each be followed by Tanh; "
                    f"found {type(follower).__name__}."
                )
    return linear[0], linear[1]


def _check_widths(first: nn.Linear, second: nn.Linear, n_features: int, leaves: Tensor) -> None:
    if first.in_features != n_features:
        raise ValueError(f"The MLP takes {first.in_features} features; the model, {n_features}.")
    n_leaves = int(leaves.sum())
    n_splits = n_leaves - len(leaves)
    if first.out_features < n_splits or second.out_features < n_leaves:
        raise ValueError(
            f"The MLP is too narrow: this forest needs widths of at least {n_splits} (splits) and "
            f"{n_leaves} (leaves), but the first two layers have {first.out_features} and "
            f"{second.out_features}. Widen them, or use fewer or shallower trees."
        )
