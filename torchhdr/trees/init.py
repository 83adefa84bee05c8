"""Tree-based initialization of an ordinary MLP."""

from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from torchhdr.core.checks import check_positive
from torchhdr.core.scaling import observed_moments
from torchhdr.trees.exact import ExactTrees
from torchhdr.trees.network import TreeNetwork
from torchhdr.trees.paths import Paths, count_leaves, trace_paths
from torchhdr.trees.soft import SoftTrees

# A unit that carries a column to the next level divides it by this many standard deviations.
_SQUEEZE = 3.0


class _Level(NamedTuple):
    """A forest, its units, and its relaxed splits in the units of the layer that they read."""

    network: TreeNetwork
    paths: Paths
    soft: SoftTrees


@torch.no_grad()
def init_mlp_[MLP: nn.Module](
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

    A cascade takes three layers for each level, the third holding that level's scores, and
    two for its last level. Further units carry the inputs along to the later levels.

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
    device = _tanh_layers(mlp, 2)[0].weight.device
    network = TreeNetwork.from_model(model, device)
    network.check_sharpness(sharpness)
    layers = _tanh_layers(mlp, 3 * len(network.levels) - 1)
    rows = network.encode(x).double()
    if rows.ndim != 2 or not len(rows) or (scaled is not None and scaled.shape != rows.shape):
        raise ValueError("x must have at least one row, and scaled, if given, the shape of x.")
    tables = network.earlier(rows)
    _check_routes(network, tables)
    _check_widths(layers, network)

    # Everything is planned before anything is written, so that an error changes nothing.
    seen = None if scaled is None else scaled.to(rows)
    levels = [_plan(network.levels[0], rows, seen, sharpness, leaf_sharpness)]
    carried, input_units = _squeeze(rows if seen is None else seen)
    score_units = []
    for level, table in zip(network.levels[1:], tables[1:], strict=True):
        scores, units = _squeeze(table[:, rows.shape[1] :])
        score_units.append(units)
        # Thresholds are placed among what the units will really hold, so tanh's bend is no error.
        carried = carried.tanh().tanh().tanh()
        gain = torch.cat([1 / input_units[0], torch.full_like(units[0], _SQUEEZE)])
        slope = None if sharpness is None else sharpness * gain
        seen = torch.cat([carried, scores.tanh()], 1)
        levels.append(_plan(level, table, seen, slope, leaf_sharpness))

    for index, planned in enumerate(levels):
        _write_trees(layers[3 * index], layers[3 * index + 1], planned, leaf_sharpness)
    for index, units in enumerate(score_units):
        three = layers[3 * index : 3 * index + 3]
        _write_carriers(three, levels[index].paths, rows.shape[1], None if index else input_units)
        _write_scores(three[2], levels[index], rows.shape[1], units)
    return mlp


def _squeeze(columns: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Bring columns within tanh's steep part; also give the weights and biases that do so."""
    mean, deviation = observed_moments(columns)
    weight = 1 / (_SQUEEZE * deviation)
    return (columns - mean) * weight, (weight, -mean * weight)


def _plan(
    network: TreeNetwork,
    rows: Tensor,
    scaled: Tensor | None,
    sharpness: float | Tensor | None,
    leaf_sharpness: float,
) -> _Level:
    splits = cast(ExactTrees, network.trees).splits
    paths = trace_paths(splits, dtype=torch.float64)
    soft = SoftTrees.from_splits(
        splits,
        paths,
        rows,
        scaled=scaled,
        sharpness=sharpness,
        leaf_sharpness=leaf_sharpness,
        route_sharpness=leaf_sharpness,
    )
    return _Level(network, paths, soft)


def _write_trees(first: nn.Linear, second: nn.Linear, level: _Level, leaf_sharpness: float) -> None:
    _, paths, soft = level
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


def _write_carriers(
    layers: list[nn.Linear], paths: Paths, n_features: int, squeeze: tuple[Tensor, Tensor] | None
) -> None:
    """Pass the inputs on: after the splits, after the leaves, and then before the scores."""
    starts = [0, int((paths.split_node >= 0).sum()), int((paths.leaf_node >= 0).sum()), 0]
    columns = torch.arange(n_features, device=paths.sign.device)
    for layer, (source, start) in zip(layers, pairwise(starts), strict=True):
        layer.weight[start + columns] = layer.bias[start + columns] = 0
        layer.weight[start + columns, source + columns] = 1
    if squeeze is not None:
        weight, bias = (part.to(layers[0].weight) for part in squeeze)
        layers[0].weight[starts[1] + columns, columns] = weight
        layers[0].bias[starts[1] + columns] = bias


def _write_scores(
    layer: nn.Linear, level: _Level, start: int, squeeze: tuple[Tensor, Tensor]
) -> None:
    """Add up ``value * (leaf + 1) / 2`` into the units from ``start``."""
    trees, is_leaf = cast(ExactTrees, level.network.trees), level.paths.leaf_node >= 0
    membership = trees.membership()[is_leaf.nonzero()[:, 0]]
    halves = trees.value[level.paths.leaf_node[is_leaf]] / 2
    read_out = (membership[:, :, None] * halves[:, None]).flatten(1).T
    (weight, bias), units = squeeze, slice(start, start + len(read_out))
    layer.weight[units] = 0
    layer.weight[units, : len(halves)] = weight[:, None] * read_out
    layer.bias[units] = weight * (read_out.sum(1) + level.network.bias) + bias


def _tanh_layers(mlp: nn.Module, count: int) -> list[nn.Linear]:
    linear = [module for module in mlp.modules() if isinstance(module, nn.Linear)][:count]
    those = f"{'two' if count == 2 else count} Linear layers"
    if len(linear) < count or any(a.out_features != b.in_features for a, b in pairwise(linear)):
        raise ValueError(f"The MLP must start with {those}, each feeding the next.")
    if any(layer.bias is None for layer in linear):
        raise ValueError(f"The first {those} need biases, to hold the thresholds.")
    # Only a Sequential shows what follows a layer.
    for steps in (module for module in mlp.modules() if isinstance(module, nn.Sequential)):
        # Iterating keeps a module that is used twice, which children() would skip.
        kept = [step for step in steps if not isinstance(step, nn.Dropout | nn.Identity)]
        for layer, follower in pairwise(kept):
            if layer in linear and not isinstance(follower, nn.Tanh):
                raise ValueError(
                    f"The first {those} must each be followed by Tanh; "
                    f"found {type(follower).__name__}."
                )
    return linear


def _check_routes(network: TreeNetwork, tables: list[Tensor]) -> None:
    for level, table in zip(network.levels, tables, strict=True):
        if level.codes.categorical.numel() or level.codes(table).isnan().any():
            cause = "category sets" if level.codes.categorical.numel() else "missing values"
            raise ValueError(
                f"Plain Linear layers cannot route {cause}. "
                "Use TreeNetwork.from_model(model).soften(x), which can."
            )


def _check_widths(layers: list[nn.Linear], network: TreeNetwork) -> None:
    n_features = network.columns.n_features
    if layers[0].in_features != n_features:
        raise ValueError(
            f"The MLP takes {layers[0].in_features} features; the model, {n_features}."
        )
    needs: list[tuple[str, int]] = []
    for level in network.levels:
        leaves = count_leaves(cast(ExactTrees, level.trees).splits)
        sizes = {"splits": int(leaves.sum()) - len(leaves), "leaves": int(leaves.sum())}
        if level is not network:
            sizes["scores"] = len(level.bias)
            sizes = {f"{role} and inputs": size + n_features for role, size in sizes.items()}
        needs += sizes.items()
    widths = [layer.out_features for layer in layers]
    if any(width < size for width, (_, size) in zip(widths, needs, strict=True)):
        *others, last = (f"{size} ({role})" for role, size in needs)
        raise ValueError(
            f"The MLP is too narrow: this model needs widths of at least {', '.join(others)} and "
            f"{last}, but the first layers have {widths}. Widen them, or use fewer or shallower "
            "trees."
        )
