"""A site's own statistics of each edge, frozen for one model. They use no label, and never leave the site.

Erasing a subject reads these files, so nothing here may load PyTorch.
"""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from brainib_client.covariates import Coding
from brainib_client.folder import SiteFolder
from brainib_core.connectome.connectivity import Scaling
from brainib_core.explain.plan import COVARIATES
from brainib_core.files import is_present
from brainib_core.protocol.study import Study
from brainib_core.tensor_files import read_arrays, write_arrays

MIN_REFERENCE_SCANS = 20


class _Header(BaseModel):
    """Version 1 has no adjustment, and its features are Fisher z."""

    version: Literal[1, 2] = 2
    subjects: int
    pseudonyms: set[str]
    coding: Coding | None = None


class Adjustment(NamedTuple):
    """How the covariates are read, their ``transform`` from ``fit_covariates``, and each view's slopes on them."""

    coding: Coding
    transform: NDArray[np.float64]
    slopes: list[NDArray[np.float64]]

    @property
    def regressed(self) -> list[str]:
        """The covariates that vary enough in the reference to have slopes."""
        return [name for name, scale in zip(COVARIATES, self.transform[-1], strict=True) if np.isfinite(scale)]


class Reference(NamedTuple):
    """Each view's statistics, from ``subjects`` people, who have these ``pseudonyms``.

    ``scalings`` are of the features that the model reads. A subgraph is weighed by those of ``fisher_z``.
    """

    scalings: list[Scaling]
    fisher_z: list[Scaling]
    subjects: int
    pseudonyms: set[str]
    adjustment: Adjustment | None = None


def freeze(folder: SiteFolder, study: Study, reference: Reference) -> None:
    """Keep the statistics for every later use of this study's models."""
    arrays = {
        f"{view}/{kind}{name}": array
        for kind, scalings in (("", reference.scalings), ("z_", reference.fisher_z))
        for view, scaling in enumerate(scalings)
        for name, array in scaling._asdict().items()
    }
    header = _Header(subjects=reference.subjects, pseudonyms=reference.pseudonyms)
    if adjustment := reference.adjustment:
        header.coding = adjustment.coding
        arrays |= {"transform": adjustment.transform} | {
            f"{at}/slopes": own for at, own in enumerate(adjustment.slopes)
        }
    write_arrays(folder.references / study.digest(), header, arrays)


def frozen(folder: SiteFolder, digest: str) -> Reference | None:
    """Return the statistics that were frozen for the study with this digest."""
    if not is_present(path := folder.references / digest):
        return None
    problem = f"{path} is damaged, or a newer version wrote it. Restore it, or delete it."
    header, arrays = read_arrays(_Header, path, problem)
    views = range(sum(name.endswith("/mean") for name in arrays))
    scalings, fisher_z = (
        [Scaling(*(arrays[f"{view}/{kind}{name}"] for name in Scaling._fields)) for view in views]
        for kind in ("", "z_" if header.version > 1 else "")
    )
    adjustment = header.coding and Adjustment(
        header.coding, arrays["transform"], [arrays[f"{view}/slopes"] for view in views]
    )
    return Reference(scalings, fisher_z, header.subjects, header.pseudonyms, adjustment)


def references_with(folder: SiteFolder, tokens: set[str]) -> list[Path]:
    """Return the files of the statistics that include one of these subjects or scans."""
    paths = list(folder.references.iterdir()) if is_present(folder.references) else []
    # Half of a file, left by a kill, may include anyone.
    return [
        path
        for path in paths
        if path.name.startswith(".") or ((held := frozen(folder, path.name)) and held.pseudonyms & tokens)
    ]
