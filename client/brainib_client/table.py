"""Reading a participants table, as people really save one. Every cell stays text."""

import csv
import io
import itertools
import math
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import charset_normalizer

from brainib_core.errors import BrainibError, listed
from brainib_core.files import is_present

MAX_BYTES = 100_000_000
MAX_CELLS = 20_000_000
_MAX_TITLE_ROWS = 50
_MAX_SHEET_ROWS = 2**20  # Excel's own limit.
_UNPACKED_ANYWAY, _MAX_PACKING = 5_000_000, 50
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-9999", "-999", "[]", ".", "-", "?"}

Row = dict[str, str]


@lru_cache(maxsize=8_192)  # Every scan repeats the same region names.
def column_key(name: str) -> str:
    """Reduce a column's name to what identifies it: ``Subject ID`` and ``subject_id`` are one name."""
    return "".join(filter(str.isalnum, name.casefold()))


def value_key(value: str) -> str:
    """Reduce a code to what identifies it: ``1``, ``01``, ``1.0`` and ``1,0`` are one code."""
    text = " ".join(value.casefold().replace("\N{MINUS SIGN}", "-").lstrip("'").split())
    whole = re.fullmatch(r"(?:\+|(-))?(?>0*(?=\d))(\d+)(?:[.,]0+)?", text)
    return "".join(whole.groups("")) if whole else text


def is_missing(value: str) -> bool:
    """Say whether a cell is empty or holds a missing-value code."""
    return value_key(value) in _MISSING


def number(value: str) -> float:
    """Read a cell with a decimal point or comma. Anything else, or a missing-value code, is NaN."""
    try:
        parsed = float(value_key(unicodedata.normalize("NFKC", value)).replace(",", "."))
    except ValueError:
        return math.nan
    return parsed if math.isfinite(parsed) and not is_missing(value) else math.nan


@dataclass(frozen=True)
class Table:
    """The rows under the header. A column whose name repeats is in ``repeated`` and not in the rows."""

    path: Path
    columns: list[str]
    repeated: set[str]
    rows: list[Row]

    def column(self, names: Sequence[str], option: str) -> str:
        """Return the one column that has one of ``names``; ``option`` is how a user names it."""
        keys = {column_key(name) for name in names}
        found = [column for column in self.columns if column_key(column) in keys]
        if exact := [column for column in found if [column] == list(names)]:
            found = exact
        if len(found) == 1 and found[0] not in self.repeated:
            return found[0]
        if found:
            raise BrainibError(
                f"{self.path.name} has several columns that could be meant: {listed(found)}. "
                f"Give each its own name, and choose one with {option}."
            )
        raise BrainibError(
            f"{self.path.name} has no column {' or '.join(names)}. Name it with {option}. "
            f"Its columns are: {listed(self.columns, 40)}."
        )


def read_table(
    path: Path,
    id_names: Sequence[str],
    kind: str = "participants table",
    option: str = "--participants",
    sheets: Sequence[str] = (),
) -> Table:
    """Read a text table or an xlsx workbook. Its header is the row that holds one of ``id_names``.

    A workbook's ``sheets`` are read one under another.
    """
    if not (is_present(path) and path.is_file()):
        raise BrainibError(f"There is no {kind} at {path}. Check {option}.")
    _check_size(path, path.stat().st_size, MAX_BYTES, "bytes")
    workbook = path.suffix.casefold() in (".xlsx", ".xlsm")
    keys = {column_key(name) for name in id_names}
    candidates, first_rows = [], []
    for name, rows in _sheets(path) if workbook else _splittings(path):
        top = list(itertools.islice(rows, _MAX_TITLE_ROWS))
        first_rows += top[:5]
        # A title may mention the ID column too, but only the header fits the row under it.
        fits = {
            at: (min(_width(row), len(below)), _width(row))
            for at, (row, below) in enumerate(itertools.pairwise([*top, top[-1]] if top else []))
            if keys & set(map(column_key, row)) and _width(row) > 1
        }
        if fits:
            at = max(fits, key=fits.__getitem__)
            candidates.append((fits[at], name, top[at], itertools.chain(top[at + 1 :], rows)))
    if not candidates:
        remedy = "Name the column with --id-column" if option == "--participants" else "Give it two columns or more"
        raise BrainibError(
            f"{path.name} has no header row with a column {' or '.join(id_names)}. {remedy}. "
            f"The table starts: {listed(cell[:40] for cell in max(first_rows, key=_width, default=[]))}"
        )
    if workbook and (named := [one for one in candidates if column_key(one[1]) in map(column_key, sheets)]):
        return _stacked([_table(path, header, body) for *_, header, body in named])
    if workbook and len(candidates) > 1:
        raise BrainibError(
            f"{path.name} has a {kind} on several sheets: {listed(name for _, name, *_ in candidates)}. "
            "Put them all on one, or list those to read in data.sheets."
        )
    *_, header, body = max(candidates, key=lambda candidate: candidate[0])
    return _table(path, header, body)


def _stacked(tables: Sequence[Table]) -> Table:
    """Match the columns by name. One that a table lacks is empty in its rows."""
    spelling = {column_key(name): name for table in reversed(tables) for name in table.columns}
    columns = list(dict.fromkeys(spelling[column_key(name)] for table in tables for name in table.columns))
    _check_size(tables[0].path, len(columns) * sum(len(table.rows) for table in tables), MAX_CELLS, "cells")
    rows = [
        dict.fromkeys(columns, "") | {spelling[column_key(name)]: cell for name, cell in row.items()}
        for table in tables
        for row in table.rows
    ]
    return Table(tables[0].path, columns, {spelling[column_key(n)] for table in tables for n in table.repeated}, rows)


def _width(row: list[str]) -> int:
    return sum(map(bool, row))


def _check_size(path: Path, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise BrainibError(f"{path.name} has more than {limit:,} {unit}. Keep only the columns that you need.")


def _holds_rows(cell: str, width: int) -> bool:
    """Say whether a cell has swallowed the rows after it, unlike a note of several lines."""
    return any(all(line.count(mark) >= width - 1 for line in cell.splitlines()[1:-1]) for mark in ",;\t")


def _table(path: Path, header: list[str], body: Iterable[list[str]]) -> Table:
    names = [name for name in header if name]
    repeated = {name for name, same in itertools.groupby(sorted(names)) if len(list(same)) > 1}
    lines: list[list[str]] = []
    for cells in body:
        if cells == header:  # Tables pasted one under another.
            continue
        if any(cell.count("\n") > 1 and _holds_rows(cell, len(header)) for cell in cells):
            raise BrainibError(f"{path.name}: the row that starts {cells[0][:40]} has an unclosed quote. Close it.")
        if any(cells[len(header) :]):
            raise BrainibError(
                f"{path.name}: the row that starts {listed(cells[:3])} has {len(cells)} cells, and the header "
                f"has {len(header)}. Put quotes around cells that contain the separator, such as decimal commas."
            )
        lines.append(cells[: len(header)])
        _check_size(path, len(lines) * len(header), MAX_CELLS, "cells")
    if not lines:
        raise BrainibError(f"{path.name} has a header but no rows under it. Check the file.")
    filled = (itertools.zip_longest(header, cells, fillvalue="") for cells in lines)
    rows = [{name: cell for name, cell in pairs if name and name not in repeated} for pairs in filled]
    return Table(path, list(dict.fromkeys(names)), repeated, rows)


def _cleaned(rows: Iterable[Iterable[object]]) -> Iterator[list[str]]:
    texts = (["" if cell is None else str(cell).strip() for cell in row] for row in rows)
    return filter(any, texts)


def _splittings(path: Path) -> Iterator[tuple[str, Iterator[list[str]]]]:
    """Yield the rows under each separator; only the right one will show a header."""
    readings = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1)
    decoded = min(readings, key=lambda reading: "utf_8" not in reading.could_be_from_charset, default=None)
    if decoded is None or "\0" in str(decoded):
        raise BrainibError(f"{path.name} is not a text table. Save it as CSV (UTF-8) or as .xlsx.")

    def rows(separator: str) -> Iterator[list[str]]:
        text = io.StringIO(str(decoded), newline="")
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True)
        try:
            yield from _cleaned(reader)
        except csv.Error as error:
            raise BrainibError(f"{path.name}, line {reader.line_num}: {error}. Check its quotes.") from error

    return ((separator, rows(separator)) for separator in ",;\t| ")


def _sheets(path: Path) -> Iterator[tuple[str, Iterator[list[str]]]]:
    import openpyxl  # A fifth of a second that text tables need not wait for.

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(part.file_size for part in archive.infolist())
        _check_size(path, unpacked, 5 * MAX_BYTES, "bytes unpacked")
        if unpacked > max(_UNPACKED_ANYWAY, _MAX_PACKING * path.stat().st_size):
            raise BrainibError(f"{path.name} unpacks to more than {_MAX_PACKING} times its size. Save it as CSV.")
        workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        sheets, cells = [], 0
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # Some programs write wrong ones.
            rows: list[list[str]] = []
            # One cell at a far address makes openpyxl yield every row and column before it.
            for count, row in enumerate(sheet.iter_rows(values_only=True), start=1):
                rows += _cleaned([row]) if row.count(None) < len(row) else ()
                cells += len(row) or 1
                _check_size(path, count, _MAX_SHEET_ROWS, "rows")
                _check_size(path, cells, MAX_CELLS, "cells")
            width = max(map(len, rows), default=0)
            _check_size(path, cells := cells + sum(width - len(row) for row in rows), MAX_CELLS, "cells")
            sheets.append((sheet.title, iter([row + [""] * (width - len(row)) for row in rows])))
    except BrainibError, MemoryError, PermissionError:
        raise
    except Exception as error:  # zipfile and openpyxl raise a dozen kinds for damaged files.
        raise BrainibError(f"{path.name} is not a readable workbook. Save it again, as .xlsx or CSV.") from error
    return iter(sheets)
