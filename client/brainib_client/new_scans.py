"""Scans that are in no table: reading them by a model's recipe."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from brainib_client.exclusions import Exclusion, Unusable
from brainib_client.layout import ViewFormat
from brainib_client.participants import TASK, ScanFiles, find_views
from brainib_client.prepare import prepare_scan
from brainib_client.store import Subject
from brainib_core.errors import BrainibError, listed
from brainib_core.protocol.study import Graphs, Study

_SUBJECT = re.compile(r"(?<![^\W_])sub-[^\W_]+", re.IGNORECASE)


class NewSubject(NamedTuple):
    """A subject without a label, and their Fisher z in each view."""

    subject: Subject
    edges: list[NDArray[np.float32]]


def model_views(paths: Sequence[Path], study: Study, skip: Sequence[Path]) -> list[ScanFiles]:
    """Return the files of each of the study's views. A path is one file or a folder, and a task's name must agree."""
    found: list[ScanFiles] = []
    for path in paths:
        if path.is_file():
            task = TASK.search(path.stem)
            found.append(ScanFiles(task[1].casefold() if task else "view-", path.parent, [path]))
        else:
            found += find_views([path], skip)
    names, given = [view.name.casefold() for view in study.views], [view.name for view in found]
    tasks = {name for name in given if not name.startswith("view-")}
    if found and len(names) == 1 and (not tasks or len(set(given)) == 1):  # Several paths of the one view.
        found = [found[0]._replace(paths=[path for view in found for path in view.paths])]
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


def by_subject(views: Sequence[ScanFiles]) -> dict[str, list[list[Path]]]:
    """Group each view's files by subject: by the ``sub-`` part of their paths, or else by their names."""
    grouped: dict[str, list[list[Path]]] = defaultdict(lambda: [[] for _ in views])
    if len(views) > 1 and all(len(view.paths) == 1 for view in views):
        named = {match[0].casefold() for view in views if (match := _SUBJECT.search(view.paths[0].name))}
        if len(named) < 2:
            return {_names(views[0])[0]: [view.paths for view in views]}
    for at, view in enumerate(views):
        for name, path in zip(_names(view), view.paths, strict=True):
            grouped[name][at].append(path)
    return dict(sorted(grouped.items()))


def _names(view: ScanFiles) -> list[str]:
    """Name the files as briefly as keeps them apart: a subject with several scans gets a score for each."""
    paths = [path.relative_to(view.folder) if path.is_relative_to(view.folder) else path for path in view.paths]
    whole = [TASK.sub("", path.with_suffix("").as_posix()) for path in paths]
    short = [
        match[0] if (match := _SUBJECT.search(path.name) or _SUBJECT.search(name)) else name
        for path, name in zip(paths, whole, strict=True)
    ]
    return short if len(set(short)) == len(short) else whole


def read_subject(
    name: str, files: Sequence[Sequence[Path]], formats: Sequence[ViewFormat], graphs: Graphs
) -> NewSubject | Exclusion:
    """Read one subject, with the checks that training applied."""
    for paths, view_format in zip(files, formats, strict=True):
        if not paths:
            return Exclusion(name, "no scan", f"no file of {view_format.view.name} has this name")
        if len(paths) > 1:
            return Exclusion(name, "several scans", f"{listed(path.name for path in paths)}: give one")
    try:
        scans = [prepare_scan(paths[0], view_format, graphs) for paths, view_format in zip(files, formats, strict=True)]
    except Unusable as problem:
        return Exclusion(name, problem.reason, problem.detail)
    return NewSubject(Subject(id=name, covariates={}, scans=[s.scan for s in scans]), [s.edges for s in scans])
