"""Reading one subject's scans in every view, from images or from ready time series and matrices."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from brainib_client.cache import Cache, Entry
from brainib_client.exclusions import BAD_CONFOUNDS, Unusable
from brainib_client.finding.runs import Run, Runs
from brainib_client.layout import ViewFormat, select_columns
from brainib_client.matrices import is_matrix, refuse_damaged_matrix
from brainib_client.pieces import Array, Piece, Prepared, joined
from brainib_client.store import Quality, Scan
from brainib_client.timeseries import check_tsv, read_series
from brainib_core.protocol.denoising import Denoising
from brainib_core.protocol.study import Graphs


@dataclasses.dataclass(frozen=True)
class Reader:
    """All that decides what a site's files become."""

    formats: Sequence[ViewFormat]
    graphs: Graphs
    denoising: Denoising = dataclasses.field(default_factory=Denoising)
    raw: bool = False
    repetition_time: float | None = None

    def read(self, scans: Sequence[Runs], cache: Cache) -> list[Prepared]:
        """Return each view's scan, or raise ``Unusable``. Views of the same runs share one read of them."""
        sharing, prepared = defaultdict(list), dict[int, Prepared]()
        for view, runs in enumerate(scans):
            sharing[runs].append(view)
        for runs, views in sharing.items():
            own = dataclasses.replace(self, formats=[self.formats[view] for view in views])
            prepared |= zip(views, own._remembered(f"views {views}", runs, cache), strict=True)
        return [prepared[view] for view in range(len(scans))]

    def _remembered(self, name: str, runs: Runs, cache: Cache) -> list[Prepared]:
        def compute() -> Entry:
            scans, series, edges = zip(*self._scan(runs, cache), strict=True)
            arrays = {
                f"{kind}{at}": array
                for kind, own in (("series", series), ("edges", edges))
                for at, array in enumerate(own)
            }
            return [scan.model_dump() for scan in scans], arrays

        files = [path for run in runs for path in run.files]
        scans, arrays = cache.remembered(name, files, (self, [run.space for run in runs]), compute)
        return [Prepared(Scan(**scan), arrays[f"series{at}"], arrays[f"edges{at}"]) for at, scan in enumerate(scans)]

    def _scan(self, runs: Runs, cache: Cache) -> list[Prepared]:
        """A run that cannot be used is left out, and excludes the subject only if it leaves none."""
        usable, problems = dict[Path, list[Piece]](), []
        for run in runs:
            try:
                usable[run.path] = self._images(run, cache) if run.is_image else self._ready(run)
            except Unusable as problem:
                problems.append(_about(run.path, problem))
        if not usable:
            others = f". Its other {len(problems) - 1} runs cannot be used either" if len(problems) > 1 else ""
            raise Unusable(problems[0].reason, problems[0].detail + others)
        notes, first = [f"a run was left out, {problem}" for problem in problems], next(iter(usable))
        try:
            return [joined(first.name, pieces, self.graphs, notes) for pieces in zip(*usable.values(), strict=True)]
        except Unusable as problem:
            raise _about(first, problem) from None

    def _images(self, run: Run, cache: Cache) -> list[Piece]:
        from brainib_client.images.reading import Imaging, read_images  # It loads scipy.

        atlases = [view.parcels for view in self.formats if view.parcels]
        if len(atlases) < len(self.formats):
            raise Unusable("no scan", "it is an image, and no atlas was given to find regions in it")
        imaging = Imaging(self.denoising, self.graphs.max_missing_regions, self.raw, self.repetition_time)
        return read_images(run, atlases, imaging, cache)

    def _ready(self, run: Run) -> list[Piece]:
        whole, displacement = read_series(run.path), _displacement_column(run.motion)
        outliers, pieces = _displacement_column(run.outliers), []
        for view in self.formats:
            if is_matrix(table := select_columns(whole, view.columns)):
                pieces.append(Piece(np.empty((0, 0)), view.connectivity(table), displacement))
                continue
            refuse_damaged_matrix(table)
            series = view.arrange(table)
            kept = ~np.isnan(series).all(axis=1)  # A row of NaN is a scrubbed volume.
            if outliers is not None and len(outliers) == len(kept):
                kept &= outliers == 0  # Some of XCP-D's modes keep the volumes that it interpolated.
            # One memory order, so that a transposed file gives the same bits.
            pieces.append(
                Piece(np.ascontiguousarray(series[kept]), None, displacement, Quality(scrubbed=int((~kept).sum())))
            )
        return pieces


def _about(path: Path, problem: Unusable) -> Unusable:
    return (
        problem if problem.detail.startswith(path.name) else Unusable(problem.reason, f"{path.name}: {problem.detail}")
    )


def _displacement_column(path: Path | None) -> Array | None:
    """Read XCP-D's table of motion, or that of outliers, which flags volumes under the same name."""
    if path is None:
        return None
    try:
        check_tsv(path)
        return pd.read_csv(path, sep="\t", usecols=["framewise_displacement"], dtype=float).to_numpy().ravel()
    except (OSError, ValueError) as error:
        raise Unusable(BAD_CONFOUNDS, f"{path.name}: {error}") from error
