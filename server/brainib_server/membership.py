"""Asking the sites how well the fold models tell their training subjects from others."""

from collections.abc import Sequence

import numpy as np

from brainib_core.evaluation.counts import BINS
from brainib_core.evaluation.membership import NO_NON_MEMBERS, Membership, attack
from brainib_core.protocol.jobs import in_chunks, recalling
from brainib_core.protocol.requests import Recall
from brainib_core.protocol.study import Study
from brainib_server.checkpoint import JobState
from brainib_server.evaluation import withheld_sites
from brainib_server.federation import Federation, Question
from brainib_server.roster import Roster
from brainib_server.rounds import weights_of


def measure_membership(federation: Federation, study: Study, roster: Roster, trained: Sequence[JobState]) -> Membership:
    """Sum the sites' margins. Withheld sites add none: the number trained on would give the size of a small class."""
    if study.evaluate == "none":
        return Membership(note=NO_NON_MEMBERS)
    counted = roster.keys() - withheld_sites(roster, study)
    if len(counted) < min(federation.min_sites, len(roster)):
        return Membership(note="Too few sites have reportable figures.")
    states, size = {state.job: state for state in trained}, federation.layouts.room(Recall(study="", counted=True))
    counts = np.zeros((2, BINS))
    for chunks in zip(*(in_chunks(recalling(list(states), site), study, size) for site in roster), strict=True):
        weights = {jobs: weights_of([states[job] for job in jobs]) for jobs in set(map(tuple, chunks))}
        questions = {
            site: Question(Recall(study=study.digest(), jobs=jobs, counted=site in counted), weights[jobs])
            for site, jobs in zip(roster, map(tuple, chunks), strict=True)
        }
        counts += federation.total(questions).reshape(2, BINS)
    return attack(counts) if counts.any(axis=1).all() else Membership(note=NO_NON_MEMBERS)
