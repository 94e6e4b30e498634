"""A site's own mean and spread of each edge, frozen for one model. They use no label, and never leave the site."""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from brainib_client.folder import SiteFolder
from brainib_client.inputs import Edges, connectivity
from brainib_core.connectome.connectivity import Scaling, fit_scaling, hide_rare_edges
from brainib_core.files import is_present
from brainib_core.protocol.study import Study
from brainib_core.tensor_files import read_arrays, write_arrays

MIN_REFERENCE_SCANS = 20


class _Header(BaseModel):
    version: Literal[1] = 1
    subjects: int
    pseudonyms: set[str]


class Reference(NamedTuple):
    """Each view's statistics, from ``subjects`` people, who have these ``pseudonyms``."""

    scalings: list[Scaling]
    subjects: int
    pseudonyms: set[str]


def fit_reference(views: Edges, pseudonyms: set[str], study: Study) -> Reference:
    """Measure the edges as training does: one that too few subjects have counts as missing."""
    for edges in views:
        hide_rare_edges(edges, study.min_group)
    return Reference([fit_scaling(edges) for edges in connectivity(study, views)], len(views[0]), pseudonyms)


def freeze(folder: SiteFolder, study: Study, reference: Reference) -> None:
    """Keep the statistics for every later use of this study's models."""
    arrays = {
        f"{view}/{name}": array
        for view, scaling in enumerate(reference.scalings)
        for name, array in scaling._asdict().items()
    }
    header = _Header(subjects=reference.subjects, pseudonyms=reference.pseudonyms)
    write_arrays(folder.references / study.digest(), header, arrays)


def frozen(folder: SiteFolder, digest: str) -> Reference | None:
    """Return the statistics that were frozen for the study with this digest."""
    if not is_present(path := folder.references / digest):
        return None
    problem = f"{path} is damaged, or a newer version wrote it. Restore it, or delete it."
    header, arrays = read_arrays(_Header, path, problem)
    views = range(len(arrays) // len(Scaling._fields))
    scalings = [Scaling(*(arrays[f"{view}/{name}"] for name in Scaling._fields)) for view in views]
    return Reference(scalings, header.subjects, header.pseudonyms)


def references_with(folder: SiteFolder, tokens: set[str]) -> list[Path]:
    """Return the files of the statistics that include one of these subjects or scans."""
    paths = list(folder.references.iterdir()) if is_present(folder.references) else []
    # Half of a file, left by a kill, may include anyone.
    return [
        path
        for path in paths
        if path.name.startswith(".") or ((held := frozen(folder, path.name)) and held.pseudonyms & tokens)
    ]
