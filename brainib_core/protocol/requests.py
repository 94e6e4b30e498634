"""What the coordinator may ask, and the layout of the flat vector that answers each request.

A request is data: JSON that is validated against these types, and its jobs' weights as float32 bytes.
"""

from enum import IntEnum
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from brainib_core.evaluation.counts import BINS, Tally
from brainib_core.protocol.study import Strict


class Job(Strict):
    """One model under training. It uses every subject of every site but ``held_out``."""

    held_out: str | None
    subjects: int = Field(ge=1)

    @property
    def name(self) -> str:
        """The name that seeds the job's random streams and keys its checkpoint."""
        return "all" if self.held_out is None else f"without {self.held_out}"


class _Request(Strict):
    study: str
    jobs: tuple[Job, ...] = ()


class Describe(_Request):
    """Ask for the site's ``Description``, then the digest of its regions' names. Declared per-site."""

    kind: Literal["describe"] = "describe"


class Train(_Request):
    """Ask for each job's ``Losses``, direction and buffers, times the number of subjects. Summed."""

    kind: Literal["train"] = "train"
    round: int = Field(ge=1)


class Evaluate(_Request):
    """Ask for each class's histogram of scores under the job that holds the site out. Summed."""

    kind: Literal["evaluate"] = "evaluate"


class Measure(_Request):
    """Ask for the site's ``Tally`` under the job that holds it out. Declared per-site."""

    kind: Literal["measure"] = "measure"


Request = Describe | Train | Evaluate | Measure
REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="kind")])


class Classes(IntEnum):
    """What a site says about its classes, in place of their sizes."""

    SMALL = 0  # A class has some subjects, but fewer than min_group.
    ONE = 1
    BOTH = 2


class Description(NamedTuple):
    """A site's cohort. ``subjects`` is 0 if there are fewer than ``min_group``."""

    subjects: int
    classes: Classes


class Losses(NamedTuple):
    """The head of each job's part of a training reply."""

    cross_entropy: float
    information: float
    penalty: float


LOSSES = len(Losses._fields)
REGION_WORDS = 2
"""The digest of a site's region names is two 16-bit words, both 0 if its files leave the order unsaid."""

# Where a request and a reply lie in a Flower message: one record, because each costs HTTP requests.
MESSAGE_TYPE, RECORD = "query", "brainib"
WEIGHTS_DTYPE, REPLY_DTYPE = "<f4", "<i8"
MAX_MESSAGE_BYTES = 256_000_000


def reply_length(request: Request, state_size: int) -> int:
    """Return the one length that a reply to this request may have."""
    match request:
        case Describe():
            return len(Description._fields) + REGION_WORDS
        case Train():
            return len(request.jobs) * (LOSSES + state_size)
        case Evaluate():
            return 2 * BINS
        case Measure():
            return len(Tally._fields)
