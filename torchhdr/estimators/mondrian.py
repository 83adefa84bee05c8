"""Mondrian forests, batch and online, as scikit-learn estimators."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchhdr.core.checks import check_counts, check_limits
from torchhdr.core.schema import MAX_LEVELS, Column, Schema, as_frame, level_name
from torchhdr.estimators.forest import (
    ForestEstimator,
    TreeEstimator,
    as_tensors,
    order_levels,
    target_matrix,
)
from torchhdr.estimators.inputs import draw_seed
from torchhdr.estimators.supervised import Classifier, Examples, Regressor
from torchhdr.forests.amf import AggregatedMondrianForest
from torchhdr.forests.mondrian import grow_mondrian_forest
from torchhdr.trees.forest import Forest


class _MondrianEstimator(ForestEstimator):
    """What the regressor and the classifier share."""

    _findings = ("lifetime_",)

    def __init__(
        self,
        *,
        n_estimators: int = 100,
        lifetime: float | None = None,
        categorical: Sequence[str | int] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        """Set the options.

        Args:
            n_estimators: The number of trees.
            lifetime: The expected number of cuts that cross a line along one column's range.
                If None, it is chosen by leave-one-out error.
            categorical: Names or positions of numeric columns that hold categories.
            random_state: The same integer gives the same model, on any number of threads.
        """
        self.n_estimators, self.lifetime = n_estimators, lifetime
        self.categorical, self.random_state = categorical, random_state

    def _grow(self, examples: Examples, seed: int) -> tuple[Forest, dict[str, Any]]:
        check_counts(n_estimators=self.n_estimators)
        check_limits(lifetime=self.lifetime)
        forest, lifetime = grow_mondrian_forest(
            examples.x,
            target_matrix(examples),
            examples.weight,
            lifetime=self.lifetime,
            n_trees=self.n_estimators,
            seed=seed,
        )
        return forest, {"lifetime_": lifetime}


class MondrianForestRegressor(Regressor, _MondrianEstimator):
    """The average of Mondrian trees, each predicting the mean target of a cell.

    Attributes:
        lifetime_: The lifetime that was given or chosen.
    """

    _several_targets = True


class MondrianForestClassifier(Classifier, _MondrianEstimator):
    """The average of Mondrian trees, each predicting the class shares of a cell."""


class _AMFEstimator(TreeEstimator):
    """What the online regressor and classifier share."""

    n_estimators: int
    step: float
    charge_first_row: bool
    max_megabytes: float
    categorical: Sequence[str | int] | None
    random_state: int | np.random.RandomState | None

    def _task_options(self, examples: Examples) -> dict[str, Any]:
        raise NotImplementedError

    def fit(self, X: Any, y: Any) -> Self:
        """Start afresh, and learn the rows in a random order."""
        return self._start(X, y, classes=None, shuffle=True)

    def _partial_fit(self, X: Any, y: Any, classes: Any) -> Self:
        if not hasattr(self, "forest_"):
            return self._start(X, y, classes, shuffle=False)
        examples = self._read(X, y, more=True, classes=classes)
        # A level that is new was read as missing.
        if np.isnan(examples.x[:, self.schema_.categorical]).any():
            schema = _add_levels(self.schema_, X)
            examples = examples._replace(x=schema.encode_finite(X, np.float64), schema=schema)
        self.forest_.learn(examples.x, examples.y)
        self._remember(examples)
        return self

    def _start(self, X: Any, y: Any, classes: Any, *, shuffle: bool) -> Self:
        check_counts(n_estimators=self.n_estimators)
        examples = self._read(X, y, classes=classes)
        examples = order_levels(_keep_empty_columns(examples, X, self.categorical))
        seed = draw_seed(self.random_state)
        options: dict[str, Any] = self._task_options(examples) | {
            "n_features": examples.x.shape[1],
            "n_trees": self.n_estimators,
            "step": self.step,
            "charge_first_row": self.charge_first_row,
            "max_megabytes": self.max_megabytes,
        }
        forest = AggregatedMondrianForest(**options, seed=seed)
        order = np.random.default_rng(seed).permutation(len(examples.x)) if shuffle else slice(None)
        forest.learn(examples.x[order], examples.y[order])
        self.forest_, self._options = forest, options
        self._remember(examples)
        return self

    @property
    def is_full_(self) -> bool:
        """Whether a tree has reached its share of ``max_megabytes``, and stopped growing."""
        check_is_fitted(self)
        return bool(self.forest_.n_nodes.max() + 2 > self.forest_.max_nodes)

    def _predict(self, x: np.ndarray) -> np.ndarray:
        return self.forest_.predict(x)

    def _levels(self) -> tuple[Forest, ...]:
        return (self.forest_.to_forest(),)

    def _export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return as_tensors(self.forest_.state()), {"options": self._options}

    def _restore(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self._options = state["options"]
        self.forest_ = AggregatedMondrianForest(**self._options)
        self.forest_.restore({name: tensor.numpy() for name, tensor in tensors.items()})


class AMFRegressor(Regressor, _AMFEstimator):
    """An online forest whose every tree averages exactly over all its prunings.

    Args:
        n_estimators: The number of trees.
        step: The weight of the loss against the prior, for half the squared error in units of
            the target's variance. Larger steps favour deeper prunings.
        charge_first_row: Whether a new node pays for its first row, as the regret bound needs.
        max_megabytes: When the nodes take this much, the trees stop growing but still learn.
        categorical: Names or positions of numeric columns that hold categories.
        random_state: The same integer gives the same model, on any number of threads.

    Attributes:
        forest_: The :class:`AggregatedMondrianForest`, which takes encoded arrays.
    """

    _several_targets = True

    def __init__(
        self,
        *,
        n_estimators: int = 10,
        step: float = 10.0,
        charge_first_row: bool = False,
        max_megabytes: float = 1024,
        categorical: Sequence[str | int] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.n_estimators, self.step, self.charge_first_row = n_estimators, step, charge_first_row
        self.max_megabytes, self.categorical = max_megabytes, categorical
        self.random_state = random_state

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Learn more rows, in their order. They may bring new levels and new holes."""
        return self._partial_fit(X, y, None)

    def _task_options(self, examples: Examples) -> dict[str, Any]:
        return {"n_outputs": len(examples.targets), "dirichlet": None}


class AMFClassifier(Classifier, _AMFEstimator):
    """The same forest under log loss; other arguments are as in :class:`AMFRegressor`.

    Args:
        step: At 1, a pruning's weight is its posterior probability.
        dirichlet: The count that each class starts with in a node. If None, 0.5 for two
            classes, and for more the smaller of 0.01 and ``0.1 / n_classes``.
        split_pure: Whether to cut small cells that hold one class only. That takes more nodes.
    """

    def __init__(
        self,
        *,
        n_estimators: int = 10,
        step: float = 1.0,
        dirichlet: float | None = None,
        split_pure: bool = False,
        charge_first_row: bool = False,
        max_megabytes: float = 1024,
        categorical: Sequence[str | int] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.n_estimators, self.step, self.charge_first_row = n_estimators, step, charge_first_row
        self.dirichlet, self.split_pure, self.max_megabytes = dirichlet, split_pure, max_megabytes
        self.categorical, self.random_state = categorical, random_state

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn more rows, in their order. If the first rows lack a class, list all ``classes``."""
        return self._partial_fit(X, y, classes)

    def _task_options(self, examples: Examples) -> dict[str, Any]:
        n_classes = len(examples.targets[0].classes)
        usual = 0.5 if n_classes == 2 else min(0.01, 0.1 / n_classes)
        dirichlet = usual if self.dirichlet is None else self.dirichlet
        return {"n_outputs": n_classes, "dirichlet": dirichlet, "split_pure": self.split_pure}


def _keep_empty_columns(examples: Examples, table: Any, categorical: Any) -> Examples:
    """Read the columns that are empty so far, since a stream may fill them later."""
    schema = examples.schema
    if len(schema.features) == len(schema.columns):
        return examples
    frame, columns, listed = as_frame(table), list(schema.columns), list(categorical or ())
    for position, (column, (_, cells)) in enumerate(
        zip(schema.columns, frame.items(), strict=True)
    ):
        if cells.isna().all():
            is_text = cells.dtype in ("category", "str", "string")
            is_listed = position in listed or column.name in listed
            columns[position] = Column(
                column.name, "category" if is_text or is_listed else "number"
            )
    schema = replace(schema, columns=tuple(columns))
    return examples._replace(x=schema.encode_finite(frame, np.float64), schema=schema)


def _add_levels(schema: Schema, table: Any) -> Schema:
    """Give the table's new levels the next codes. Past the limit, they stay missing."""
    grown = {}
    for column, cells in zip(schema.features, schema.select(table), strict=True):
        if column.kind == "category":
            unseen = cells[np.isnan(column.encode(cells)) & cells.notna().to_numpy()]
            levels = (*column.levels, *dict.fromkeys(map(level_name, unseen.unique())))
            grown[column.name] = replace(column, levels=levels[:MAX_LEVELS])
    return replace(schema, columns=tuple(grown.get(c.name, c) for c in schema.columns))
