"""Imputation layers as scikit-learn transformers: what they share, and the Sinkhorn one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils._set_output import _get_output_config
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchhdr.core.draws import seeded
from torchhdr.core.schema import Column, Schema, as_frame, level_name, plain_value
from torchhdr.estimators.inputs import draw_seed, resolve_device
from torchhdr.estimators.saving import SavedEstimator
from torchhdr.impute.base import ImputationLayer
from torchhdr.impute.layer import SinkhornLayer
from torchhdr.tables.infer import infer_schema

_SECONDS_PER_DAY = 86_400


class TableImputer(OneToOneFeatureMixin, TransformerMixin, SavedEstimator):
    """Fills the holes of a table with a layer, and gives each column values of its own type."""

    categorical: Sequence[str | int] | None
    round_integers: bool
    clamp: bool
    append_mask: bool
    device: str
    random_state: int | np.random.RandomState | None
    _layer_class: ClassVar[type[ImputationLayer]]

    def _layer_options(self, schema: Schema) -> dict[str, Any]:
        """Give the arguments that are particular to this kind of layer."""
        raise NotImplementedError

    def _fit_layer(self, layer: ImputationLayer, rows: Tensor, seed: int) -> None:
        layer.fit(rows, seed=seed)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn from a data frame, an array or a tensor; ``y`` is ignored."""
        frame = as_frame(X)
        schema = infer_schema(frame, self.categorical, keep_empty=True)
        x = schema.encode_finite(frame, np.float64)
        whole = np.array([np.all(column % 1 == 0, where=~np.isnan(column)) for column in x.T])
        with torch.inference_mode(False):
            layer = self._layer_class(
                x.shape[1],
                categorical=schema.categorical,
                integer=np.flatnonzero(whole & self.round_integers).tolist(),
                clamp=self.clamp,
                **self._layer_options(schema),
            )
            rows = torch.from_numpy(x).to(resolve_device(self.device))
            self._fit_layer(layer, rows, draw_seed(self.random_state))
        self.layer_, self.schema_ = layer.eval(), schema
        # A level's name is text, and a filled cell must have its column's own type.
        self._labels = {
            column.name: _labels_in_order(column, cells)
            for column, cells in zip(schema.features, schema.select(frame), strict=True)
            if column.kind == "category"
        }
        return self

    def transform(self, X: Any) -> Any:
        """Fill each hole with its expected value."""
        check_is_fitted(self)
        return self._output(self._fill(X, self.layer_))

    def draw(self, X: Any, random_state: int | np.random.RandomState | None = None) -> Any:
        """Fill each hole with a random plausible value. Repeat it for multiple imputation.

        The result is an array, or a pandas frame if ``set_output`` asked for frames.
        """
        check_is_fitted(self)
        generator = seeded(draw_seed(random_state))
        return self._output(self._fill(X, partial(self.layer_.draw, generator=generator)))

    def _fill(self, X: Any, fill: Callable[[Tensor], Tensor]) -> pd.DataFrame:
        frame, columns = as_frame(X), self.schema_.columns
        x = self.schema_.encode_finite(frame, np.float64)
        with torch.no_grad():
            filled = fill(torch.from_numpy(x).to(self.layer_.codec.mean.device)).numpy(force=True)
        every = replace(self.schema_, columns=tuple(Column(column.name) for column in columns))
        results, masks, features = [], [], zip(x.T, filled.T, strict=True)
        for column, cells in zip(columns, every.select(frame), strict=True):
            holes = cells.isna().to_numpy()
            if column.kind != "ignored":
                known, values = next(features)
                # An unseen level is missing to the layer, but it is not a hole.
                holes = holes if column.kind == "category" else np.isnan(known)
                cells = _put(cells, holes, values, column, self._labels.get(column.name, []))
            results.append(getattr(cells, "array", cells))
            masks.append(holes.astype(np.float64))
        parts = results + masks if self.append_mask else results
        return pd.DataFrame(dict(enumerate(parts)), frame.index, copy=False).set_axis(
            self.get_feature_names_out(), axis=1
        )

    def _output(self, frame: pd.DataFrame) -> Any:
        if _get_output_config("transform", self)["dense"] == "default":
            return frame.to_numpy(copy=True)
        return frame

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Give the input's names, then with ``append_mask``, each after ``missing_``."""
        names = list(super().get_feature_names_out(input_features))
        return np.array(names + [f"missing_{name}" for name in names if self.append_mask], object)

    def _as_module(self) -> ImputationLayer:
        return self.layer_

    def _export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        output = getattr(self, "_sklearn_output_config", {}).get("transform")
        return self.layer_.state_dict(), {"labels": self._labels, "output": output}

    def _restore(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self.layer_, self._labels = self._layer_class(1).eval(), state["labels"]
        self.layer_.load_state_dict(tensors)
        self.set_output(transform=state.get("output"))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class SinkhornImputer(TableImputer):
    """Fill the holes of a table, or of new rows, with a :class:`SinkhornLayer`.

    Observed cells are returned as they were. Text, boolean, date and whole-number columns
    get valid values. A column that was empty in ``fit`` is filled with 0, and identifiers
    pass through unfilled. A saved imputer holds up to ``bank_size`` training rows.

    Args:
        categorical: Names or positions of numeric columns that hold categories.
        round_integers: Whether columns of whole numbers get whole numbers.
        clamp: Whether filled values stay within the range seen in ``fit``.
        append_mask: Whether to append a column for each input, 1 where it was missing.
        bank_size, sinkhorn_weight: The layer's.
        n_steps: The training steps; if None, the layer's default.
        device: "cpu", "cuda", or "auto" for CUDA if there is one.
        random_state: The same integer gives the same imputer on the same CPU.

    Attributes:
        layer_: The fitted layer, over the columns as ``schema_`` encodes them.
        schema_: The kind of each column, and the levels of each category.
    """

    _layer_class = SinkhornLayer

    def __init__(
        self,
        *,
        categorical: Sequence[str | int] | None = None,
        round_integers: bool = True,
        clamp: bool = True,
        append_mask: bool = False,
        bank_size: int | None = None,
        sinkhorn_weight: float = 0.3,
        n_steps: int | None = None,
        device: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.categorical, self.round_integers, self.clamp = categorical, round_integers, clamp
        self.append_mask, self.bank_size = append_mask, bank_size
        self.sinkhorn_weight, self.n_steps = sinkhorn_weight, n_steps
        self.device, self.random_state = device, random_state

    def _layer_options(self, schema: Schema) -> dict[str, Any]:
        return {"bank_size": self.bank_size, "sinkhorn_weight": self.sinkhorn_weight}

    def _fit_layer(self, layer: ImputationLayer, rows: Tensor, seed: int) -> None:
        layer.fit(rows, n_steps=self.n_steps, seed=seed)


def _labels_in_order(column: Column, cells: pd.Series) -> list[Any]:
    by_name = {level_name(value): plain_value(value) for value in cells.dropna().unique()}
    return [by_name[level] for level in column.levels]


def _put(
    cells: pd.Series, holes: np.ndarray, values: np.ndarray, column: Column, labels: list[Any]
) -> Any:
    """Write encoded values into a column's holes, keeping its type where that can hold them."""
    kind = cells.dtype.kind
    if not holes.any() and (column.kind != "number" or kind in "iufm"):
        return cells.array
    if column.kind == "number" and (kind == "m" or (kind in "iu" and not (values % 1).any())):
        durations = (
            pd.to_timedelta((values * _SECONDS_PER_DAY).round(), "s") if kind == "m" else None
        )
        array = cells.array.copy()
        array[holes] = (values if durations is None else durations)[holes]
        return array
    if column.kind == "number":
        return values.astype(np.float32 if cells.dtype == np.float32 else np.float64)
    if column.kind == "date":
        dates = pd.to_datetime((values[holes] * _SECONDS_PER_DAY).round(), unit="s", utc=True)
        fills = dates.tz_convert(getattr(cells.dtype, "tz", None)).astype(object)
        if pd.api.types.infer_dtype(cells) == "string":
            fills = dates.strftime("%Y-%m-%d %H:%M:%S").str.removesuffix(" 00:00:00")
    else:
        fills = np.array(labels, object)[values[holes].astype(int)]
    merged = cells.to_numpy(object, copy=True)
    merged[holes] = fills
    if cells.dtype == "category":
        levels = [*cells.cat.categories, *(v for v in labels if v not in cells.cat.categories)]
        return pd.Categorical(merged, levels, cells.cat.ordered)
    return pd.Series(merged).infer_objects().array
