"""What every regressor and classifier shares: reading rows and targets, and shaping answers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchhdr.core.checks import as_weights
from torchhdr.core.schema import Schema, as_frame
from torchhdr.estimators.inputs import target_columns
from torchhdr.estimators.saving import SavedEstimator
from torchhdr.tables.infer import infer_schema
from torchhdr.tables.target import Target


class Examples(NamedTuple):
    """Checked rows, and how they were encoded. ``x`` may be the user's own array: only read it."""

    x: np.ndarray  # (n_rows, n_features) in float64: numbers, category codes and NaN
    y: np.ndarray  # (n_rows, n_targets) in float64: values or labels
    weight: np.ndarray | None  # (n_rows,), all above 0
    schema: Schema
    targets: list[Target]


class SupervisedEstimator(SavedEstimator):
    """An estimator with targets.

    ``fit`` starts with :meth:`_read` and ends with :meth:`_remember`, so that a failure in
    between changes nothing. A subclass gives :meth:`_predict`.
    """

    targets_: list[Target]
    _several_targets = False

    def _describe_targets(self, columns: list[pd.Series], classes: Any) -> list[Target]:
        raise NotImplementedError

    def _predict(self, x: np.ndarray) -> np.ndarray:
        """Give values ``(n_rows, n_targets)`` or probabilities, for encoded rows."""
        raise NotImplementedError

    def _read(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        more: bool = False,
        classes: Any = None,
        schema: Schema | None = None,
        targets: list[Target] | None = None,
        finite: bool = True,
    ) -> Examples:
        """Check and encode training rows, leaving out those of weight 0.

        Args:
            more: Whether these rows are part of a stream, as in ``partial_fit``. A fitted
                estimator then keeps its encoding, and no level is judged rare so early.
            classes: Every class, if these rows may lack some.
            schema, targets: How to encode, if that is settled already.
            finite: Whether to refuse infinities here, which takes two passes over the table.
        """
        frame = as_frame(X)
        columns = target_columns(y, len(frame), several=self._several_targets)
        classes = classes.tolist() if isinstance(classes, Tensor) else classes
        weight = None
        if sample_weight is not None:
            weight = as_weights("sample_weight", sample_weight, len(frame)).numpy(force=True)
            frame, columns = frame[weight > 0], [cells[weight > 0] for cells in columns]
            weight = weight[weight > 0]
        if more and hasattr(self, "schema_"):
            schema, targets = self.schema_, self.targets_
            if classes is not None:
                targets[0].check_same_classes(classes)
        if schema is not None and not len(frame):
            raise ValueError("X has no rows.")
        schema = schema or infer_schema(
            frame, getattr(self, "categorical", None), pool_rare=not more
        )
        targets = targets or self._describe_targets(columns, classes)
        if len(columns) != len(targets):
            raise ValueError(f"y has {len(columns)} columns, but had {len(targets)} before.")
        encoded = [target.encode(cells) for target, cells in zip(targets, columns, strict=True)]
        x = schema.encode_finite(frame, np.float64) if finite else schema.encode(frame)
        return Examples(x, np.stack(encoded, 1), weight, schema, targets)

    def _remember(self, examples: Examples) -> None:
        self.schema_, self.targets_ = examples.schema, examples.targets

    def _encode(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        is_row = isinstance(X, pd.Series) and self.schema_.named  # as frame.iloc[0] is
        return self.schema_.encode_finite(X.to_dict() if is_row else X, np.float64)

    def _describe(self, state: dict[str, Any]) -> dict[str, Any]:
        return super()._describe(state | {"targets": [t.to_dict() for t in self.targets_]})

    def _restore_encoding(self, description: Mapping[str, Any]) -> None:
        super()._restore_encoding(description)
        self.targets_ = [Target.from_dict(target) for target in description["state"]["targets"]]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self._several_targets
        return tags


class Regressor(RegressorMixin, SupervisedEstimator):
    """An estimator that predicts numbers."""

    def _describe_targets(self, columns: list[pd.Series], classes: Any) -> list[Target]:
        return [Target(str(cells.name)) for cells in columns]

    def _like_target(self, values: np.ndarray) -> np.ndarray:
        """Drop the second axis, that of the targets, if there is only one."""
        return values[:, 0] if len(self.targets_) == 1 else values

    def predict(self, X: Any) -> np.ndarray:
        """Give values of shape ``(n_rows,)``, or ``(n_rows, n_targets)`` for several targets."""
        return self._like_target(self._predict(self._encode(X)))


class Classifier(ClassifierMixin, SupervisedEstimator):
    """An estimator that predicts classes."""

    def _describe_targets(self, columns: list[pd.Series], classes: Any) -> list[Target]:
        cells = columns[0]
        if cells.dtype.kind == "f" and cells.nunique() > 2 and (cells.dropna() % 1 > 0).any():
            raise ValueError(
                f"Unknown label type: the target {cells.name!r} is continuous. Use regression."
            )
        return [
            Target.of_classes(str(cells.name), cells if classes is None else pd.Series(classes))
        ]

    @property
    def classes_(self) -> np.ndarray:
        """The classes, in the order of ``predict_proba``'s columns."""
        classes = self.targets_[0].classes
        return np.array(classes, object if any(isinstance(c, str) for c in classes) else None)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Give probabilities of shape ``(n_rows, n_classes)``."""
        probabilities = self._predict(self._encode(X))
        return np.asarray(probabilities / probabilities.sum(1, keepdims=True))

    def predict(self, X: Any) -> np.ndarray:
        """Give each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[likeliest])
