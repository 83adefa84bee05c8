"""Writing results as CSV."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from torchhdr.tables.read import Source
from torchhdr.tables.target import Target

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_HARMLESS = re.compile(r"[+-]?[\d.,]*")


def _defuse(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell):
        return f"'{cell}"
    return cell


def to_csv_text(frame: pd.DataFrame, separator: str = ",", numeric: Collection[str] = ()) -> str:
    """Format a frame, with an apostrophe before text that a spreadsheet would run.

    The ``numeric`` columns hold numbers that are text already, and are left alone.
    """
    safe = frame.apply(
        lambda cells: (
            cells.map(_defuse) if cells.dtype.kind == "O" and cells.name not in numeric else cells
        )
    )
    return safe.rename(columns=_defuse).to_csv(sep=separator, index=False, lineterminator="\n")


def prediction_frame(outputs: np.ndarray, targets: Sequence[Target]) -> pd.DataFrame:
    """Name a model's values; or give the likeliest class, then each one's probability."""
    name, classes = targets[0].name, targets[0].classes
    if not classes:
        return pd.DataFrame(outputs, columns=[target.name for target in targets])
    frame = pd.DataFrame(outputs, columns=[f"probability_{label}" for label in classes])
    frame.insert(0, name, np.array(classes, object)[outputs.argmax(1)], allow_duplicates=True)
    return frame


def fill_source(source: Source, filled: pd.DataFrame) -> str:
    """Format a table with its holes filled, and every other cell as it was typed."""
    if source.grid is None:
        return to_csv_text(filled)
    texts = source.grid.read(list(source.grid.positions), dtype=object)
    for cells in source.columns:
        holes = source.frame[cells.name].isna() & filled[cells.name].notna()
        texts[cells.name] = texts[cells.name].mask(holes, cells.write(filled[cells.name][holes]))
    numeric = source.frame.select_dtypes("number").columns
    return to_csv_text(texts, source.separator, numeric)
