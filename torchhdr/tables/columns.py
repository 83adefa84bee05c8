"""From a grid to its columns, with plain numbers parsed in bulk."""

import warnings
from collections.abc import Collection

import numpy as np
import pandas as pd

from torchhdr.core.schema import HOLES
from torchhdr.tables.cells import Cells
from torchhdr.tables.grid import Grid

_N_FIRST_ROWS = 16
_BYTES_PER_BLOCK = 2**18
_HOLES = ["NaN", *(case(hole) for hole in HOLES for case in (str, str.upper, str.title))]
# Earlier versions of pandas get the last digit wrong unless asked.
_EXACT = {"float_precision": "round_trip"} if pd.__version__ < "3.1" else {}


def split_columns(grid: Grid, missing: Collection[str], text: Collection[str]) -> list[Cells]:
    """Give the columns. pandas parses those, not among ``text``, that it reads as Cells would."""
    head = grid.read(grid.positions, dtype=object, nrows=_N_FIRST_ROWS).to_numpy().T
    columns = {n: Cells(n, texts, missing) for n, texts in zip(grid.positions, head, strict=True)}
    commas = any(cells.decimals == [","] for cells in columns.values())
    # A marker such as -200,0 is matched as text.
    decimal = "," if commas and "," not in "".join(missing) else "."
    names = [name for name, c in columns.items() if decimal in c.decimals and name not in text]
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        parsed = _spoil_codes(grid).read(names, decimal=decimal, na_values=_HOLES, **_EXACT)
    for name, column in parsed.items():
        x, cells = column.to_numpy(), columns[name]
        # Of fractions, the first rows must rule out the other mark; long numbers may be codes.
        settled = x.dtype.kind == "i" or (x.dtype.kind == "f" and cells.decimals == [decimal])
        if settled and not ((x >= 1e15) | (x <= -1e15)).any():
            cells.numbers = x
    others = [name for name, cells in columns.items() if cells.numbers is None]
    for name, column in grid.read(others, dtype=object).items():
        columns[name] = Cells(name, column.to_numpy(), missing)
    return list(columns.values())


def _spoil_codes(grid: Grid) -> Grid:
    """Turn leading zeros into letters, so that pandas takes no code such as 01234 for a number."""
    content = bytearray(grid.content)
    for start in range(0, len(content), _BYTES_PER_BLOCK):
        chars = np.frombuffer(content, np.uint8)[start : start + _BYTES_PER_BLOCK + 3]
        before, zeros, after = chars[1:-2], chars[2:-1], chars[3:]
        # Gaps, blanks and signs all sort before the point.
        leading = (before < ord(".")) & (before != ord(",")) & (zeros == ord("0"))
        found = np.flatnonzero(leading & (after - ord("0") < 10))
        in_exponent = np.isin(chars[found], list(b"eE")) & np.isin(before[found], list(b"+-"))
        zeros[found[~in_exponent]] = ord("x")
    return grid._replace(content=content)
