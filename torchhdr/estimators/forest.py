"""What the estimators of ``torchhdr.forests`` share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchhdr.core.schema import Schema
from torchhdr.estimators.inputs import draw_seed
from torchhdr.estimators.supervised import Examples, SupervisedEstimator
from torchhdr.forests import storage
from torchhdr.forests.levels import rank_levels
from torchhdr.forests.predict import predict
from torchhdr.trees.columns import SourceColumns
from torchhdr.trees.forest import Cascade, Forest


class Grown(NamedTuple):
    """What growing gives."""

    trees: Forest | Cascade
    schema: Schema  # with levels in the order that the trees expect
    findings: dict[str, Any]


class TreeEstimator(SupervisedEstimator):
    """An estimator whose model is trees over the encoded columns."""

    def _levels(self) -> tuple[Forest, ...]:
        raise NotImplementedError

    def to_forest(self) -> Forest | Cascade:
        """Give the trees, as ``TreeNetwork.from_model`` and ``init_mlp_`` ask for them."""
        check_is_fitted(self)
        first, *later = self._levels()
        columns = SourceColumns(first.n_features, schema=self.schema_.to_dict())
        first = replace(first, columns=columns)
        return Cascade((first, *later)) if later else first


class ForestEstimator(TreeEstimator):
    """One that is grown in one go. A subclass gives :meth:`_grow`."""

    random_state: int | np.random.RandomState | None
    _findings: tuple[str, ...] = ()  # the plain attributes that growing gives

    def _grow(self, examples: Examples, seed: int) -> Grown:
        """Check the options, order the levels, and grow."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the trees, on as many threads as torch uses.

        Args:
            X: A data frame, array or tensor. Text columns and NaN are taken as they are.
            y: The targets.
            sample_weight: A weight for each row. Rows of weight 0 are left out.
        """
        examples = self._read(X, y, sample_weight)
        trees, schema, findings = self._grow(examples, draw_seed(self.random_state))
        self._adopt(trees if isinstance(trees, Cascade) else Cascade((trees,)), findings)
        self._remember(examples._replace(schema=schema))
        return self

    def _adopt(self, cascade: Cascade, findings: Mapping[str, Any]) -> None:
        self._cascade = cascade
        for name in self._findings:
            setattr(self, name, findings[name])

    def _levels(self) -> tuple[Forest, ...]:
        return self._cascade.levels

    def _predict(self, x: np.ndarray) -> np.ndarray:
        return predict(self._cascade, x)

    def _export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        arrays, links = storage.pack(self._cascade)
        return as_tensors(arrays), {"links": links} | {n: getattr(self, n) for n in self._findings}

    def _restore(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        self._adopt(storage.unpack(arrays, state["links"], len(self.schema_.features)), state)


def as_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    """View arrays as tensors, for saving."""
    return {name: torch.from_numpy(np.require(a, None, ["C", "W"])) for name, a in arrays.items()}


def target_matrix(examples: Examples) -> np.ndarray:
    """Give the targets, or an indicator for each class."""
    n_classes = len(examples.targets[0].classes)
    return (examples.y == np.arange(n_classes)).astype(np.float64) if n_classes else examples.y


def order_levels(
    examples: Examples, held_out: np.ndarray | None = None, *, seed: int | None = None
) -> Examples:
    """Renumber each category's levels by :func:`torchhdr.forests.levels.rank_levels`.

    Args:
        examples: The rows and their schema.
        held_out: ``(n_rows,)``, true for rows whose targets must have no say.
        seed: If given, no row's own target chooses its code.
    """
    schema = examples.schema
    if not schema.categorical:
        return examples
    x, y, columns = examples.x.copy(), target_matrix(examples), {}
    weight = np.ones(len(x)) if examples.weight is None else examples.weight
    weight = weight if held_out is None else weight * ~held_out
    y = y - np.average(y, 0, weight)
    for position in schema.categorical:
        column, rows = schema.features[position], ~np.isnan(x[:, position])
        if not rows.any():
            continue
        codes, n_levels = x[rows, position].astype(np.intp), len(column.levels)
        order, x[rows, position] = rank_levels(codes, y[rows], weight[rows], n_levels, seed)
        columns[column.name] = replace(column, levels=tuple(column.levels[i] for i in order))
    reordered = tuple(columns.get(column.name, column) for column in schema.columns)
    return examples._replace(x=x, schema=replace(schema, columns=reordered))
