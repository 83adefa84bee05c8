"""Reading a column of text as numbers, dates or text."""

import re
import warnings
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from torchhdr.core.schema import MISSING_NUMBERS, MISSING_TEXT

_CURRENCY = r"^([+-]?)[$€£¥]\s?|\s?[$€£¥]$"
_SPACES = " '’"
_DATE_LIKE = re.compile(r"\d{1,4}[-/. ]\w{1,9}[-/., ]+\d{2,4}.*|[A-Za-z]{3,9}\.? \d{1,2},? \d{4}.*")
_TRUTH = {"true": "True", "false": "False"}
_ANSWERS = (*_TRUTH, "yes", "no")


def _number_pattern(decimal: str) -> str:
    thousands = _SPACES + ("," if decimal == "." else ".")
    whole = rf"(?:0|[1-9]\d*|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+)"
    return rf"[+-]?(?:(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?\s?%?|[Ii]nf)"


def _write_numbers(values: pd.Series, like: pd.Series, decimal: str) -> pd.Series:
    """Write as many decimals as the column has, which keeps values within its range."""
    places = next((k for k in range(13) if np.allclose(like.round(k), like, 1e-14, 0)), None)
    write = partial(np.format_float_positional, precision=places, trim="-")
    return values.map(lambda value: write(value).replace(".", decimal))


def _write_dates(values: pd.Series, form: str) -> pd.Series:
    return pd.to_datetime(values, utc=True).dt.strftime(form)


class Cells:
    """A column's distinct texts, and the ways in which they can be read as numbers.

    Attributes:
        decimals: The decimal marks under which every value is a number.
    """

    def __init__(self, name: str, texts: pd.Series, missing: Collection[str]) -> None:
        self.name = name
        self.texts = texts.fillna("")
        # Writes new values in the way that the column was last read.
        self.write: Callable[[pd.Series], pd.Series] = lambda values: values.astype(str)
        self._index, distinct = pd.factorize(self.texts)
        self._texts = pd.Series(distinct, dtype="str").str.replace("\u00a0", " ").str.strip()
        self._not_text = self._texts.str.lower().isin(MISSING_TEXT) | self._texts.isin(missing)
        self._values = self._texts[
            ~(self._not_text | self._texts.str.lower().isin(MISSING_NUMBERS))
        ]
        self._digits = (
            self._values.str.normalize("NFKC")
            .str.replace("−", "-")
            .str.replace(r"^\((.+)\)$", r"-\1", regex=True)
            .str.replace(_CURRENCY, r"\1", regex=True)
        )
        # Longer runs of digits are identifiers, which float64 would round.
        numeric = not self._digits.str.fullmatch(r"\d{16,}").any()
        self.decimals = [
            mark
            for mark in ".,"
            if numeric and self._digits.str.fullmatch(_number_pattern(mark)).all()
        ]
        self._sentinels = pd.to_numeric(pd.Series(list(missing), dtype=object), errors="coerce")

    def ambiguous_number(self) -> str | None:
        """Give a value, such as 1,234, that is another number under each decimal mark."""
        marked = self._values[self._digits.str.contains("[.,]")]
        return str(marked.iloc[0]) if len(self.decimals) == 2 and len(marked) else None

    def as_numbers(self, decimal: str) -> pd.Series:
        """Read the column with this decimal mark; whole numbers without holes become integers."""
        thousands = "," if decimal == "." else "."
        plain = self._digits.str.replace(f"[{_SPACES}{thousands}]", "", regex=True)
        plain = plain.str.replace(decimal, ".")
        numbers = plain.str.removesuffix("%").astype(float) / np.where(
            plain.str[-1:] == "%", 100, 1
        )
        column = self._spread(numbers.mask(numbers.isin(self._sentinels.dropna())))
        self.write = partial(_write_numbers, like=numbers, decimal=decimal)
        whole = plain.str.fullmatch(r"[+-]?\d+").all() and column.notna().all()
        return column.astype(np.int64) if whole else column

    def as_dates(self, day_first: bool | None) -> pd.Series | None:
        """Read the column as dates, if that is what it holds."""
        if not all(_DATE_LIKE.fullmatch(value) for value in self._values):
            return None
        example = self._values.iloc[0]
        if example[:4].isdigit():
            orders = [False]
        elif day_first is None:
            orders = [True] if re.match(r"\d+\.\d+\.", example) else [False, True]
        else:
            orders = [day_first]
        readings = [dates for order in orders if (dates := self._read_dates(order)) is not None]
        if len(readings) == 2 and not readings[0].equals(readings[1]):
            raise ValueError(
                f"In column {self.name!r}, {self._values[readings[0] != readings[1]].iloc[0]!r} "
                "may have the day or the month first. Pass day_first=True or False "
                "(--day-first or --no-day-first)."
            )
        return self._spread(readings[0]) if readings else None

    def _read_dates(self, day_first: bool) -> pd.Series | None:
        example = self._values.iloc[0]
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            guessed = guess_datetime_format(example, dayfirst=day_first)
        short_years = [
            mark.join(["%d", "%m", "%y"] if day_first else ["%m", "%d", "%y"]) for mark in "/-."
        ]
        for form in filter(None, ["ISO8601", guessed, *short_years, "%d-%b-%y"]):
            dates = pd.to_datetime(self._values, format=form, errors="coerce", utc=True)
            if dates.notna().all():
                iso = "%Y-%m-%d" if len(example) <= 10 else "%Y-%m-%d %H:%M:%S"
                self.write = partial(_write_dates, form=iso if form == "ISO8601" else form)
                return dates.dt.tz_localize(None)
        return None

    def as_text(self, *, keep_na: bool = False) -> pd.Series:
        """Keep the column as text. NA is missing, except among other codes in capitals."""
        words = self._values.str.lower()
        among_codes = (
            self._values.str.fullmatch("[A-Z]{2,5}").all() and not words.isin(_ANSWERS).all()
        )
        missing = self._not_text | ((self._texts == "NA") & (not (keep_na or among_codes)))
        typed = texts = self._texts[~missing]
        if typed.str.lower().isin(_TRUTH).all():
            texts = typed.str.lower().replace(_TRUTH)
            self.write = partial(pd.Series.replace, to_replace=dict(zip(texts, typed, strict=True)))
        return self._spread(texts)

    def _spread(self, by_text: pd.Series) -> pd.Series:
        return by_text.reindex(self._texts.index).iloc[self._index].reset_index(drop=True)
