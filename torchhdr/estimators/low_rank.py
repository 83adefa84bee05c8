"""Low-rank and PPCA imputation as scikit-learn transformers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from torchhdr.core.schema import Schema
from torchhdr.estimators.imputer import TableImputer
from torchhdr.impute.factor_layer import FactorLayer
from torchhdr.impute.low_rank import LowRankLayer, MaskModel
from torchhdr.impute.ppca import PPCALayer, Variant
from torchhdr.tables.infer import as_keys


class FactorImputer(TableImputer):
    """An imputer over a factor model, whose estimates it shows.

    Each has a row for every column of the table, in that column's units. Dates are in days
    since 1970, and the rows of categories and identifiers hold NaN.
    """

    mnar_columns: Sequence[str | int] | None
    layer_: FactorLayer

    def _layer_options(self, schema: Schema) -> dict[str, Any]:
        names = [column.name for column in schema.features]
        keys = as_keys(self.mnar_columns)
        columns = {key: c for i, c in enumerate(schema.columns) for key in (i, c.name)}
        if unknown := [k for k in keys if isinstance(k, bool | np.bool_) or k not in columns]:
            raise ValueError(f"mnar_columns lists {unknown}, which the table lacks.")
        if text := [columns[key].name for key in keys if columns[key].kind == "ignored"]:
            raise ValueError(f"mnar_columns must hold numbers; {text} hold none.")
        positions = [names.index(columns[key].name) for key in keys]
        return {"mnar_columns": positions, "feature_names": names}

    def _by_column(self, values: Tensor, features: Sequence[int]) -> np.ndarray:
        """Spread values for these features over the table's columns."""
        columns = self.schema_.columns
        places = np.array([i for i, column in enumerate(columns) if column.kind != "ignored"])
        result = np.full((len(columns), *values.shape[1:]), np.nan)
        result[places[list(features)]] = values.numpy(force=True)
        return result

    def _of_numbers(self, values: Tensor) -> np.ndarray:
        """Spread values for the layer's coordinates over the table's columns of numbers."""
        codec = self.layer_.codec
        numeric = codec.level.isnan()
        return self._by_column(values[numeric], codec.source[numeric].tolist())

    @property
    def mean_(self) -> np.ndarray:
        """The columns' means, their missing values included."""
        return self._of_numbers(self.layer_.estimates().mean)

    @property
    def noise_(self) -> np.ndarray:
        """The standard deviation of each column's noise."""
        return self._of_numbers(self.layer_.estimates().noise_variance.sqrt())

    @property
    def rank_(self) -> int:
        """The number of factors."""
        return self.layer_.loadings.shape[1]


class LowRankImputer(FactorImputer):
    """Fill the holes of a table, or of new rows, with a :class:`LowRankLayer`.

    This is softImpute; with ``mnar_columns``, it is EM under self-masking. Columns are handled
    as :class:`SinkhornImputer` handles them. A saved imputer holds no training rows.

    Args:
        penalty, mask_model: The layer's.
        mnar_columns: Names or positions of the columns whose values go missing because of what
            they are. They may be filled beyond their observed range.
        categorical, round_integers, clamp, append_mask, device, random_state: As in
            :class:`SinkhornImputer`.

    Attributes:
        layer_, schema_: As in :class:`SinkhornImputer`.
    """

    _layer_class = LowRankLayer
    layer_: LowRankLayer

    def __init__(
        self,
        *,
        penalty: float | None = None,
        mnar_columns: Sequence[str | int] | None = None,
        mask_model: MaskModel | None = None,
        categorical: Sequence[str | int] | None = None,
        round_integers: bool = True,
        clamp: bool = True,
        append_mask: bool = False,
        device: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.penalty, self.mnar_columns, self.mask_model = penalty, mnar_columns, mask_model
        self.categorical, self.round_integers, self.clamp = categorical, round_integers, clamp
        self.append_mask, self.device, self.random_state = append_mask, device, random_state

    def _layer_options(self, schema: Schema) -> dict[str, Any]:
        own = {"penalty": self.penalty, "mask_model": self.mask_model}
        return super()._layer_options(schema) | own

    @property
    def penalty_(self) -> float | None:
        """The penalty that was used; None if EM chose its own rank."""
        return self.layer_.fitted_penalty

    @property
    def slopes_(self) -> np.ndarray:
        """The rise in a hole's log-odds per unit of each of ``mnar_columns``; NaN for the rest."""
        return self._by_column(self.layer_.slopes, self.layer_.mnar_columns)


class PPCAImputer(FactorImputer):
    """Fill the holes of a table, or of new rows, with a :class:`PPCALayer`.

    It estimates means, covariances and loadings without a model of why values are missing.
    Columns are handled as :class:`SinkhornImputer` handles them. A saved imputer holds no
    training rows.

    Args:
        rank, noise, variant: The layer's.
        mnar_columns: Names or positions of the columns whose values go missing because of what
            they are. They may be filled beyond their observed range. The others are the pivots:
            at least ``rank`` of them, each complete or missing completely at random.
        categorical, round_integers, clamp, append_mask, device, random_state: As in
            :class:`SinkhornImputer`.

    Attributes:
        layer_, schema_: As in :class:`SinkhornImputer`.
    """

    _layer_class = PPCALayer

    def __init__(
        self,
        rank: int | None = None,
        *,
        mnar_columns: Sequence[str | int] | None = None,
        noise: float | None = None,
        variant: Variant = "pooled",
        categorical: Sequence[str | int] | None = None,
        round_integers: bool = True,
        clamp: bool = True,
        append_mask: bool = False,
        device: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.rank, self.mnar_columns, self.noise, self.variant = rank, mnar_columns, noise, variant
        self.categorical, self.round_integers, self.clamp = categorical, round_integers, clamp
        self.append_mask, self.device, self.random_state = append_mask, device, random_state

    def _layer_options(self, schema: Schema) -> dict[str, Any]:
        own = {"rank": self.rank, "noise": self.noise, "variant": self.variant}
        return super()._layer_options(schema) | own

    @property
    def loadings_(self) -> np.ndarray:
        """Each column's weights on the factors, ``(n_features_in_, rank_)``."""
        return self._of_numbers(self.layer_.estimates().loadings)

    @property
    def covariance_(self) -> np.ndarray:
        """The columns' covariance under the model."""
        return self.loadings_ @ self.loadings_.T + np.diag(self.noise_**2)
