"""Writing tables that people open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from brainib_core.files import write_atomically

_FORMULA_STARTS = tuple("=+-@\t\r")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table in which text stays text. None and NaN are empty cells."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    write_atomically(path, text.getvalue().encode(errors="replace"))


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.7g}" if value == value else ""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
