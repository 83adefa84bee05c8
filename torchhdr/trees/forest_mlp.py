"""The default network: small MLPs side by side, each on its own soft forest."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from torchhdr.core.checks import as_floats, check_choice, check_counts
from torchhdr.core.compiled import can_run_compiled
from torchhdr.core.draws import permutation, seeded, uniform
from torchhdr.core.dropout import dropout
from torchhdr.core.fitted import empty_parameter
from torchhdr.core.scaling import QuantileScaler, common_levels
from torchhdr.core.tasks import Task
from torchhdr.trees.defaults import defaults_for
from torchhdr.trees.ensemble import Ensemble
from torchhdr.trees.exact import HardSplits
from torchhdr.trees.forest import Forest
from torchhdr.trees.grow import FOREST_KINDS, check_codes, grow_forests
from torchhdr.trees.head_inputs import DenseInputs, StressedNumbers
from torchhdr.trees.holes import ExtraHoles
from torchhdr.trees.inputs import InputCodes
from torchhdr.trees.inputs_cpu import read_rows
from torchhdr.trees.paths import trace_paths
from torchhdr.trees.readers import read_forest
from torchhdr.trees.soft import SoftTrees
from torchhdr.trees.soft_cpu import UNROLL

_FOREST_ROW_SHARE = 0.35  # of a member's rows; members then differ, and overfit less
_MIN_FOREST_ROWS = 200
_LEAF_SHARPNESS = 4.0
_ROUTE_SHARPNESS = 2.0  # short of saturation, so that routes can still be learned
# The read-out shares one matrix product with the head; this slows its learning.
_READOUT_SCALE = 0.2
_WEIGHT_DECAY = 0.05
_FEW_ROWS = 8
_N_TESTED_CLASSES = 32


class ForestMLP(Ensemble):
    """An ensemble of MLPs whose first two layers are soft trees.

    It departs from Lutz et al. (2023) in keeping the trees' structure: splits stay
    axis-aligned and leaves stay block-diagonal. Each member feeds its leaves and the
    scaled inputs to two SiLU layers, beside a linear read-out of the leaves.
    NaN and category codes are routed by the trees. ``ForestMLP()`` is empty, ready to load
    a state dict. See :class:`Ensemble` for shapes.

    Example:
        >>> x = torch.randn(200, 3)
        >>> y = x[:, 0] * x[:, 1]
        >>> network = ForestMLP.from_data(x, y, task="regression", n_members=2, n_trees=4)
        >>> optimizer = torch.optim.AdamW(network.parameter_groups())
        >>> network.loss(x, y).backward()
        >>> optimizer.step()
        >>> network.predict(x).shape
        torch.Size([200])
    """

    _settings = (*Ensemble._settings, "dropout", "learning_rate")
    has_slots: Tensor  # (n_features,), the columns that the trees read as categories
    numbers: StressedNumbers | None  # None if every column is a category
    holes: ExtraHoles | None

    def __init__(self) -> None:
        super().__init__()
        self.dropout, self.learning_rate = 0.0, defaults_for(10**6, self.task).learning_rate
        self.codes = InputCodes(torch.float32)
        self.scaler = QuantileScaler()
        self.inputs = DenseInputs()
        self.register_optional("numbers", StressedNumbers)
        self.register_optional("holes", ExtraHoles)
        self.trees = SoftTrees()
        self.register_empty("has_slots", dtype=torch.bool)
        # Each is (n_members, n_out, n_in); a bias has an n_in of 1.
        self.leaf_weight, self.input_weight, self.input_bias = (empty_parameter() for _ in range(3))
        self.hidden_weight, self.hidden_bias = empty_parameter(), empty_parameter()
        self.output_weight, self.output_bias = empty_parameter(), empty_parameter()

    @classmethod
    def from_data(
        cls,
        x: Tensor,
        y: Tensor,
        *,
        task: Task,
        forest: Any = "xgboost",
        categorical: Sequence[int] = (),
        n_classes: int | None = None,
        weight: Tensor | None = None,
        row_id: Tensor | None = None,
        n_members: int = 8,
        n_trees: int = 64,
        depth: int | None = None,
        width: int = 128,
        dropout: float | None = None,
        seed: int = 0,
    ) -> Self:
        """Build an untrained network, on the device of ``x``.

        Args:
            x: ``(n_rows, n_features)``, with NaN for missing.
            y: Targets ``(n_rows,)`` or ``(n_rows, n_targets)``, or labels from 0.
            task: "regression", "binary" or "multiclass".
            forest: "xgboost" or "random_forest", to grow one for each member; or a fitted
                model, whose trees the members share out.
            categorical: The columns that hold category codes.
            n_classes: For "multiclass"; if None, the largest label plus one.
            weight: ``(n_rows,)``, the rows' weights in growing the forests.
            row_id: ``(n_rows,)``, as will be passed to :meth:`loss`. Each member grows its
                forest without the rows that it holds out.
            n_members: The number of networks.
            n_trees: Each member's number of trees. Of a fitted model it takes that many,
                or more if some would otherwise go unused.
            depth: The depth of grown trees.
            width: The width of the two hidden layers.
            dropout: The rate on the hidden layers; leaves face it three times over.
                If None, this and the depth follow the number of rows. At 0, training adds
                no extra holes either.
            seed: For the forests and the initial weights.
        """
        check_counts(n_members=n_members, n_trees=n_trees, depth=depth, width=width)
        usual = defaults_for(len(x), task)
        depth, dropout = depth or usual.depth, usual.dropout if dropout is None else dropout
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1; got {dropout}.")
        x = as_floats(x).detach().to(torch.get_default_dtype())
        y = as_floats(y).to(x.device)
        network = cls()
        network.n_members, network.dropout = n_members, dropout
        network.learning_rate = usual.learning_rate
        n_outputs = network._adopt_data(x, y, task, n_classes)
        generator = seeded(seed)
        if isinstance(forest, str):
            check_choice("forest", forest, FOREST_KINDS)
            check_codes(x, categorical)
            allowed = network._rows_to_grow_on(len(x), row_id)
            drawn = [_draw_rows(own, generator).to(x.device) for own in allowed]
            target = network._standardize(y)
            weight = None if weight is None else weight.to(x.device)
            members = grow_forests(
                [(x[i], target[i], None if weight is None else weight[i]) for i in drawn],
                range(seed * n_members, (seed + 1) * n_members),
                task=task,
                n_outputs=n_outputs,
                kind=forest,
                n_trees=n_trees,
                depth=depth,
                categorical=categorical,
            )
            trees = Forest.join(*members)
        else:
            trees = _share_out(read_forest(forest), x.shape[1], n_members, n_trees)
        network._build_trees(trees, x, categorical)
        network._build_head(width, n_outputs, generator)
        if dropout:
            commonest = (
                None if task == "regression" else common_levels(y.flatten(), _N_TESTED_CLASSES)
            )
            targets = y.reshape(len(y), -1)
            targets = targets if commonest is None else targets == commonest
            network.holes = ExtraHoles.from_data(x, targets)
        return network.to(x.device)

    def _build_trees(self, forest: Forest, x: Tensor, categorical: Sequence[int]) -> None:
        self.codes = InputCodes.from_forest(forest, torch.float32).to(x.device)
        self.has_slots = torch.isin(
            torch.arange(x.shape[1], device=x.device), self.codes.categorical
        )
        x = self.codes.mark_missing(x)
        self.scaler = QuantileScaler.from_data(x)
        self.inputs = DenseInputs.from_data(x, {*categorical, *self.codes.categorical.tolist()})
        if len(self.inputs.numeric):
            self.numbers = StressedNumbers.from_data(
                x[:, self.inputs.numeric], defaults_for(len(x), self.task).number_gain
            )
        splits = HardSplits.from_forest(forest, self.codes)
        self.trees = SoftTrees.from_splits(
            splits,
            trace_paths(splits, multiple=UNROLL, dtype=x.dtype),
            x,
            scaled=self.scaler(x),
            n_forests=self.n_members,
            leaf_sharpness=_LEAF_SHARPNESS,
            route_sharpness=_ROUTE_SHARPNESS,
        )
        # Where a column has no holes, its routes will not train, and the forest's are arbitrary.
        usual = x.cpu().median(0).values.to(x.device)  # NaN elsewhere; deterministic on a CPU
        for column in self.has_slots.logical_and(~usual.isnan()).nonzero().flatten().tolist():
            usual[column] = common_levels(x[:, column], 1)[0]
        self.trees.route_missing_like(self._for_trees(usual, self.scaler(usual)))

    def _for_trees(self, x: Tensor, scaled: Tensor) -> Tensor:
        return torch.where(self.has_slots, self.codes(x), scaled)

    def _build_head(self, width: int, n_outputs: int, generator: torch.Generator) -> None:
        def start(n_out: int, n_in: int, fan_in: int) -> nn.Parameter:
            unit = uniform((self.n_members, n_out, n_in), generator)
            return nn.Parameter((2 * unit - 1) / fan_in**0.5)

        n_leaves, n_inputs = self.trees.bias.numel() // self.n_members, self.inputs.width
        n_inputs += len(self.inputs.numeric)
        self.leaf_weight = start(width + n_outputs, n_leaves, n_leaves)
        # Starting the read-out at the forest's leaf values measured worse than starting at 0.
        self.leaf_weight.data[:, width:] = 0
        self.input_weight = start(width, n_inputs, n_inputs)
        self.input_bias = start(width, 1, n_inputs)
        self.hidden_weight, self.hidden_bias = (
            start(width, width, width),
            start(width, 1, width),
        )
        self.output_weight = start(n_outputs, width, width)
        self.output_bias = start(n_outputs, 1, width)

    @property
    def _activations_per_row(self) -> int:
        return self.trees.bias.numel()

    def _read_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Give the inputs of the trees and of the head, with rows last."""
        fused = self.trees.fused and x.dtype == torch.float32 and not torch.is_grad_enabled()
        if fused and self.numbers is not None and can_run_compiled(x):
            return read_rows(x, self.scaler, self.codes, self.inputs, self.numbers)
        scaled = self.scaler(x)
        inputs = self.inputs(x, scaled)
        if self.numbers is not None:
            inputs = self.numbers(x.index_select(-1, self.inputs.numeric), inputs)
        return self._for_trees(x, scaled).mT, inputs.mT

    def _score(self, x: Tensor) -> Tensor:
        rate = self.dropout if self.training else 0.0
        x = self.codes.mark_missing(x.to(self.leaf_weight.dtype))
        x = x if self.holes is None else self.holes(x)
        columns, inputs = self._read_rows(x)
        leaves = self.trees(columns, 1 - (1 - rate) ** 3)
        leaves = leaves.view(self.n_members, self.leaf_weight.shape[-1], x.shape[1])
        from_leaves, readout = _multiply(self.leaf_weight, leaves).split(
            [self.hidden_weight.shape[1], self.output_weight.shape[1]], 1
        )
        inputs = inputs.expand(self.n_members, -1, -1)
        hidden = from_leaves + _multiply(self.input_weight, inputs, self.input_bias)
        hidden = dropout(functional.silu(hidden), rate)
        hidden = _multiply(self.hidden_weight, hidden, self.hidden_bias)
        hidden = dropout(functional.silu(hidden), rate)
        scores = _multiply(self.output_weight, hidden, self.output_bias)
        return scores.add(readout, alpha=_READOUT_SCALE).permute(2, 0, 1)

    def parameter_groups(self, learning_rate: float | None = None) -> list[dict[str, Any]]:
        """Give the groups for ``torch.optim.AdamW``, around the rate that suits the table."""
        rate, trees = learning_rate or self.learning_rate, self.trees
        routes = [p for p in (trees.missing_route, trees.slot_route) if p is not None]
        head = [self.input_weight, self.hidden_weight, self.output_weight]
        biases = [self.input_bias, self.hidden_bias, self.output_bias]
        return [
            {"params": [trees.stretch, trees.shift], "lr": 10 * rate, "weight_decay": 0.0},
            {
                "params": [trees.weight, trees.bias, *routes, *biases],
                "lr": rate,
                "weight_decay": 0.0,
            },
            {"params": [self.leaf_weight], "lr": rate / 2, "weight_decay": _WEIGHT_DECAY},
            {"params": head, "lr": rate, "weight_decay": _WEIGHT_DECAY},
        ]


def _multiply(weight: Tensor, units: Tensor, bias: Tensor | None = None) -> Tensor:
    # On a CPU, BLAS is up to ten times quicker with a thin matrix on the left.
    if not torch.compiler.is_compiling() and units.shape[-1] <= _FEW_ROWS:
        product = torch.bmm(units.mT.clone(memory_format=torch.contiguous_format), weight.mT).mT
        return product if bias is None else product + bias
    return torch.bmm(weight, units) if bias is None else torch.baddbmm(bias, weight, units)


def _draw_rows(allowed: Tensor, generator: torch.Generator) -> Tensor:
    rows = permutation(len(allowed), generator)
    rows = rows[allowed[rows]]
    return rows[: max(_MIN_FOREST_ROWS, round(_FOREST_ROW_SHARE * len(rows)))]


def _share_out(forest: Forest, n_features: int, n_members: int, n_trees: int) -> Forest:
    if forest.n_features != n_features:
        raise ValueError(f"The forest reads {forest.n_features} columns, but x has {n_features}.")
    each = max(min(n_trees, forest.n_trees), -(-forest.n_trees // n_members))
    # Dealing trees in turn would tie a member to one class; a shuffle mixes classes and rounds.
    order = np.random.default_rng(0).permutation(forest.n_trees)
    return forest.select(order[np.arange(n_members * each) % forest.n_trees])
