"""Splitting one table and its scan folders into sites, as a simulation's first step."""

import contextlib
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from brainib.configuration import Configuration, DataSettings
from brainib.labels import resolve_labels
from brainib_client.cohort import LabelCodes
from brainib_client.exclusions import Exclusion, Unusable
from brainib_client.layout import ViewFormat, survey
from brainib_client.participants import Participant, ScanFiles, find_views, join
from brainib_client.table import Row, is_missing, read_table, value_key
from brainib_client.timeseries import MAX_BYTES, Series, read_series
from brainib_core.connectome.regions import atlas_name
from brainib_core.errors import BrainibError, listed
from brainib_core.protocol.study import Label, Study

ID_COLUMNS = ("participant_id", "subject_id", "sub_id", "subject", "participant", "id")
SITE_COLUMNS = ("site", "site_id", "centre", "center")
LABEL_COLUMNS = ("label", "diagnosis", "dx", "dx_group", "group")
_SURVEYED_PER_SITE = 4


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
    id_names = [data.id_column] if data.id_column else ID_COLUMNS
    table = read_table(participants, id_names)
    id_column = table.column(id_names, "--id-column")
    site_column = table.column([data.site_column] if data.site_column else SITE_COLUMNS, "--site-column")
    label_column = table.column([data.label] if data.label else LABEL_COLUMNS, "--label")
    views = find_views(scans, skip=[participants, out / "sites", out / "replaced"])
    people, exclusions = join(table.rows, id_column, _site_namer(table.rows, site_column, data), views)
    if not people:
        reasons = {exclusion.reason: exclusion for group in exclusions.values() for exclusion in group}
        examples = "".join(f"\n  {reason}: {case.subject} {case.detail}" for reason, case in reasons.items())
        raise BrainibError(
            f"No row of {participants.name} was joined to a scan by its {id_column}. Check --id-column and "
            f"--scans. For example:{examples}"
        )
    sites: dict[str, list[Participant]] = defaultdict(list)
    for person in sorted(people, key=lambda person: person.site):
        sites[person.site].append(person)
    codes, label = resolve_labels(sites, label_column, data)
    formats = [_view_format(index, view, sites, data) for index, view in enumerate(views)]
    found = tuple(view_format.view for view_format in formats)
    if configuration.views and [view.regions for view in configuration.views] != [view.regions for view in found]:
        raise BrainibError(
            f"The study file has views of {listed(view.regions for view in configuration.views)} regions, and "
            f"the scans have {listed(view.regions for view in found)}. Check --scans, or delete its [[views]]."
        )
    if configuration.label == Label(positive=label.negative, negative=label.positive):
        raise BrainibError(f"The study file's [label] has the classes the other way round: {label}. Correct it.")
    study = Study(**configuration.recipe, label=configuration.label or label, views=found)
    return Consortium(study, formats, dict(sites), codes, exclusions)


def _site_namer(rows: Sequence[Row], column: str, data: DataSettings) -> Callable[[Row], str]:
    """Return the function from a row to its site. ``NYU`` and ``nyu`` are one site, spelt the commoner way."""
    spellings = Counter(row[column] for row in rows if not is_missing(row[column]))
    names = {value_key(name): name for name in sorted(spellings, key=lambda name: (spellings[name], name))}
    merged = {value_key(name): target for name, target in data.merge_sites.items()}
    names |= {value_key(target): target for target in merged.values()} | merged
    return lambda row: names.get(value_key(row[column]), "")


def _view_format(index: int, view: ScanFiles, sites: dict[str, list[Participant]], data: DataSettings) -> ViewFormat:
    sample: list[Series] = []
    problem = None
    for members in sites.values():
        wanted = len(sample) + _SURVEYED_PER_SITE
        for person in members:
            try:
                sample.append(read_series(person.scans[index]))
            except Unusable as error:
                problem = problem or error.detail
            if len(sample) == wanted:
                break
    if not sample:
        raise BrainibError(f"No scan in {view.folder} can be read. For example, {problem}.")
    name = next(iter(sites.values()))[0].scans[index].name
    implied = (atlas_name(atlas) for part, atlas in data.atlas_by_file_name.items() if part in name)
    return survey(view.name, sample, data.atlas or next(implied, None), data.layout)


def _file_digest(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:  # An unreadable file is excluded later.
        return hashlib.sha256(file.read(MAX_BYTES)).hexdigest()
    return ""
