"""Reading a column of text as numbers, dates or text."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from torchhdr.core.schema import HOLES, MISSING_TEXT

_CURRENCY = re.compile(r"^([+-]?)[$€£¥]\s?|\s?[$€£¥]$")
_NEGATIVE = re.compile(r"\((.+)\)|(.*[.,]\d+)-")  # as in accounts; 5- may be a grade
_THOUSANDS = {".": " '’,", ",": " '’."}  # by decimal mark
_NUMBERS = {
    mark: re.compile(
        r"(?!\d{16,}$)"  # Longer runs of digits are identifiers, which float64 would round.
        rf"[+-]?(?:(?:(?:0|[1-9]\d*|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][+-]?\d+)?\s?%?|[Ii]nf)",
        re.ASCII,
    )
    for mark, thousands in _THOUSANDS.items()
}
_DATE_LIKE = re.compile(r"\d{1,4}[-/. ]\w{1,9}[-/., ]+\d{2,4}.*|[A-Za-z]{3,9}\.? \d{1,2},? \d{4}.*")
_TRUTH = {"true": "True", "false": "False"}
_ANSWERS = (*_TRUTH, "yes", "no")


def marked_numbers(missing: Collection[str]) -> list[float]:
    """Give the numbers among the values that mean missing."""
    return list(pd.to_numeric(pd.Series(list(missing), dtype=object), errors="coerce").dropna())


def _bare_number(value: str) -> str:
    """Drop a currency sign, and write the rest in ASCII, with any minus in front."""
    if value.isascii() and "$" not in value and value[-1] not in ")-":
        return value
    value = unicodedata.normalize("NFKC", value).replace("−", "-")
    if negative := _NEGATIVE.fullmatch(value):
        value = f"-{negative[1] or negative[2]}"
    return _CURRENCY.sub(lambda match: match[1] or "", value)


def _write_numbers(values: pd.Series, like: np.ndarray, decimal: str) -> pd.Series:
    """Write as many decimals as the column has, which keeps values within its range."""
    like = like[~np.isnan(like)]
    places = next((k for k in range(13) if np.allclose(like.round(k), like, 1e-14, 0)), None)
    write = partial(np.format_float_positional, precision=places, trim="-")
    return values.map(lambda value: write(value).replace(".", decimal))


def _write_dates(values: pd.Series, form: str) -> pd.Series:
    return pd.to_datetime(values, utc=True).dt.strftime(form)


class Cells:
    """A column's distinct texts, and the ways in which they can be read.

    Attributes:
        decimals: The decimal marks under which every value is a number.
        numbers: The whole column, if it has been parsed already; the texts are then its first.
        write: Spells new values in the way that the column was last read.
    """

    def __init__(self, name: str, texts: Collection[str], missing: Collection[str] = ()) -> None:
        self.name, self._missing = name, missing
        self.numbers: np.ndarray | None = None
        self.write: Callable[[pd.Series], pd.Series] = lambda values: values.astype(str)
        self._index, distinct = pd.factorize(np.asarray(texts, object))
        tidy = (text.replace("\u00a0", " ").strip() for text in distinct)
        self._texts = ["" if text in missing else text for text in tidy]
        self._values = {i: text for i, text in enumerate(self._texts) if text.lower() not in HOLES}
        self.decimals = [
            mark
            for mark, number in _NUMBERS.items()
            if all(map(number.fullmatch, map(_bare_number, self._values.values())))
        ]

    def ambiguous_number(self) -> str | None:
        """Give a value, such as 1,234, that is another number under each decimal mark."""
        return next((v for v in self._values.values() if re.search("[.,]", _bare_number(v))), None)

    def as_numbers(self, decimal: str) -> np.ndarray:
        """Read the column with this decimal mark; whole numbers without holes become integers."""
        numbers = self._parse_numbers(decimal) if self.numbers is None else self.numbers
        self.write = partial(_write_numbers, like=numbers, decimal=decimal)
        if self._missing and (marked := np.isin(numbers, marked_numbers(self._missing))).any():
            return np.where(marked, np.nan, numbers)
        return numbers

    def _parse_numbers(self, decimal: str) -> np.ndarray:
        marks = str.maketrans(decimal, ".", _THOUSANDS[decimal])
        plain = [_bare_number(value).translate(marks) for value in self._values.values()]
        numbers = np.full(len(self._texts), np.nan)
        numbers[list(self._values)] = [float(p[:-1]) / 100 if "%" in p else float(p) for p in plain]
        whole = len(plain) == len(numbers) and all(p.lstrip("+-").isdigit() for p in plain)
        return numbers.astype(np.int64 if whole else float)[self._index]

    def as_dates(self, day_first: bool | None) -> pd.Series | None:
        """Read the column as dates, if that is what it holds."""
        if not all(map(_DATE_LIKE.fullmatch, self._values.values())):
            return None
        values = pd.Series(self._values)
        example = values.iloc[0]
        if example[:4].isdigit():
            orders = [False]
        elif day_first is None:
            orders = [True] if re.match(r"\d+\.\d+\.", example) else [False, True]
        else:
            orders = [day_first]
        tried = (self._read_dates(values, order) for order in orders)
        readings = [dates for dates in tried if dates is not None]
        if len(readings) == 2 and not readings[0].equals(readings[1]):
            raise ValueError(
                f"In column {self.name!r}, {values[readings[0] != readings[1]].iloc[0]!r} "
                "may have the day or the month first. Pass day_first=True or False "
                "(--day-first or --no-day-first)."
            )
        return self._spread(readings[0]) if readings else None

    def _read_dates(self, values: pd.Series, day_first: bool) -> pd.Series | None:
        example = values.iloc[0]
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            guessed = guess_datetime_format(example, dayfirst=day_first)
        short_years = [
            mark.join(["%d", "%m", "%y"] if day_first else ["%m", "%d", "%y"]) for mark in "/-."
        ]
        iso = "%Y-%m-%d" if len(example) <= 10 else "%Y-%m-%d %H:%M:%S"
        for form in filter(None, ["ISO8601", guessed, *short_years, "%d-%b-%y"]):
            with suppress(ValueError):
                dates = pd.to_datetime(values, format=form, utc=True, cache=False)
                self.write = partial(_write_dates, form=iso if form == "ISO8601" else form)
                return dates.dt.tz_localize(None)
        return None

    def as_text(self, *, keep_na: bool = False) -> pd.Series:
        """Keep the column as text. NA is missing, except among other codes in capitals."""
        values = self._values.values()
        among_codes = all(re.fullmatch("[A-Z]{2,5}", value) for value in values) and not all(
            value.lower() in _ANSWERS for value in values
        )
        texts = {
            i: text
            for i, text in enumerate(self._texts)
            if text.lower() not in MISSING_TEXT and (text != "NA" or keep_na or among_codes)
        }
        if all(text.lower() in _TRUTH for text in texts.values()):
            spellings = {_TRUTH[text.lower()]: text for text in texts.values()}
            self.write = partial(pd.Series.replace, to_replace=spellings)
            texts = {i: _TRUTH[text.lower()] for i, text in texts.items()}
        return self._spread(pd.Series(list(texts.values()), list(texts), dtype="str"))

    def _spread(self, by_text: pd.Series) -> pd.Series:
        return pd.Series(by_text.reindex(range(len(self._texts))).array.take(self._index))
