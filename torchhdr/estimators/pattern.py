"""Pattern-by-pattern regression as a scikit-learn estimator."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchhdr.core.checks import check_choice, check_shares
from torchhdr.estimators.design import check_no_empty_column, design_matrix
from torchhdr.estimators.supervised import Regressor
from torchhdr.online.conditional import ConditionalLinear
from torchhdr.online.moments import Moments, check_feature_count
from torchhdr.online.patterns import RULES, PatternFits, Rule, pattern_complexity


class PatternRegressor(Regressor):
    """One linear model for each pattern of missing cells, for holes that carry information.

    Attributes:
        n_patterns_: The number of patterns that have a fit of their own.
        threshold_: The share of the rows that a pattern had to exceed for that.
        complexity_: The sum, over patterns, of the lesser of their share and ``threshold_``.
            Near 0, a few patterns cover the rows; at 1, none is frequent enough to fit.
    """

    _several_targets = True

    def __init__(
        self,
        *,
        rule: Rule = "shrink",
        threshold: float | None = None,
        categorical: Sequence[str | int] | None = None,
    ) -> None:
        """Set the options.

        Args:
            rule: "shrink" pulls each pattern's fit towards the conditional predictor, by as
                much as leaving rows out suggests; rare patterns get that predictor, with a
                learned shift for each hole. "paper" is the rule of Ayme et al. (2022): least
                squares, and the mean of the target for rare patterns.
            threshold: A share of the rows. If None, the number of features over that of rows.
            categorical: Names or positions of numeric columns that hold categories.
        """
        self.rule, self.threshold, self.categorical = rule, threshold, categorical

    def fit(self, X: Any, y: Any) -> Self:
        """Fit a data frame, array or tensor, with NaN for missing."""
        check_choice("rule", self.rule, RULES)
        check_shares(threshold=self.threshold, ends=True)
        examples = self._read(X, y)
        check_no_empty_column(examples.schema, X)
        x, targets = design_matrix(examples.schema, examples.x), torch.from_numpy(examples.y)
        check_feature_count(x.shape[1])
        threshold = x.shape[1] / len(x) if self.threshold is None else float(self.threshold)
        base = ConditionalLinear.from_moments(Moments.of(x, targets), x.shape[1])
        self._base, self._fits = base, PatternFits.fit(base, x, targets, self.rule, threshold)
        self.threshold_, self.complexity_ = threshold, pattern_complexity(x.isnan(), threshold)
        self._remember(examples)
        return self

    @property
    def n_patterns_(self) -> int:
        return len(self._fits.patterns)

    def _predict(self, x: np.ndarray) -> np.ndarray:
        return self._fits.predict(self._base, design_matrix(self.schema_, x)).numpy()

    def _export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        state = {"threshold": self.threshold_, "complexity": self.complexity_}
        return self._base._asdict() | self._fits._asdict(), state

    def _restore(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self._base = ConditionalLinear._make(tensors[name] for name in ConditionalLinear._fields)
        self._fits = PatternFits._make(tensors[name] for name in PatternFits._fields)
        self.threshold_, self.complexity_ = state["threshold"], state["complexity"]
