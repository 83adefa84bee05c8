"""Deep Forests as scikit-learn estimators."""

from collections.abc import Sequence

import numpy as np

from torchhdr.core.checks import check_counts
from torchhdr.estimators.forest import ForestEstimator, Grown, order_levels
from torchhdr.estimators.supervised import Classifier, Examples, Regressor
from torchhdr.forests.deep import grow_deep_forest


class _DeepForestEstimator(ForestEstimator):
    """What the regressor and the classifier share."""

    _findings = ("n_levels_", "oob_errors_")

    def __init__(
        self,
        *,
        n_estimators: int = 100,
        max_levels: int = 3,
        max_depth: int | None = None,
        categorical: Sequence[str | int] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.n_estimators, self.max_levels, self.max_depth = n_estimators, max_levels, max_depth
        self.categorical, self.random_state = categorical, random_state

    def _grow(self, examples: Examples, seed: int) -> Grown:
        check_counts(
            n_estimators=self.n_estimators, max_levels=self.max_levels, max_depth=self.max_depth
        )
        examples = order_levels(examples, seed=seed)
        cascade, errors = grow_deep_forest(
            examples.x,
            examples.y,
            examples.weight,
            n_classes=len(examples.targets[0].classes) or None,
            n_trees=self.n_estimators,
            max_levels=self.max_levels,
            depth=self.max_depth,
            seed=seed,
        )
        findings = {"n_levels_": len(cascade.levels), "oob_errors_": errors}
        return Grown(cascade, examples.schema, findings)


class DeepForestRegressor(Regressor, _DeepForestEstimator):
    """A cascade of forests, each level learning from the out-of-bag outputs of the one before.

    Args:
        n_estimators: The trees in each of a level's two forests.
        max_levels: Growing stops sooner, at the first level that does not help.
        max_depth: If None, there is no limit.
        categorical: Names or positions of numeric columns that hold categories.
        random_state: The same integer gives the same model, on any number of threads.

    Attributes:
        n_levels_: How many levels were kept.
        oob_errors_: The out-of-bag squared error of each level that was grown, on standardized
            targets.
    """

    _several_targets = True


class DeepForestClassifier(Classifier, _DeepForestEstimator):
    """The same cascade for classes. Its ``oob_errors_`` are Brier scores.

    Arguments and attributes are as in :class:`DeepForestRegressor`.
    """
