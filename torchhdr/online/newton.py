"""Linear, logistic and softmax models that learn from a stream by second-order steps."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchhdr.core.checks import (
    as_floats,
    as_labels,
    check_choice,
    check_fitted,
    check_not_negative,
    check_observed,
    check_positive,
    check_training_rows,
    check_width,
)
from torchhdr.core.design import columns_to_flag
from torchhdr.core.fitted import FixedDtypeModule, StatefulModule, fitting
from torchhdr.core.scaling import observed_moments
from torchhdr.core.tasks import TASKS, Task, log_probabilities
from torchhdr.online.batches import as_batch
from torchhdr.online.newton_steps import NewtonState

MAX_PARAMETERS = 4000

_FEWEST_HELD_ROWS, _HELD_ROWS_PER_PARAMETER = 1000, 10
_RAREST_ROWS_PER_COLUMN, _LONGEST_WAIT = 3, 8
_REFIT_GROWTH = 1.25
_SCALING_ROWS = 2**14
_ROUNDING = 1e-13  # a deviation below this share of the mean is taken for none
_NUMBERS_PER_BLOCK = 2**17
_BLOCKS_PER_HISTORY = 8  # a block has at most this fraction of the rows before it


class _Design(NamedTuple):
    """How rows become a 1, standardized values with 0 in the holes, and flags for the holes."""

    centre: Tensor  # (n_features,)
    scale: Tensor  # (n_features,), infinite until the column varies
    flagged: Tensor  # (n_flags,): of the columns with holes, one for each distinct mask

    @classmethod
    def of(cls, x: Tensor) -> Self:
        blank = cls(torch.zeros_like(x[0]), torch.full_like(x[0], torch.inf), columns_to_flag(x))
        return blank.extended(x, torch.zeros_like(x[0], dtype=torch.bool))

    def extended(self, x: Tensor, observed: Tensor) -> Self:
        """Take units from these rows for columns that have not varied, or been ``observed``.

        Such a column has been 0 in every row so far, so what was learned holds in any units.
        """
        waiting = self.scale.isinf()
        if not (len(x) and waiting.any()):
            return self
        centre = torch.where(waiting & ~observed, observed_moments(x)[0], self.centre)
        deviation = (x - centre).square().nanmean(0).sqrt()
        varies = waiting & (deviation > _ROUNDING * centre.abs())
        return self._replace(centre=centre, scale=torch.where(varies, deviation, self.scale))

    def __call__(self, x: Tensor) -> Tensor:
        missing = x.isnan()
        values = ((x - self.centre) / self.scale).masked_fill(missing, 0.0)
        flags = missing.index_select(-1, self.flagged).to(values)
        return torch.cat([torch.ones_like(values[..., :1]), values, flags], -1)


class StochasticNewton(StatefulModule, FixedDtypeModule):
    """A generalized linear model that one pass brings close to the batch fit.

    :meth:`update` needs no optimizer, learning rate or scaling, and costs the square of the
    number of parameters for each row. The first rows are **held in the state dict** and fitted
    in full, then let go: 1,000, or ten for each parameter if that is more, and up to eight times
    as many if a class is rare.

    A hole is replaced by its column's mean. Columns that had holes in those first rows also
    get a learned shift for being missing. That suits prediction; for coefficients that are
    free of bias, see :class:`DebiasedLinear`.

    Args:
        n_features: If 0, the first batch decides.
        task: "regression", for one target or several, "binary" or "multiclass".
        n_classes: Needed for "multiclass", since a batch may lack some.
        penalty: The summed loss gains ``penalty / 2`` times the squared standardized weights.
            If None, it is negligible in regression, and otherwise that of greatest evidence,
            chosen again whenever the rows have doubled.
        averaged: Whether to take longer steps and average them, with weights ``log(k + 1)^2``.

    Shape:
        input: ``(*, n_features)``, with NaN for missing
        output: ``(*, n_outputs)``, values or logits; "binary" has one

    Example:
        >>> model = StochasticNewton(1)
        >>> model.update(torch.tensor([[0.0], [1.0], [2.0]]), torch.tensor([1.0, 3.0, 5.0]))
        >>> model(torch.tensor([[10.0]]))
        tensor([[21.0000]])
    """

    _settings = ("n_features", "task", "n_classes", "penalty", "averaged", "n_rows", "_fitted_at")
    centre: Tensor
    scale: Tensor
    flagged: Tensor
    iterate: Tensor
    average: Tensor
    root: Tensor
    ridge: Tensor
    held: Tensor  # (n_held, n_features + n_targets)
    observed: Tensor  # (n_features,), whether each column has had a value

    def __init__(
        self,
        n_features: int = 0,
        task: Task = "regression",
        *,
        n_classes: int | None = None,
        penalty: float | None = None,
        averaged: bool = False,
    ) -> None:
        super().__init__()
        check_choice("task", task, TASKS)
        check_positive(penalty=penalty)
        check_not_negative(n_features=n_features)
        if task == "multiclass" and (n_classes or 0) < 2:
            raise ValueError(f"task='multiclass' needs n_classes, from 2 up; got {n_classes}.")
        if task != "multiclass" and n_classes not in (None, 2 if task == "binary" else None):
            raise ValueError(f"n_classes={n_classes} does not suit task={task!r}.")
        self.n_features, self.task, self.averaged = int(n_features), task, bool(averaged)
        self.n_classes, self.penalty = n_classes and int(n_classes), penalty and float(penalty)
        self.n_rows = self._fitted_at = 0
        self.register_empty("centre", "scale", "held", *NewtonState._fields, dtype=torch.float64)
        self.register_empty("flagged", dtype=torch.long)
        self.register_empty("observed", dtype=torch.bool)

    def forward(self, x: Tensor) -> Tensor:
        check_fitted(self, self.n_rows > 0, "update(x, y)")
        check_width(x := as_floats(x), self.n_features)
        scores = _Design(self.centre, self.scale, self.flagged)(x) @ self.average.T
        return scores.to(torch.promote_types(x.dtype, torch.float32))

    def predict(self, x: Tensor) -> Tensor:
        """Give values ``(*, n_targets)``, or probabilities ``(*, n_classes)``."""
        scores: Tensor = self(x)
        return scores if self.task == "regression" else log_probabilities(self.task, scores).exp()

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """Give the weights and the intercepts for complete rows, in the units of the data."""
        self.check_observed()
        weight = self.average[:, 1 : 1 + self.n_features] / self.scale
        return weight, self.average[:, 0] - weight @ self.centre

    def check_observed(self) -> None:
        """Raise if some column has had no value yet."""
        check_fitted(self, self.n_rows > 0, "update(x, y)")
        check_observed((~self.observed).nonzero().flatten().tolist())

    @fitting()
    def update(self, x: Tensor, y: Tensor) -> None:
        """Learn from one row or many, in order. A failure leaves the module as it was.

        Args:
            x: ``(n_rows, n_features)``.
            y: Values ``(n_rows,)`` or ``(n_rows, n_targets)``, or labels from 0.
        """
        x, y = self._check(as_floats(x), as_floats(y))
        design = _Design(self.centre, self.scale, self.flagged)
        state = NewtonState(self.iterate, self.average, self.root, self.ridge)
        held, fitted_at, d = self.held, self._fitted_at, x.shape[1]
        if len(held) or not self.n_rows:
            known, n_wanted = self._first_rows(x, y)
            held = known[:n_wanted].clone()
            if len(held) >= min(n_wanted, _REFIT_GROWTH * fitted_at):
                design, fitted_at = _Design.of(known[:, :d]), len(held)
                state = self._fit_in_full(design(held[:, :d]), held[:, d:])
            held = held.new_empty(0) if len(held) == n_wanted else held
        n_before = max(self.n_rows, fitted_at)
        rest = slice(n_before - self.n_rows, None)
        observed = self.observed if self.n_rows else x.new_zeros(d, dtype=torch.bool)
        design = design.extended(x[rest], _observed_after(observed, x[: rest.start]))
        state = self._step_through(state, design, x[rest], y[rest], n_before)
        if not state.average.isfinite().all():
            raise ValueError("These rows overflow the model. Look for values far out of scale.")

        self.observed = _observed_after(observed, x)
        self.centre, self.scale, self.flagged = design
        self.iterate, self.average, self.root, self.ridge = state
        self.average = self.average.clone()  # a saved file cannot hold one tensor twice
        self.held, self._fitted_at = held, fitted_at
        self.n_features, self.n_rows = d, self.n_rows + len(x)

    def _first_rows(self, x: Tensor, y: Tensor) -> tuple[Tensor, int]:
        """Give the start of the stream with its targets, and how many rows to fit in full."""
        width = 1 + x.shape[1]
        n_parameters = width * (self.n_classes or 1) if self.task == "multiclass" else width
        _check_size(n_parameters)
        n_wanted = max(_FEWEST_HELD_ROWS, _HELD_ROWS_PER_PARAMETER * n_parameters)
        limit = max(_SCALING_ROWS, _LONGEST_WAIT * n_wanted)
        known = torch.cat([self.held, torch.cat([x[:limit], y[:limit]], 1)])
        if self.task != "regression" and len(known) >= n_wanted:
            # It is the rows of the rarest class that settle a classifier.
            rarest = known[:n_wanted, -1].long().bincount(minlength=self.n_classes or 2).min()
            wait = _RAREST_ROWS_PER_COLUMN * width / max(int(rarest), 1e-3)
            n_wanted = int(n_wanted * min(max(wait, 1), _LONGEST_WAIT))
        return known, n_wanted

    def _fit_in_full(self, rows: Tensor, y: Tensor) -> NewtonState:
        n_outputs = y.shape[1]
        if self.task == "multiclass" and self.n_classes:
            n_outputs = self.n_classes
            _check_size(n_outputs * rows.shape[1])
        return NewtonState.fit(self.task, rows, y, n_outputs, self.penalty)

    def _step_through(
        self, state: NewtonState, design: _Design, x: Tensor, y: Tensor, n_rows: int
    ) -> NewtonState:
        """Cut rows into blocks that are small beside the ``n_rows`` before them."""
        largest = max(4 * len(state.root), _NUMBERS_PER_BLOCK // len(state.root))
        exact = self.task == "regression" and not self.averaged
        tunes = self.task != "regression" and self.penalty is None
        while len(x):
            size = min(len(x), largest, largest if exact else 1 + n_rows // _BLOCKS_PER_HISTORY)
            state = state.stepped(self.task, design(x[:size]), y[:size], n_rows, self.averaged)
            if tunes and (n_rows + size).bit_length() > n_rows.bit_length():
                state = state.retuned(averaged=self.averaged)
            x, y, n_rows = x[size:], y[size:], n_rows + size
        return state

    def _check(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if not self.n_features:
            check_training_rows(x)
        n_targets = 1
        if self.task == "regression":
            n_targets = len(self.average) if self.n_rows else y.shape[1:].numel()
        x, y = as_batch(x, y, self.n_features or x.shape[1], n_targets)
        if self.task != "regression":
            as_labels(y, len(x), self.n_classes or 2)
        return x.double(), y.double()


def _observed_after(observed: Tensor, x: Tensor) -> Tensor:
    return observed if observed.all() else observed | ~x.isnan().all(0)


def _check_size(n_parameters: int) -> None:
    if n_parameters > MAX_PARAMETERS:
        raise ValueError(
            f"The Hessian would cover {n_parameters:,} parameters (columns times classes); "
            f"the limit is {MAX_PARAMETERS:,}. Drop columns, or group rare levels or classes."
        )
