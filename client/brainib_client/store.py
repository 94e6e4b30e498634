"""A site's store: its subjects' time series, connectivity and covariates. It never leaves the site.

The store knows no label, so one store serves any study of the same views. Its arrays are memory-mapped.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError, model_validator

from brainib_client.exclusions import Exclusion
from brainib_client.npy import map_array
from brainib_core.connectome.connectivity import edge_count
from brainib_core.errors import BrainibError
from brainib_core.files import replacing, write_atomically
from brainib_core.protocol.denoising import Denoising, Preparation
from brainib_core.protocol.study import Graphs, View

if TYPE_CHECKING:
    from torch_geometric.data import Data

MANIFEST = "store.json"
_DTYPE = "<f4"

Rows = NDArray[np.float32]


class Quality(BaseModel):
    """What was measured on the way from images to a time series, in millimetres and seconds.

    ``coverage`` is the share of the atlas that has signal. ``motion`` is the framewise displacement's course, as the
    largest in each of at most 60 stretches. ``registration`` is the raw route's fit to the template, up to 1.
    """

    repetition_time: float | None = None
    scrubbed: int = 0
    coverage: float | None = None
    mean_fd: float | None = None
    max_fd: float | None = None
    motion: list[float] = []
    registration: float | None = None
    notes: list[str] = []


class Scan(BaseModel):
    """One subject's scan in one view. ``missing_regions`` count from 1; ``digest`` finds copies.

    ``file`` is the first of its ``runs``.
    """

    file: str
    volumes: int = Field(ge=0)
    missing_regions: list[int]
    digest: str
    runs: int = 1
    preparation: Preparation = Preparation.ELSEWHERE
    quality: Quality = Quality()


class Subject(BaseModel):
    """A stored subject. A covariate on which the table's rows disagreed is None."""

    id: str
    covariates: dict[str, str | None]
    scans: list[Scan]


class Manifest(BaseModel):
    """``store.json``. The subjects stand in the order of the arrays' rows.

    ``region_names`` has, for each view, the order in which the files named the regions, if it is not the atlas's.
    ``denoising`` is the recipe of the scans that came as images, if any did.
    """

    version: Literal[1] = 1
    site: str
    views: list[View]
    graphs: Graphs
    subjects: list[Subject]
    exclusions: list[Exclusion]
    region_names: list[tuple[str, ...] | None] = []
    denoising: Denoising | None = None

    @model_validator(mode="after")
    def _has_every_view(self) -> Self:
        if not self.views or any(len(subject.scans) != len(self.views) for subject in self.subjects):
            raise ValueError("each subject has one scan in each view")
        return self

    def region_digest(self) -> tuple[int, int]:
        """Return the two words by which the coordinator finds sites whose regions disagree."""
        return region_digest(self.region_names)


def region_digest(names: Sequence[tuple[str, ...] | None]) -> tuple[int, int]:
    """Hash each view's order of regions into two words, which are 0 if no view has an order of its own."""
    if not any(names):
        return 0, 0
    digest = hashlib.sha256(json.dumps(names).encode()).digest()
    return int.from_bytes(digest[:2]) | 1, int.from_bytes(digest[2:4])


class Store:
    """A store, opened for reading.

    Parameters
    ----------
    path
        The store's folder, such as ``run/sites/NYU``.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        try:
            self.manifest = Manifest.model_validate_json((self.path / MANIFEST).read_bytes())
        except (OSError, ValidationError) as error:
            raise BrainibError(
                f"{path} is not a site store that this version can read. Give a folder under a run's sites/, "
                "and upgrade brainib-fed if a newer version wrote it."
            ) from error

    @staticmethod
    @contextmanager
    def writing(path: Path, manifest: Manifest) -> Iterator[Callable[[Sequence[Rows], Sequence[Rows]], None]]:
        """Yield the function that appends a subject's series and edges in each view.

        The manifest is written last, as it then stands, and completes the store.
        """
        path.mkdir(mode=0o700, exist_ok=True)
        widths = {f"timeseries-{at}.npy": view.regions for at, view in enumerate(manifest.views)}
        widths |= {f"connectivity-{at}.npy": edge_count(view.regions) for at, view in enumerate(manifest.views)}
        with ExitStack() as stack:
            files = [stack.enter_context(_growing(path / name, width)) for name, width in widths.items()]

            def append(series: Sequence[Rows], edges: Sequence[Rows]) -> None:
                for file, rows in zip(files, (*series, *edges), strict=True):
                    file.write(np.ascontiguousarray(rows, _DTYPE))

            yield append
        write_atomically(path / MANIFEST, manifest.model_dump_json())

    def connectivity(self, view: int = 0) -> NDArray[np.float32]:
        """Return Fisher z as [subjects, edges]: the upper triangle row by row, NaN where missing."""
        shape = len(self.manifest.subjects), edge_count(self.manifest.views[view].regions)
        return self._array(f"connectivity-{view}.npy", shape)

    def timeseries(self, view: int = 0) -> list[NDArray[np.float32]]:
        """Return each subject's time x regions series."""
        ends = [0, *itertools.accumulate(subject.scans[view].volumes for subject in self.manifest.subjects)]
        volumes = self._array(f"timeseries-{view}.npy", (ends[-1], self.manifest.views[view].regions))
        return [volumes[start:stop] for start, stop in itertools.pairwise(ends)]

    def graphs(self, view: int = 0) -> list[Data]:
        """Return the paper's graph of each subject as PyTorch Geometric ``Data``.

        ``x`` is the Fisher-z matrix with 0 where missing, ``edge_index`` the strongest edges in both
        directions, ``edge_attr`` their z, and ``subject`` the ID.
        """
        # Imported here because PyTorch Geometric takes seconds to load and nothing else needs it.
        import torch

        try:
            from torch_geometric.data import Data
        except AttributeError as error:  # PyTorch Geometric 2.8 calls torch.jit.script, which PyTorch 2.16 removed.
            raise BrainibError(
                f"PyTorch Geometric does not load with PyTorch {torch.__version__}. Upgrade torch-geometric, or "
                "install 'torch<2.16'."
            ) from error

        from brainib_core.connectome.graphs import strongest_edges, to_square

        regions, graphs = self.manifest.views[view].regions, []
        for subject, edges in zip(self.manifest.subjects, self.connectivity(view), strict=True):
            x = to_square(torch.from_numpy(np.nan_to_num(edges)), regions)
            kept = to_square(torch.from_numpy(strongest_edges(edges, self.manifest.graphs.density)), regions)
            graphs.append(Data(x=x, edge_index=kept.nonzero().T, edge_attr=x[kept][:, None], subject=subject.id))
        return graphs

    def _array(self, name: str, shape: tuple[int, int]) -> NDArray[np.float32]:
        with suppress(OSError, ValueError):
            if (array := map_array(self.path / name)).shape == shape and array.dtype == _DTYPE:
                return array
        raise BrainibError(f"{self.path / name} is damaged. Delete its folder and run again.")


@contextmanager
def _growing(path: Path, width: int) -> Iterator[BinaryIO]:
    """Yield an npy file to append rows to. Its header has room for any number of them."""

    def write_header(file: BinaryIO, rows: int) -> None:
        np.lib.format.write_array_header_1_0(file, {"descr": _DTYPE, "fortran_order": False, "shape": (rows, width)})

    with replacing(path) as partial, partial.open("wb") as file:
        write_header(file, 0)
        start = file.tell()
        yield file
        rows = (file.tell() - start) // (width * np.dtype(_DTYPE).itemsize)
        file.seek(0)
        write_header(file, rows)
