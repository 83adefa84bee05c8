"""PyTorch and Lightning for tables with missing values."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchhdr.estimators.imputer import SinkhornImputer as SinkhornImputer
    from torchhdr.estimators.saving import load as load
    from torchhdr.estimators.tree_mlp import TreeMLPClassifier as TreeMLPClassifier
    from torchhdr.estimators.tree_mlp import TreeMLPRegressor as TreeMLPRegressor
    from torchhdr.impute.direct import sinkhorn_impute as sinkhorn_impute
    from torchhdr.impute.layer import SinkhornLayer as SinkhornLayer
    from torchhdr.impute.round_robin import RoundRobinLayer as RoundRobinLayer
    from torchhdr.tables.read import read_table as read_table
    from torchhdr.transport.divergence import sinkhorn_divergence as sinkhorn_divergence
    from torchhdr.trees.forest_mlp import ForestMLP as ForestMLP
    from torchhdr.trees.init import init_mlp_ as init_mlp_
    from torchhdr.trees.network import TreeNetwork as TreeNetwork

__version__ = "0.1.0"

# Imported on first use, so that nobody waits for a library they do not need.
_HOMES = {
    "ForestMLP": "trees.forest_mlp",
    "RoundRobinLayer": "impute.round_robin",
    "SinkhornImputer": "estimators.imputer",
    "SinkhornLayer": "impute.layer",
    "TreeMLPClassifier": "estimators.tree_mlp",
    "TreeMLPRegressor": "estimators.tree_mlp",
    "TreeNetwork": "trees.network",
    "init_mlp_": "trees.init",
    "load": "estimators.saving",
    "read_table": "tables.read",
    "sinkhorn_divergence": "transport.divergence",
    "sinkhorn_impute": "impute.direct",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("lightning", "metrics"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
