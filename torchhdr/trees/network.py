"""A forest as a neural network."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchhdr.core.checks import check_positive, check_width
from torchhdr.core.fitted import FittedModule, empty_parameter, from_json_tensor, to_json_tensor
from torchhdr.core.schema import is_frame
from torchhdr.trees.columns import SourceColumns
from torchhdr.trees.exact import ExactTrees
from torchhdr.trees.inputs import InputCodes
from torchhdr.trees.link import Link
from torchhdr.trees.paths import trace_paths
from torchhdr.trees.readers import read_forest
from torchhdr.trees.soft import SoftTrees
from torchhdr.trees.soft_cpu import UNROLL

_ACTIVATIONS_PER_CHUNK = 2**22


class TreeNetwork(FittedModule):
    """The three-layer network that computes a forest (Biau, Scornet and Welbl, 2019).

    As converted it is exact, and only its leaf values and bias can train. After
    :meth:`soften`, its splits and leaves are tanh units, and everything trains.
    ``TreeNetwork()`` is empty, ready to load the state dict of either form.

    Shape:
        input: ``(*, n_features)``, with NaN for missing and codes for categories
        output: ``(*, n_outputs)``, the source's raw scores

    Example:
        >>> from sklearn.tree import DecisionTreeRegressor
        >>> tree = DecisionTreeRegressor().fit([[0.0], [1.0]], [10.0, 20.0])
        >>> TreeNetwork.from_model(tree).predict([[0.2], [0.7]])
        tensor([10., 20.])
    """

    trees: "ExactTrees | SoftScores"

    def __init__(self) -> None:
        super().__init__()
        self.link = Link()
        self.columns = SourceColumns(n_features=0)
        self.codes = InputCodes()
        self.trees = ExactTrees()
        self.bias = empty_parameter()

    @classmethod
    def from_model(cls, model: Any, device: torch.device | str | None = None) -> Self:
        """Convert a fitted model, which is left as it was.

        Args:
            model: An XGBoost or LightGBM booster or estimator, the path of a saved XGBoost
                model, or a scikit-learn tree, forest or gradient boosting model.
            device: Where to build the weights; torch's default device if None.

        Raises:
            ValueError: If the model cannot be reproduced exactly. The message says why.
        """
        device = torch.get_default_device() if device is None else device
        forest = read_forest(model)
        network = cls()
        network.link, network.columns = forest.link, forest.columns
        network.codes = InputCodes.from_forest(forest, torch.float64).to(device)
        network.trees = ExactTrees.from_forest(forest, network.codes)
        base = torch.tensor(forest.base, dtype=torch.get_default_dtype(), device=device)
        network.bias = nn.Parameter(base)
        return network

    @property
    def is_soft(self) -> bool:
        """Whether :meth:`soften` has been called."""
        return isinstance(self.trees, SoftScores)

    def encode(self, table: Any) -> Tensor:
        """Make the network's input from a data frame, an array or a tensor.

        A frame's columns and category levels are matched by name. A level that the source
        never saw counts as missing.
        """
        if is_frame(table):
            table = self.columns.schema_for(table).encode(table)
        elif hasattr(table, "toarray"):
            raise TypeError(
                "Sparse input is not supported, since libraries disagree on what an absent cell "
                "means. Pass a dense array, with NaN for missing."
            )
        x = table if isinstance(table, Tensor) else torch.from_numpy(np.array(table, np.float64))
        check_width(x, self.columns.n_features)
        return x.to(self.bias.device)

    def forward(self, x: Tensor) -> Tensor:
        check_width(x, self.columns.n_features)
        scores: Tensor = self.trees(self.codes(x.reshape(-1, x.shape[-1]).double())) + self.bias
        return scores.view(*x.shape[:-1], len(self.bias))

    @torch.no_grad()
    def predict(self, x: Any) -> Tensor:
        """Give what the source's ``predict``, or a classifier's ``predict_proba``, gives.

        ``x`` is anything that :meth:`encode` takes. Memory is bounded, however many rows.
        """
        x = self.encode(x)
        n_rows = max(1, _ACTIVATIONS_PER_CHUNK // self.trees.activations_per_row)
        scores = torch.cat([self(rows) for rows in x.reshape(-1, x.shape[-1]).split(n_rows)])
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
        exact = self.trees
        if not isinstance(exact, ExactTrees):
            raise RuntimeError("This network is already soft. Convert the model again to redo it.")
        check_positive(leaf_sharpness=leaf_sharpness)
        rows = self.codes(self.encode(x).reshape(-1, self.columns.n_features).double())
        if not len(rows):
            raise ValueError("soften needs at least one row.")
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
        every_tree = torch.arange(len(soft.value), device=rows.device)
        group = torch.searchsorted(exact.group_start, every_tree, right=True) - 1
        soft.membership = nn.functional.one_hot(group, len(exact.group_start)).to(soft.value.dtype)
        self.trees = soft.train(self.training)
        return self

    def get_extra_state(self) -> Tensor:
        """Save the link and the column names."""
        return to_json_tensor(
            {"soft": self.is_soft, "link": asdict(self.link), "columns": asdict(self.columns)}
        )

    def set_extra_state(self, state: Tensor) -> None:
        """Load them, and take the saved form; torch loads the submodules after this."""
        settings: Mapping[str, Any] = from_json_tensor(state)
        self.link, self.columns = Link(**settings["link"]), SourceColumns(**settings["columns"])
        if settings["soft"] != self.is_soft:
            self.trees = (SoftScores() if settings["soft"] else ExactTrees()).to(self.bias)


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
        by_tree = self.value.mT @ self.layers(x.T[None])
        return torch.einsum("twn,tg->ngw", by_tree, self.membership).flatten(1)
