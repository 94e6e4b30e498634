"""Asking the sites how well the fold models tell their training subjects from others."""

from collections.abc import Sequence

from brainib_core.evaluation.counts import BINS
from brainib_core.evaluation.membership import NO_NON_MEMBERS, Membership, attack
from brainib_core.protocol.jobs import recalling
from brainib_core.protocol.requests import Recall
from brainib_core.protocol.study import Study
from brainib_server.checkpoint import JobState
from brainib_server.evaluation import Scorer, withheld_sites
from brainib_server.federation import Federation
from brainib_server.roster import Roster


def measure_membership(federation: Federation, study: Study, roster: Roster, trained: Sequence[JobState]) -> Membership:
    """Sum the sites' margins. Withheld sites add none: the number trained on would give the size of a small class."""
    if study.evaluate == "none":
        return Membership(note=NO_NON_MEMBERS)
    counted = roster.keys() - withheld_sites(roster, study)
    if len(counted) < min(federation.min_sites, len(roster)):
        return Membership(note="Too few sites have reportable figures.")
    chunks = Scorer(federation, study, trained, recalling).total(Recall, roster, counted)
    counts = chunks.reshape(-1, 2, BINS).sum(axis=0)
    return attack(counts) if counts.any(axis=1).all() else Membership(note=NO_NON_MEMBERS)
