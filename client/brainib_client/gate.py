"""The release gate: the only way by which a value leaves a site."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import ValidationError

from brainib_core.protocol import fixed_point
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.layouts import Layouts
from brainib_core.protocol.requests import (
    REPLY_DTYPE,
    REQUEST,
    WEIGHTS_DTYPE,
    ByClass,
    Classes,
    Describe,
    Description,
    Evaluate,
    Measure,
    Probe,
    Rank,
    Request,
    Train,
    stage_of,
)
from brainib_core.protocol.study import Study

_MAX_REQUEST_CHARACTERS = 1_000_000


def describe_cohort(labels: NDArray[np.bool_], min_group: int) -> Description:
    """Return all that a site says about its cohort."""
    smaller_class = min(int(labels.sum()), int((~labels).sum()))
    if len(labels) < min_group:
        return Description(0, Classes.SMALL)
    if smaller_class >= min_group:
        return Description(len(labels), Classes.BOTH)
    return Description(len(labels), Classes.SMALL if smaller_class else Classes.ONE)


class ReleaseGate:
    """Admits the requests that the study allows, and releases replies of the declared shape only."""

    def __init__(self, site: str, study: Study, labels: NDArray[np.bool_], state_size: int) -> None:
        self._site = site
        self._study = study
        self._digest = study.digest()
        self.layouts = Layouts(study, state_size)
        self.description = describe_cohort(labels, study.min_group)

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
        return request, np.frombuffer(payload, WEIGHTS_DTYPE).reshape(-1, width)

    def release(self, request: Request, values: ArrayLike) -> bytes:
        """Return the bytes that answer ``request``."""
        self._check(request)
        vector = np.asarray(values, dtype=np.float64).ravel()
        if len(vector) != self.layouts.reply_length(request):
            raise Refusal(Code.NOT_IN_STUDY)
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
        if not self._allows(request):
            raise Refusal(Code.NOT_IN_STUDY)
        size, classes = self.description
        by_class = isinstance(request, ByClass) and request.counted and classes != Classes.BOTH
        if not size or by_class or (isinstance(request, Measure) and classes == Classes.SMALL):
            raise Refusal(Code.GROUP_TOO_SMALL)

    def _allows(self, request: Request) -> bool:
        jobs, stage, folds = request.jobs, stage_of(request), self._study.evaluate == "loso"
        if not (jobs and stage in self.layouts.stages and len({job.name for job in jobs}) == len(jobs)):
            return False
        if any(bool(job.half) != (stage == "halves") or (job.shuffled and not job.half) for job in jobs):
            return False
        if not (folds or all(job.held_out is None for job in jobs)) or isinstance(request, Describe):
            return False
        if isinstance(request, Train):
            return request.round <= self.layouts.stages[stage].training.rounds
        if not (isinstance(request, Evaluate | Measure) or self._study.explain.enabled):
            return False
        if isinstance(request, Rank):
            return stage != "baseline"
        # A site is scored only by the fold that holds it out. Without folds, the final model explains it.
        own = self._site if folds or isinstance(request, Evaluate | Measure | Probe) else None
        return [job.held_out for job in jobs] == [own]
