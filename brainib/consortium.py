"""Splitting one table and its scan folders into sites, as a simulation's first step."""

import contextlib
import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path

from brainib import sources
from brainib.configuration import Configuration, DataSettings, chosen_views
from brainib.labels import resolve_labels
from brainib.views import Formats, site_reader, with_atlases
from brainib_client.cohort import LabelCodes
from brainib_client.exclusions import Exclusion
from brainib_client.finding.names import is_image
from brainib_client.finding.views import find_views
from brainib_client.layout import ViewFormat
from brainib_client.participants import Participant
from brainib_client.prepare import MEASURED_MOTION
from brainib_client.reader import Reader
from brainib_client.table import is_missing, value_key
from brainib_client.timeseries import MAX_BYTES
from brainib_core.connectome.regions import Regions, atlas_regions
from brainib_core.documents import validate
from brainib_core.errors import BrainibError, listed
from brainib_core.protocol.study import Label, Study

SOLE_SITE = "site"
"""The site of a table that has no column of sites."""


@dataclass(frozen=True)
class Consortium:
    """The study, and for each site its own participants, its label codes and the rows that it lost."""

    study: Study
    formats: list[ViewFormat]
    sites: dict[str, list[Participant]]
    codes: dict[str, LabelCodes]
    exclusions: dict[str, list[Exclusion]]
    data: DataSettings

    def reader(self, site: str) -> Reader:
        """Return how a site reads its files."""
        return site_reader(self.formats, self.study.graphs, self.study.denoising, self.data, site)

    def regions(self, study: Study) -> list[Regions]:
        """Return what is known of the regions in each of a study's views."""
        formats = (self.formats[at] for at in study.stored_views)
        return [
            own.parcels.regions if own.parcels else atlas_regions(own.view.atlas, own.view.regions) for own in formats
        ]

    def data_digest(self, pool: Executor) -> str:
        """Hash everything that is read, wherever it lies, so that a run never resumes on other data."""
        people = [person for members in self.sites.values() for person in members]
        runs = (run for person in people for runs in dict.fromkeys(person.scans) for run in runs)
        scans = [*pool.map(_file_digest, [path for run in runs for path in run.files])]
        scans += [repr(view.parcels) for view in self.formats if view.parcels]
        rows = [(person.site, person.id, person.covariates) for person in people]
        return hashlib.sha256(json.dumps([rows, scans], sort_keys=True).encode()).hexdigest()


def gather(
    scans: Sequence[Path],
    participants: Path,
    out: Path,
    configuration: Configuration,
    region_tables: Sequence[Path] = (),
) -> Consortium:
    """Read the table, find every subject's files, and complete the study from what is there."""
    data = configuration.data
    table, id_column = sources.open_table(participants, data)
    column = sources.site_column(table, data)
    defaults = {"evaluate": "holdout"} if configuration.recipe.get("privacy") else {}
    # Not by default: a column of sites under another name would be overlooked, and sites mistaken for a signal.
    if not (column or data.one_site) and configuration.recipe.get("evaluate", "loso") == "loso":
        raise BrainibError(
            f"{table.path.name} has no column {' or '.join(sources.SITE_COLUMNS)}. Name it with --site-column, or if "
            f"all subjects are from one site, add --evaluate kfold. Its columns are: {listed(table.columns, 40)}."
        )
    site_of = sources.site_namer(table.rows, column, data) if column else lambda row: SOLE_SITE
    label_column = sources.label_column(table, data)
    skip = [participants, *region_tables, *map(Path, data.atlas_files)]
    views = with_atlases(find_views(scans, [*skip, out / "sites", out / "replaced", out / "runs"], data.choice), data)
    sites, exclusions = sources.find_subjects(table, id_column, site_of, views)
    codes, label = resolve_labels(sites, label_column, data)
    formats = Formats(data, configuration.denoising, tables=region_tables).of_sites(views, sites)
    found = tuple(view_format.view for view_format in formats)
    if configuration.views and configuration.views[0].position:
        found = chosen_views(found, [view.position or 0 for view in configuration.views])
    if configuration.views and [view.regions for view in configuration.views] != [view.regions for view in found]:
        raise BrainibError(
            f"The study file has views of {listed(view.regions for view in configuration.views)} regions, and "
            f"the scans have {listed(view.regions for view in found)}. Check --scans, or delete its [[views]]."
        )
    if configuration.label == Label(positive=label.negative, negative=label.positive):
        raise BrainibError(f"The study file's [label] has the classes the other way round: {label}. Correct it.")
    recipe = {"evaluate": "loso" if len(sites) > 1 else "kfold"} | defaults | configuration.recipe
    study = validate(Study, recipe | {"label": configuration.label or label, "views": found})
    if any(run.confounds or run.motion or (run.is_image and data.raw) for view in views for run in view.runs):
        table = replace(table, columns=[*table.columns, MEASURED_MOTION])
    codes = {site: sources.with_study_columns(own, table, data, study) for site, own in codes.items()}
    if (group := next(iter(codes.values())).group) and study.evaluate != "none":
        _require_groups_within_sites(sites, group)
    return Consortium(study, formats, sites, codes, exclusions, data)


def _require_groups_within_sites(sites: dict[str, list[Participant]], column: str) -> None:
    homes = defaultdict(set)
    for site, members in sites.items():
        for value in filter(None, (person.covariates[column] for person in members)):
            if not is_missing(value):
                homes[value_key(value)].add(site)
    for value, places in homes.items():
        if len(places) > 1:
            raise BrainibError(
                f"{column} = {value} is at {listed(sorted(places))}, and a group cannot be kept together across "
                "sites. If they are different groups, give them different values. Otherwise keep the group at one "
                "site, or join the sites with data.merge_sites."
            )


def _file_digest(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:  # An unreadable file is excluded later.
        if is_image(path) or not path.suffix:  # Hashing a cohort's images would take as long as reading them.
            return f"{path.stat().st_size} {path.stat().st_mtime_ns}"
        return hashlib.sha256(file.read(min(path.stat().st_size, MAX_BYTES))).hexdigest()
    return ""
