"""Writing results as CSV."""

import re

import pandas as pd

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_HARMLESS = re.compile(r"[+-]?[\d.,]*")


def _defuse(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell):
        return f"'{cell}"
    return cell


def to_csv_text(frame: pd.DataFrame) -> str:
    """Format a frame, with an apostrophe before text that a spreadsheet would run."""
    safe = frame.apply(lambda cells: cells.map(_defuse) if cells.dtype.kind == "O" else cells)
    return safe.rename(columns=_defuse).to_csv(index=False, lineterminator="\n")
