"""CSV files and data frames, as named columns of cells."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from io import StringIO
from itertools import islice, product, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from deploykit.errors import DeploykitError, suggestion
from deploykit.samples.interface import Arrays, Tensor
from deploykit.samples.text_files import read_text

SUFFIXES = (".csv", ".tsv")
_LINES = ""  # the column that holds each row's line in its file
# No table has the first, so under a header of one name each whole line is a cell.
_SEPARATORS = "\x1f,;\t|"
_MOST_TITLE_ROWS, _ROWS_FOR_A_NOTATION = 100, 1000
_TOTAL = re.compile(r"(grand )?totals?:? *", re.IGNORECASE)  # starts a spreadsheet's last row
_MISSING = ("nan", "None", "<NA>", "NaT")  # as a data frame's gaps print
_GAPS = {"", "nan", "na", "n/a", "#n/a", "null"}  # as files mark a missing reading
# A decimal mark, and the numbers that are written with it and perhaps with marks for thousands.
_NOTATIONS = {
    decimal: re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([{thousands} ]\d{{3}})+)([{decimal}]\d*)?([eE][-+]?\d+)?")
    for decimal, thousands in (".,", ",.")
}


def is_frame(data: Any) -> bool:
    """pandas's and polars's are known by their attributes, so that neither is imported."""
    return hasattr(data, "columns") and hasattr(data, "to_numpy")


def frame_columns(frame: Any) -> Arrays:
    """What is no number becomes text, as in a file."""
    columns = {str(name): np.asarray(frame[name]) for name in frame.columns if name != _LINES}
    columns = {name: np.frompyfunc(_as_cell, 1, 1)(x) if x.dtype.hasobject else x for name, x in columns.items()}
    return {name: x if x.dtype.kind in "biuf" else x.astype(str) for name, x in columns.items()}


def _as_cell(value: Any) -> str:
    return "" if not isinstance(value, str) and str(value) in _MISSING else str(value)


def read_table(path: Path, wanted: Sequence[str]) -> Arrays:
    status = path.stat()
    return _read(path.absolute(), frozenset(map(_folded, wanted)), (status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=2)  # each stage of a build reads the calibration and the evaluation samples
def _read(path: Path, names: frozenset[str], version: tuple[int, int]) -> Arrays:
    if not (text := read_text(path).rstrip()):
        raise DeploykitError("it is empty.")
    top, separator = _find_header(text, names)
    reader = csv.reader(islice(StringIO(text), top, None), delimiter=separator, skipinitialspace=True, strict=True)
    rows, lines = [], [top + 1]
    try:
        for row in reader:
            rows.append(row)
            lines.append(top + reader.line_num + 1)
    except csv.Error as cause:
        raise DeploykitError(f"line {lines[-1]} has a stray quote, or too long a cell. Mend it.") from cause
    header = [name.strip() for name in rows[0]]
    width = len(np.trim_zeros(np.array(header) != "", "b"))
    if twice := [name for name in header if _folded(name) in names and header.count(name) > 1]:
        raise DeploykitError(f"two of its columns are named {twice[0]!r}. Rename one.")
    # Under a single name, an empty line is an empty cell.
    kept = [index for index, row in enumerate(rows) if not index or width == 1 or any(map(str.strip, row))]
    if width > 1 and kept[-1] and _TOTAL.fullmatch(rows[kept[-1]][0]):
        kept.pop()
    columns = zip_longest(*(rows[index][:width] for index in kept), fillvalue="")
    table = {name: np.array(cells[1:], object) for name, cells in zip(header, columns, strict=False)}
    table[_LINES] = np.array(lines)[kept[1:]]
    for number, index in enumerate(kept[1:]):
        if any(map(str.strip, rows[index][width:])):
            raise DeploykitError(
                f"{_row(table, number)} has more cells than the header's {width}, so its columns are unclear. Mend it."
            )
    return table


def _find_header(text: str, names: frozenset[str]) -> tuple[int, str]:
    """The first line, and the separator, that give the most of the `names`, and then the most words."""
    lines = [line[: csv.field_size_limit()] for line in islice(StringIO(text), _MOST_TITLE_ROWS)]

    def likeness(choice: tuple[int, str]) -> tuple[int, int]:
        cells = next(csv.reader([lines[choice[0]]], delimiter=choice[1], skipinitialspace=True))
        return len(names & set(map(_folded, cells))), sum(any(map(str.isalpha, cell)) for cell in cells)

    return max(product(range(len(lines)), _SEPARATORS), key=likeness)


def column_names(table: Arrays) -> list[str]:
    return [name for name in table if name != _LINES]


def texts(table: Arrays, name: str) -> list[str]:
    """A column, for a model with a vocabulary."""
    cells = list(map(_as_cell, table[name := _column_named(table, name)]))
    for row, cell in enumerate(cells):
        if not cell.strip():
            raise _bad_cell(table, row, name)
    return cells


def numbers(table: Arrays, names: Sequence[str], tensor: Tensor) -> np.ndarray:
    """`[rows, columns]`, for this input. A gap becomes NaN if the model tests for that."""
    cells = (cell for x in table.values() if x.dtype.kind in "OU" for cell in x[:_ROWS_FOR_A_NOTATION].flat)
    usual_marks = _marks_shown(map(_plain, cells))
    return np.stack([_column(table, _column_named(table, name), tensor, usual_marks) for name in names], 1)


def _column(table: Arrays, name: str, tensor: Tensor, usual_marks: set[str]) -> np.ndarray:
    cells = table[name]
    values = cells if cells.dtype.kind in "biuf" else _parsed(cells, usual_marks)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(tensor.dtype)
    is_float = cast.dtype.kind == "f"
    for row in np.flatnonzero(~np.isfinite(cast) if is_float else cast != values).tolist():
        if not (is_float and tensor.takes_nan and _as_cell(cells[row]).strip().lower() in _GAPS):
            raise _bad_cell(table, row, name, "number" if np.isnan(values[row]) else tensor.dtype)
    return cast


def _bad_cell(table: Arrays, row: int, name: str, wanted: str = "text") -> DeploykitError:
    if not (cell := _as_cell(table[name][row]).strip()):
        cause = "is empty. Fill it in, or remove the row"
    elif "," in cell and _decimal_marks(cell) and wanted == "number":
        cause = f"holds {cell!r}, whose comma may mark thousands or decimals. Write plain numbers, as in 1234.5"
    else:
        cause = f"holds {cell!r:.60}, which is no {wanted}. Mend or remove the row"
    return DeploykitError(f"in {_row(table, row)}, column {name!r} {cause}.")


def _column_named(table: Arrays, name: str) -> str:
    """The table's own spelling."""
    names = column_names(table)
    found = [name] if name in names else [own for own in names if _folded(own) == _folded(name)]
    if not found:
        raise DeploykitError(f"its header row has no column {name!r}. {suggestion(name, names)}")
    if found[1:]:
        raise DeploykitError(f"{name!r} could be any of its columns {found}. Spell it as the table does.")
    if table[found[0]].ndim != 1:
        raise DeploykitError(f"two of its columns are named {found[0]!r}. Rename one.")
    return found[0]


def _parsed(cells: np.ndarray, usual: set[str]) -> np.ndarray:
    """NaN stands for a cell that is no number. The column shows if 1.250 is over 1,000, or else the table does."""
    if "," not in usual:
        with suppress(ValueError):
            return cells.astype(np.float64)
    written = list(map(_plain, cells))
    if len(marks := _marks_shown(written) or usual) == 1:
        (mark,) = marks
        bare = str.maketrans({",": None, ".": None, " ": None, mark: "."})
        written = [text.translate(bare) if _NOTATIONS[mark].fullmatch(text) else text for text in written]
    return np.array([_number(text) for text in written], np.float64)


def _plain(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-")


def _marks_shown(cells: Iterable[str]) -> set[str]:
    return {marks[0] for cell in cells if len(marks := _decimal_marks(cell)) == 1}


def _decimal_marks(text: str) -> list[str]:
    """Those with which it is a number."""
    return [mark for mark, notation in _NOTATIONS.items() if notation.fullmatch(text)]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return {"true": 1.0, "false": 0.0}.get(text.lower(), np.nan)


def _folded(name: str) -> str:
    """numpy starts its header with a #."""
    return " ".join(name.lstrip("#").split()).casefold()


def _row(table: Arrays, index: int) -> str:
    return f"row {index + 1} under the header" + (f" (line {table[_LINES][index]})" if _LINES in table else "")
