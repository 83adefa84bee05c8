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
from collections.abc import Callable, Collection
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from bs4.dammit import UnicodeDammit

from torchhdr.core.schema import check_distinct, is_hole

# No cell holds these two, so they part cells and rows without any need for quotes.
GAP, ROW_END = "\0", "\r"
_DIALECT = {"sep": GAP, "lineterminator": ROW_END, "quoting": csv.QUOTE_NONE}
_DIALECT |= {"skip_blank_lines": False, "keep_default_na": False}

_ENCODINGS = ("utf-8", "utf-16le", "utf-16be", "windows-1252")
_SEPARATORS = ",;\t|"
_N_SAMPLED_ROWS = 200
_FEW_ROWS = 5
_TOTALS = ("total", "totals", "grand total", "sum")
_FILLED = re.compile(rf"[^\s{GAP}]")
_DIGIT = re.compile(r"\d")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")

Rows = dict[int, str]  # by line number, with GAP between cells


class Grid(NamedTuple):
    """A table's cells as they were typed, in one text: a string each would be slow and large."""

    positions: dict[str, int]  # by name
    content: bytes | bytearray  # a line of positions, then the rows

    def read(self, names: Collection[str], **options: Any) -> pd.DataFrame:
        """Give these columns, listed in the table's order, as ``pandas.read_csv`` reads them."""
        options |= {"usecols": [self.positions[name] for name in names], **_DIALECT}
        frame = pd.read_csv(io.BytesIO(self.content), **options) if names else pd.DataFrame()
        return frame.set_axis(list(names), axis=1)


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
    # In a fixed order: a guess by likelihood can take good UTF-8 for Windows-1252.
    decoded = UnicodeDammit(content or b"\n", user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    known = decoded.original_encoding in _ENCODINGS and not decoded.contains_replacement_characters
    if GAP in text or (text and not known):
        raise ValueError(
            f"{path} is not a table: expected .parquet, .xlsx, or CSV text in UTF-8, UTF-16 "
            "or Windows-1252."
        )
    text = io.IncrementalNewlineDecoder(None, translate=True).decode(text.rstrip("\x1a"), True)
    separator = separator or max(_SEPARATORS, key=lambda option: _regularity(text, option))
    if len(separator) != 1:
        raise ValueError(f"separator must be one character; got {separator!r}.")
    return _split_rows(text, separator, path), separator


def _split_rows(text: str, separator: str, path: Path) -> Rows:
    lines = [*text.replace(separator, GAP).split("\n"), "\uffff"]
    # The reader is slow, and is not needed beyond the last quote, padding or overlong line.
    marks = ['"', f"{separator} ", "\n "] if " " in text else ['"']
    n_needed = text.count("\n", 0, max(map(text.rfind, marks)) + 1) + 1
    if max(map(len, lines)) > csv.field_size_limit():
        n_needed = len(lines)
    typed = (line.replace(GAP, separator) + "\n" for line in lines)
    reader = csv.reader(typed, delimiter=separator, skipinitialspace=True)
    rows: Rows = {}
    try:
        for cells in reader:
            rows[reader.line_num] = GAP.join(cells)
            if reader.line_num >= n_needed:
                break
    except csv.Error as error:
        raise ValueError(f"Line {reader.line_num} of {path} cannot be read: {error}.") from error
    rows.update(enumerate(lines[reader.line_num :], reader.line_num + 1))
    # An unclosed quote swallows the rest of the file, and with it the mark put at its end.
    if rows.popitem()[1] != lines[-1]:
        raise ValueError(f"A quote opens after line {max(rows, default=0)} of {path}, unclosed.")
    return rows


def _regularity(text: str, separator: str) -> tuple[int, int]:
    """Count the rows that share the commonest width above one, then that width."""
    sample = io.StringIO(text[: csv.field_size_limit()])
    rows = islice(csv.reader(sample, delimiter=separator, skipinitialspace=True), _N_SAMPLED_ROWS)
    widths = Counter(len(row) for row in rows if row)
    n_unsplit = widths.pop(1, 0)
    best = max(((count, width) for width, count in widths.items()), default=(0, 0))
    return best if 4 * best[0] >= n_unsplit else (0, 0)


def read_excel_rows(path: Path) -> Rows:
    """Give the rows of the first sheet that has several columns; a cover note has one."""
    from python_calamine import CalamineError

    try:
        with pd.ExcelFile(path, engine="calamine") as book:
            read = partial(book.parse, header=None, dtype=object, na_filter=False)
            wide = (sheet for sheet in map(read, book.sheet_names) if sheet.shape[1] > 1)
            sheet = read(0) if (first := next(wide, None)) is None else first
    except CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}.") from error
    cells = sheet.fillna("").astype(str).replace(r"[\x00\r]", "", regex=True)
    return dict(enumerate(map(GAP.join, cells.to_numpy().tolist()), start=1))


def split_header(rows: Rows, header: bool | None, *, keep_empty: bool) -> Grid:
    """Drop title rows and empty unnamed columns, and give the cells under their names.

    ``keep_empty`` keeps rows whose cells are all there but empty, except at the end.
    ``rows`` is used up.
    """
    while rows and not _FILLED.search(rows[next(reversed(rows))]):
        rows.popitem()
    if not rows:
        raise ValueError("The table is empty.")
    filled = ((line, row.split(GAP)) for line, row in rows.items() if _FILLED.search(row))
    sample = list(islice(filled, _N_SAMPLED_ROWS))
    header_line, names = sample[0 if header is False else _find_header([r for _, r in sample])]
    names = [name.strip() for name in names]
    if header is False:
        names, header_line = [f"column_{i + 1}" if n else "" for i, n in enumerate(names)], 0
    elif header is None:
        _check_not_data(names, header_line)
    *_, header_row = (rows.pop(line, None) for line in range(header_line + 1))

    _even_out(rows, names, keep_empty=keep_empty)
    _check_not_notes(rows)
    # Joining two exports leaves the header again among the rows.
    body = [row for row in rows.values() if row != header_row]
    content = ROW_END.join([GAP.join(map(str, range(len(names)))), *body, ""]).encode()
    unnamed = {f"column_{i + 1}": i for i, name in enumerate(names) if not name}
    for name, cells in Grid(unnamed, content).read(unnamed, dtype=object).items():
        names[unnamed[name]] = name if "".join(cells.to_numpy()).strip() else ""
    check_distinct(filter(None, names))
    return Grid({name: i for i, name in enumerate(names) if name}, content)


def _even_out(rows: Rows, names: list[str], *, keep_empty: bool) -> None:
    """Give each row as many cells as there are names, or drop it if it is empty."""
    width, n_named = len(names), max(i for i, name in enumerate(names) if name) + 1
    # A row that starts with a visible character is not empty.
    odd = [n for n, row in rows.items() if row.count(GAP) != width - 1 or not "!" <= row < "~"]
    for line in odd:
        cells, filled = rows[line].split(GAP), _FILLED.search(rows[line])
        if filled and (len(cells) < n_named or "".join(cells[width:]).strip()):
            raise ValueError(
                f"Line {line} has {len(cells)} cells, but the header has {width}: "
                f"it starts with {cells[0]!r}. Mend or delete that line, or give the separator."
            )
        rows[line] = GAP.join(cells[:width]) + GAP * (width - len(cells))
        if not (filled or (keep_empty and len(cells) >= n_named)):
            del rows[line]


def _find_header(rows: list[list[str]]) -> int:
    """Find the first row that fills nearly all the columns in use; a title fills few."""
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    used = {i for i, cells in enumerate(columns) if "".join(cells).strip()}
    filled = ({i for i, cell in enumerate(row) if cell.strip()} for row in rows)
    # An index column has no name.
    enough = (i for i, cells in enumerate(filled) if len(used - cells - {0}) <= len(used) // 4)
    first = next(enough, 0)
    return next((i for i in range(first, len(rows)) if len(rows[i]) <= width + 1), first)


def _check_not_notes(rows: Rows) -> None:
    """Raise on a first row of units or a last row of totals, which would pass for data."""
    if len(rows) <= _FEW_ROWS:
        return
    first_line, last_line = next(iter(rows)), next(reversed(rows))
    first, last = rows[first_line].split(GAP), rows[last_line].split(GAP)
    between = islice(rows.values(), 1, min(len(rows) - 1, _N_SAMPLED_ROWS + 1))
    columns = list(zip(*(row.split(GAP) for row in between), strict=True))
    if not _DIGIT.search(rows[first_line]) and any(
        not is_hole(cell) and any(below) and all(_DIGIT.search(c) or is_hole(c) for c in below)
        for cell, below in zip(first, columns, strict=True)
    ):
        raise ValueError(f"Line {first_line} holds units or notes above numbers. Delete it.")
    label = next((cell.strip() for cell in last if cell.strip()), "")
    if label.lower().rstrip(":") in _TOTALS and not any(label in column for column in columns):
        raise ValueError(f"Line {last_line} is a row of totals ({label!r}). Delete it.")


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
