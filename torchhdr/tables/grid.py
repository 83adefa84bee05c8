"""From a text or Excel file to a header and a grid of cells."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable
from itertools import islice, pairwise
from pathlib import Path

import charset_normalizer
import pandas as pd

from torchhdr.core.schema import MISSING_NUMBERS, MISSING_TEXT

_SEPARATORS = ",;\t|"
_N_SAMPLED_ROWS = 200
_FEW_ROWS = 5
_TOTALS = ("total", "totals", "grand total", "sum")
_DIGIT = re.compile(r"\d")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")

Rows = dict[int, list[str]]  # by line number


def _unzip(content: bytes) -> bytes:
    archive = zipfile.ZipFile(io.BytesIO(content))
    names = [n for n in archive.namelist() if not n.endswith("/") and not n.startswith("__MACOSX")]
    if len(names) != 1:
        raise ValueError(f"it must hold one file, but holds {len(names)}")
    return archive.read(names[0])


_DECOMPRESS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zip": _unzip,
}


def read_text_rows(path: Path, separator: str | None) -> tuple[Rows, str]:
    """Give the rows, and the separator."""
    content = path.read_bytes()
    try:
        content = _DECOMPRESS.get(path.suffix.lower(), bytes)(content)
    except (OSError, EOFError, ValueError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be unpacked: {error}.") from error
    decoded = charset_normalizer.from_bytes(
        content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0, enable_fallback=True
    ).best()
    text = "\0" if decoded is None else str(decoded)
    if "\0" in text:
        raise ValueError(f"{path} is not a table: expected CSV text, .parquet or .xlsx.")
    separator = separator or max(_SEPARATORS, key=lambda option: _regularity(text, option))
    if len(separator) != 1:
        raise ValueError(f"separator must be one character; got {separator!r}.")
    lines = io.StringIO(text.rstrip("\x1a") + "\n\0", newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: Rows = {}
    try:
        for row in reader:
            rows[reader.line_num] = row or [""]
    except csv.Error as error:
        raise ValueError(f"Line {reader.line_num} of {path} cannot be read: {error}.") from error
    # An unclosed quote swallows the rest of the file, and with it the mark put at its end.
    if rows.popitem()[1] != ["\0"]:
        raise ValueError(f"A quote opens after line {max(rows, default=0)} of {path}, unclosed.")
    return rows, separator


def _regularity(text: str, separator: str) -> tuple[int, int]:
    """Count the rows that share the commonest width above one, then that width."""
    sample = io.StringIO(text[: csv.field_size_limit()], newline=None)
    rows = islice(csv.reader(sample, delimiter=separator, skipinitialspace=True), _N_SAMPLED_ROWS)
    widths = Counter(len(row) for row in rows if row)
    n_unsplit = widths.pop(1, 0)
    best = max(((count, width) for width, count in widths.items()), default=(0, 0))
    return best if 4 * best[0] >= n_unsplit else (0, 0)


def read_excel_rows(path: Path) -> Rows:
    """Give the rows of the first sheet."""
    from python_calamine import CalamineError

    try:
        sheet = pd.read_excel(path, header=None, dtype=object, na_filter=False, engine="calamine")
    except CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}.") from error
    return dict(enumerate(sheet.fillna("").astype(str).to_numpy().tolist(), start=1))


def split_header(rows: Rows, header: bool | None, *, keep_empty: bool) -> pd.DataFrame:
    """Drop title rows and empty unnamed columns, and give the cells under their names.

    ``keep_empty`` keeps rows whose cells are all there but empty, except at the end.
    """
    all_rows, rows = rows, {line: row for line, row in rows.items() if "".join(row).strip()}
    if not rows:
        raise ValueError("The table is empty.")
    sample = list(islice(rows.items(), _N_SAMPLED_ROWS))
    header_line, names = sample[0 if header is False else _find_header([r for _, r in sample])]
    names = [name.strip() for name in names]
    if header is False:
        names, header_line = [f"column_{i + 1}" if n else "" for i, n in enumerate(names)], 0
    elif header is None:
        _check_not_data(names, header_line)

    body = {line: row for line, row in rows.items() if line > header_line}
    n_named = max(i for i, name in enumerate(names) if name) + 1
    for line, row in body.items():
        if len(row) < n_named or (len(row) > len(names) and "".join(row[len(names) :]).strip()):
            raise ValueError(
                f"Line {line} has {len(row)} cells, but the header has {len(names)}: "
                f"it starts with {row[0]!r}. Mend or delete that line, or give the separator."
            )
    if keep_empty:
        last = max(rows)
        body = {
            line: row
            for line, row in all_rows.items()
            if header_line < line <= last and len(row) >= n_named
        }
    _check_not_notes(list(body.items()))
    # Joining two exports leaves the header again among the rows.
    kept = [row for row in body.values() if row[0].strip() != names[0] or row != rows[header_line]]
    cells = pd.DataFrame(kept, dtype=object).reindex(columns=range(len(names)))
    used = [i for i, name in enumerate(names) if name or "".join(cells[i].dropna()).strip()]
    return cells[used].set_axis([names[i] or f"column_{i + 1}" for i in used], axis=1)


def _find_header(rows: list[list[str]]) -> int:
    """Find the first row that fills nearly all the columns in use; a title fills few."""
    filled = [{i for i, cell in enumerate(row) if cell.strip()} for row in rows]
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    used = set().union(*(c for c, row in zip(filled, rows, strict=True) if len(row) == width))
    # An index column has no name.
    enough = (i for i, cells in enumerate(filled) if len(used - cells - {0}) <= len(used) // 4)
    first = next(enough, 0)
    return next((i for i in range(first, len(rows)) if len(rows[i]) <= width + 1), first)


def _check_not_notes(body: list[tuple[int, list[str]]]) -> None:
    """Raise on a first row of units or a last row of totals, which would pass for data."""
    if len(body) <= _FEW_ROWS:
        return
    (first_line, first), (last_line, last) = body[0], body[-1]
    columns = list(zip(*(row for _, row in body[1:-1][:_N_SAMPLED_ROWS]), strict=False))
    above_numbers = [
        cell.strip()
        for cell, below in zip(first, columns, strict=False)
        if any(below) and all(_DIGIT.search(value) for value in below if not _is_hole(value))
    ]
    if not any(map(_DIGIT.search, first)) and not all(map(_is_hole, above_numbers)):
        raise ValueError(f"Line {first_line} holds units or notes above numbers. Delete it.")
    label = next((cell.strip() for cell in last if cell.strip()), "")
    if label.lower().rstrip(":") in _TOTALS and not any(label in column for column in columns):
        raise ValueError(f"Line {last_line} is a row of totals ({label!r}). Delete it.")


def _is_hole(cell: str) -> bool:
    return cell.strip().lower() in MISSING_TEXT + MISSING_NUMBERS


def _check_not_data(names: list[str], line: int) -> None:
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    counting = all(n.isdigit() for n in numbers) and all(
        int(after) == int(before) + 1 for before, after in pairwise(numbers)
    )
    if numbers and not (counting and len(numbers) > 1):
        raise ValueError(
            f"Line {line} should name the columns, but holds the number {numbers[0]}. If the "
            "table has no header, pass header=False (--no-header); else header=True (--header)."
        )
