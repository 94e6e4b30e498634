"""From one run's images to its denoised time series in each atlas."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from brainib_client.cache import Cache
from brainib_client.exclusions import BAD_CONFOUNDS, NO_REPETITION_TIME, POOR_COVERAGE, UNREADABLE, Unusable
from brainib_client.finding.runs import Run
from brainib_client.images import confounds, nifti, sidecars
from brainib_client.images.atlases import Atlas
from brainib_client.images.denoising import denoise
from brainib_client.images.signals import Extraction, needs_normalising, run_signals
from brainib_client.pieces import Piece
from brainib_client.store import Quality
from brainib_core.protocol.denoising import Denoising, Preparation

_THINNEST_VOXEL = 0.4


class Imaging(NamedTuple):
    """The study's recipe and limit on missing regions, and what a site says of its images."""

    recipe: Denoising
    max_missing_regions: float
    raw: bool
    repetition_time: float | None


def read_images(run: Run, atlases: Sequence[Atlas], imaging: Imaging, cache: Cache) -> list[Piece]:
    """Return the run in each atlas, or raise ``Unusable``."""
    recipe, raw, header = imaging.recipe, needs_normalising(run, imaging.raw), nifti.read_header(run.path)
    # Spheres and smoothing kernels grow with the cube of the resolution. A shear can hide a thin voxel from its edges.
    if (thinnest := np.linalg.svdvals(header.grid.affine[:3, :3])[-1]) < _THINNEST_VOXEL:
        raise Unusable(UNREADABLE, f"its header gives voxels of {thinnest:.2g} mm. Correct its units")
    seconds, notes = sidecars.repetition_time(header, sidecars.inherited(run.sidecars), imaging.repetition_time)
    wanted = confounds.wanted_tissues(recipe)
    tissues = bool(wanted) and (raw or not run.confounds)
    signals = run_signals(
        run, header, Extraction(atlases, recipe.smoothing, tissues, raw, seconds if raw else None), cache
    )
    for coverage in signals.coverage:
        if (lacking := int((coverage < recipe.min_coverage).sum())) > imaging.max_missing_regions * len(coverage):
            share = (
                f"{lacking} of {len(coverage)} regions have signal in under {recipe.min_coverage:.0%} of their volume"
            )
            raise Unusable(POOR_COVERAGE, f"{share}; the limit is {imaging.max_missing_regions:.0%} of the regions")
    if seconds is None and (recipe.high_pass or recipe.low_pass):
        found = "; ".join(notes) or "neither a sidecar nor the header has one"
        raise Unusable(NO_REPETITION_TIME, f"{found}. Give it in seconds with --repetition-time")
    known = _confounds(run, signals.motion, len(signals.regions[0]), recipe)
    whole = known.motion is not None or not (recipe.motion or recipe.scrub)
    notes += signals.notes
    if not whole:
        notes.append("no motion file was found, so motion was neither measured nor regressed out")
    notes += ["it was denoised with ICA-AROMA before this recipe"] * ("aroma" in run.stem.casefold())
    pieces = []
    for regions, own, coverage in zip(signals.regions, signals.tissues, signals.coverage, strict=True):
        covered = np.where(coverage < recipe.min_coverage, np.nan, regions)
        clean = denoise(covered, known._replace(tissues=own | known.tissues), seconds, recipe)
        lost = [name for name, signal in own.items() if name in wanted and not np.nanstd(signal)]
        remarks = [f"it has no {name.replace('_', ' ')} signal outside the atlas to regress out" for name in lost]
        quality = Quality(
            repetition_time=seconds,
            scrubbed=clean.scrubbed,
            coverage=float(coverage.mean()),
            registration=signals.registration,
            notes=notes + remarks + clean.notes,
        )
        preparation = Preparation.BY_RECIPE if whole and not lost else Preparation.IN_PART
        pieces.append(Piece(clean.series, None, clean.displacement, quality, preparation))
    return pieces


def _confounds(run: Run, estimated: confounds.Columns | None, volumes: int, recipe: Denoising) -> confounds.Confounds:
    if estimated is not None:
        return confounds.from_motion(estimated)
    if not (path := run.confounds or run.motion):
        return confounds.Confounds()
    found = confounds.read_fmriprep(path, recipe) if run.confounds else confounds.read_motion(path)
    if found.motion is not None and len(found.motion) != volumes:
        raise Unusable(BAD_CONFOUNDS, f"{path.name} has {len(found.motion)} rows, and the image {volumes} volumes")
    return found
