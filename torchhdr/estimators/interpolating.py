"""Centred, median and Breiman forests as a scikit-learn estimator."""

from collections.abc import Sequence

import numpy as np

from torchhdr.core.checks import check_counts
from torchhdr.estimators.forest import ForestEstimator, Grown, order_levels
from torchhdr.estimators.supervised import Examples, Regressor
from torchhdr.forests.interpolating import Kind, grow_interpolating_forest


class InterpolatingForestRegressor(Regressor, ForestEstimator):
    """A forest without bootstrap, deep enough to fit its training rows.

    Args:
        kind: "median", "breiman", or centred trees aggregated as "centred", "void_free" or
            "kerf". The first two reproduce every distinct training row.
        n_estimators: The number of trees.
        max_depth: If None, ``floor(log2(n_rows))`` for centred trees, and otherwise no limit.
        categorical: Names or positions of numeric columns that hold categories.
        random_state: The same integer gives the same model, on any number of threads.

    Example:
        >>> model = InterpolatingForestRegressor().fit([[0.0], [1.0], [2.0]], [5.0, 9.0, 4.0])
        >>> model.predict([[1.0]]).round(6)
        array([9.])
    """

    _several_targets = True

    def __init__(
        self,
        kind: Kind = "median",
        *,
        n_estimators: int = 100,
        max_depth: int | None = None,
        categorical: Sequence[str | int] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.kind, self.n_estimators, self.max_depth = kind, n_estimators, max_depth
        self.categorical, self.random_state = categorical, random_state

    def _grow(self, examples: Examples, seed: int) -> Grown:
        check_counts(n_estimators=self.n_estimators, max_depth=self.max_depth)
        examples = order_levels(examples)  # rows keep their own levels, to be interpolated
        forest = grow_interpolating_forest(
            examples.x,
            examples.y,
            examples.weight,
            kind=self.kind,
            depth=self.max_depth,
            n_trees=self.n_estimators,
            seed=seed,
        )
        return Grown(forest, examples.schema, {})
