"""Calibrating a classifier's logits by SMP."""

from typing import Any, Self

import torch
from torch import Tensor

from torchhdr.calibrate.platt import PlattCurve
from torchhdr.calibrate.temperature import TemperatureCurve
from torchhdr.core.checks import as_floats, as_labels, as_weights, check_fitted, check_not_negative
from torchhdr.core.fitted import FixedDtypeModule, StatefulModule, fitting

# A logit counts as minus infinity if it is this far below the top: both outright, and as a
# multiple of the usual lead of the top class. That catches masks such as -1e4, and wild values.
_FAR, _FAR_IN_LEADS = 500.0, 100.0
_FAR_ON_ANY_SCALE = 1e8


def as_class_logits(logits: Tensor) -> Tensor:
    """Give logits as ``(n_rows, n_classes)``; binary ones may come as ``(n,)`` or ``(n, 1)``."""
    if logits.ndim not in (1, 2) or not logits.shape[1:].numel():
        raise ValueError(f"logits must have shape (n_rows, n_classes); got {tuple(logits.shape)}.")
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits[:, None] if logits.ndim == 1 else logits
    return logits if logits.shape[1] > 1 else torch.cat([torch.zeros_like(logits), logits], 1)


def _below_top(logits: Tensor) -> Tensor:
    finite = logits.clamp(-1e30, 1e30)
    return finite - finite.amax(1, keepdim=True)


class SMPCalibrator(FixedDtypeModule, StatefulModule):
    """Turn a classifier's logits into calibrated log-probabilities, even from a few rows.

    It is SMP on a slope and an intercept for two classes, and on a temperature for more,
    after logits are divided by their root mean square. Fitting solves it into a small table,
    so it keeps no rows, costs the same however many it saw, and exports.

    Args:
        penalty: On the slope. That on the intercept is 100 times as much.
        virtual_weight: Of the query's own loss; if None, one over the number of classes.
            The paper's predictor has 1.

    Shape:
        input: ``(n_rows, n_classes)``; for two classes, also ``(n_rows,)`` or ``(n_rows, 1)``.
            Log-probabilities will do, and minus infinity is taken for a very low logit.
        output: ``(n_rows, n_classes)``

    Example:
        >>> logits, labels = torch.tensor([-9.0, -8, -7, 7, 8, 9]), torch.tensor([0, 0, 1, 0, 1, 1])
        >>> SMPCalibrator().fit(logits, labels)(torch.tensor([9.0])).exp().round(decimals=1)
        tensor([[0.3000, 0.7000]])
    """

    _settings = ("n_classes", "penalty", "virtual_weight")
    scale: Tensor  # ()
    cutoff: Tensor  # (), below the top logit
    lowest: Tensor  # (), what stands for logits beyond it

    def __init__(self, *, penalty: float = 0.01, virtual_weight: float | None = None) -> None:
        super().__init__()
        check_not_negative(penalty=penalty, virtual_weight=virtual_weight)
        self.penalty, self.virtual_weight, self.n_classes = penalty, virtual_weight, 0
        self.register_empty("scale", "cutoff", "lowest", dtype=torch.float64)
        self.platt, self.temperature = PlattCurve(), TemperatureCurve()

    def fit(self, logits: Any, labels: Any, weight: Any = None) -> Self:
        """Fit on rows that the classifier never saw, and move to their device.

        Args:
            logits: As for ``forward``.
            labels: ``(n_rows,)``, from 0. Classes may be absent.
            weight: ``(n_rows,)``, on any scale.
        """
        with fitting():
            logits = as_class_logits(as_floats(logits)).double()
            if not len(logits) or logits.isnan().any():
                raise ValueError("Calibration needs at least one row of logits, and no NaN.")
            labels, n_classes = as_labels(labels, *logits.shape)
            weight = as_weights("weight", 1.0 if weight is None else weight, len(logits)).to(logits)
            weight = weight / weight.mean()
            gaps = _below_top(logits)
            leads = -gaps.topk(2).values[:, 1]
            lead = leads[leads < _FAR_ON_ANY_SCALE].nanmedian().nan_to_num(0.0)
            cutoff = -(_FAR_IN_LEADS * lead).clamp(_FAR, _FAR_ON_ANY_SCALE)
            finite = gaps > cutoff
            lowest = 2 * (gaps * finite).min()
            lowest = torch.where(lowest < 0, lowest, -1.0)
            gaps = torch.where(finite, gaps, lowest)
            # Two logits differ by twice their deviation.
            scale = (weight * gaps.var(1, correction=0)).mean().sqrt() * (1 + (n_classes == 2))
            self.scale, self.lowest = torch.where(scale > 0, scale, 1.0), lowest
            self.n_classes, self.cutoff = n_classes, cutoff
            self.platt, self.temperature = PlattCurve(), TemperatureCurve()
            self.to(logits.device)
            virtual_weight = 1 / n_classes if self.virtual_weight is None else self.virtual_weight
            z, labels = self._standardize(logits), labels.to(logits.device)
            self._curve.fit(z, labels, weight, self.penalty, virtual_weight)
        return self

    @property
    def _curve(self) -> PlattCurve | TemperatureCurve:
        return self.platt if self.n_classes == 2 else self.temperature

    def _standardize(self, logits: Tensor) -> Tensor:
        gaps = _below_top(logits)
        gaps = torch.where(gaps <= self.cutoff.to(gaps), self.lowest.to(gaps), gaps)
        return (gaps[:, 1:] - gaps[:, :1] if self.n_classes == 2 else gaps) / self.scale.to(gaps)

    def forward(self, logits: Tensor) -> Tensor:
        check_fitted(self, self.n_classes > 0)
        logits = as_class_logits(as_floats(logits))
        if logits.shape[1] != self.n_classes:
            raise ValueError(
                f"The calibrator was fitted on {self.n_classes} classes; got {logits.shape[1]}."
            )
        with torch.autocast(logits.device.type, enabled=False):
            calibrated: Tensor = self._curve(self._standardize(logits))
        return calibrated
