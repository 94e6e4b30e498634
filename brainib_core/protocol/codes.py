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
    NOT_APPROVED = 1008
    WITHDRAWN = 1009
    ALTERED_STUDY = 1010
    SWAPPED_KEY = 1011
    BAD_SIGNATURE = 1012
    CHANGED_REQUEST = 1013
    ROUND_OVER = 1014
    OTHER_VERSION = 1015
    OTHER_VIEWS = 1016
    COHORT_CHANGED = 1017
    AGAINST_POLICY = 1018
    TOO_LARGE = 1019
    DISK_FULL = 1030
    NOT_PUBLIC = 1031
    OUT_OF_MEMORY = 1040


_NEW_RUN = "Start a new run in another --out folder."

ADVICE = {
    Code.MALFORMED_REQUEST: "it could not read the request. Install the same version everywhere.",
    Code.OTHER_STUDY: "it holds a different study. Give every site the same one.",
    Code.NOT_IN_STUDY: "the study does not allow that request.",
    Code.GROUP_TOO_SMALL: "the reply would describe fewer than min_group subjects.",
    Code.NOT_FINITE: "training diverged. Lower training.learning_rate or training.server_learning_rate.",
    Code.SITE_FAILURE: "it failed. The details are in errors.log, in that site's folder.",
    Code.STOPPED: "it was stopped in mid-round. Run the same command to resume.",
    Code.NOT_APPROVED: "it has not approved this study. Its data manager runs `brainib site approve`.",
    Code.WITHDRAWN: "it has withdrawn its approval. It can approve again, or the study can go on without it.",
    Code.DISK_FULL: "its disk is full. The study goes on by itself once its data manager has made room.",
    Code.ALTERED_STUDY: f"the study is not the one that it approved for this run. {_NEW_RUN}",
    Code.SWAPPED_KEY: f"a key in the roster is not the one that it knows. Check the enrolled cards. {_NEW_RUN}",
    Code.BAD_SIGNATURE: "the request is not signed by the coordinator in its kit. Send it a new kit.",
    Code.CHANGED_REQUEST: f"it has already answered another request for that round. {_NEW_RUN}",
    Code.ROUND_OVER: f"it has gone past that round, so the checkpoint is older than the run. {_NEW_RUN}",
    Code.OTHER_VERSION: "it runs another version of brainib-fed, or lacks the model. Install the same everywhere.",
    Code.OTHER_VIEWS: "its atlas, views, denoising or limits are not the study's. `brainib site check` says how.",
    Code.COHORT_CHANGED: f"the cohort that it approved can no longer be used. {_NEW_RUN}",
    Code.AGAINST_POLICY: "its policy no longer allows this study. `brainib site check` says why.",
    Code.NOT_PUBLIC: "it is a stock SuperNode, which serves only data declared public. Use `brainib site start`.",
    Code.TOO_LARGE: "the request is larger than a site accepts. Lower protocol.chunk_megabytes.",
    Code.OUT_OF_MEMORY: "its GPU is full. It can free memory there and go on, or use --device cpu in a new run.",
}


class Refusal(Exception):
    """Raised at a site to answer with a code. The ``explanation`` stays there."""

    def __init__(self, code: Code, explanation: str = "") -> None:
        super().__init__(code.name)
        self.code = code
        self.explanation = explanation
