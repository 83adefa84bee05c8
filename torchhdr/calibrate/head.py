"""SMP as a classification head on a network's features."""

import warnings
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from torchhdr.calibrate.calibrator import SMPCalibrator
from torchhdr.calibrate.inputs import LinearInputs
from torchhdr.calibrate.logistic import RidgeFit, RidgeLoss, fit_ridge
from torchhdr.calibrate.quadratic import leave_one_out_loss
from torchhdr.calibrate.solver import Predictor, make_loss
from torchhdr.core.checks import (
    as_floats,
    check_choice,
    check_fitted,
    check_not_negative,
    check_positive,
)
from torchhdr.core.fitted import FixedDtypeModule, StatefulModule, fitting
from torchhdr.core.solution import Solution

Penalty = float | Literal["loo", "theory"]

# Candidates for "loo", as multiples of the mean squared feature, from the strongest.
_CANDIDATES = [10 ** (step / 2) for step in range(8, -9, -1)]
_MIN_GAIN = 1e-4


class SMPHead(FixedDtypeModule, StatefulModule):
    """A logistic or softmax head that predicts by SMP; see :func:`smp_predict`.

    Given the network's own logits, it calibrates them by :class:`SMPCalibrator`, and learns
    from the features only a correction to them. With few rows, that is much the better way.
    It solves in float64, and is differentiable in its inputs. NaN features are allowed.

    Args:
        penalty: A number; "loo", to choose by approximate leave-one-out; or "theory", twice
            the largest squared norm of a row, for which the paper proves its bound.
        virtual_weight: If None, one over the number of classes; with "theory", the paper's 1.
        fit_intercept: Whether to add a column of ones, which is penalized like the others.
            Under "loo" and without logits, its penalty is at most 1.
        standardize: Whether to give each feature variance 1.
        exact: If true, the head keeps its training rows, also in its state dict.
        tolerance: The largest error allowed in a probability.

    Attributes:
        fitted_penalty: The number that was used.

    Shape:
        features: ``(n_rows, n_features)``
        logits: As for :class:`SMPCalibrator`, if and only if ``fit`` had them.
        output: ``(n_rows, n_classes)``, log-probabilities

    Example:
        >>> features = torch.randn(60, 4)
        >>> head = SMPHead().fit(features, features[:, 0] > 0)
        >>> head(torch.tensor([[2.0, 0, 0, 0]])).argmax(1)
        tensor([1])
    """

    _settings = (
        *("penalty", "virtual_weight", "fit_intercept", "standardize"),
        *("exact", "tolerance", "n_classes"),
    )
    features: Tensor  # these five make the RidgeLoss
    codes: Tensor
    offset: Tensor
    weight: Tensor
    fitted_penalty: Tensor
    coefficients: Tensor  # and these three the RidgeFit
    hessian: Tensor
    inverse_hessian: Tensor
    row_reach: Tensor

    def __init__(
        self,
        *,
        penalty: Penalty = "loo",
        virtual_weight: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = True,
        exact: bool = True,
        tolerance: float = 1e-4,
    ) -> None:
        super().__init__()
        if isinstance(penalty, str):
            check_choice("penalty", penalty, ("loo", "theory"))
        else:
            check_not_negative(penalty=penalty)
        check_not_negative(virtual_weight=virtual_weight)
        check_positive(tolerance=tolerance)
        self.penalty, self.virtual_weight = penalty, virtual_weight
        self.fit_intercept, self.standardize = fit_intercept, standardize
        self.exact, self.tolerance, self.n_classes = exact, tolerance, 0
        self.inputs, self.calibrator = LinearInputs(), SMPCalibrator()
        names = ("features", "codes", "offset", "weight", "fitted_penalty", "row_reach")
        self.register_empty(*names, *RidgeFit._fields, dtype=torch.float64)

    def fit(
        self, features: Any, labels: Any, logits: Any = None, *, n_classes: int | None = None
    ) -> Self:
        """Fit on rows that the network never saw, and move to their device.

        Args:
            features: ``(n_rows, n_features)``.
            labels: ``(n_rows,)``, from 0. Classes may be absent.
            logits: The network's own, for these rows.
            n_classes: If None, as many as the logits have, or the largest label plus one.
        """
        with fitting():
            features, calibrator = as_floats(features), SMPCalibrator()
            options = {"fit_intercept": self.fit_intercept, "standardize": self.standardize}
            inputs = LinearInputs.from_data(features, **options)
            if logits is not None:
                n_classes = calibrator.fit(logits, labels).n_classes
            loss = make_loss(inputs(features), labels, n_classes, 1.0)
            if logits is not None:
                loss = replace(loss, offset=_offset(calibrator, as_floats(logits)))
            weight = self._virtual_weight(max(2, loss.n_scores))
            loss, fit = self._choose_penalty(loss, weight, self.fit_intercept and logits is None)
            if self.fit_intercept:
                inputs.scale[-1] /= loss.features[0, -1]
            predictor = Predictor.from_fit(loss, fit, weight, self.exact, self.tolerance)

            self.inputs, self.calibrator = inputs, calibrator.to(features.device)
            self.n_classes, self.row_reach = max(2, loss.n_scores), predictor.row_reach
            self.coefficients, self.hessian, self.inverse_hessian = fit
            rows = (loss.features, loss.codes, loss.offset)
            self.features, self.codes, self.offset = (
                t if self.exact else t[:0].clone() for t in rows
            )
            self.weight = loss.weight if self.exact else loss.weight.sum(0, keepdim=True)
            self.fitted_penalty = loss.penalty
        return self

    def _virtual_weight(self, n_classes: int) -> float:
        if self.virtual_weight is not None:
            return self.virtual_weight
        return 1.0 if self.penalty == "theory" else 1 / n_classes

    def _choose_penalty(
        self, loss: RidgeLoss, virtual_weight: float, learns_base_rate: bool
    ) -> tuple[RidgeLoss, RidgeFit]:
        """Fit under the best penalty. To learn the base rate, scale the last column in place."""
        squares = torch.linalg.vector_norm(loss.features, dim=1).square()
        if self.penalty != "loo":
            largest = float(squares.max())
            loss = loss.with_penalty(2 * largest if self.penalty == "theory" else self.penalty)
            return loss, fit_ridge(loss)
        unit, ones = float(squares.mean()) / loss.features.shape[1], loss.features[:, -1]
        # Weaker penalties are slower to fit, so the search ends once they have stopped helping.
        best_score, n_failures = torch.inf, 0
        start = squares.new_zeros(loss.n_scores, loss.features.shape[1])
        for multiple in _CANDIDATES:
            candidate = loss.with_penalty(multiple * unit)
            if learns_base_rate:  # which no penalty should pull towards even
                height = candidate.penalty.clamp(min=1).sqrt()
                start[:, -1] *= ones[0] / height
                ones.fill_(height)
            fit = fit_ridge(candidate, start.flatten())
            score = leave_one_out_loss(candidate, fit, virtual_weight)
            start = fit.coefficients.view_as(start).clone()
            n_failures = 0 if score < best_score + _MIN_GAIN else n_failures + 1
            if score < best_score:
                best, best_fit, best_score = candidate.penalty, fit, score
            if n_failures == 2:
                break
        if learns_base_rate:
            ones.fill_(best.clamp(min=1).sqrt())
        return loss.with_penalty(best), best_fit

    def solve(self, features: Tensor, logits: Tensor | None = None) -> Solution:
        """Give float64 log-probabilities, with a proven bound on each row's error."""
        check_fitted(self, self.n_classes > 0)
        if (logits is None) != (self.calibrator.n_classes == 0):
            need = "needs" if logits is None else "cannot use"
            raise ValueError(f"The head {need} logits: pass them in fit and here, or in neither.")
        loss = RidgeLoss(self.features, self.codes, self.offset, self.weight, self.fitted_penalty)
        fit = RidgeFit(self.coefficients, self.hessian, self.inverse_hessian)
        weight = self._virtual_weight(self.n_classes)
        queries = self.inputs(features)
        offset = queries.new_zeros(len(queries), loss.n_scores)
        if logits is not None:
            if len(logits) != len(queries):
                raise ValueError(f"There are {len(queries)} rows, but {len(logits)} of logits.")
            offset = _offset(self.calibrator, as_floats(logits))
        return Predictor(loss, fit, self.row_reach, weight, self.exact, self.tolerance)(
            queries, offset
        )

    def forward(self, features: Tensor, logits: Tensor | None = None) -> Tensor:
        result = self.solve(features, logits)
        if not result.converged.all():
            warnings.warn(
                f"SMP missed its tolerance on {int((~result.converged).sum())} rows. "
                "Raise the penalty, or standardize the features.",
                stacklevel=2,
            )
        return result.solution.to(torch.promote_types(as_floats(features).dtype, torch.float32))


def _offset(calibrator: SMPCalibrator, logits: Tensor) -> Tensor:
    calibrated: Tensor = calibrator(logits.double())
    return calibrated.diff() if calibrator.n_classes == 2 else calibrated
