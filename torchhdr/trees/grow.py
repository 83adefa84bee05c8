"""Growing the forests that initialize a network."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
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


def grow_forest(x: Tensor, y: Tensor, weight: Tensor | None, seed: int, **options: Any) -> Forest:
    """Grow one forest, as :func:`grow_forests` does."""
    return grow_forests([(x, y, weight)], [seed], **options)[0]


def grow_forests(
    samples: Sequence[tuple[Tensor, Tensor, Tensor | None]],
    seeds: Sequence[int],
    *,
    task: Task,
    n_outputs: int,
    kind: str,
    n_trees: int,
    depth: int,
    categorical: Sequence[int],
) -> list[Forest]:
    """Grow exactly ``n_trees`` trees on each ``(x, y, weight)``, for the sake of their splits."""
    import xgboost

    # Trees this small keep one thread busy far better than several.
    n_workers = min(len(samples), torch.get_num_threads())
    n_threads, per_output = torch.get_num_threads() // n_workers, -(-n_trees // n_outputs)
    n_rounds = per_output if kind == "xgboost" else 1
    parameters = _PARAMETERS[kind] | {
        "objective": _OBJECTIVES[task],
        "num_class": n_outputs if task == "multiclass" else 0,
        "num_parallel_tree": per_output // n_rounds,
        "max_depth": depth,
        "nthread": n_threads,
    }

    def grow(arrays: dict[str, Any], seed: int) -> xgboost.Booster:
        kinds = ["c" if i in categorical else "q" for i in range(arrays["data"].shape[1])]
        rows = xgboost.QuantileDMatrix(
            **arrays, feature_types=kinds, enable_categorical=True, nthread=n_threads
        )
        return xgboost.train(parameters | {"seed": seed}, rows, n_rounds)

    with ThreadPoolExecutor(n_workers) as pool:
        boosters = list(pool.map(grow, [_as_arrays(*sample) for sample in samples], seeds))
    # Rounds come whole. Which outputs lose a tree differs from one seed to the next.
    return [
        forest.select(np.sort(np.random.default_rng(seed).permutation(forest.n_trees)[:n_trees]))
        for forest, seed in zip(map(read_forest, boosters), seeds, strict=True)
    ]


def _as_arrays(x: Tensor, y: Tensor, weight: Tensor | None) -> dict[str, Any]:
    return {
        "data": x.float().numpy(force=True),
        "label": y.float().numpy(force=True),
        "weight": None if weight is None else (weight / weight.mean()).numpy(force=True),
    }
