"""A forest as a neural network."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from torchhdr.core.checks import check_positive, check_width
from torchhdr.core.chunks import map_rows
from torchhdr.core.fitted import (
    FittedModule,
    FixedDtypeModule,
    empty_parameter,
    from_json_tensor,
    to_json_tensor,
)
from torchhdr.core.schema import is_frame
from torchhdr.trees.columns import SourceColumns
from torchhdr.trees.exact import ExactTrees
from torchhdr.trees.forest import Forest
from torchhdr.trees.inputs import InputCodes
from torchhdr.trees.link import Link
from torchhdr.trees.paths import trace_paths
from torchhdr.trees.readers import read_cascade
from torchhdr.trees.soft import SoftTrees
from torchhdr.trees.soft_cpu import UNROLL

_ACTIVATIONS_PER_CHUNK = 2**22


class TreeNetwork(FittedModule):
    """The three-layer network that computes a forest (Biau, Scornet and Welbl, 2019).

    As converted it is exact, and only its leaf values and bias can train. After
    :meth:`soften`, its splits and leaves are tanh units, and everything trains.
    ``TreeNetwork()`` is empty, ready to load the state dict of either form.
    A cascade, such as a Deep Forest, has three layers for each level.

    Shape:
        input: ``(*, n_features)``, with NaN for missing and codes for categories
        output: ``(*, n_outputs)``, the source's raw scores

    Example:
        >>> from sklearn.tree import DecisionTreeRegressor
        >>> tree = DecisionTreeRegressor().fit([[0.0], [1.0]], [10.0, 20.0])
        >>> TreeNetwork.from_model(tree).predict([[0.2], [0.7]])
        tensor([10., 20.])
    """

    trees: ExactTrees | SoftScores

    def __init__(self) -> None:
        super().__init__()
        self.link = Link()
        self.columns = SourceColumns(n_features=0)
        self.codes = InputCodes()
        self.trees = ExactTrees()
        self.bias = empty_parameter()
        self.earlier = EarlierLevels()

    @classmethod
    def from_model(cls, model: Any, device: torch.device | str | None = None) -> Self:
        """Convert a fitted model, which is left as it was.

        Args:
            model: An XGBoost or LightGBM booster or estimator, the path of a saved XGBoost
                model, a scikit-learn tree, forest or gradient boosting model, or any of
                torchhdr's forests.
            device: Where to build the weights; torch's default device if None.

        Raises:
            ValueError: If the model cannot be reproduced exactly. The message says why.
        """
        device = torch.get_default_device() if device is None else device
        cascade = read_cascade(model)
        *earlier, last = cascade.levels
        network = cls._from_forest(last, device, torch.get_default_dtype())
        network.columns = cascade.columns
        levels = [cls._from_forest(level, device, torch.float64) for level in earlier]
        # No gradient reaches them through the hard splits that follow.
        network.earlier = EarlierLevels(levels).requires_grad_(False)
        return network

    @classmethod
    def _from_forest(cls, forest: Forest, device: torch.device | str, dtype: torch.dtype) -> Self:
        network = cls()
        network.link, network.columns = forest.link, forest.columns
        network.codes = InputCodes.from_forest(forest, torch.float64).to(device)
        network.trees = ExactTrees.from_forest(forest, network.codes, dtype)
        network.bias = nn.Parameter(torch.tensor(forest.base, dtype=dtype, device=device))
        return network

    @property
    def n_features(self) -> int:
        """The number of input columns."""
        return self.columns.n_features

    @property
    def is_soft(self) -> bool:
        """Whether :meth:`soften` has been called."""
        return isinstance(self.trees, SoftScores)

    @property
    def levels(self) -> list[TreeNetwork]:
        """The earlier levels of a cascade, if any, and then this network, which is the last."""
        return [*cast(Iterable[TreeNetwork], self.earlier.levels), self]

    def encode(self, table: Any) -> Tensor:
        """Make the network's input from a data frame, an array or a tensor.

        A frame's columns and category levels are matched by name. A level that the source
        never saw counts as missing, or as the rare level of a torchhdr model that has one.
        A tensor is taken to be encoded already.
        """
        if is_frame(table) or (self.columns.recodes_arrays and not isinstance(table, Tensor)):
            table = self.columns.schema_for(table).encode(table)
        elif hasattr(table, "toarray"):
            raise TypeError(
                "Sparse input is not supported, since libraries disagree on what an absent cell "
                "means. Pass a dense array, with NaN for missing."
            )
        x = table if isinstance(table, Tensor) else torch.from_numpy(np.array(table, np.float64))
        check_width(x, self.n_features)
        return x.to(self.bias.device)

    def forward(self, x: Tensor) -> Tensor:
        x = x if isinstance(x, Tensor) else self.encode(x)
        check_width(x, self.n_features)
        inputs = self.earlier(x.reshape(-1, x.shape[-1]).double())[-1]
        scores: Tensor = self.trees(self.codes(inputs)) + self.bias
        return scores.view(*x.shape[:-1], len(self.bias))

    @torch.no_grad()
    def predict(self, x: Any) -> Tensor:
        """Give what the source's ``predict``, or a classifier's ``predict_proba``, gives.

        ``x`` is anything that :meth:`encode` takes. Memory is bounded, however many rows.
        """
        x = self.encode(x)
        widest = max(level.trees.activations_per_row for level in self.levels)
        scores = map_rows(self, x.reshape(-1, x.shape[-1]), _ACTIVATIONS_PER_CHUNK // widest)
        return self.link(scores.view(*x.shape[:-1], len(self.bias)))

    @torch.no_grad()
    def soften(
        self, x: Any, *, sharpness: float | Tensor | None = None, leaf_sharpness: float = 4.0
    ) -> Self:
        """Relax the network, in place, into tanh units. Make the optimizer afterwards.

        Args:
            x: Rows like those the source was fitted on. Each threshold moves midway between
                the values around it.
            sharpness: The slope of each split, per unit of its feature: one number, or one
                for each feature. If None, it follows the spacing of that feature's thresholds.
            leaf_sharpness: The slope of the leaves. Missing values and categories are routed
                with the same strength.

        Raises:
            ValueError: If the trees have too many leaves. The message gives the remedy.
        """
        if self.is_soft:
            raise RuntimeError("This network is already soft. Convert the model again to redo it.")
        check_positive(leaf_sharpness=leaf_sharpness)
        self.check_sharpness(sharpness)
        rows = self.encode(x).reshape(-1, self.n_features).double()
        if not len(rows):
            raise ValueError("soften needs at least one row.")
        relaxed = [
            level._relax(level.codes(inputs), sharpness, leaf_sharpness)
            for level, inputs in zip(self.levels, self.earlier(rows), strict=True)
        ]
        for level, soft in zip(self.levels, relaxed, strict=True):
            level.trees = soft.train(self.training)
        self.earlier.requires_grad_()
        return self

    def check_sharpness(self, sharpness: float | Tensor | None) -> None:
        """Raise if it is given by feature for a cascade, whose levels read different columns."""
        if len(self.levels) > 1 and sharpness is not None and torch.as_tensor(sharpness).ndim:
            raise ValueError("For a cascade, sharpness must be one number, or None.")

    def _relax(
        self, rows: Tensor, sharpness: float | Tensor | None, leaf_sharpness: float
    ) -> SoftScores:
        exact = cast(ExactTrees, self.trees)
        paths = trace_paths(exact.splits, multiple=UNROLL, dtype=self.bias.dtype)
        soft = SoftScores()
        soft.layers = SoftTrees.from_splits(
            exact.splits,
            paths,
            rows,
            sharpness=sharpness,
            leaf_sharpness=leaf_sharpness,
            route_sharpness=leaf_sharpness,
        )
        soft.value = nn.Parameter(exact.value[paths.leaf_node] * (paths.leaf_node >= 0)[..., None])
        soft.membership = exact.membership()
        return soft

    def get_extra_state(self) -> Tensor:
        """Save the link and the column names."""
        form = {"soft": self.is_soft, "n_earlier": len(self.earlier.levels)}
        return to_json_tensor(form | {"link": asdict(self.link), "columns": asdict(self.columns)})

    def set_extra_state(self, state: Tensor) -> None:
        """Load them, and take the saved form; torch loads the submodules after this."""
        settings: Mapping[str, Any] = from_json_tensor(state)
        self.link, self.columns = Link(**settings["link"]), SourceColumns(**settings["columns"])
        if settings["soft"] != self.is_soft:
            self.trees = (SoftScores() if settings["soft"] else ExactTrees()).to(self.bias)
        n_earlier = settings.get("n_earlier", 0)
        if n_earlier != len(self.earlier.levels):
            empty = [TreeNetwork().to(self.bias.device, torch.float64) for _ in range(n_earlier)]
            self.earlier = EarlierLevels(empty)
        self.earlier.requires_grad_(self.is_soft and self.bias.requires_grad)


class EarlierLevels(FixedDtypeModule):
    """All levels of a cascade but the last. They stay in float64, since splits read their scores.

    Shape:
        input: ``(n_rows, n_features)``
        output: the input of each level, the last included
    """

    def __init__(self, levels: Iterable[TreeNetwork] = ()) -> None:
        super().__init__()
        self.levels = nn.ModuleList(levels)

    def forward(self, x: Tensor) -> list[Tensor]:
        inputs = [x]
        for level in self.levels:
            inputs.append(torch.cat([x, level(inputs[-1])], 1))
        return inputs


class SoftScores(FittedModule):
    """Soft trees and their read-out: what :class:`ExactTrees` becomes."""

    membership: Tensor  # (n_trees, n_groups), 1 where a tree adds to a group of outputs

    def __init__(self) -> None:
        super().__init__()
        self.layers = SoftTrees()
        self.value = empty_parameter()  # (n_trees, n_units, width)
        self.register_empty("membership")

    @property
    def activations_per_row(self) -> int:
        """How many numbers a row takes up in a forward pass."""
        return self.layers.bias.numel()

    def forward(self, x: Tensor) -> Tensor:
        leaves = self.layers(x.T[None]).to(self.value.dtype)
        # Values are in the target's units, and float16 ends at 65,504.
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            return torch.einsum("twn,tg->ngw", self.value.mT @ leaves, self.membership).flatten(1)
