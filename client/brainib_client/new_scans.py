"""Scans that are in no store: reading them by a model's recipe."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from brainib_client.cache import Cache
from brainib_client.exclusions import Exclusion, Unusable
from brainib_client.finding.names import TASK
from brainib_client.finding.runs import Run, combined
from brainib_client.finding.views import Choice, ScanFiles, find_views, view_of_file
from brainib_client.reader import Reader
from brainib_client.store import Subject
from brainib_core.errors import BrainibError, listed
from brainib_core.protocol.study import Study

_SUBJECT = re.compile(r"(?<![^\W_])sub-[^\W_]+", re.IGNORECASE)


class NewSubject(NamedTuple):
    """A subject without a label, and their Fisher z in each view. ``files`` are those of the first view."""

    subject: Subject
    edges: list[NDArray[np.float32]]
    files: ScanFiles | None = None
    notes: Sequence[str] = ()

    def all_notes(self) -> list[str]:
        """Return the notes on their scans, then the rest."""
        return [*dict.fromkeys(note for scan in self.subject.scans for note in scan.quality.notes), *self.notes]


def scan_views(paths: Sequence[Path], skip: Sequence[Path], choice: Choice) -> list[ScanFiles]:
    """Return the views in some files or folders."""
    return [
        view
        for path in paths
        for view in ([view_of_file(path, raw=choice.raw)] if path.is_file() else find_views([path], skip, choice))
    ]


def model_views(found: list[ScanFiles], study: Study) -> list[ScanFiles]:
    """Return the runs of each of the study's views. A task's name must agree."""
    names, given = [view.name.casefold() for view in study.views], [view.name for view in found]
    tasks = {name for name in given if not name.startswith("view-")}
    if found and len(names) == 1 and (not tasks or len(set(given)) == 1):  # Several paths of the one view.
        found = [found[0]._replace(runs=[run for view in found for run in view.runs])]
    elif len(set(names)) == len(names) and set(names) <= set(given) and len(set(given)) == len(given):
        found = [found[given.index(name)] for name in names]
    pairs = zip(names, (view.name for view in found), strict=False)
    if len(found) != len(names) or any(
        a != b and not (a.startswith("view-") or b.startswith("view-")) for a, b in pairs
    ):
        raise BrainibError(
            f"The model reads the views {listed(view.name for view in study.views)}, and the scans have "
            f"{listed(given)}. Give one file or folder for each view, in that order."
        )
    return found


def by_subject(views: Sequence[ScanFiles]) -> dict[str, list[list[Run]]]:
    """Group each view's runs by subject: by the ``sub-`` part of their paths, or else by their names."""
    grouped: dict[str, list[list[Run]]] = defaultdict(lambda: [[] for _ in views])
    if len(views) > 1 and all(len(view.runs) == 1 for view in views):
        named = {match[0].casefold() for view in views if (match := _SUBJECT.search(view.runs[0].stem))}
        if len(named) < 2:
            return {_names(views[0])[0]: [view.runs for view in views]}
    for at, view in enumerate(views):
        for name, run in zip(_names(view), view.runs, strict=True):
            grouped[name][at].append(run)
    return dict(sorted(grouped.items()))


def _names(view: ScanFiles) -> list[str]:
    """Name the runs as briefly as keeps scans apart: a subject with several scans gets a score for each."""
    paths = [run.path.parent / run.stem for run in view.runs]
    paths = [path.relative_to(view.folder) if path.is_relative_to(view.folder) else path for path in paths]
    whole = [TASK.sub("", path.as_posix()) for path in paths]
    short = [
        match[0] if (match := _SUBJECT.search(path.name) or _SUBJECT.search(name)) else name
        for path, name in zip(paths, whole, strict=True)
    ]
    sharing = defaultdict(list)
    for name, run in zip(short, view.runs, strict=True):
        sharing[name].append(run)
    return short if all(map(combined, sharing.values())) else whole


def read_subject(name: str, runs: Sequence[Sequence[Run]], reader: Reader) -> NewSubject | Exclusion:
    """Read one subject, with the checks that training applied. Nothing of them is cached."""
    for own, view_format in zip(runs, reader.formats, strict=True):
        if not own:
            return Exclusion(name, "no scan", f"no file of {view_format.view.name} has this name")
        if not combined(own):
            return Exclusion(name, "several scans", f"{listed(run.path.name for run in own)}: give one")
    try:
        scans = reader.read([combined(own) or () for own in runs], Cache())
    except Unusable as problem:
        return Exclusion(name, problem.reason, problem.detail)
    return NewSubject(Subject(id=name, covariates={}, scans=[s.scan for s in scans]), [s.edges for s in scans])
