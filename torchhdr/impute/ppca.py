"""Probabilistic PCA as a layer, with estimates that need no model of why values are missing."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from torchhdr.core.checks import check_choice, check_counts, check_positive
from torchhdr.core.gaussian import Gaussian
from torchhdr.impute.base import sample_for_fitting
from torchhdr.impute.factor_em import MAX_EM_ROWS, PRIOR_NOISE, em_step
from torchhdr.impute.factor_layer import FactorLayer
from torchhdr.impute.factors import Evidence, Factors, Posterior, choose_rank, fit_factors
from torchhdr.impute.pivot_subsets import subset_estimates
from torchhdr.impute.pivots import Pivots, pooled_estimates

Variant = Literal["pooled", "paper"]

_N_EM_STEPS = 10
_LEAST_NOISE = 1e-8  # of a column's variance; with less, rounding makes a row's system singular
_NEGATIVE_SHARE = 0.3  # of the most negative eigenvalue, which shows the size of the errors
_PRIOR_CELLS = 5  # a group of cells this small says half of what its moments do
_LARGEST_SHIFT, _LEAST_VARIANCE = 3.0, 0.2  # of a group, against its column


class PPCALayer(FactorLayer):
    """Fill holes from a factor model whose moments are read through the pivot columns.

    Every column outside ``mnar_columns`` is a pivot, and must be complete or missing completely
    at random. The estimates hold whatever the shape of the self-masking (Sportisse, Boyer and
    Josse, 2020). They also give the mean and variance of each column's missing values. Unlike
    the paper, filling uses those too, and a copy of the model that EM has refined under them.

    Args:
        n_features: The number of columns.
        rank: The number of factors, at most that of the pivots. If None, it is chosen by BIC.
        mnar_columns: Columns that go missing because of their own values.
        noise: The standard deviation of every column's noise, in the columns' units. If None,
            each column's own is estimated, so that units do not matter.
        variant: "pooled" regresses all the pivots on a column at once. "paper" takes medians
            over sets of ``rank`` pivots, is less precise, and needs :meth:`fit`.
        **options: As in :class:`FactorLayer`.

    Example:
        >>> x = torch.linspace(0, 1, 200)[:, None] * torch.tensor([1.0, 100.0])
        >>> x[100:, 1] = torch.nan
        >>> PPCALayer(2, mnar_columns=[1]).fit(x).estimates().mean.round(decimals=1).tolist()
        [0.5, 50.0]
    """

    _settings = (*FactorLayer._settings, "rank", "noise", "variant")
    absent: Tensor  # (2, width): the precision and pull that being a hole puts on a cell's value
    present: Tensor  # the same, for being observed

    def __init__(
        self,
        n_features: int,
        *,
        rank: int | None = None,
        mnar_columns: Sequence[int] = (),
        noise: float | None = None,
        variant: Variant = "pooled",
        **options: Any,
    ) -> None:
        super().__init__(n_features, mnar_columns=mnar_columns, **options)
        check_counts(rank=rank)
        check_positive(noise=noise)
        check_choice("variant", variant, ("pooled", "paper"))
        self.rank, self.noise = rank and int(rank), noise and float(noise)
        self.variant = variant
        for name in Factors._fields:
            self.register_buffer(f"estimated_{name}", self.get_buffer(name).clone())
        self.register_buffer("absent", torch.zeros(2, n_features))
        self.register_buffer("present", torch.zeros(2, n_features))

    def _fit_model(
        self, x: Tensor, columns: list[int], generator: torch.Generator
    ) -> dict[str, Any]:
        z, places = self.codec.encode(x.double()), self._coordinates(columns)
        is_pivot = ~torch.isin(torch.arange(z.shape[1], device=z.device), places)
        largest = self._largest_rank(is_pivot)
        noise = None
        if self.noise is not None:
            noise = (self.noise / self.codec.scale.double()).square().clamp(min=_LEAST_NOISE)
        pivots, masked = Pivots.from_data(z[:, is_pivot], generator), z[:, places]
        moments, n_rows = pivots.moments, len(z)
        if columns:
            estimates, unclear = pooled_estimates(pivots, masked)
            self._report_unclear([columns[i] for i in unclear])
            moments = pivots.join(estimates, places.tolist())
            # A covariance rests on the rows that observe both of its columns.
            n_rows = max(2, int(n_rows * masked.isfinite().double().mean(0).min() ** 2))
        covariance = _definite(moments.covariance, len(z))
        rank = self.rank or choose_rank(covariance, n_rows, largest, noise_variance=noise)
        if columns and self.variant == "paper":
            estimates = subset_estimates(pivots, masked, rank, self._names(columns), generator)
            moments = pivots.join(estimates, places.tolist())
            covariance = _definite(moments.covariance, len(z))
        factors = estimated = fit_factors(moments.mean, covariance, rank, noise_variance=noise)
        absent, present = _evidence_of_masks(z, moments).masked_fill(is_pivot, 0.0)
        if columns:
            rows = sample_for_fitting(z, z.shape[1], generator)[:MAX_EM_ROWS]
            factors = _refine(rows, estimated, absent, noise)
        model = factors._asdict() | {"absent": absent, "present": present}
        return model | {f"estimated_{name}": part for name, part in estimated._asdict().items()}

    def _track(self, rows: Tensor) -> None:
        if self.variant == "paper":  # any later batch might be one that it refuses
            raise RuntimeError("A layer with variant='paper' must be fitted: call fit(x).")
        super()._track(rows)

    def _estimates(self) -> Factors:
        return Factors(*(self.get_buffer(f"estimated_{name}") for name in Factors._fields))

    def _largest_rank(self, is_pivot: Tensor) -> int:
        """Say how many factors the table can show, and refuse a rank beyond that."""
        width, needed = len(is_pivot), self.rank or 1
        if is_pivot.all():
            if needed > width:
                raise ValueError(f"rank is {needed}, but the table has n_features={width}.")
            return max(1, width - 1)
        n_pivots = int((is_pivot & (self.codec.low < self.codec.high)).sum())
        if n_pivots < needed:
            raise ValueError(
                f"PPCA of rank {needed} needs {needed} pivot column(s), and the table has "
                f"{n_pivots}. A pivot is outside mnar_columns, and not constant. List fewer "
                "columns, lower the rank, or use the low-rank method, which needs no pivots."
            )
        return n_pivots

    def _report_unclear(self, columns: list[int]) -> None:
        if not columns:
            return
        problem = (
            f"Columns {self._names(columns)} have no clear slope on the pivots, so nothing shows "
            "what their holes hide. Add rows, or a column that is correlated with them."
        )
        if self.variant == "paper":
            raise ValueError(problem)
        warnings.warn(f"{problem} They keep their observed mean and variance.", stacklevel=2)

    def _infer(self, z: Tensor, factors: Factors, hidden: Tensor | None) -> Posterior:
        of_holes = self.absent
        if hidden is not None:
            of_holes = torch.where(hidden, self.present[:, None], self.absent[:, None])
        return _condition(z, factors, of_holes.double())


def _condition(z: Tensor, factors: Factors, of_holes: Tensor) -> Posterior:
    """Condition on the observed cells, and on a precision and a pull for each hole's value."""
    # What is known of a value reaches its signal through the noise.
    damped = Evidence(*(of_holes / (1 + of_holes[0] * factors.noise_variance)))
    return Posterior.infer(factors, damped.where(z.isnan(), Evidence.of_values(z, factors)))


def _refine(z: Tensor, factors: Factors, absent: Tensor, noise: Tensor | None) -> Factors:
    """Take steps of EM. Estimates made one by one disagree a little, which filling would feel."""
    for _ in range(_N_EM_STEPS):
        chunks = z.split(factors.rows_per_chunk)
        factors = em_step(factors, ((c, _condition(c, factors, absent)) for c in chunks))[1]
        factors = factors if noise is None else factors._replace(noise_variance=noise)
    return factors


def _definite(covariance: Tensor, n_rows: int) -> Tensor:
    """Lift the eigenvalues that an estimate made of separate pieces leaves near or below 0."""
    values, vectors = torch.linalg.eigh(covariance)
    floor = (-_NEGATIVE_SHARE * values[0]).clamp(min=PRIOR_NOISE / n_rows)
    return vectors * values.maximum(floor) @ vectors.T


def _evidence_of_masks(z: Tensor, moments: Gaussian) -> Tensor:
    """Give the precision and pull of being missing, then of being observed: ``(2, 2, width)``.

    By Bayes' rule, the chance of a hole at a value is in proportion to the density of the missing
    values over that of all values. Both are taken as normal. The missing values' moments are
    what the whole column's leave, after the observed ones'.
    """
    deviations, variance = z - moments.mean, moments.covariance.diag().clamp(min=1e-12)
    counts = torch.stack([z.isnan().sum(0), z.isfinite().sum(0)]).double()
    sums, squares = deviations.nansum(0), deviations.square().nansum(0)
    shift = torch.stack([-sums, sums]) / counts.clamp(min=1)
    spread = torch.stack([len(z) * variance - squares, squares]) / counts.clamp(min=1) - shift**2
    spread = spread.clamp(_LEAST_VARIANCE * variance, variance)
    shift = shift.clamp(-_LARGEST_SHIFT * variance.sqrt(), _LARGEST_SHIFT * variance.sqrt())
    precision = 1 / spread - 1 / variance
    evidence = torch.stack([precision, precision * moments.mean + shift / spread], 1)
    return evidence * (counts / (counts + _PRIOR_CELLS))[:, None]
