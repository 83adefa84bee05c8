"""Low-rank imputation as a layer: softImpute, or EM for columns that mask themselves."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from torchhdr.core.checks import check_choice, check_positive
from torchhdr.impute.base import sample_for_fitting
from torchhdr.impute.factor_em import MAX_EM_ROWS
from torchhdr.impute.factor_layer import FactorLayer
from torchhdr.impute.factors import Evidence, Factors, Posterior
from torchhdr.impute.self_masking import Mechanism, condition_on_absence, fit_self_masking
from torchhdr.impute.soft_impute import choose_penalty, shrink, soft_impute

MaskModel = Literal["gaussian", "bernoulli"]

_ROWS_PER_COLUMN = 2  # the fewest that a sample of a wide table keeps
_N_BERNOULLI_STEPS = 20
_NOISE_RANGE = (1e-6, 4.0)
_MASK_VARIANCE = 0.25  # the most that 0s and 1s can have


class LowRankLayer(FactorLayer):
    """Fill holes from a low-rank fit of the standardized training rows.

    The fit is softImpute's. A new row is filled by the ridge regression which, on a training
    row, gives that fit back. With ``mnar_columns``, the fit is by EM, which also estimates each
    column's noise, and how steeply and in which direction those columns mask themselves.

    Args:
        n_features: The number of columns.
        penalty: Of the nuclear norm, for the whole standardized table. If None, the best on
            held-out cells. With ``mnar_columns``, softImpute's rank at this penalty is EM's,
            and None leaves the rank to BIC.
        mnar_columns: Columns that go missing with a probability logistic in their own value.
        mask_model: Fit the columns' masks beside them, with a "gaussian" or "bernoulli" loss.
            This is a weaker alternative to ``mnar_columns``, and needs no list.
        **options: As in :class:`FactorLayer`.

    Attributes:
        fitted_penalty: The penalty that was used, or None if none was.

    Example:
        >>> x = torch.linspace(0, 1, 200)[:, None] * torch.tensor([1.0, 100.0, 5.0])
        >>> layer = LowRankLayer(3).fit(x)
        >>> layer(torch.tensor([[0.7, torch.nan, 3.5]])).detach().round()[0, 1]
        tensor(70.)
    """

    _settings = (*FactorLayer._settings, "penalty", "mask_model", "fitted_penalty")
    mechanism: Tensor  # (2, n_mnar): slopes on the standardized values, and intercepts

    def __init__(
        self,
        n_features: int,
        *,
        penalty: float | None = None,
        mnar_columns: Sequence[int] = (),
        mask_model: MaskModel | None = None,
        **options: Any,
    ) -> None:
        n_masks = n_features if mask_model else 0
        super().__init__(n_features, mnar_columns=mnar_columns, n_extra=n_masks, **options)
        check_positive(penalty=penalty)
        if mask_model is not None:
            check_choice("mask_model", mask_model, ("gaussian", "bernoulli"))
            if self.mnar_columns:
                raise ValueError("mask_model and mnar_columns are alternatives. Give one of them.")
        self.penalty = self.fitted_penalty = None if penalty is None else float(penalty)
        self.mask_model = mask_model
        self.register_buffer("mechanism", torch.zeros(2, len(self.mnar_columns)))

    @property
    def slopes(self) -> Tensor:
        """The rise in a hole's log-odds per unit of each of ``mnar_columns``, by position."""
        return self.mechanism[0] / self.codec.scale[self._coordinates(self.mnar_columns)]

    def _fit_model(
        self, x: Tensor, columns: list[int], generator: torch.Generator
    ) -> dict[str, Any]:
        rows = sample_for_fitting(x, _ROWS_PER_COLUMN * self.codec.width, generator)
        z = self.codec.encode(rows.double())
        # Singular values grow as the root of the number of rows.
        growth = math.sqrt(len(x) / len(z))
        penalty = None if self.penalty is None else self.penalty / growth
        mechanism = torch.zeros_like(self.mechanism)
        if columns:
            rank = None if penalty is None else _soft_impute(z, penalty).loadings.shape[1]
            factors, found = fit_self_masking(z[:MAX_EM_ROWS], self._coordinates(columns), rank)
            mechanism = torch.stack([found.slope, found.intercept])
        else:
            guess = None
            if penalty is None:
                penalty, guess = choose_penalty(z, self._hide(z, generator))
            factors = _soft_impute(z, penalty, guess)
            if self.mask_model:
                factors = self._fit_with_masks(z, penalty, float(factors.noise_variance[0]))
        penalty = self.penalty or (penalty and penalty * growth)
        return factors._asdict() | {"mechanism": mechanism, "fitted_penalty": penalty}

    def _masks(self, missing: Tensor) -> Tensor:
        return missing.index_select(1, self.codec.choices[:, 0]).double()

    def _fit_with_masks(self, z: Tensor, penalty: float, noise: float) -> Factors:
        """Weigh the masks against the values as their likelihoods do, given the values' noise."""
        masks, width = self._masks(z.isnan()), z.shape[1]
        varying = (masks != masks[:1]).any(0)
        if self.mask_model == "gaussian":
            mask_noise, n_bernoulli, scale = _MASK_VARIANCE, 0, math.sqrt(noise / _MASK_VARIANCE)
        else:
            mask_noise, n_bernoulli, scale = 1.0, int(varying.sum()), 1.0
        table = torch.cat([z, scale * masks[:, varying]], 1)
        fit = soft_impute(table, penalty, n_bernoulli=n_bernoulli, bernoulli_weight=noise)
        found = torch.column_stack(_ridge_form(fit.solution, penalty))
        found[width:] /= scale
        # A mask that never varies keeps its place in the model, with no loadings.
        whole = z.new_zeros(width + self.n_features, found.shape[1])
        whole[torch.cat([varying.new_ones(width), varying])] = found
        variances = z.new_tensor([noise] * width + [mask_noise] * self.n_features)
        return Factors(whole[:, 0], whole[:, 1:] * math.sqrt(noise), variances)

    def _infer(self, z: Tensor, factors: Factors, hidden: Tensor | None) -> Posterior:
        if self.mnar_columns:
            mechanism = Mechanism(self._coordinates(self.mnar_columns), *self.mechanism.double())
            return condition_on_absence(z, factors, mechanism, hidden)
        if self.mask_model is None:
            return Posterior.infer(factors, Evidence.of_values(z, factors))
        masks = self._masks(z.isnan() if hidden is None else z.isnan() & ~hidden)
        evidence = Evidence.of_values(torch.cat([z, masks], 1), factors)
        if self.mask_model == "gaussian":
            return Posterior.infer(factors, evidence)
        return _infer_with_logits(factors, evidence, z.shape[1])


def _soft_impute(z: Tensor, penalty: float, guess: Tensor | None = None) -> Factors:
    solution, converged, _, n_iterations = soft_impute(z, penalty, start=guess)
    if not converged:
        message = f"softImpute did not converge in {n_iterations} steps. Give a larger penalty."
        warnings.warn(message, stacklevel=2)
    mean, loadings = _ridge_form(solution, penalty)
    noise = _noise_variance(z - solution, loadings)
    return Factors(mean, loadings * noise.sqrt(), noise.expand(len(mean)))


def _ridge_form(solution: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Give the means and loadings under which, with unit noise, a row is filled as it was here."""
    fit = shrink(solution, 1e-6 * math.sqrt(len(solution)))  # below which lies only rounding
    loadings = fit.basis[:, : len(fit.values)] * (fit.values / penalty).sqrt()
    return fit.mean, loadings if len(fit.values) else torch.zeros_like(fit.mean[:, None])


def _noise_variance(residuals: Tensor, loadings: Tensor) -> Tensor:
    """Scale the model so that draws spread as widely as leave-one-out errors do."""
    unit = Factors(torch.zeros_like(residuals[0]), loadings, torch.ones_like(residuals[0]))
    rows = residuals[: 4 * unit.rows_per_chunk]
    leverage = Posterior.infer(unit, Evidence.of_values(rows, unit)).signal_variance
    return (rows.square() / (1 - leverage)).nanmean().nan_to_num(1.0).clamp(*_NOISE_RANGE)


def _infer_with_logits(factors: Factors, evidence: Evidence, width: int) -> Posterior:
    """Give the columns from ``width`` on a logistic loss, by bounding its curvature with 1/4."""
    is_logit = torch.arange(len(factors.mean), device=factors.mean.device) >= width
    precision = torch.where(is_logit, evidence.precision / 4, evidence.precision)
    start = torch.where(is_logit, precision * factors.mean, evidence.pull)
    posterior = Posterior.infer(factors, Evidence(precision, start))
    for _ in range(_N_BERNOULLI_STEPS):
        logit = posterior.signal
        step = torch.where(is_logit, precision * (logit - 4 * logit.sigmoid()), 0.0)
        posterior = posterior.with_pull(evidence.pull + step)
    return posterior
