"""Stochastic Newton as scikit-learn estimators."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchhdr.core.chunks import map_rows
from torchhdr.core.draws import permutation, seeded
from torchhdr.estimators.design import check_no_empty_column, design_matrix, design_names
from torchhdr.estimators.inputs import draw_seed
from torchhdr.estimators.supervised import Classifier, Regressor, SupervisedEstimator
from torchhdr.online.newton import StochasticNewton

_ROWS_PER_CHUNK = 2**16


class _NewtonEstimator(SupervisedEstimator):
    """What the regressor and the classifier share."""

    model_: StochasticNewton

    def __init__(
        self,
        *,
        penalty: float | None = None,
        averaged: bool = False,
        categorical: Sequence[str | int] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        """Set the options; the first two are :class:`torchhdr.StochasticNewton`'s.

        Args:
            categorical: Names or positions of numeric columns that hold categories.
            random_state: For the order in which each call visits its rows.
        """
        self.penalty, self.averaged = penalty, averaged
        self.categorical, self.random_state = categorical, random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Start afresh, and pass once over the rows of a data frame, array or tensor."""
        return self._learn(X, y, stream=False)

    def _learn(self, X: Any, y: Any, *, stream: bool, classes: Any = None) -> Self:
        examples = self._read(X, y, more=stream, classes=classes)
        x, targets, _, schema, (target, *_) = examples
        if stream and hasattr(self, "model_"):
            if (self.penalty, self.averaged) != (self.model_.penalty, self.model_.averaged):
                raise ValueError("penalty and averaged cannot change within a stream. Call fit.")
            # One update is undone by itself if it fails; several need a copy.
            model = self.model_ if len(x) <= _ROWS_PER_CHUNK else copy.deepcopy(self.model_)
        else:
            check_no_empty_column(schema, X)
            options: dict[str, Any] = {"penalty": self.penalty, "averaged": self.averaged}
            model = StochasticNewton(
                0, target.task, n_classes=len(target.classes) or None, **options
            ).cpu()
        generator = seeded(draw_seed(self.random_state) + model.n_rows)
        for rows in permutation(len(x), generator).split(_ROWS_PER_CHUNK):
            chunk, labels = (torch.from_numpy(part).index_select(0, rows) for part in (x, targets))
            model.update(design_matrix(schema, chunk), labels)
        self.model_ = model
        self._remember(examples)
        return self

    @property
    def coef_names_(self) -> np.ndarray:
        """The name of each coefficient."""
        return np.array(design_names(self.schema_), object)

    @property
    def n_samples_seen_(self) -> int:
        """The number of rows so far."""
        return self.model_.n_rows

    def _apply(self, method: Any, x: np.ndarray) -> np.ndarray:
        def compute(rows: Tensor) -> Any:
            return method(design_matrix(self.schema_, rows))

        return map_rows(compute, torch.from_numpy(x), _ROWS_PER_CHUNK).numpy()

    def _predict(self, x: np.ndarray) -> np.ndarray:
        return self._apply(self.model_.predict, x)

    def _export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return self.model_.state_dict(), {}

    def _restore(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self.model_ = StochasticNewton()
        self.model_.load_state_dict(tensors)


class StochasticNewtonRegressor(Regressor, _NewtonEstimator):
    """Least squares on a stream, for one target or several. It equals the batch fit.

    Attributes:
        model_: The :class:`torchhdr.StochasticNewton`, which holds a short stream's rows.
    """

    _several_targets = True

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Go on with new rows. The first call fixes the columns, and each category's levels."""
        return self._learn(X, y, stream=True)

    @property
    def coef_(self) -> np.ndarray:
        """The coefficients ``(n_terms,)``, or ``(n_targets, n_terms)``, in the data's units."""
        return self._like_target(self.model_.coefficients()[0].numpy().T).T

    @property
    def intercept_(self) -> Any:
        """A number, or one for each target."""
        return self._like_target(self.model_.coefficients()[1].numpy()[None])[0]


class StochasticNewtonClassifier(Classifier, _NewtonEstimator):
    """Logistic or softmax regression on a stream; attributes as in the regressor."""

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Go on with new rows. The first call fixes the columns, their levels and the classes.

        Args:
            X, y: The rows and their labels.
            classes: Every class, if the first call's rows may lack some.
        """
        return self._learn(X, y, stream=True, classes=classes)

    def decision_function(self, X: Any) -> np.ndarray:
        """Give logits ``(n_rows, n_classes)``; for two classes, the second's, ``(n_rows,)``."""
        x = self._encode(X)
        scores = self._apply(self.model_, x)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    @property
    def coef_(self) -> np.ndarray:
        """The coefficients ``(n_classes, n_terms)``; for two classes, ``(1, n_terms)``."""
        return self.model_.coefficients()[0].numpy()

    @property
    def intercept_(self) -> np.ndarray:
        """The intercepts ``(n_classes,)``, or ``(1,)``."""
        return self.model_.coefficients()[1].numpy()
