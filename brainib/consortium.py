"""Splitting one table and its scan folders into sites, as a simulation's first step."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path

from brainib import sources
from brainib.configuration import Configuration
from brainib.labels import resolve_labels
from brainib_client.cohort import LabelCodes
from brainib_client.exclusions import Exclusion
from brainib_client.layout import ViewFormat
from brainib_client.participants import Participant, find_views
from brainib_client.timeseries import MAX_BYTES
from brainib_core.errors import BrainibError, listed
from brainib_core.protocol.study import Label, Study


@dataclass(frozen=True)
class Consortium:
    """The study, and for each site its own participants, its label codes and the rows that it lost."""

    study: Study
    formats: list[ViewFormat]
    sites: dict[str, list[Participant]]
    codes: dict[str, LabelCodes]
    exclusions: dict[str, list[Exclusion]]

    def data_digest(self, pool: Executor) -> str:
        """Hash everything that is read, wherever it lies, so that a run never resumes on other data."""
        people = [person for members in self.sites.values() for person in members]
        scans = pool.map(_file_digest, [path for person in people for path in person.scans])
        rows = [(person.site, person.id, person.covariates) for person in people]
        return hashlib.sha256(json.dumps([rows, list(scans)], sort_keys=True).encode()).hexdigest()


def gather(scans: Sequence[Path], participants: Path, out: Path, configuration: Configuration) -> Consortium:
    """Read the table, find every subject's files, and complete the study from what is there."""
    data = configuration.data
    table, id_column = sources.open_table(participants, data)
    site_of = sources.site_namer(table.rows, sources.site_column(table, data), data)
    label_column = sources.label_column(table, data)
    views = find_views(scans, skip=[participants, out / "sites", out / "replaced"])
    sites, exclusions = sources.find_subjects(table, id_column, site_of, views)
    codes, label = resolve_labels(sites, label_column, data)
    formats = [sources.view_format(index, view, sites, data) for index, view in enumerate(views)]
    found = tuple(view_format.view for view_format in formats)
    if configuration.views and [view.regions for view in configuration.views] != [view.regions for view in found]:
        raise BrainibError(
            f"The study file has views of {listed(view.regions for view in configuration.views)} regions, and "
            f"the scans have {listed(view.regions for view in found)}. Check --scans, or delete its [[views]]."
        )
    if configuration.label == Label(positive=label.negative, negative=label.positive):
        raise BrainibError(f"The study file's [label] has the classes the other way round: {label}. Correct it.")
    study = Study(**configuration.recipe, label=configuration.label or label, views=found)
    if study.explain.enabled:
        columns = sources.covariate_columns(table, data)
        codes = {site: replace(own, covariates=columns) for site, own in codes.items()}
    return Consortium(study, formats, sites, codes, exclusions)


def _file_digest(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:  # An unreadable file is excluded later.
        return hashlib.sha256(file.read(MAX_BYTES)).hexdigest()
    return ""
