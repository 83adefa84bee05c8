"""PyTorch and Lightning for tables with missing values."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchhdr.estimators.saving import load as load
    from torchhdr.estimators.tree_mlp import TreeMLPClassifier as TreeMLPClassifier
    from torchhdr.estimators.tree_mlp import TreeMLPRegressor as TreeMLPRegressor
    from torchhdr.tables.read import read_table as read_table
    from torchhdr.trees.forest_mlp import ForestMLP as ForestMLP
    from torchhdr.trees.init import init_mlp_ as init_mlp_
    from torchhdr.trees.network import TreeNetwork as TreeNetwork

__version__ = "0.1.0"

# Imported on first use, so that nobody waits for a library they do not need.
_HOMES = {
    "ForestMLP": "trees.forest_mlp",
    "TreeMLPClassifier": "estimators.tree_mlp",
    "TreeMLPRegressor": "estimators.tree_mlp",
    "TreeNetwork": "trees.network",
    "init_mlp_": "trees.init",
    "load": "estimators.saving",
    "read_table": "tables.read",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "lightning":
        return importlib.import_module(f"{__name__}.lightning")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
