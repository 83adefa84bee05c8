"""Turning a table into numbers, in the way that was fixed at fit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    import pandas as pd

Kind = Literal["number", "category", "date", "ignored"]

MAX_LEVELS = 10_000
_FEW_ROWS = 32
_BLURRED = 1000  # a column this many ranges from 0 has under 10,000 steps in float32

# Spellings of missing, in lower case: in any column, and among numbers or dates.
MISSING_TEXT = ("", "?", "n/a", "nan", "null", "<na>", "\\n", "#n/a", "#div/0!", "#value!", "#ref!")
HOLES = frozenset((*MISSING_TEXT, "na", "n.a.", "none", "nat", "missing", "-", "--", "–", "—", "."))
RARE = "(rare)"  # the level that stands for all that a column does not list, if it has this one
_ALIASES = {"False": "0", "True": "1", "0": "False", "1": "True"}


def is_frame(table: Any) -> bool:
    """Tell a data frame of any library from an array or tensor."""
    return hasattr(table, "columns")


def as_frame(table: Any) -> pd.DataFrame:
    """View a pandas, polars or Arrow table, an array or a tensor as a pandas frame."""
    import narwhals
    import pandas as pd

    if isinstance(table, pd.DataFrame):
        return table
    if hasattr(table, "toarray"):
        raise TypeError("Sparse input is not supported. Convert it with .toarray().")
    if isinstance(table, Mapping):
        return pd.DataFrame(table if any(map(np.ndim, table.values())) else [table])
    if isinstance(table, list) and table and isinstance(table[0], Mapping):
        return pd.DataFrame(table)
    if is_frame(table):
        columns = narwhals.from_native(table, eager_only=True).iter_columns()
        return pd.DataFrame({column.name: column.to_numpy() for column in columns})
    if isinstance(table, Tensor):
        table = table.detach().cpu().double().numpy()
    # Rows that mix text and numbers must not all become text.
    array = np.asarray(table, dtype=object if isinstance(table, list | tuple) else None)
    if array.ndim != 2:
        raise ValueError(
            f"Expected a table of shape (n_rows, n_columns); got {array.shape}. "
            "Reshape your data; one row is table.reshape(1, -1)."
        )
    return pd.DataFrame(array, copy=False).infer_objects()


def column_names(frame: pd.DataFrame) -> list[str] | None:
    """Give the frame's column names, or None where they are just positions."""
    labels = frame.columns.tolist()
    return None if labels == list(range(len(labels))) else [str(label) for label in labels]


def level_name(value: Any) -> str:
    """Name a category, so that 3, 3.0 and "3" are the same one."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def plain_value(value: Any) -> str | int | float:
    """Give a label as something that JSON can hold."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float) else str(value)


def is_hole(cell: str) -> bool:
    """Tell whether a cell among numbers is missing."""
    return cell.strip().lower() in HOLES


def read_numbers(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Give the numbers in a column of mixed cells, and the cells that are text instead."""
    import pandas as pd

    numbers = pd.to_numeric(cells.astype(object), errors="coerce")
    return numbers, _unread(cells, numbers)


def _unread(cells: pd.Series, parsed: pd.Series) -> pd.Series:
    failed = cells[parsed.isna() & cells.notna()]
    texts = failed.astype(str)
    return failed[~texts.isin([text for text in texts.unique() if is_hole(text)])]


@dataclass(frozen=True)
class Column:
    """A column's name and kind, and for a category, its levels in the order of their codes."""

    name: str
    kind: Kind = "number"
    levels: tuple[str, ...] = ()
    strict: bool = False  # if not, padding is ignored, and 0 and 1 match False and True
    origin: float = 0.0  # subtracted from a number or a date

    @cached_property
    def _codes(self) -> dict[str, int]:
        codes = {level: code for code, level in enumerate(self.levels)}
        if self.strict:
            return codes
        return {_ALIASES.get(name, name.strip()): code for name, code in codes.items()} | codes

    @property
    def rare_code(self) -> float:
        """The code of the levels that are not listed; NaN unless those are pooled."""
        return self._codes.get(RARE, np.nan)

    def _code(self, value: Any) -> float:
        name = level_name(value)
        if self.strict or name in self._codes:
            return self._codes.get(name, np.nan)
        other = np.nan if name.strip().lower() in MISSING_TEXT else self.rare_code
        return self._codes.get(name.strip(), other)

    def read_plain(self, value: Any) -> float | None:
        """Encode one cell without pandas, if it is of the usual type; or else give None."""
        value = value.item() if type(value) in (np.float64, np.int64) else value
        kind = type(value)
        if value is None or (kind is float and math.isnan(value)):
            return math.nan
        if self.kind == "category" and kind in (str, int, bool):
            return self._code(value)
        return value - self.origin if self.kind == "number" and kind in (float, int) else None

    def encode(self, cells: pd.Series) -> np.ndarray:
        """Give numbers, codes or days since 1970; NaN where missing, or of a level with no code."""
        return self._read(cells) - self.origin if self.origin else self._read(cells)

    def _read(self, cells: pd.Series) -> np.ndarray:
        import pandas as pd

        if self.kind == "category":
            index, seen = pd.factorize(cells.array)
            codes = [self._code(value) for value in seen]
            return np.array([*codes, np.nan])[index]  # a missing cell has index -1
        if cells.dtype.kind == "c":
            raise ValueError(f"Complex data not supported, in column {self.name!r}.")
        if self.kind == "number" and cells.dtype.kind in "biuf":
            return cells.to_numpy(np.float64, na_value=np.nan)
        if self.kind == "date":
            dates = pd.to_datetime(cells, errors="coerce", utc=True, format="ISO8601")
            parsed = (dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
        elif cells.dtype.kind == "m":
            parsed = cells / pd.Timedelta(days=1)
        else:
            parsed = read_numbers(cells)[0]
        unread = _unread(cells, parsed)
        if len(unread):
            serial = self.kind == "date" and cells.dtype.kind in "iuf"
            raise ValueError(
                f"Column {self.name!r} must hold {self.kind}s, but holds {unread.tolist()[0]!r}."
                + " Format serial numbers as dates before saving." * serial
            )
        return parsed.to_numpy(np.float64, na_value=np.nan)


@dataclass(frozen=True)
class Schema:
    """The columns that a model was fitted on, in order.

    Where both the schema and a table have names, columns match by name, in any order, and
    extra ones are ignored. Otherwise they match by position.
    """

    columns: tuple[Column, ...]
    named: bool = True

    @cached_property
    def features(self) -> tuple[Column, ...]:
        """The columns that the model reads."""
        return tuple(column for column in self.columns if column.kind != "ignored")

    @property
    def categorical(self) -> list[int]:
        """The positions of the category columns among the features."""
        return [i for i, column in enumerate(self.features) if column.kind == "category"]

    def select(self, table: Any) -> list[pd.Series]:
        """Find the cells of each feature."""
        frame = as_frame(table)
        return [frame.iloc[:, position] for position in self._positions(frame)]

    def _positions(self, frame: pd.DataFrame) -> list[int]:
        names = column_names(frame)
        if self.named and names is not None:
            check_distinct(names)
            found = self.locate(names)
            absent = [column.name for column in self.features if column.name not in found]
            if absent:
                raise ValueError(
                    f"The table lacks {absent}, which the model was trained on. "
                    "Add them; leave cells empty where values are unknown."
                )
            return [found[column.name] for column in self.features]
        if frame.shape[1] != len(self.columns):
            raise ValueError(
                f"X has {frame.shape[1]} features, but torchhdr is expecting "
                f"{len(self.columns)} features as input."
            )
        return [i for i, column in enumerate(self.columns) if column.kind != "ignored"]

    def locate(self, names: list[str]) -> dict[str, int]:
        """Find the features among these names, if need be in another case or padding."""
        places = {name: position for position, name in enumerate(names)}
        found = {c.name: places[c.name] for c in self.features if c.name in places}
        if len(found) < len(self.features):
            own = {column.name for column in self.columns}
            spare = [None if name in own else _spelling(name) for name in names]
            keys = {c.name: _spelling(c.name) for c in self.features if c.name not in found}
            found |= {name: spare.index(key) for name, key in keys.items() if spare.count(key) == 1}
        return found

    @cached_property
    def _numeric_names(self) -> list[str] | None:
        if any(column.kind != "number" or column.origin for column in self.columns):
            return None
        return [column.name for column in self.columns]

    def _is_plain(self, frame: pd.DataFrame) -> bool:
        """Tell whether the frame is the features already: NumPy's numbers, in their order."""
        names = self._numeric_names
        if names is None or names != [str(label) for label in frame.columns.tolist()]:
            return False
        return all(isinstance(t, np.dtype) and t.kind in "biuf" for t in frame.dtypes.tolist())

    def encode(self, table: Any) -> np.ndarray:
        """Give the features as float64 ``(n_rows, n_features)``; maybe the table's own memory."""
        frame = as_frame(table)
        if self._is_plain(frame):
            return _as_doubles(frame)
        if len(frame) <= _FEW_ROWS:
            return self._encode_cells(frame)
        pairs = zip(self.features, self.select(frame), strict=True)
        return np.stack([column.encode(cells) for column, cells in pairs], axis=1)

    def _encode_cells(self, frame: pd.DataFrame) -> np.ndarray:
        """Go cell by cell: for a few rows, pandas' own cost for each column would be most."""
        # One mixed row is quickest taken whole; among numbers, that would round large integers.
        whole = len(frame) == 1 and (row := frame.iloc[0]).dtype == object
        cells, columns = (row.to_numpy()[None] if whole else frame.to_numpy(object)).T.tolist(), []
        for column, i in zip(self.features, self._positions(frame), strict=True):
            plain = [column.read_plain(value) for value in cells[i]]
            columns.append(column.encode(frame.iloc[:, i]) if None in plain else plain)
        return np.array(columns, np.float64).T.copy()

    def encode_finite(self, table: Any, dtype: type = np.float32) -> np.ndarray:
        """Give the features, and refuse values that float32 cannot hold."""
        x, largest = self.encode(table), np.finfo(np.float32).max
        # These two pass over NaN, and make no copy of the table.
        if max(np.fmax.reduce(x, None, initial=0), -np.fmin.reduce(x, None, initial=0)) > largest:
            infinite = [self.features[i].name for i in np.flatnonzero((abs(x) > largest).any(0))]
            raise ValueError(
                f"Columns {infinite} hold infinite values, or values beyond 3e38. "
                "Leave cells empty where values are unknown."
            )
        return x.astype(dtype, copy=False)

    def recentred(self, x: np.ndarray) -> Self:
        """Give an origin to each column of the encoded rows that float32 would blur."""
        origins = {}
        extremes = zip(np.fmin.reduce(x), np.fmax.reduce(x), strict=True)
        for column, (low, high) in zip(self.features, extremes, strict=True):
            if column.kind != "category" and 0 < _BLURRED * (high - low) < abs(low):
                origins[column.name] = float(low)
        columns = (replace(c, origin=c.origin + origins.get(c.name, 0.0)) for c in self.columns)
        return replace(self, columns=tuple(columns))

    def to_dict(self) -> dict[str, Any]:
        """Give plain values, for JSON."""
        return asdict(self)

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Self:
        """Undo :meth:`to_dict`."""
        columns = (
            Column(c["name"], c["kind"], tuple(c["levels"]), c["strict"], c.get("origin", 0.0))
            for c in state["columns"]
        )
        return cls(tuple(columns), state["named"])


def _spelling(name: str) -> str:
    name = name.strip()
    return name.casefold() if len(name) > 1 else name  # t and T are apt to be two things


def _as_doubles(frame: pd.DataFrame) -> np.ndarray:
    x = frame.to_numpy(np.float64)
    if min(x.strides) < 0:
        return x.copy()
    # pandas marks its views read-only, which torch warns of. Nothing of ours writes to them.
    with suppress(ValueError):
        x.flags.writeable = True
    return x if x.flags.writeable else x.copy()


def check_distinct(names: Iterable[str]) -> None:
    """Raise if two columns share a name."""
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ValueError(f"Two columns are named {name!r}. Rename one.")
        seen.add(name)
