"""Growing the forests that initialize a network."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from torchhdr.core.schema import MAX_LEVELS
from torchhdr.core.tasks import Task
from torchhdr.trees.forest import Forest
from torchhdr.trees.readers import read_forest

ForestKind = Literal["xgboost", "random_forest"]
FOREST_KINDS: tuple[ForestKind, ...] = get_args(ForestKind)

_OBJECTIVES = {
    "regression": "reg:squarederror",
    "binary": "binary:logistic",
    "multiclass": "multi:softprob",
}
_PARAMETERS: dict[str, dict[str, Any]] = {
    "xgboost": {"eta": 0.2},
    # XGBoost grows these too: unlike scikit-learn's forests, it splits on sets of levels.
    "random_forest": {"eta": 1.0, "subsample": 0.632, "colsample_bynode": 0.6, "lambda": 1e-5},
}


def check_codes(x: Tensor, categorical: Sequence[int]) -> None:
    """Raise unless these columns exist and hold category codes or NaN."""
    for column in categorical:
        if not 0 <= column < x.shape[1]:
            raise ValueError(f"categorical lists column {column}, but x has {x.shape[1]} columns.")
        codes = x[:, column].nan_to_num(0.0)
        if ((codes < 0) | (codes >= MAX_LEVELS) | (codes != codes.round())).any():
            raise ValueError(
                f"Column {column} is categorical, so it must hold NaN or whole numbers "
                f"from 0 to {MAX_LEVELS - 1}."
            )


def grow_forest(
    x: Tensor,
    y: Tensor,
    weight: Tensor | None,
    *,
    task: Task,
    n_outputs: int,
    kind: str,
    n_trees: int,
    depth: int,
    categorical: Sequence[int],
    seed: int,
) -> Forest:
    """Grow exactly ``n_trees`` trees, for the sake of their splits."""
    import xgboost

    rows = xgboost.QuantileDMatrix(
        x.float().numpy(force=True),
        y.float().numpy(force=True),
        weight=None if weight is None else (weight / weight.mean()).numpy(force=True),
        feature_types=["c" if i in categorical else "q" for i in range(x.shape[1])],
        enable_categorical=True,
        nthread=torch.get_num_threads(),
    )
    per_output = -(-n_trees // n_outputs)
    n_rounds = per_output if kind == "xgboost" else 1
    parameters = _PARAMETERS[kind] | {
        "objective": _OBJECTIVES[task],
        "num_class": n_outputs if task == "multiclass" else 0,
        "num_parallel_tree": per_output // n_rounds,
        "max_depth": depth,
        "seed": seed,
        "nthread": torch.get_num_threads(),
    }
    forest = read_forest(xgboost.train(parameters, rows, n_rounds))
    # Rounds come whole. Which outputs lose a tree differs from one seed to the next.
    return forest.select(np.sort(np.random.default_rng(seed).permutation(forest.n_trees)[:n_trees]))
