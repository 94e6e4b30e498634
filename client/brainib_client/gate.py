"""The release gate: the only way by which a value leaves a site."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import ValidationError

from brainib_core.protocol import fixed_point
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.requests import (
    REPLY_DTYPE,
    REQUEST,
    WEIGHTS_DTYPE,
    Classes,
    Describe,
    Description,
    Measure,
    Request,
    Train,
    reply_length,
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
        self._state_size = state_size
        self.description = describe_cohort(labels, study.min_group)

    def admit(self, text: object, payload: object) -> tuple[Request, NDArray[np.float32]]:
        """Parse a request and its jobs' weights [jobs, state], or refuse it."""
        if not (isinstance(text, str) and isinstance(payload, bytes)) or len(text) > _MAX_REQUEST_CHARACTERS:
            raise Refusal(Code.MALFORMED_REQUEST)
        try:
            request = REQUEST.validate_json(text)
        except ValidationError:
            raise Refusal(Code.MALFORMED_REQUEST) from None
        if len(payload) != 4 * self._state_size * len(request.jobs):
            raise Refusal(Code.MALFORMED_REQUEST)
        self._check(request)
        return request, np.frombuffer(payload, WEIGHTS_DTYPE).reshape(-1, self._state_size)

    def release(self, request: Request, values: ArrayLike) -> bytes:
        """Return the bytes that answer ``request``."""
        self._check(request)
        vector = np.asarray(values, dtype=np.float64).ravel()
        if len(vector) != reply_length(request, self._state_size):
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
        held_out = [job.held_out for job in request.jobs]
        if isinstance(request, Train):
            allowed = request.round <= self._study.training.rounds and 0 < len(held_out) == len(set(held_out))
        else:  # A site is scored only by the fold that holds it out.
            allowed = held_out == [self._site] and not isinstance(request, Describe)
        if not allowed or (self._study.evaluate == "none" and held_out != [None]):
            raise Refusal(Code.NOT_IN_STUDY)
        size, classes = self.description
        if not size or (isinstance(request, Measure) and classes == Classes.SMALL):
            raise Refusal(Code.GROUP_TOO_SMALL)
