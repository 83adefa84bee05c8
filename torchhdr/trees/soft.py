"""The trainable split and leaf layers."""

from typing import Self

import torch
from torch import Tensor, nn

from torchhdr.core.compiled import can_run_compiled
from torchhdr.core.dropout import DropoutMask
from torchhdr.core.fitted import FittedModule, empty_parameter
from torchhdr.trees import soft_cpu
from torchhdr.trees.exact import HardSplits
from torchhdr.trees.paths import Paths
from torchhdr.trees.thresholds import place_splits

# Far enough below zero that a leaf which only pads its tree stays off.
_PADDING_BIAS = -20.0


class SoftTrees(FittedModule):
    """The first two layers of Biau, Scornet and Welbl's network, kept block-diagonal.

    A numeric split is ``tanh(sharpness * exp(stretch) * (x[feature] - centre) + shift)``.
    A missing value, and each level at a categorical split, has its own trainable argument
    of tanh instead. A leaf is ``(1 + tanh(leaf_sharpness * (weight @ splits + bias))) / 2``.

    Rows come last in every shape, so that each unit's activations are contiguous.

    Shape:
        input: ``(n_inputs, n_features, n_rows)``, coded by :class:`InputCodes`. The trees
            are divided evenly, in order, among the ``n_inputs`` tables.
        output: ``(n_trees, n_units, n_rows)``

    Attributes:
        fused: Whether float32 on a CPU takes the compiled kernel, which has first
            derivatives only. A ForestMLP's reading of rows follows it.
    """

    feature: Tensor  # (n_trees, n_units), like the three below
    centre: Tensor
    sharpness: Tensor
    set_start: Tensor
    leaf_sharpness: Tensor  # ()
    slot_route: nn.Parameter | None

    def __init__(self) -> None:
        super().__init__()
        self.fused = True
        self.register_empty("feature", "set_start", dtype=torch.long)
        self.register_empty("centre", "sharpness", "leaf_sharpness")
        self.stretch, self.shift, self.missing_route, self.weight, self.bias = (
            empty_parameter() for _ in range(5)
        )
        # None without categorical splits: DistributedDataParallel refuses unused parameters.
        self.register_parameter("slot_route", None)

    @classmethod
    def from_splits(
        cls,
        splits: HardSplits,
        paths: Paths,
        x: Tensor,
        *,
        leaf_sharpness: float,
        route_sharpness: float,
        sharpness: float | Tensor | None = None,
        scaled: Tensor | None = None,
        n_forests: int = 1,
    ) -> Self:
        """Relax hard splits, with ``x`` and ``scaled`` as for :func:`place_splits`.

        ``sharpness``, one number or one for each feature, overrides that of the data.
        Missing values and levels start at ``+-route_sharpness``, on the side of the hard split.
        """
        used, node = paths.split_node >= 0, paths.split_node.clamp(min=0)
        trees = cls().to(node.device)
        trees.feature = splits.feature[node].long()
        trees.set_start = torch.where(used, splits.set_start[node], -1).long()
        numeric = used & (trees.set_start < 0)
        forest = numeric.nonzero()[:, 0] * n_forests // len(node)
        feature = trees.feature[numeric]
        centre, slope = place_splits(feature, splits.threshold[node[numeric]], forest, x, scaled)
        if sharpness is not None:
            slope = _per_feature(sharpness, x.shape[1]).to(node.device)[feature]
        zeros = paths.sign.new_zeros(node.shape)
        trees.centre = zeros.masked_scatter(numeric, centre.to(zeros.dtype))
        trees.sharpness = zeros.masked_scatter(numeric, slope.to(zeros.dtype))
        trees.leaf_sharpness = zeros.new_tensor(leaf_sharpness)

        def route(right: Tensor) -> Tensor:
            return route_sharpness * (2 * right.to(zeros.dtype) - 1)

        trees.stretch, trees.shift = nn.Parameter(zeros.clone()), nn.Parameter(zeros.clone())
        trees.missing_route = nn.Parameter(route(splits.missing_right[node]) * used)
        if splits.slot_right.numel():
            trees.slot_route = nn.Parameter(route(splits.slot_right))
        trees.weight = nn.Parameter(paths.sign)
        trees.bias = nn.Parameter(paths.leaf_bias.masked_fill(paths.leaf_node < 0, _PADDING_BIAS))
        return trees

    @torch.no_grad()
    def route_missing_like(self, row: Tensor) -> None:
        """Send a missing value the way of this coded row's; where that is NaN, as before."""
        arguments = self._split_arguments(row[None, :, None], self.sharpness)
        self.missing_route.copy_(arguments[..., 0])

    def forward(self, columns: Tensor, dropout: float = 0.0) -> Tensor:
        # Infinity times a zero derivative would be NaN.
        largest = torch.finfo(self.centre.dtype).max / 2
        columns = columns.to(self.centre.dtype).clamp(-largest, largest)
        mask = DropoutMask.draw(self.bias.numel(), columns.shape[-1], dropout, columns)
        slope = self.sharpness * self.stretch.exp()
        weight, bias = self.weight, self.bias
        if self.fused and can_run_compiled(columns) and soft_cpu.suits(weight):
            slot_route = slope.new_empty(0) if self.slot_route is None else self.slot_route
            trained = (slope, self.shift, self.missing_route, slot_route, weight, bias)
            fixed = (self.feature, self.set_start, self.centre, self.leaf_sharpness.view(1))
            return soft_cpu.leaves(columns, trained, fixed, mask)
        splits, gain = self._split_arguments(columns, slope).tanh(), 2 * self.leaf_sharpness
        return mask.apply(torch.baddbmm(gain * bias[..., None], gain * weight, splits).sigmoid())

    def _split_arguments(self, columns: Tensor, slope: Tensor) -> Tensor:
        n_inputs, n_features, n_rows = columns.shape
        first_rows = n_features * torch.arange(n_inputs, device=columns.device)
        rows = (self.feature.view(n_inputs, -1) + first_rows[:, None]).flatten()

        # Indexing, unlike a one-hot product, keeps float32 under autocast,
        # and confines a NaN to the splits that read it.
        def read(table: Tensor) -> Tensor:
            return table.flatten(0, 1).index_select(0, rows).view(*self.feature.shape, n_rows)

        value = read(columns.nan_to_num(0.0))
        argument = torch.addcmul(
            self.shift[..., None], slope[..., None], value - self.centre[..., None]
        )
        if self.slot_route is not None:
            start = self.set_start[..., None]
            # Numeric splits read idle slots; on a GPU, gradients would queue at a single one.
            idle = torch.arange(n_rows, device=columns.device) % len(self.slot_route)
            slot = torch.where(start >= 0, start + value.long(), idle)
            by_level = self.slot_route.gather(0, slot.flatten()).view_as(argument)
            argument = torch.where(start >= 0, by_level, argument)
        return torch.where(read(columns.isnan()), self.missing_route[..., None], argument)


def _per_feature(sharpness: float | Tensor, n_features: int) -> Tensor:
    values = torch.as_tensor(sharpness)
    if values.shape not in ((), (n_features,)) or not ((values > 0) & values.isfinite()).all():
        raise ValueError(
            f"sharpness must be one positive, finite number, or {n_features}; got {sharpness}."
        )
    return values.expand(n_features)
