"""The lists that a data manager opens in a spreadsheet: who was left out, and each scan's quality."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from brainib_client.exclusions import Exclusion
from brainib_client.store import Store
from brainib_core.files import write_atomically

EXCLUSIONS = "exclusions.csv"
QUALITY = "quality.csv"


def write_lists(folder: Path, exclusions: Iterable[tuple[str, Exclusion]], stores: Iterable[Store]) -> None:
    """Write both lists, for exclusions that come with their sites."""
    _write_csv(folder / EXCLUSIONS, ["site", *Exclusion._fields], ((site, *case) for site, case in exclusions))
    quality = (
        (store.manifest.site, subject.id, scan.file, scan.volumes, " ".join(map(str, scan.missing_regions)))
        for store in stores
        for subject in store.manifest.subjects
        for scan in subject.scans
    )
    _write_csv(folder / QUALITY, ["site", "subject", "file", "volumes", "missing_regions"], quality)


def write_site_lists(store: Store) -> None:
    """Write one store's lists into it."""
    write_lists(store.path, ((store.manifest.site, case) for case in store.manifest.exclusions), [store])


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    for row in rows:  # A spreadsheet would run a cell that starts like a formula.
        writer.writerow(f"'{cell}" if str(cell).startswith(tuple("=+-@\t\r")) else cell for cell in row)
    write_atomically(path, text.getvalue().encode(errors="replace"))
