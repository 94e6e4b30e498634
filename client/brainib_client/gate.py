"""The release gate: the only way by which a value leaves a site."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import ValidationError

from brainib_client.cohort import Cohort
from brainib_core.protocol import fixed_point
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.inner_folds import checked_rounds, validated_together
from brainib_core.protocol.jobs import explaining, in_chunks, planned_jobs, ranked, recalling, scoring
from brainib_core.protocol.layouts import Layouts
from brainib_core.protocol.requests import (
    REPLY_DTYPE,
    REQUEST,
    WEIGHTS_DTYPE,
    Account,
    ByClass,
    Classes,
    Compare,
    Describe,
    Description,
    Evaluate,
    Fit,
    Job,
    Level,
    Mask,
    Measure,
    Pool,
    Probe,
    Rank,
    Recall,
    Request,
    Stratify,
    Survey,
    Tabulate,
    Train,
    Validate,
    stage_of,
)
from brainib_core.protocol.study import Study

_MAX_REQUEST_CHARACTERS = 1_000_000
_COUNTS = ("excluded", "subjects", "sexes")


class Roll(NamedTuple):
    """The sites that take part, and the least number of them in an explanation's sum. The jobs follow from it."""

    sites: Sequence[str]
    min_sites: int = 1


def describe_cohort(cohort: Cohort, min_group: int) -> Description:
    """Return all that a site says about its cohort."""
    labels = cohort.labels
    smaller_class = min(cohort.people(labels), cohort.people(~labels))
    if cohort.people() < min_group:
        return Description(0, Classes.SMALL)
    if smaller_class >= min_group:
        return Description(len(labels), Classes.BOTH)
    return Description(len(labels), Classes.SMALL if smaller_class else Classes.ONE)


class ReleaseGate:
    """Admits the requests that the study allows, and releases replies of the declared shape only."""

    def __init__(self, site: str, study: Study, description: Description, state_size: int, roster: Roll) -> None:
        self._site = site
        self._study = study
        self._roster = roster
        self._digest = study.digest()
        self.layouts = Layouts(study, state_size)
        self.description = description
        self._jobs = {stage: planned_jobs(study, stage, *roster) for stage in self.layouts.stages}

    def admit(self, text: object, payload: object) -> tuple[Request, NDArray[np.float32]]:
        """Parse a request and its jobs' weights [jobs, state], or refuse it."""
        if not (isinstance(text, str) and isinstance(payload, bytes)) or len(text) > _MAX_REQUEST_CHARACTERS:
            raise Refusal(Code.MALFORMED_REQUEST)
        try:
            request = REQUEST.validate_json(text)
        except ValidationError:
            raise Refusal(Code.MALFORMED_REQUEST) from None
        width = self.layouts.job_width(request)
        if len(payload) != 4 * width * len(request.jobs):
            raise Refusal(Code.MALFORMED_REQUEST)
        self._check(request)
        return request, np.frombuffer(payload, WEIGHTS_DTYPE).reshape(len(request.jobs), width)

    def release(self, request: Request, values: ArrayLike) -> bytes:
        """Return the bytes that answer ``request``."""
        self._check(request)
        vector = np.asarray(values, dtype=np.float64).ravel()
        if len(vector) != self.layouts.reply_length(request):
            raise Refusal(Code.NOT_IN_STUDY)
        if isinstance(request, Account | Tabulate):
            parts = self.layouts.unpack(request, vector)
            counts = (count for name in _COUNTS if name in parts for count in parts[name].flat)
            if any(0 < count < self._study.min_group for count in counts):
                raise Refusal(Code.GROUP_TOO_SMALL)
        try:
            encoded = fixed_point.encode(vector, self._study.protocol.fraction_bits)
        except OverflowError:
            raise Refusal(Code.NOT_FINITE) from None
        return encoded.astype(REPLY_DTYPE, copy=False).tobytes()

    def _check(self, request: Request) -> None:
        if request.study != self._digest:
            raise Refusal(Code.OTHER_STUDY)
        if isinstance(request, Describe) and not request.jobs:
            return
        self.chunk(request)
        if self._study.privacy:  # Its noise protects a group of any size, and a refusal would have none.
            return
        size, classes = self.description
        needed = Classes.ONE if isinstance(request, Recall) else Classes.BOTH
        by_class = isinstance(request, ByClass) and request.counted and classes < needed
        if not size or by_class or (isinstance(request, Measure | Tabulate) and classes == Classes.SMALL):
            raise Refusal(Code.GROUP_TOO_SMALL)

    def chunks(self, request: Request) -> list[Sequence[Job]]:
        """Return the lists of jobs, without their sizes, that the study allows in this kind of request."""
        study, stage = self._study, stage_of(request)
        if stage not in self._jobs:
            return []
        jobs, size = self._jobs[stage], self.layouts.room(request)
        match request:
            case Fit() | Level() if study.privacy:
                return in_chunks(jobs, study, size)
            case Evaluate() if study.privacy:
                return in_chunks(ranked(jobs), study, size)
            case _ if study.privacy and not isinstance(request, Train):
                return []
            case Recall():
                return in_chunks(recalling(jobs, self._site), study, size)
            case Account() | Tabulate():
                return [[]]
            case Pool(sites=sites) if sites == tuple(sorted(set(sites) & set(self._roster.sites))):
                return [[]] if len(sites) >= max(study.min_group, self._roster.min_sites) else []
            case Fit() if stage != "baseline" and study.fits_transforms:
                return in_chunks(jobs, study, size)
            case Train() if request.round <= self.layouts.stages[stage].training.rounds:
                return in_chunks(jobs, study, size)
            case Level() if study.selection.enabled:
                return in_chunks(jobs, study, size)
            case Validate() if request.round in checked_rounds(study):
                return validated_together(jobs)
            case Evaluate() | Measure() | Stratify() if study.subgroups or not isinstance(request, Stratify):
                return in_chunks(scoring(jobs, self._site), study, size)
            case Rank() if study.explain.enabled and (
                stage == "halves" or (stage == "model" and study.cross_validated)
            ):
                return in_chunks(ranked(jobs), study, size)
            case Survey() | Compare() if study.explain.enabled:
                return [explaining(study, jobs, self._site)]
            case Mask() if study.uses_gnnexplainer:
                return [explaining(study, jobs, self._site)]
            case Probe() if study.explain.enabled and study.cross_validated:
                return [explaining(study, jobs, self._site)]
        return []

    def chunk(self, request: Request) -> int:
        """Return which of those a request carries, or refuse it."""
        jobs, chunks = list(map(self._as_planned, request.jobs)), self.chunks(request)
        if jobs not in chunks:
            raise Refusal(Code.NOT_IN_STUDY)
        return chunks.index(jobs)

    def _as_planned(self, job: Job) -> Job:
        """Drop what only the coordinator knows: a job's size, and which of the study's strengths it chose."""
        selection = self._study.selection
        chosen = selection.enabled and not job.inner and job.strength in selection.strengths
        return job.model_copy(update={"subjects": 1, "strength": 1.0 if chosen else job.strength})
