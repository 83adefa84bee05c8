"""SMP for the Gaussian linear model, in closed form (Mourtada and Gaïffas, 2022)."""

import math
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor
from torch.distributions import Normal, StudentT

from torchhdr.calibrate.inputs import LinearInputs
from torchhdr.calibrate.intervals import error_quantile, student_quantile, summarize_errors
from torchhdr.calibrate.leverage import Whitening
from torchhdr.core.checks import (
    as_floats,
    check_choice,
    check_finite,
    check_fitted,
    check_not_negative,
    check_positive,
    check_shares,
)
from torchhdr.core.chunks import map_rows, rows_in_cache
from torchhdr.core.fitted import FixedDtypeModule, StatefulModule, fitting

IntervalMethod = Literal["empirical", "classical", "smp"]

_MAX_FEATURES = 8192
_TINY = 1e-8


class GaussianSMPHead(FixedDtypeModule, StatefulModule):
    """Linear regression whose predictions are distributions, wider far from the training rows.

    Without a penalty and with the noise known, SMP is ``Normal(fit, noise * (1 + h))``, where
    ``h`` is the query's leverage score. With the noise unknown SMP does not exist; the head
    gives Student's law with the estimated noise, which is a heuristic. It keeps no rows.

    Args:
        penalty: Of ridge regression; 0 for least squares; or "loo", to choose by leave-one-out.
        noise: The standard deviation of the noise; if None, it is estimated.
        fit_intercept: Whether to add an intercept, which is not penalized.
        standardize: Whether to give each feature variance 1.

    Attributes:
        fitted_penalty, fitted_noise: The numbers that were used.

    Shape:
        input: ``(n_rows, n_features)``, with NaN for missing
        output: a distribution over ``(n_rows,)``, or ``(n_rows, n_targets)``

    Example:
        >>> x = torch.tensor([[1.0], [-1.0]])
        >>> head = GaussianSMPHead(penalty=0, noise=1.0, fit_intercept=False).fit(x, 3 * x[:, 0])
        >>> prediction = head(torch.tensor([[2.0]]))
        >>> prediction.mean, prediction.stddev
        (tensor([6.]), tensor([3.]))
    """

    _settings = ("penalty", "noise", "fit_intercept", "standardize", "n_rows", "residual_freedom")
    factor: Tensor  # (width, width), as in Whitening
    coefficients: Tensor  # (width, n_targets)
    penalized: Tensor  # (width,), 0 for the intercept and 1 otherwise
    fitted_penalty: Tensor  # ()
    fitted_noise: Tensor  # shaped like one row's target
    errors: Tensor  # quantiles of the leave-one-out errors' sizes

    def __init__(
        self,
        *,
        penalty: float | Literal["loo"] = "loo",
        noise: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = True,
    ) -> None:
        super().__init__()
        if penalty != "loo":
            check_not_negative(penalty=penalty)
        check_positive(noise=noise)
        self.penalty, self.noise = penalty, noise
        self.fit_intercept, self.standardize = fit_intercept, standardize
        self.n_rows, self.residual_freedom = 0, 0.0
        self.inputs = LinearInputs()
        names = ("factor", "coefficients", "penalized", "fitted_penalty", "fitted_noise", "errors")
        self.register_empty(*names, dtype=torch.float64)

    def fit(self, features: Any, y: Any) -> Self:
        """Fit on ``y`` of shape ``(n_rows,)`` or ``(n_rows, n_targets)``; move to their device."""
        with fitting():
            features = as_floats(features)
            options = {"fit_intercept": self.fit_intercept, "standardize": self.standardize}
            inputs = LinearInputs.from_data(features, **options)
            x = inputs(features)
            y = as_floats(y).to(x)
            check_finite(y=y)
            if y.ndim not in (1, 2) or len(y) != len(x):
                raise ValueError(f"y must have {len(x)} rows; got shape {tuple(y.shape)}.")
            if x.shape[1] > _MAX_FEATURES:
                raise ValueError(
                    f"There are {x.shape[1]:,} features; the limit is {_MAX_FEATURES:,}."
                )
            penalized = torch.ones_like(x[0])
            penalized[-1] = not self.fit_intercept
            targets = y.reshape(len(y), -1)
            # Centring keeps a target that is far from 0 precise.
            centre = targets.mean(0) * self.fit_intercept
            targets = targets - centre
            penalty = self.penalty
            if isinstance(penalty, str):
                penalty = _choose_penalty(x[:, : int(penalized.sum())], targets, self.fit_intercept)

            whitening = Whitening.of(x, penalty * penalized)
            white = x @ whitening.basis
            white_fit, leverage = white.T @ targets, white.norm(dim=1, keepdim=True).square()
            residual, freedom = targets - white @ white_fit, len(x) - float(leverage.sum())
            if self.noise is None and freedom < _TINY * len(x):
                raise ValueError(
                    f"{len(x)} sample(s) are fitted exactly, which leaves none to estimate the "
                    "noise from. Give the noise, a larger penalty or more rows."
                )
            noise = (residual.square().sum(0) / freedom).sqrt()
            self.fitted_noise = (noise.fill_(self.noise) if self.noise else noise).view(y.shape[1:])
            self.inputs, self.factor, self.penalized = inputs, whitening.factor, penalized
            self.coefficients = whitening.basis @ white_fit
            self.coefficients[-1] += centre
            self.fitted_penalty, self.residual_freedom = x.new_tensor(penalty), freedom
            # A row that is fitted exactly says nothing of the errors; the noise stands in.
            errors = residual.abs() / (1 - leverage).sqrt()
            errors = torch.where(leverage < 1 - _TINY, errors, self.fitted_noise.flatten())
            self.errors, self.n_rows = summarize_errors(errors), len(x)
        return self

    def _moments(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give SMP's mean, its scale over the noise, and ``1 + h``; each has a row's targets."""
        check_fitted(self, self.n_rows > 0)
        x = self.inputs(features)
        columns = map_rows(self._moments_side_by_side, x, rows_in_cache(x))
        parts = torch.broadcast_tensors(columns[:, 2:], columns[:, :1], columns[:, 1:2])
        mean, scale, widening = (t.reshape(x.shape[0], *self.fitted_noise.shape) for t in parts)
        return mean, scale, widening

    def _moments_side_by_side(self, x: Tensor) -> Tensor:
        white = x @ self.factor
        widening = 1 + white.square().sum(1, keepdim=True)
        response = (white @ self.factor.T) * self.penalized
        score_penalty = self.fitted_penalty / (self.n_rows + 1)
        damping = 1 + score_penalty * response.square().sum(1, keepdim=True)
        mean = (x - score_penalty * widening / damping * response) @ self.coefficients
        return torch.cat([widening / damping.sqrt(), widening, mean], 1)

    def forward(self, features: Tensor) -> Normal | StudentT:
        mean, scale, _ = self._moments(features)
        dtype = torch.promote_types(as_floats(features).dtype, torch.float32)
        scale = (scale * self.fitted_noise).to(dtype).clamp(min=torch.finfo(dtype).tiny)
        if self.noise is not None:
            return Normal(mean.to(dtype), scale)
        return StudentT(self.residual_freedom, mean.to(dtype), scale)

    def interval(
        self, features: Tensor, coverage: float = 0.9, *, method: IntervalMethod | None = None
    ) -> tuple[Tensor, Tensor]:
        """Give the lower and upper ends of prediction intervals.

        Args:
            features: ``(n_rows, n_features)``.
            coverage: The share of new targets that should fall inside.
            method: "smp" takes quantiles of the head's own distribution, which errs on the wide
                side. "classical" is the textbook interval, exact for Gaussian noise. "empirical"
                replaces its quantile by that of the leave-one-out errors, and so suits any noise.
                If None: "empirical", or "smp" where the noise was given.
        """
        check_shares(coverage=coverage)
        method = method or ("empirical" if self.noise is None else "smp")
        check_choice("method", method, get_args(IntervalMethod))
        mean, scale, widening = self._moments(features)
        if method == "empirical":
            size = error_quantile(self.errors, self.n_rows, coverage).view_as(self.fitted_noise)
        else:
            freedom = self.residual_freedom if self.noise is None else math.inf
            size = self.fitted_noise * student_quantile(coverage, freedom)
        half = size * (scale if method == "smp" else widening.sqrt())
        dtype = torch.promote_types(as_floats(features).dtype, torch.float32)
        return (mean - half).to(dtype), (mean + half).to(dtype)


def _choose_penalty(x: Tensor, y: Tensor, centre: bool) -> float:
    """Minimize the exact leave-one-out error, over a grid that one decomposition serves."""
    x = x - x.mean(0) * centre
    variances, axes = torch.linalg.eigh(x.T @ x)
    unit = float(variances.mean()) or 1.0
    penalties = unit * torch.logspace(-8, 3, 34).to(x)
    inverse = 1 / (variances.clamp(min=0) + penalties[:, None])  # (n_penalties, n_features)
    y = y / y.square().mean(0).sqrt().clamp(min=1e-300)
    coefficients = inverse[:, :, None] * (axes.T @ (x.T @ y))
    totals = torch.zeros_like(penalties)
    for rows, targets in zip(x.split(4096), y.split(4096), strict=True):
        rows = rows @ axes
        spare = (1 - centre / len(x) - inverse @ rows.square().T).clamp(min=1e-12)
        totals += ((targets - rows @ coefficients) / spare[..., None]).square().sum((1, 2))
    # With more features than rows, some must be left over to estimate the noise from.
    n_free = len(x) - centre
    freedom = n_free - inverse @ variances.clamp(min=0)
    enough = freedom >= min(10, max(3, n_free / 4), 0.9 * n_free)
    return float(penalties[totals.masked_fill(~enough, torch.inf).argmin()])
