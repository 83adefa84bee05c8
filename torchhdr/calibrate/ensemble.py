"""Calibrating a trained tree ensemble on the rows that it held out."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchhdr.calibrate.calibrator import SMPCalibrator
from torchhdr.calibrate.intervals import ErrorBands
from torchhdr.calibrate.shrinkage import Shrinkage
from torchhdr.core.draws import permutation, seeded
from torchhdr.core.fitted import FittedModule
from torchhdr.core.tasks import Task, log_loss
from torchhdr.trees.ensemble import Ensemble, extrapolate

# A calibrator from fewer rows must gain in total what chance would only once in 20 times.
_FEW_ROWS, _CLEAR_GAIN = 50, 3.0
_MAX_ROWS = 100_000


class EnsemblePredictor(FittedModule):
    """A trained network, with what held-out rows have taught.

    That is a calibrator for classes, and for values, error bands and perhaps a shrinkage.
    None grows with the table, nor holds any row.

    Shape:
        input: ``(n_rows, n_features)``
        output: probabilities, or values ``(n_rows, n_targets)`` in float64
    """

    calibrator: SMPCalibrator | None
    bands: ErrorBands | None
    shrinkage: Shrinkage | None
    offset: Tensor  # added to the network's values

    def __init__(self, network: Ensemble, offset: Tensor) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("offset", offset, persistent=False)
        self.register_optional("calibrator", SMPCalibrator)
        self.register_optional("bands", ErrorBands)
        self.register_optional("shrinkage", Shrinkage)

    def calibrate_on_new_rows(self, x: Tensor, y: Tensor) -> None:
        """Learn from rows that no member saw."""
        outputs, weight = self.network.predict_outputs(x), torch.ones_like(x[:, 0])
        self._calibrate(_HeldOut(outputs, [], self.network.n_members, y, weight))

    def calibrate_on_held_out_rows(
        self, x: Tensor, y: Tensor, row_id: Tensor, weight: Tensor | None
    ) -> None:
        """Learn from those of the training rows that some members held out."""
        network = self.network
        drawn = permutation(len(x), seeded(0))[:_MAX_ROWS]
        drawn = drawn.to(x.device)
        judged, scores = network.score_held_out(x[drawn], row_id[drawn])
        if len(rows := drawn[judged]):
            alone = [network.combine(member) for member in scores.split(1, 1)]
            weight = torch.ones_like(x[:, 0]) if weight is None else weight
            together = network.combine(scores)
            self._calibrate(_HeldOut(together, alone, network.n_members, y[rows], weight[rows]))

    def _calibrate(self, rows: _HeldOut) -> None:
        if self.network.task == "regression":
            rows = rows.map(lambda values: values.double().view(len(values), -1))
            self.shrinkage = _fit_shrinkage(rows, self.network.target_mean.double().flatten())
            self.bands = _fit_bands(rows.map(self._shrink)._replace(y=rows.y))
        else:
            self.calibrator = _fit_calibrator(rows)

    def _shrink(self, values: Tensor) -> Tensor:
        return values if self.shrinkage is None else self.shrinkage(values)

    def _finish(self, outputs: Tensor) -> Tensor:
        if self.network.task == "regression":
            return self._shrink(outputs.double()) + self.offset
        return (outputs if self.calibrator is None else self.calibrator(outputs)).exp()

    def forward(self, x: Tensor) -> Tensor:
        return self._finish(self.network.outputs(x))

    def predict(self, x: Tensor) -> Tensor:
        """Do the same without gradients, in bounded memory."""
        return self._finish(self.network.predict_outputs(x))


class _HeldOut(NamedTuple):
    """Values or log-probabilities of rows, from members that never saw them."""

    together: Tensor
    alone: list[Tensor]  # each one's own, unless the whole ensemble answered
    n_members: int
    y: Tensor
    weight: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Change the outputs and the targets alike."""
        alone = [change(outputs) for outputs in self.alone]
        return self._replace(together=change(self.together), alone=alone, y=change(self.y))

    def mean_square(self, origin: Tensor) -> Tensor:
        """Give the mean squared distance of the whole ensemble's values from ``origin``."""
        squares = [(values - origin).square() for values in (self.together, *self.alone)]
        return self.weight.double() @ self.estimate(squares, "regression") / self.weight.sum()

    def estimate(self, losses: list[Tensor], task: Task) -> Tensor:
        """Give the ensemble's losses, from those of ``together`` and then of each ``alone``."""
        if len(self.alone) < 2:
            return losses[0]
        return extrapolate(losses[0], torch.stack(losses[1:]).mean(0), self.n_members, task)


def _fit_calibrator(rows: _HeldOut) -> SMPCalibrator | None:
    """Give a calibrator only if it lowers the ensemble's log loss on these rows."""
    calibrator = SMPCalibrator().fit(rows.together, rows.y, rows.weight)
    outputs, labels = [rows.together, *rows.alone], rows.y.view(-1, 1)
    before = rows.estimate([log_loss(o, labels) for o in outputs], "multiclass")
    after = rows.estimate([log_loss(calibrator(o), labels) for o in outputs], "multiclass")
    gain = ((before - after) * rows.weight / rows.weight.mean()).sum()
    return calibrator if gain > (_CLEAR_GAIN if len(labels) < _FEW_ROWS else 0) else None


def _fit_shrinkage(rows: _HeldOut, mean: Tensor) -> Shrinkage | None:
    baseline = rows._replace(together=rows.y, alone=[]).mean_square(mean)
    spread, error = rows.mean_square(mean), rows.mean_square(rows.y)
    n_rows = float(rows.weight.sum() ** 2 / rows.weight.square().sum())  # Kish's effective size
    return Shrinkage.from_errors(mean, spread, error, baseline, n_rows)


def _fit_bands(rows: _HeldOut) -> ErrorBands:
    errors = [values - rows.y for values in (rows.together, *rows.alone)]
    squares = [error.square().mean(0) for error in errors]
    # The whole ensemble errs less than the two members that judged a row.
    shrink = (
        (rows.estimate(squares, "regression") / squares[0]).nan_to_num(1.0).clamp(0.5, 1).sqrt()
    )
    return ErrorBands().fit(rows.together, shrink * errors[0])
