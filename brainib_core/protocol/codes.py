"""The codes by which a site says no. Nothing else about a failure leaves it."""

from enum import IntEnum


class Code(IntEnum):
    """Why a site did not answer. The values stay clear of Flower's own error codes."""

    MALFORMED_REQUEST = 1001
    OTHER_STUDY = 1002
    NOT_IN_STUDY = 1003
    GROUP_TOO_SMALL = 1004
    NOT_FINITE = 1005
    SITE_FAILURE = 1006
    STOPPED = 1007


ADVICE = {
    Code.MALFORMED_REQUEST: "it could not read the request. Install the same version everywhere.",
    Code.OTHER_STUDY: "it holds a different study. Give every site the same one.",
    Code.NOT_IN_STUDY: "the study does not allow that request.",
    Code.GROUP_TOO_SMALL: "the reply would describe fewer than min_group subjects.",
    Code.NOT_FINITE: "training diverged. Lower training.learning_rate or training.server_learning_rate.",
    Code.SITE_FAILURE: "it failed. The details are in errors.log, in that site's folder.",
    Code.STOPPED: "it was stopped in mid-round. Run the same command to resume.",
}


class Refusal(Exception):
    """Raised at a site to answer with a code."""

    def __init__(self, code: Code) -> None:
        super().__init__(code.name)
        self.code = code
