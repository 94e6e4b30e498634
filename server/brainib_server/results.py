"""``results.json``."""

from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd
from pydantic import BaseModel, ValidationError

from brainib_core.errors import BrainibError
from brainib_core.evaluation.membership import Membership
from brainib_core.evaluation.metrics import Metrics, OverallMetrics
from brainib_core.protocol.study import Label


class Evaluation(NamedTuple):
    """The held-out figures, and the negatives' and positives' counts in each score bin.

    ``groups`` has the class sizes of each site's folds in the first repeat, within which scores are ranked.
    """

    overall: OverallMetrics
    sites: dict[str, Metrics]
    score_histogram: list[list[int]] | None = None
    groups: dict[str, list[tuple[float, float]]] = {}
    folds: dict[str, Metrics] = {}
    validation: dict[str, Metrics] = {}
    subgroups: dict[str, Metrics] = {}


class Curve(BaseModel):
    """One job's training: the mean loss terms in each round. ``held_out`` is None for the final model."""

    held_out: str | None
    cross_entropy: list[float]
    information: list[float]
    penalty: list[float]


class Choice(BaseModel):
    """What the inner folds chose for one job. ``validated`` counts their subjects; with none, it has the defaults.

    A score is the sum over its parts of ``gains * (part - its mean in training - shifts)``. It calls a subject
    positive above 0, where the probability is ``threshold``. ``inner_auc`` is the best candidate's, and optimistic.
    """

    held_out: str | None
    strength: float
    round: int
    gains: dict[str, float]
    shifts: dict[str, float]
    threshold: float
    validated: int
    inner_auc: float | None


class Guarantee(BaseModel):
    """Differential privacy for each subject over the whole study.

    ``epsilon_alone`` holds even if every other site adds no noise. ``trained_on`` is a noisy count.
    """

    epsilon: float
    delta: float
    relies_on_other_sites: bool
    epsilon_alone: float
    noise_multipliers: dict[str, float]
    trained_on: int


class RunResults(BaseModel):
    """A finished run. ``converged`` is None for the strategies that simply run all their rounds.

    ``folds`` and ``validation`` have each job's figures on its test part and on its validation part, under k-fold
    and holdout. ``subjects`` has each site's size, of which the figures may cover only a part.
    """

    version: Literal[1] = 1
    model: str
    evaluate: str
    label: Label
    overall: OverallMetrics
    sites: dict[str, Metrics]
    rounds: int
    converged: bool | None
    seconds: float
    score_histogram: list[list[int]] | None
    curves: list[Curve]
    subjects: dict[str, int] = {}
    folds: dict[str, Metrics] = {}
    validation: dict[str, Metrics] = {}
    subgroups: dict[str, Metrics] = {}
    selection: list[Choice] = []
    membership: Membership | None = None
    privacy: Guarantee | None = None

    @property
    def sizes(self) -> dict[str, int]:
        """The number of subjects at each site that took part."""
        return self.subjects or {site: metrics.n for site, metrics in self.sites.items() if metrics.n}


def read_results(path: Path) -> RunResults:
    """Read a ``results.json``."""
    try:
        return RunResults.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise BrainibError(
            f"{path} is damaged, or a newer version wrote it. Upgrade, or choose another --out folder."
        ) from error


def curve_table(results: RunResults) -> pd.DataFrame:
    """Return the training losses, with one row for each job and round."""
    tables = [pd.DataFrame(curve.model_dump()) for curve in results.curves]
    if not tables:
        return pd.DataFrame(columns=["round", *Curve.model_fields])
    return pd.concat(table.set_axis(table.index + 1) for table in tables).reset_index(names="round")
