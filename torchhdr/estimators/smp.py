"""Linear models that predict by SMP, as scikit-learn estimators."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from torchhdr.calibrate.gaussian import GaussianSMPHead, IntervalMethod
from torchhdr.calibrate.head import Penalty, SMPHead
from torchhdr.core.design import with_indicators
from torchhdr.estimators.inputs import resolve_device
from torchhdr.estimators.supervised import Classifier, Regressor, SupervisedEstimator


class _SMPEstimator(SupervisedEstimator):
    """What the two share: a head over numbers and indicators of levels."""

    head_: Any
    device: str

    def _make_head(self) -> Any:
        raise NotImplementedError

    def _head_options(self) -> dict[str, Any]:
        options = self.get_params()
        names = options.keys() - {"categorical", "device"}
        return {name: options[name] for name in names}

    def fit(self, X: Any, y: Any) -> Self:
        """Fit on a data frame, array or tensor. Text columns and NaN are taken as they are."""
        head, examples = self._make_head(), self._read(X, y)
        features = with_indicators(examples.schema, torch.from_numpy(examples.x))
        self.head_ = head.fit(features.to(resolve_device(self.device)), examples.y)
        self._remember(examples)
        return self

    def _features(self, x: np.ndarray) -> Tensor:
        return with_indicators(self.schema_, torch.from_numpy(x)).to(self.head_.coefficients.device)

    @property
    def penalty_(self) -> float:
        """The penalty that was used."""
        return float(self.head_.fitted_penalty)

    def _export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return self.head_.state_dict(), {}

    def _restore(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self.head_ = self._make_head()
        self.head_.load_state_dict(tensors)


class SMPClassifier(Classifier, _SMPEstimator):
    """Logistic or softmax regression that stays cautious where rows are few or separable.

    The first six options are :class:`SMPHead`'s. ``penalty`` is scikit-learn's ``1 / C``, and
    ``virtual_weight=1`` gives the paper's predictor. If ``exact``, a saved model holds its rows.

    Args:
        categorical: Names or positions of numeric columns that hold categories.
        device: "cpu", "cuda", or "auto" for CUDA if there is one.
    """

    def __init__(
        self,
        penalty: Penalty = "loo",
        virtual_weight: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = True,
        *,
        exact: bool = True,
        tolerance: float = 1e-4,
        categorical: Sequence[str | int] | None = None,
        device: str = "auto",
    ) -> None:
        self.penalty, self.virtual_weight = penalty, virtual_weight
        self.fit_intercept, self.standardize = fit_intercept, standardize
        self.exact, self.tolerance = exact, tolerance
        self.categorical, self.device = categorical, device

    def _make_head(self) -> SMPHead:
        return SMPHead(**self._head_options())

    def _predict(self, x: np.ndarray) -> np.ndarray:
        return np.exp(self.head_(self._features(x)).numpy(force=True))


class SMPRegressor(Regressor, _SMPEstimator):
    """Ridge regression with prediction intervals, for one target or several.

    The options are :class:`GaussianSMPHead`'s, then those of :class:`SMPClassifier`.
    """

    _several_targets = True

    def __init__(
        self,
        penalty: float | Literal["loo"] = "loo",
        *,
        noise: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = True,
        categorical: Sequence[str | int] | None = None,
        device: str = "auto",
    ) -> None:
        self.penalty, self.noise = penalty, noise
        self.fit_intercept, self.standardize = fit_intercept, standardize
        self.categorical, self.device = categorical, device

    def _make_head(self) -> GaussianSMPHead:
        return GaussianSMPHead(**self._head_options())

    def _predict(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.head_(self._features(x)).loc.numpy(force=True))

    def predict_interval(
        self, X: Any, coverage: float = 0.9, *, method: IntervalMethod | None = None
    ) -> np.ndarray:
        """Give lower and upper ends along a last axis; see :meth:`GaussianSMPHead.interval`."""
        features = self._features(self._encode(X))
        ends = self.head_.interval(features, coverage, method=method)
        return self._like_target(torch.stack(ends, -1).numpy(force=True))
