"""Mondrian forests with a lifetime, as scikit-learn estimators."""

from collections.abc import Sequence

import numpy as np

from torchhdr.core.checks import check_counts, check_limits
from torchhdr.estimators.forest import (
    ForestEstimator,
    Grown,
    order_levels,
    target_matrix,
)
from torchhdr.estimators.supervised import Classifier, Examples, Regressor
from torchhdr.forests.mondrian import grow_mondrian_forest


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
        self.n_estimators, self.lifetime = n_estimators, lifetime
        self.categorical, self.random_state = categorical, random_state

    def _grow(self, examples: Examples, seed: int) -> Grown:
        check_counts(n_estimators=self.n_estimators)
        check_limits(lifetime=self.lifetime)
        examples = order_levels(examples, seed=seed)
        forest, lifetime = grow_mondrian_forest(
            examples.x,
            target_matrix(examples),
            examples.weight,
            lifetime=self.lifetime,
            n_trees=self.n_estimators,
            seed=seed,
        )
        return Grown(forest, examples.schema, {"lifetime_": lifetime})


class MondrianForestRegressor(Regressor, _MondrianEstimator):
    """The average of Mondrian trees, each predicting the mean target of a cell.

    Args:
        n_estimators: The number of trees.
        lifetime: The expected number of cuts that cross a line along one column's range.
            If None, it is chosen by leave-one-out error.
        categorical: Names or positions of numeric columns that hold categories.
        random_state: The same integer gives the same model, on any number of threads.

    Attributes:
        lifetime_: The lifetime that was given or chosen.
    """

    _several_targets = True


class MondrianForestClassifier(Classifier, _MondrianEstimator):
    """The average of Mondrian trees, each predicting the class shares of a cell.

    Arguments and attributes are as in :class:`MondrianForestRegressor`.
    """
