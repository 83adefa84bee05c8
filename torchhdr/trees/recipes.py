"""The networks that a TreeMLP can train, by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from torchhdr.trees.dense_mlp import DenseMLP
from torchhdr.trees.ensemble import Ensemble
from torchhdr.trees.forest_mlp import ForestMLP
from torchhdr.trees.grow import FOREST_KINDS

Recipe = Literal["ensemble", "dense", "random"]

_SIZES = ("n_members", "n_trees", "depth", "width", "dropout")
_ALWAYS = ("task", "categorical", "n_classes", "seed")


@dataclass(frozen=True)
class _Recipe:
    network: type[ForestMLP] | type[DenseMLP]
    sizes: tuple[str, ...]  # the options that apply
    average_decay: float
    has_trees: bool = True
    forest_kinds: tuple[str, ...] = FOREST_KINDS

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Raise if an option is set that would have no effect."""
        idle = [name for name in _SIZES if options[name] is not None and name not in self.sizes]
        if not self.has_trees and options["forest"] != "xgboost":
            idle.append("forest")
        if options["forest"] == "deep_forest" and "deep_forest" not in self.forest_kinds:
            raise ValueError(
                "forest='deep_forest' needs recipe='dense', which has the layers for it."
            )
        if idle:
            raise ValueError(f"{idle} cannot be set with recipe={options['recipe']!r}.")

    def build(
        self,
        x: Tensor,
        y: Tensor,
        options: Mapping[str, Any],
        weight: Tensor | None,
        row_id: Tensor,
    ) -> Ensemble:
        """Build the untrained network; options that are None take its defaults."""
        chosen = {n: options[n] for n in (*_ALWAYS, *self.sizes) if options[n] is not None}
        forest = options["forest"] if self.has_trees else None
        return self.network.from_data(x, y, forest=forest, weight=weight, row_id=row_id, **chosen)


RECIPES = {
    "ensemble": _Recipe(ForestMLP, _SIZES, average_decay=0.99),
    "dense": _Recipe(
        DenseMLP,
        ("n_trees", "depth", "width"),
        average_decay=0.0,
        forest_kinds=(*FOREST_KINDS, "deep_forest"),
    ),
    "random": _Recipe(DenseMLP, ("width",), average_decay=0.0, has_trees=False),
}
