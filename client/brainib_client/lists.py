"""The lists that a data manager opens in a spreadsheet: who was left out, and each scan's quality."""

from collections.abc import Iterable
from pathlib import Path

from brainib_client.exclusions import Exclusion
from brainib_client.store import Store
from brainib_core.spreadsheets import write_csv

EXCLUSIONS = "exclusions.csv"
QUALITY = "quality.csv"


def write_lists(folder: Path, exclusions: Iterable[tuple[str, Exclusion]], stores: Iterable[Store]) -> None:
    """Write both lists, for exclusions that come with their sites."""
    write_csv(folder / EXCLUSIONS, ["site", *Exclusion._fields], ((site, *case) for site, case in exclusions))
    quality = (
        (store.manifest.site, subject.id, scan.file, scan.volumes, " ".join(map(str, scan.missing_regions)))
        for store in stores
        for subject in store.manifest.subjects
        for scan in subject.scans
    )
    write_csv(folder / QUALITY, ["site", "subject", "file", "volumes", "missing_regions"], quality)


def write_site_lists(store: Store) -> None:
    """Write one store's lists into it."""
    write_lists(store.path, ((store.manifest.site, case) for case in store.manifest.exclusions), [store])
