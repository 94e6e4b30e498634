"""Finding the subjects of a table and their scans, for a simulation and for a hospital alike."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from brainib.configuration import Reading
from brainib_client.cohort import Demographics, LabelCodes
from brainib_client.exclusions import Exclusion
from brainib_client.finding.views import ScanFiles
from brainib_client.participants import Participant, join
from brainib_client.prepare import MEASURED_MOTION
from brainib_client.table import Row, Table, column_key, is_missing, read_table, value_key
from brainib_core.errors import BrainibError, listed
from brainib_core.protocol.study import Study

ID_COLUMNS = ("participant_id", "subject_id", "sub_id", "subject", "participant", "id")
SITE_COLUMNS = ("site", "site_id", "centre", "center")
LABEL_COLUMNS = ("label", "diagnosis", "dx", "dx_group", "group")
COVARIATE_COLUMNS = {
    "age": ("age", "age_at_scan", "age_years"),
    "sex": ("sex", "gender"),
    "motion": (
        "mean_fd",
        "func_mean_fd",
        "fd_mean",
        "mean_framewise_displacement",
        "framewise_displacement",
        "fd",
        "motion",
        MEASURED_MOTION,
    ),
}
_LONGEST_ID = 200


class Found(NamedTuple):
    """Each site's participants, and what was left out at each ("" if the site is unknown)."""

    sites: dict[str, list[Participant]]
    exclusions: dict[str, list[Exclusion]]


def open_table(path: Path, data: Reading) -> tuple[Table, str]:
    """Return the participants table and its column of IDs."""
    names = [data.id_column] if data.id_column else ID_COLUMNS
    table = read_table(path, names, sheets=data.sheets)
    id_column = table.column(names, "--id-column")
    if pattern := data.id_pattern and re.compile(data.id_pattern, re.IGNORECASE):
        parts = [part for part in pattern.groupindex if column_key(part) not in map(column_key, table.columns)]
        table.columns.extend(parts)
        for row in table.rows:
            match = pattern.search(row[id_column][:_LONGEST_ID])
            row |= {part: (match and match[part]) or "" for part in parts}
    return table, id_column


def site_column(table: Table, data: Reading) -> str | None:
    """Return the column of sites, or None for a table that has none and so is of one site."""
    if not data.site_column and not set(map(column_key, SITE_COLUMNS)) & set(map(column_key, table.columns)):
        return None
    return table.column([data.site_column] if data.site_column else SITE_COLUMNS, "--site-column")


def label_column(table: Table, data: Reading) -> str:
    """Return the column to predict."""
    return table.column([data.label] if data.label else LABEL_COLUMNS, "--label")


def covariate_columns(table: Table, data: Reading) -> dict[str, str]:
    """Return the column of each covariate that the table has: the one named, or the first usual one.

    An empty name turns a covariate off, and the label is never one.
    """
    present, found = set(map(column_key, table.columns)), {}
    named = {str(name): column for name, column in data.covariates.items()}
    for name, usual in COVARIATE_COLUMNS.items():
        if wanted := named.get(name, next((column for column in usual if column_key(column) in present), "")):
            found[name] = table.column([wanted], f"data.covariates.{name}")
    return {name: column for name, column in found.items() if column != label_column(table, data)}


def with_study_columns(codes: LabelCodes, table: Table, data: Reading, study: Study) -> LabelCodes:
    """Add the table's own columns for the covariates, the groups and the subgroups that a study uses."""

    def own(name: str | None) -> str | None:
        if name is None:
            return None
        renamed = {column_key(theirs): ours for theirs, ours in data.columns.items()}.get(column_key(name))
        usual = not renamed and name.casefold() in COVARIATE_COLUMNS and covariate_columns(table, data)
        return (usual and usual.get(name.casefold())) or table.column([renamed or name], f'data.columns."{name}"')

    try:
        found = covariate_columns(table, data)
    except BrainibError:  # Only the explanations need them. Table 1 says that it has no column.
        found = {}
    if absent := [name for name in study.features.regress if name not in covariate_columns(table, data)]:
        raise BrainibError(
            f"The study regresses out {listed(absent)}, for which {table.path.name} has no column other than the "
            "label. Name one in data.covariates, or take it out of features.regress."
        )
    age, sex = found.get("age", ""), found.get("sex", "")
    return replace(
        codes,
        demographics=Demographics(age, sex, data.names_of_codes(sex)),
        covariates=covariate_columns(table, data) if study.explains_subjects or study.features.regress else None,
        group=own(study.folds.group_column or data.group_column),
        subgroup=own(study.subgroups.column if study.subgroups else None),
    )


def site_namer(rows: Sequence[Row], column: str, data: Reading) -> Callable[[Row], str]:
    """Return the function from a row to its site. ``NYU`` and ``nyu`` are one site, spelt the commoner way."""
    spellings = Counter(row[column] for row in rows if not is_missing(row[column]))
    names = {value_key(name): name for name in sorted(spellings, key=lambda name: (spellings[name], name))}
    merged = {value_key(name): target for name, target in data.merge_sites.items()}
    names |= {value_key(target): target for target in merged.values()} | merged
    return lambda row: names.get(value_key(row[column]), "")


def find_subjects(
    table: Table, id_column: str, site_of: Callable[[Row], str], views: Sequence[ScanFiles], home: str | None = None
) -> Found:
    """Join the rows to the files, or say why none would."""
    people, exclusions = join(table.rows, id_column, site_of, views, home)
    if not people:
        reasons = {exclusion.reason: exclusion for group in exclusions.values() for exclusion in group}
        examples = "".join(f"\n  {reason}: {case.subject} {case.detail}" for reason, case in reasons.items())
        raise BrainibError(
            f"No row of {table.path.name} was joined to a scan by its {id_column}. Check --id-column and "
            f"--scans. For example:{examples}"
        )
    sites: dict[str, list[Participant]] = defaultdict(list)
    for person in sorted(people, key=lambda person: person.site):
        sites[person.site].append(person)
    return Found(dict(sites), exclusions)
