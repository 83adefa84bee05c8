"""Debiased averaged SGD as a scikit-learn estimator."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchhdr.core.checks import check_choice, check_counts, check_not_negative, check_shares
from torchhdr.core.scaling import observed_moments
from torchhdr.core.schema import Schema
from torchhdr.estimators.design import check_no_empty_column, design_matrix, design_names
from torchhdr.estimators.inputs import draw_seed
from torchhdr.estimators.supervised import Regressor
from torchhdr.online.conditional import ConditionalLinear, in_data_units
from torchhdr.online.intervals import sandwich_estimates
from torchhdr.online.moments import Moments, check_feature_count
from torchhdr.online.polynomial import Monomials
from torchhdr.online.sgd import DebiasedSGD

_NUMBERS_PER_CHUNK = 2**22
_LARGEST_SQUARE = float(np.finfo(np.float32).max) ** 2 / 4


class Intervals(NamedTuple):
    """Each ``(1 + n_terms,)``, the intercept first; ``(n_targets, 1 + n_terms)`` for several."""

    estimate: np.ndarray
    standard_error: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class _Fit:
    """A fitted state. Its predictor costs a cube of the columns, so it is solved on first use."""

    def __init__(
        self, sgd: DebiasedSGD, terms: Monomials, penalty: float, em: ConditionalLinear | None
    ) -> None:
        self.sgd, self.terms, self.penalty, self.em = sgd, terms, penalty, em
        self._predictor = em

    @property
    def options(self) -> tuple[str, int, bool]:
        return "em" if self.em else "sgd", self.terms.degree, self.has_pairs

    @property
    def has_pairs(self) -> bool:
        return len(self.sgd.moments.pairs) > 0

    def predictor(self) -> ConditionalLinear:
        if self._predictor is None:
            self._predictor = ConditionalLinear.from_moments(
                self.sgd.moments, len(self.terms.terms), penalty=self.penalty
            )
        return self._predictor

    def coefficients(self, *, by_sgd: bool = False) -> Tensor:
        """Give each target's intercept, then its coefficients."""
        if by_sgd or not self.has_pairs:
            weight, intercept = in_data_units(self.sgd.average, *self.sgd.moments.standardization())
        else:
            weight, intercept = self.predictor().coefficients()
        return self.terms.uncentre(torch.cat([intercept[:, None], weight], 1))


def _runs_sgd(estimator: DebiasedSGDRegressor) -> bool:
    if estimator.method == "em":
        raise AttributeError("This needs method='sgd'. EM reads a whole table, with fit.")
    return True


class DebiasedSGDRegressor(Regressor):
    """Linear regression on rows with holes, in one pass, without the bias of filling them.

    Columns may be in any units, and may go missing together. Text columns become indicators.

    Attributes:
        coef_: ``(n_terms,)``, or ``(n_targets, n_terms)``, in the units of the data: the point
            that SGD converges to, solved from the running moments. Without them, ``sgd_coef_``.
        sgd_coef_: The average of SGD's iterates, which lags on few rows or collinear columns.
        intercept_: A number, or ``(n_targets,)``.
        coef_names_: The name of each term.
        observation_rates_: ``(n_terms,)``, the share of rows that had each.
        n_samples_seen_: The number of rows so far.
    """

    _fit: _Fit
    _several_targets = True

    def __init__(
        self,
        *,
        method: str = "sgd",
        penalty: float = 0.0,
        degree: int = 1,
        moments: bool = True,
        categorical: Sequence[str | int] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        """Set the options.

        Args:
            method: "sgd" assumes that cells are missing completely at random. "em" fits a
                Gaussian in many passes, and lets holes depend on observed cells and the target.
            penalty: Half the mean squared error gains ``penalty / 2`` times the squared
                coefficients of the standardized columns.
            degree: Of the polynomial in the numeric columns.
            moments: Whether to keep the moments of every pair of columns, at a cost of
                ``n_terms^2`` a row. Without them, :meth:`predict` takes a hole for its
                column's mean, and has no variance.
            categorical: Names or positions of numeric columns that hold categories.
            random_state: For the order in which each call visits its rows.
        """
        self.method, self.penalty, self.degree = method, penalty, degree
        self.moments, self.categorical, self.random_state = moments, categorical, random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Start afresh, and pass once over the rows of a data frame, array or tensor."""
        self._learn(X, y, None, stream=False)
        unpaired = (self._fit.sgd.moments.counts == 0).nonzero()
        if len(unpaired):
            first, second = self.coef_names_[unpaired[0].numpy()]
            warnings.warn(
                f"No row has both {first!r} and {second!r}, so their coefficients are not "
                "determined. The two are taken to be uncorrelated.",
                stacklevel=2,
            )
        return self

    @available_if(_runs_sgd)
    def partial_fit(self, X: Any, y: Any) -> Self:
        """Go on with new rows. The first call fixes the columns, and each category's levels."""
        self._learn(X, y, getattr(self, "_fit", None), stream=True)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Give each target's mean given the cells a row has; on request, its deviation too."""
        chunks = self._chunks(self._encode(X))
        if not self._fit.has_pairs:
            if return_std:
                raise ValueError("return_std needs a model that was fitted with moments=True.")
            centre, scale = self._fit.sgd.moments.standardization()
            weight, d = (
                in_data_units(self._fit.sgd.average, centre, scale)[0],
                len(self.coef_names_),
            )
            means = [centre[d:] + (x - centre[:d]).nan_to_num(0.0) @ weight.T for x in chunks]
            return self._like_target(torch.cat(means).numpy())
        laws = zip(*map(self._fit.predictor().predict, chunks), strict=True)
        mean, variance = (self._like_target(torch.cat(parts).numpy()) for parts in laws)
        return (mean, np.sqrt(variance)) if return_std else mean

    @available_if(_runs_sgd)
    def confidence_intervals(self, X: Any, y: Any, coverage: float = 0.95) -> Intervals:
        """Give intervals for the intercept and the coefficients, from these rows alone.

        They are centred on the solution of these rows' pairwise moments, without a penalty.
        """
        check_shares(coverage=coverage)
        check_is_fitted(self)
        examples, terms = self._read(X, y, more=True), self._fit.terms
        x = terms.expand(design_matrix(self.schema_, examples.x))
        mean, covariance = sandwich_estimates(x, torch.from_numpy(examples.y))
        mean, covariance = terms.uncentre(mean), terms.uncentre(terms.uncentre(covariance).mT)
        error = covariance.diagonal(dim1=1, dim2=2).clamp(min=0).sqrt()
        margin = error * torch.special.ndtri(error.new_tensor((1 + coverage) / 2))
        return Intervals._make(map(self._by_target, (mean, error, mean - margin, mean + margin)))

    @property
    def coef_(self) -> np.ndarray:
        check_is_fitted(self)
        return self._by_target(self._fit.coefficients()[:, 1:])

    @property
    def sgd_coef_(self) -> np.ndarray:
        check_is_fitted(self)
        return self._by_target(self._fit.coefficients(by_sgd=True)[:, 1:])

    @property
    def intercept_(self) -> Any:
        check_is_fitted(self)
        return self._by_target(self._fit.coefficients()[:, 0])

    @property
    def coef_names_(self) -> np.ndarray:
        return np.array(self._fit.terms.names(design_names(self.schema_)), object)

    @property
    def observation_rates_(self) -> np.ndarray:
        return self._fit.sgd.moments.rates.diagonal()[: -len(self.targets_)].numpy()

    @property
    def n_samples_seen_(self) -> int:
        return self._fit.sgd.moments.n_rows

    def _by_target(self, values: Tensor) -> Any:
        return values.numpy()[0] if len(self.targets_) == 1 else values.numpy()

    def _chunks(self, x: np.ndarray) -> Iterator[Tensor]:
        size = max(1, _NUMBERS_PER_CHUNK // len(self._fit.terms.terms))
        for start in range(0, max(1, len(x)), size):
            yield self._fit.terms.expand(design_matrix(self.schema_, x[start : start + size]))

    def _learn(self, X: Any, y: Any, before: _Fit | None, *, stream: bool) -> None:
        check_choice("method", self.method, ("sgd", "em"))
        check_not_negative(penalty=self.penalty)
        check_counts(degree=self.degree)
        if self.method == "em" and not self.moments:
            raise ValueError("method='em' needs moments=True.")
        if before and before.options != (self.method, self.degree, self.moments):
            raise ValueError("method, degree and moments cannot change within a stream. Call fit.")
        # Infinities will show in the sums.
        examples = self._read(X, y, more=stream, finite=False)
        if before is None:
            check_no_empty_column(examples.schema, X)
        x, targets = design_matrix(examples.schema, examples.x), torch.from_numpy(examples.y)
        terms = before.terms if before else _monomials(examples.schema, self.degree, x)
        d, seed, em = len(terms.terms), draw_seed(self.random_state), None
        sgd = before.sgd if before else DebiasedSGD.start(d, targets.shape[1], pairs=self.moments)

        # Products take memory, so they are made in chunks, each spread over the whole table.
        n_chunks = 1 if self.degree == 1 else -(-len(x) * d // _NUMBERS_PER_CHUNK)
        for i in range(n_chunks):
            chunk = terms.expand(x[i::n_chunks]), targets[i::n_chunks]
            sgd = sgd.updated(*chunk, penalty=self.penalty, seed=seed)
        moments = sgd.moments
        if not (moments.totals[1] + moments.origin.nan_to_num(0.0) ** 2).max() < _LARGEST_SQUARE:
            examples.schema.encode_finite(X, np.float64)  # which names the columns
        if not (moments.totals.isfinite().all() and sgd.average.isfinite().all()):
            raise ValueError("The products of these columns overflow. Lower the degree.")
        if self.method == "em":
            em = ConditionalLinear.from_em(terms.expand(x), targets, moments, penalty=self.penalty)
        self._fit = _Fit(sgd, terms, float(self.penalty), em)
        self._remember(examples)

    def _export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        fit = self._fit
        tensors = fit.sgd.moments._asdict() | {"term_centre": fit.terms.centre}
        tensors |= {"iterate": fit.sgd.iterate, "average": fit.sgd.average}
        tensors |= fit.em._asdict() if fit.em else {}
        return tensors, {"degree": fit.terms.degree, "penalty": fit.penalty}

    def _restore(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        moments = Moments._make(tensors[name] for name in Moments._fields)
        sgd, em = DebiasedSGD(moments, tensors["iterate"], tensors["average"]), None
        if "precision" in tensors:
            em = ConditionalLinear._make(tensors[name] for name in ConditionalLinear._fields)
        terms = Monomials(tensors["term_centre"], _numeric(self.schema_), state["degree"])
        self._fit = _Fit(sgd, terms, state["penalty"], em)


def _monomials(schema: Schema, degree: int, x: Tensor) -> Monomials:
    factors, centre = _numeric(schema), x.new_zeros(x.shape[1])
    check_feature_count(len(centre))
    if degree > 1:
        centre[factors] = observed_moments(x)[0][factors]
    return Monomials(centre, factors, int(degree))


def _numeric(schema: Schema) -> list[int]:
    """Give the design matrix's columns that are not indicators."""
    kinds = [c.kind for c in schema.features for _ in range(len(c.levels) - 1 if c.levels else 1)]
    return [i for i, kind in enumerate(kinds) if kind != "category"]
