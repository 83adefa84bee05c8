"""Aggregated Mondrian forests, which learn online, as scikit-learn estimators."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchhdr.core.checks import check_counts
from torchhdr.estimators.forest import (
    TreeEstimator,
    as_tensors,
    order_levels,
)
from torchhdr.estimators.inputs import draw_seed
from torchhdr.estimators.stream_schema import add_levels, first_schema
from torchhdr.estimators.supervised import Classifier, Examples, Regressor
from torchhdr.forests.amf import AggregatedMondrianForest
from torchhdr.trees.forest import Forest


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
        """Start afresh, and learn the rows in a random order.

        Args:
            X: A data frame, array or tensor. Text columns and NaN are taken as they are.
            y: The targets.
        """
        return self._start(X, y, classes=None, shuffle=True)

    def _partial_fit(self, X: Any, y: Any, classes: Any) -> Self:
        if not hasattr(self, "forest_"):
            return self._start(X, y, classes, shuffle=False)
        examples = self._read(X, y, more=True, classes=classes)
        if (schema := add_levels(self.schema_, X, examples.x)) is not self.schema_:
            examples = examples._replace(x=schema.encode_finite(X, np.float64), schema=schema)
        self.forest_.learn(examples.x, examples.y)
        self._remember(examples)
        return self

    def _start(self, X: Any, y: Any, classes: Any, *, shuffle: bool) -> Self:
        check_counts(n_estimators=self.n_estimators)
        schema = first_schema(X, self.categorical, pool_rare=shuffle)
        examples = self._read(X, y, classes=classes, schema=schema)
        seed = draw_seed(self.random_state)
        examples = order_levels(examples, seed=seed)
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
        """Learn more rows, in their order. They may bring new levels and new holes.

        ``X`` and ``y`` are as in :meth:`fit`.
        """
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
        """Learn more rows, in their order. They may bring new levels and new holes.

        Args:
            X, y: As in :meth:`fit`.
            classes: Every class, which is needed if the first rows lack one.
        """
        return self._partial_fit(X, y, classes)

    def _task_options(self, examples: Examples) -> dict[str, Any]:
        n_classes = len(examples.targets[0].classes)
        usual = 0.5 if n_classes == 2 else min(0.01, 0.1 / n_classes)
        dirichlet = usual if self.dirichlet is None else self.dirichlet
        return {"n_outputs": n_classes, "dirichlet": dirichlet, "split_pure": self.split_pure}
