"""How well a score tells who was trained on (Yeom et al. 2018): a model is surer of the true class of its members.

The counts are of margins, which are scores signed so that the true class is above 0: non-members, then members.
"""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from brainib_core.evaluation.counts import histogram_tally
from brainib_core.evaluation.metrics import Interval, auc_interval

FALSE_POSITIVE_RATE = 0.01
NO_NON_MEMBERS = "Nobody was held out, so there are no non-members to compare with."


class Membership(BaseModel):
    """An attack's figures. One that cannot be measured is None, and ``note`` says why."""

    members: int | None = None
    non_members: int | None = None
    auc: float | None = None
    auc_interval: Interval | None = None
    true_positive_rate: float | None = None
    note: str | None = None

    @property
    def gives_away(self) -> bool:
        """Whether the attack is measurably better than a guess."""
        return bool(self.auc_interval and self.auc_interval[0] > 0.5)


def margins(by_class: NDArray[np.float64]) -> NDArray[np.float64]:
    """From each class's histogram of scores [..., 2, bins] to that of the margins. The bins are symmetric about 0."""
    return np.asarray(by_class[..., 0, ::-1] + by_class[..., 1, :])


def attack(counts: NDArray[np.float64]) -> Membership:
    """Measure the attack from exact counts. Within a bin it guesses at random."""
    others, members = counts.sum(axis=1).tolist()
    auc, rates = histogram_tally(counts).auc, np.pad(counts[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))
    found = np.interp(FALSE_POSITIVE_RATE * others, rates[0], rates[1]) / members
    enough = others * FALSE_POSITIVE_RATE >= 1
    return Membership(
        members=round(members),
        non_members=round(others),
        auc=auc,
        auc_interval=auc_interval(auc, [(members, others)]),
        true_positive_rate=found if enough else None,
        note=None if enough else "A false-positive rate of 1% needs 100 non-members.",
    )
