"""The age, sex and motion of the scans that ``predict`` reads, for a model that regresses them out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from brainib import sources
from brainib.site.data import SiteData, in_site_terms, read_data
from brainib.site.preparing import located, own_rows
from brainib_client.adjustment import substitutions
from brainib_client.covariates import Coding
from brainib_client.exclusions import Exclusion, Unusable
from brainib_client.finding.runs import Run
from brainib_client.finding.views import ScanFiles
from brainib_client.folder import SiteFolder
from brainib_client.new_scans import NewSubject
from brainib_client.participants import Participant, join
from brainib_client.prepare import MEASURED_MOTION, add_measured_motion
from brainib_client.reference import Adjustment
from brainib_client.store import Manifest
from brainib_client.table import Table, column_key
from brainib_core.errors import BrainibError, listed
from brainib_core.explain.plan import COVARIATES
from brainib_core.protocol.study import Study


class Listing:
    """The participants table that was ``given``, or else the site's own. It is read only if the model needs it."""

    def __init__(self, site: SiteFolder, study: Study, given: str | Path | None) -> None:
        self._site, self._wanted, self._data = site, study.features.regress, read_data(site)
        own = self._data.participants
        self.path = Path(given) if given else located(site, own) if own else None
        # Before the scans are read, which may take long. Only they can tell whether they bring their own motion.
        if from_table := [name for name in self._wanted if name != "motion"]:
            self._columns(from_table)

    def reference(self, subjects: Sequence[NewSubject]) -> tuple[list[NewSubject], Coding]:
        """Give reference scans their covariates. Each needs a row, since what is fitted on them is frozen."""
        measured = any(scan.quality.mean_fd is not None for one in subjects for scan in one.subject.scans)
        columns = self._columns(self._wanted, measured=measured)
        filled, unlisted = self._filled(subjects, columns, columns)
        if unlisted:
            raise BrainibError(
                f"The model regresses out {listed(self._wanted)}, and {len(unlisted)} reference scans have no row in "
                f"{self.path}: {listed(case.subject for case in unlisted)}. Give --participants a table that lists "
                "them too, or take them out of --reference."
            )
        return filled, Coding.of([one.subject for one in filled], columns)

    def new(self, subjects: Sequence[NewSubject], adjustment: Adjustment) -> tuple[list[NewSubject], list[Exclusion]]:
        """Give new subjects their covariates, under the reference's columns, and say why the rest have none."""
        frozen = adjustment.coding.columns
        # The scans' own motion and a table's need not be the same measure, so neither stands in for the other.
        measured = {name: column for name, column in frozen.items() if column == MEASURED_MOTION}
        columns = self._columns([name for name in frozen if name not in measured], frozen) | measured
        (filled, left_out), usable = self._filled(subjects, columns, frozen), []
        for one in filled:
            try:
                usable.append(one._replace(notes=substitutions(one.subject, adjustment)))
            except Unusable as problem:
                left_out.append(Exclusion(one.subject.id, problem.reason, problem.detail))
        return usable, left_out

    @cached_property
    def _opened(self) -> tuple[Table, str]:
        if not (self.path and self.path.is_file()):
            absent = f"there is no table at {self.path}" if self.path else "this site has no participants table"
            raise BrainibError(
                f"The model regresses out {listed(self._wanted)}, and {absent}. Give --participants a table with "
                "an ID and these columns for each scan."
            )
        with in_site_terms(self._site):
            return sources.open_table(self.path, self._data)

    def _columns(
        self, wanted: Sequence[str], frozen: Mapping[str, str] | None = None, *, measured: bool = False
    ) -> dict[str, str]:
        """Find these covariates' columns. Among several that could be meant, the ``frozen`` one is."""
        if not wanted or (measured and not self.path and list(wanted) == ["motion"]):
            return dict.fromkeys(wanted, MEASURED_MOTION)
        table, id_column = self._opened
        same = {name: column for name, column in (frozen or {}).items() if _has(table, column)}
        # A label is never a covariate. This table need have none, so the IDs stand in for it.
        data = self._data.model_copy(update={"covariates": self._data.covariates | same, "label": id_column})
        if measured and not _has(table, MEASURED_MOTION):
            table = replace(table, columns=[*table.columns, MEASURED_MOTION])
        return _find_columns(self._site, table, data, wanted, "Add it, or give another table to --participants")

    def _filled(
        self, subjects: Sequence[NewSubject], columns: Mapping[str, str], under: Mapping[str, str]
    ) -> tuple[list[NewSubject], list[Exclusion]]:
        needs_row, filled, unlisted = set(columns.values()) - {MEASURED_MOTION}, [], []
        files = [one.files for one in subjects if one.files]
        people = self._join(files)[0] if needs_row else {}
        for one, own in zip(subjects, files, strict=True):
            subject = one.subject.model_copy(update={"covariates": {}})
            if needs_row:
                # A person with several scans, each of which gets a score, is joined to one at a time.
                found, cases = (people, []) if own.runs[0] in people else self._join([own])
                if own.runs[0] not in found:
                    unlisted.append(self._unlisted(subject.id, cases))
                    continue
                subject.covariates |= found[own.runs[0]].covariates
            add_measured_motion([subject])
            subject.covariates = {under[name]: subject.covariates.get(columns[name], "") for name in columns}
            filled.append(one._replace(subject=subject))
        return filled, unlisted

    def _join(self, files: Sequence[ScanFiles]) -> tuple[dict[Run, Participant], list[Exclusion]]:
        """Return who at this site each run is of, and what is wrong with the other files."""
        (table, id_column), data, name = self._opened, self._data, self._site.keys.name
        if data.site_column and not _has(table, data.site_column):  # A table of new subjects needs none.
            data = data.model_copy(update={"site_column": None})
        view, runs = files[0], [run for own in files for run in own.runs]
        if len(files) == 1 and not runs[0].path.is_relative_to(view.folder):  # From another of several paths.
            view = view._replace(folder=runs[0].path.parent)
        view = view._replace(runs=[run for run in runs if run.path.is_relative_to(view.folder)])
        with in_site_terms(self._site):
            people, cases = join(table.rows, id_column, own_rows(table, data, name), [view], name)
        return {run: person for person in people if person.site == name for run in person.scans[0]}, cases[""]

    def _unlisted(self, subject: str, cases: Sequence[Exclusion]) -> Exclusion:
        if several := [case for case in cases if case.reason == "file matches several rows"]:
            return Exclusion(subject, several[0].reason, f"{several[0].detail}: rename the file")
        return Exclusion(
            subject,
            "no row",
            f"the model needs their {listed(self._wanted)}, and {self._opened[0].path.name} does not list them at "
            "this site: add a row, or give another table to --participants",
        )


def stored_coding(site: SiteFolder, manifest: Manifest, study: Study) -> Coding:
    """Return how a study reads the store's covariates."""
    if not study.features.regress:
        return Coding({}, [])
    table = Table(site.store_path, list(manifest.subjects[0].covariates), set(), [])
    remedy = "Give --reference, or add it to the site's table and run `brainib site prepare`"
    return Coding.of(manifest.subjects, _find_columns(site, table, read_data(site), study.features.regress, remedy))


def _find_columns(site: SiteFolder, table: Table, data: SiteData, wanted: Sequence[str], remedy: str) -> dict[str, str]:
    """Look as a study does, but only for the ``wanted`` covariates."""
    off = {name: "" for name in COVARIATES if name not in wanted}
    with in_site_terms(site):
        found = sources.covariate_columns(table, data.model_copy(update={"covariates": data.covariates | off}))
    if absent := [name for name in wanted if name not in found]:
        raise BrainibError(
            f"The model regresses out {listed(absent)}, for which {table.path} has no column. {remedy}. A column "
            f"under another name goes in data.covariates in {site.settings_file}."
        )
    return found


def _has(table: Table, column: str) -> bool:
    return column_key(column) in map(column_key, table.columns)
