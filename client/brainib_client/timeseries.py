"""Reading one file of region time series or connectivity: text in any usual dialect, npy or MAT."""

import io
import itertools
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brainib_client.exclusions import UNREADABLE, Unusable
from brainib_client.matlab import read_variable
from brainib_client.npy import map_array
from brainib_client.table import column_key

MAX_BYTES = 250_000_000
_MAX_COLUMNS = 10_000
_LONGEST_CAUSE = 500

_MISSING = ("", "na", "NA", "n/a", "N/A", "#N/A", "nan", "NaN", "NAN", "-nan")
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf(inity)?)", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_INDEX_NAMES = {"", "unnamed0", "index", "time", "times", "t", "tr", "volume", "vol", "timepoint", "frame"}
# What pandas, R and MATLAB call columns that have no names, and the usual names of time points.
_POSITION = re.compile(r"(|v|x|var|col|column|t|tr|time|vol|volume)\d+")

Names = tuple[str, ...]


class Series(NamedTuple):
    """A file's numbers as they lie in it, and the names along each axis if it has any."""

    values: NDArray[np.float64]
    column_names: Names | None = None
    row_names: Names | None = None


def read_series(path: Path, least_columns: int = 1) -> Series:
    """Read a file, or raise ``Unusable`` with the cause. None of ``least_columns`` is mistaken for an index."""
    try:
        _check_size(path)
        if path.suffix.casefold() == ".npy":
            series = _from_array(map_array(path))
        elif path.suffix.casefold() == ".mat":
            series = _from_array(read_variable(path, MAX_BYTES // 8))
        else:
            series = _read_text(path.read_bytes().decode("utf-8-sig", errors="replace"), least_columns)
        values = series.values
        if min(values.shape) < 2 and not triangle_side(values.size):
            shape = f"{len(values)} x {values.shape[1]}"
            raise ValueError(f"it holds {shape} values, which is no time series per region and no matrix's triangle")
    except (OSError, ValueError, EOFError) as error:
        raise Unusable(UNREADABLE, f"{path.name}: {str(error)[:_LONGEST_CAUSE]}") from error
    return series


def check_tsv(path: Path) -> None:
    """Raise ``ValueError`` for a table that pandas would fill out to far more cells than the file has."""
    _check_size(path)
    lines = (data := path.read_bytes()).splitlines()
    if b'"' in data and any(line.count(b'"') % 2 for line in lines):
        raise ValueError("it has an unclosed quote")
    if (width := 1 + max((line.count(b"\t") for line in lines), default=0)) > _MAX_COLUMNS:
        raise ValueError(f"it has more than {_MAX_COLUMNS:,} columns")
    if width * sum(map(bool, lines)) > 2 * len(data):
        raise ValueError("most of its rows are shorter than the longest")


def _check_size(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")


def triangle_side(count: int) -> int | None:
    """Return the size of the matrix that has this many entries above its diagonal, from 3 up."""
    side = (1 + math.isqrt(1 + 8 * count)) // 2
    return side if side > 2 and side * (side - 1) == 2 * count else None


def _from_array(array: NDArray[Any]) -> Series:
    array = np.atleast_2d(array.squeeze())
    if array.ndim != 2 or not array.size or array.dtype.kind not in "fiu":
        raise ValueError(f"expected a matrix of numbers, found shape {array.shape} of {array.dtype}")
    if array.size > MAX_BYTES // 8:
        raise ValueError(f"its array has more than {MAX_BYTES // 8:,} values")
    return Series(np.array(array, dtype=np.float64))


def _read_text(text: str, least_columns: int) -> Series:
    lines, sample = _tab_separated(text)
    if len(lines) > 2 and _is_ragged_triangle(lines):
        return Series(_numbers([cell for line in lines for cell in line.strip().split("\t")]))
    cells = sample.split("\t")
    labels = sum(1 for _ in itertools.takewhile(lambda cell: not _is_value(cell), cells))  # Leading text columns.
    start = next((at for at, line in enumerate(lines) if _is_data(line, labels, len(cells))), None)
    if start is None:
        raise ValueError("it holds no rows of numbers")
    above, body = lines[:start], [line for line in lines[start:] if not _is_comment(line)]
    if len(body) > 1 and _is_numeric_header(body[0], body[1], labels):
        above.append(body.pop(0))
    header = _header(above, len(cells))

    row_names = [line.split("\t", labels)[:labels][-1] for line in body] if labels else []
    values = _numbers([line.split("\t", labels)[-1] for line in body] if labels else body)
    if not cells[-1].strip() and np.isnan(values[:, -1]).all() and (len(header) != len(cells) or not header[-1]):
        values = values[:, :-1]  # Every line ends with a separator.
        header = header[:-1] if header and not header[-1] else header
    header = header[labels:] if len(header) == labels + values.shape[1] else header
    first_name = header[0] if len(header) == values.shape[1] > 0 else None
    if not labels and values.shape[1] > least_columns and _is_index(values[:, 0], first_name):
        header, values = header if first_name is None else header[1:], values[:, 1:]
    return Series(values, _names(header, values.shape[1]), _names(row_names, len(values)))


def _is_ragged_triangle(lines: list[str]) -> bool:
    """Recognise rows that each have one number more, or one fewer, than the row before."""
    steps = list(range(len(lines)))
    return [line.strip().count("\t") for line in lines] in (steps, steps[::-1]) and _is_value(lines[0].split()[0])


def _tab_separated(text: str) -> tuple[list[str], str]:
    """Return the lines that are not empty, and a typical one, with tabs between cells and decimal points."""
    if "\0" in text:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8")
    lines = [line for line in text.replace("\N{MINUS SIGN}", "-").splitlines() if line.strip(' \t,;|"')]
    sample = next((line for line in lines[len(lines) // 2 :] if not _is_comment(line)), "")
    separator = _separator(sample)
    # Commas are decimal where they do not separate cells, unless points are in use too.
    decimal_commas = "." not in sample and "," in sample and (separator != "," or '"' in sample)

    def convert(line: str) -> str:
        if decimal_commas and separator == ",":
            line = re.sub(r'"([-+]?\d*),(\d[\deE+-]*)"', r"\1.\2", line)
        elif decimal_commas:
            line = line.replace(",", ".")
        return ("\t".join(line.split()) if separator == " " else line.replace(separator, "\t")).replace('"', "")

    return [convert(line) for line in lines], convert(sample)


def _header(above: list[str], width: int) -> list[str]:
    """Return the cells of the line that best names the columns, among titles, comments and units."""
    rows = [
        [cell.strip() for cell in (line.lstrip("# \t") if _is_comment(line) else line).split("\t")] for line in above
    ]
    return max(reversed(rows), key=lambda row: (abs(len(row) - width) < 2, len(set(row))), default=[])


def _separator(line: str) -> str:
    if "\t" in line.strip() and not re.search(r"\d +[-+]?\d", line):
        return "\t"
    for separator in ";|":
        if separator in line:
            return separator
    return "," if "," in line and not re.search(r'\d"?\s+"?[-+]?\d+,\d+"?\s', f"{line} ") else " "


def _is_comment(line: str) -> bool:
    return line.lstrip(' "').startswith("#") and not _SPREADSHEET_ERROR.match(line)


def _is_value(cell: str) -> bool:
    return cell.strip() in _MISSING or bool(_NUMBER.fullmatch(cell.strip()))


def _is_data(line: str, labels: int, width: int) -> bool:
    """Tell a row of numbers, even one with a typo, from a title or a header."""
    cells = line.split("\t")[labels:]
    numbers = sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in cells)
    return not _is_comment(line) and numbers > sum(not _is_value(cell) for cell in cells) and numbers > (width > 2)


def _is_numeric_header(first: str, second: str, labels: int) -> bool:
    """Recognise region codes or column numbers: distinct integers that rise, or that stand above fractions."""
    cells = first.strip("\t").split("\t")
    codes = [int(cell) for cell in cells if cell.strip().isdecimal()]
    if len(codes) < len(cells) - max(labels, not _is_value(cells[0])) or len(set(codes)) < max(len(codes), 2):
        return False
    return codes == sorted(codes) or not any(cell.strip("- ").isdecimal() for cell in second.split("\t")[1:])


def _is_index(column: NDArray[np.float64], name: str | None) -> bool:
    """Recognise a column that counts the rows: it rises, and either evenly or under a name such as time."""
    with np.errstate(invalid="ignore", over="ignore"):
        steps = np.diff(column)
        if len(steps) < 2 or not (steps > 0).all():
            return False
        return (name is not None and column_key(name) in _INDEX_NAMES) or bool(np.ptp(steps) < 0.02 * steps[0])


def _numbers(rows: list[str]) -> NDArray[np.float64]:
    width = rows[len(rows) // 2].count("\t") + 1
    for number, row in enumerate(rows, start=1):
        if (count := row.count("\t") + 1) != width:
            raise ValueError(f"row {number} of the numbers has {count} values, and others have {width}")
    # As one long column pandas parses twice as fast as numpy, and lets other threads run meanwhile.
    column = io.BytesIO(("\n".join(rows).replace("\t", "\n").replace(" ", "") + "\n").encode())
    try:
        table = pd.read_csv(
            column,
            names=["value"],
            dtype=np.float64,
            sep="\t",
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=list(_MISSING),
        )
    except ValueError as error:
        cells = ((number, cell) for number, row in enumerate(rows, start=1) for cell in row.split("\t"))
        number, cell = next(((number, cell) for number, cell in cells if not _is_value(cell)), (1, ""))
        raise ValueError(f"{cell[:40]!r} in row {number} of the numbers is not a number") from error
    return table.to_numpy().reshape(len(rows), width)


def _names(cells: list[str], count: int) -> Names | None:
    """Return the names, unless they are too few, repeat, or only count positions."""
    names = tuple(column_key(cell) for cell in cells)
    if not len(names) == len(set(names)) == count:
        return None
    if all(map(_POSITION.fullmatch, names)):
        numbers = [int(name.lstrip("abcdefghijklmnopqrstuvwxyz")) for name in names]
        if numbers[0] < 2 and numbers == list(range(numbers[0], numbers[0] + count)):
            return None
    return names
