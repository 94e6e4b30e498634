"""Building a site's store from its own participants' files."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from pathlib import Path

from brainib_client.cache import Cache
from brainib_client.exclusions import WRONG_REGIONS, Exclusion, Unusable, storable
from brainib_client.participants import Participant
from brainib_client.pieces import Prepared
from brainib_client.reader import Reader
from brainib_client.store import Manifest, Store, Subject
from brainib_core.cores import core_count
from brainib_core.errors import BrainibError
from brainib_core.protocol.denoising import Preparation

MEASURED_MOTION = "measured_mean_fd"
"""The column that the scans' own motion estimates add to the table."""
_READ_AHEAD = 8  # Subjects a core. No more than these wait in memory for a slow one.


def prepare_store(
    path: Path,
    participants: Sequence[Participant],
    reader: Reader,
    cache_of: Callable[[str], Cache],
    pool: Executor,
    on_subject: Callable[[], None],
    left_out: Sequence[Exclusion] = (),
    is_barred: Callable[[Subject], bool] = lambda subject: False,
) -> Store:
    """Read one site's participants in parallel. A scan that cannot be used excludes its subject only.

    ``left_out`` are earlier exclusions for the store to keep. Of a subject who ``is_barred`` nothing is kept.
    """

    def prepare(person: Participant) -> tuple[Subject, list[Prepared]] | Exclusion | None:
        try:
            views = reader.read(person.scans, cache_of(person.id))
        except Unusable as problem:
            return Exclusion(person.id, problem.reason, problem.detail)
        subject = Subject(id=person.id, covariates=person.covariates, scans=[view.scan for view in views])
        if is_barred(subject):
            cache_of(person.id).erase()
            return None
        return subject, views

    manifest = Manifest(
        site=participants[0].site,
        views=[view_format.view for view_format in reader.formats],
        graphs=reader.graphs,
        subjects=[],
        exclusions=[*left_out],
        region_names=[view_format.own_order for view_format in reader.formats],
    )
    with Store.writing(path, manifest) as append:
        for outcome in pool.map(prepare, participants, buffersize=_READ_AHEAD * core_count()):
            if isinstance(outcome, Exclusion):
                manifest.exclusions.append(outcome)
            elif outcome:
                manifest.subjects.append(outcome[0])
                append([view.series for view in outcome[1]], [view.edges for view in outcome[1]])
            on_subject()
        _complete(manifest, reader, len(participants))
    return Store(path)


def _complete(manifest: Manifest, reader: Reader, participants: int) -> None:
    manifest.exclusions = [case._replace(detail=storable(case.detail)) for case in manifest.exclusions]
    wrong = [exclusion for exclusion in manifest.exclusions if exclusion.reason == WRONG_REGIONS]
    if len(wrong) > max(1, len(manifest.subjects)):
        raise BrainibError(
            f"Site {manifest.site} does not use the study's regions in {len(wrong)} of {participants} subjects. "
            f"{wrong[0].detail}. Extract every site's time series with the same version of the same atlas."
        )
    if any(scan.preparation != Preparation.ELSEWHERE for subject in manifest.subjects for scan in subject.scans):
        manifest.denoising = reader.denoising
    add_measured_motion(manifest.subjects)


def add_measured_motion(subjects: Sequence[Subject]) -> None:
    measured = [[s.quality.mean_fd for s in one.scans if s.quality.mean_fd is not None] for one in subjects]
    for subject, own in zip(subjects, measured, strict=True) if any(measured) else ():
        subject.covariates[MEASURED_MOTION] = f"{sum(own) / len(own):.4f}" if own else ""
