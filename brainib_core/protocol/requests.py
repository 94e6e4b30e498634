"""What the coordinator may ask. ``layouts`` says what answers each request.

A request is data: JSON that is validated against these types, and its jobs' weights as float32 bytes.
"""

from enum import IntEnum
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from brainib_core.protocol.strict import Strict, unwritten

Stage = Literal["selection", "model", "baseline", "halves"]
"""A study trains its inner folds and its model; then, to explain it, the linear baseline and halves of the sites."""


class Job(Strict):
    """One model under training. It uses every site but ``held_out``, or else those in ``half``.

    With a ``fold``, each site holds that part of its own subjects out. ``subjects`` counts whole sites all the same.
    An inner fold also leaves out the groups in ``inner``. Its ``subjects`` are all sites', so that its penalty, and
    with it the scale of its scores, is the outer jobs'. ``strength`` multiplies the penalty.
    """

    held_out: str | None
    subjects: int = Field(ge=1)
    half: tuple[str, ...] = ()
    shuffled: bool = False
    fold: int | None = unwritten(None, ge=1)
    repeat: int = unwritten(1, ge=1)
    inner: tuple[int, ...] = unwritten(())
    strength: float = unwritten(1.0, gt=0)

    def uses(self, site: str) -> bool:
        """Say whether the job trains on a site."""
        return site in self.half if self.half else site != self.held_out

    @property
    def without(self) -> str | None:
        """The site or the fold that is held out, as results and files name it."""
        return self.held_out if self.fold is None else f"repeat-{self.repeat}-fold-{self.fold}"

    @property
    def name(self) -> str:
        """The name that seeds the job's random streams and keys its checkpoint."""
        if self.inner:
            outer = f"of {self.repeat}" if self.without is None else f"without {self.without}"
            return f"inner {self.inner} {outer} at {self.strength}"
        if self.half:
            return f"{'shuffled' if self.shuffled else 'only'} {self.half}"
        return "all" if self.without is None else f"without {self.without}"


class _Request(Strict):
    study: str
    jobs: tuple[Job, ...] = ()


class Describe(_Request):
    """Ask for the site's ``Description``, then the digest of its regions' names. Declared per-site."""

    kind: Literal["describe"] = "describe"


class Account(_Request):
    """Ask how the site's scans were prepared, and how many subjects it left out for each reason. Declared per-site."""

    kind: Literal["account"] = "account"


class Tabulate(_Request):
    """Ask for each class's size, mean age, its SD, and counts by sex. Declared per-site."""

    kind: Literal["tabulate"] = "tabulate"


class Pool(_Request):
    """Ask ``sites`` for the counts by sex that each withheld. The others answer with zeros. Summed."""

    kind: Literal["pool"] = "pool"
    sites: tuple[str, ...]


class Fit(_Request):
    """Ask each job's training subjects for the Box-Cox terms, or each edge's moments. It has no weights. Summed."""

    kind: Literal["fit"] = "fit"
    stage: Stage = "model"


class Train(_Request):
    """Ask for each job's ``Losses``, direction and buffers, times the number of subjects. Summed."""

    kind: Literal["train"] = "train"
    stage: Stage = "model"
    round: int = Field(ge=1)


class Level(_Request):
    """Ask for the mean of each part of each job's score, over its training subjects. Summed."""

    kind: Literal["level"] = "level"


class Evaluate(_Request):
    """Ask for each class's histogram of scores under each job, from the subjects whom it holds out. Summed."""

    kind: Literal["evaluate"] = "evaluate"


class Measure(_Request):
    """Ask for the site's ``Tally`` of the subjects whom each job holds out. Declared per-site."""

    kind: Literal["measure"] = "measure"


class Rank(_Request):
    """Ask for each edge's importance to each job, from the job's own training sites. Summed."""

    kind: Literal["rank"] = "rank"
    stage: Stage = "model"


class Survey(_Request):
    """Ask for what explains the site's subjects without a label: importances, masks and site effects. Summed."""

    kind: Literal["survey"] = "survey"


class ByClass(_Request):
    """A request whose answer depends on labels. A site that is not ``counted`` answers with zeros."""

    counted: bool


class Validate(ByClass):
    """Ask for each class's moments of the inner folds' scores, from the subjects whom they leave out. Summed."""

    kind: Literal["validate"] = "validate"
    round: int = Field(ge=1)


class Compare(ByClass):
    """Ask for each class's mean subgraph and its topology, each edge's adjusted effect, and the covariates'. Summed."""

    kind: Literal["compare"] = "compare"


class Stratify(ByClass):
    """Ask for each subgroup's counts and AUC among the subjects whom each job holds out. Summed."""

    kind: Literal["stratify"] = "stratify"


class Recall(ByClass):
    """Ask for a histogram of the folds' margins for subjects whom they held out, and one for trainees. Summed."""

    kind: Literal["recall"] = "recall"


class Mask(ByClass):
    """Ask for the sums of GNNExplainer's masks, by subgroup and class. Summed."""

    kind: Literal["mask"] = "mask"


class Probe(ByClass):
    """Ask how well the site's folds score it with edges or parts removed. Summed.

    Each fold's weights are followed by its ranking of the edges, the covariates' sums, and the baseline's weights.
    """

    kind: Literal["probe"] = "probe"


Scoring = Evaluate | Measure | Stratify
Explaining = Survey | Compare | Mask | Probe
Counting = Account | Tabulate | Pool
PerSite = Describe | Account | Tabulate | Measure
Request = Describe | Counting | Fit | Train | Validate | Level | Rank | Scoring | Recall | Explaining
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


def stage_of(request: Request) -> Stage:
    """Return the stage whose jobs a request carries."""
    if isinstance(request, Validate):
        return "selection"
    return request.stage if isinstance(request, Fit | Train | Rank) else "model"


def topic(request: Request) -> str:
    """Return the request's name in logs and reports."""
    return request.kind if getattr(request, "stage", "model") == "model" else f"{request.kind}_{stage_of(request)}"
