"""The inner folds, on which a run chooses each model's settings without the subjects who will test it.

Sites, or the folds of a k-fold study, are dealt into five groups, and one job leaves out each pair of groups. What
holds out a member of one group is then validated on the other four, by jobs that saw neither. So ten jobs serve any
number of outer folds. With fewer than five sites or folds, each outer job has three inner folds of blocks instead.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Literal

from brainib_core.protocol.requests import Job
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed

GROUPS = 5
"""With so many, every inner job still sums over three sites."""
BLOCK_FOLDS = 3
_CHECKS = 6

Division = Literal["sites", "folds", "blocks"]
Family = list[tuple[int, int]]
"""The validations that are summed: each a job's place in its request, and the group that it is validated on."""


def division(study: Study, sites: int) -> Division | None:
    """Say what the inner folds are made of, if the study has any."""
    if not study.selection.enabled:
        return None
    if study.evaluate == "kfold" and study.folds.count >= GROUPS:
        return "folds"
    return "sites" if sites >= GROUPS and not study.in_blocks else "blocks"


def needs_blocks(study: Study, sites: int) -> bool:
    """Say whether any job uses only a part of a site."""
    return study.in_blocks or division(study, sites) == "blocks"


def site_groups(study: Study, sites: Collection[str]) -> dict[str, int]:
    """Deal the sites into groups."""
    order = sorted(sites, key=lambda site: derive_seed(study.seed, "group", site))
    return {site: at % GROUPS for at, site in enumerate(order)}


def fold_group(fold: int) -> int:
    """Return the group of a fold that is counted from 1."""
    return (fold - 1) % GROUPS


def inner_jobs(study: Study, sites: Collection[str], outer: Sequence[Job]) -> list[Job]:
    """Return the jobs for each strength and repeat in turn."""
    pairs, repeats = list(itertools.combinations(range(GROUPS), 2)), sorted({job.repeat for job in outer})
    match division(study, len(sites)):
        case "sites":
            groups = site_groups(study, sites)
            uses = {pair: tuple(site for site in sorted(sites) if groups[site] not in pair) for pair in pairs}
            jobs = [Job(held_out=None, subjects=1, half=uses[pair], inner=pair) for pair in pairs]
        case "folds":
            jobs = [Job(held_out=None, subjects=1, repeat=repeat, inner=pair) for repeat in repeats for pair in pairs]
        case _:
            jobs = [job.model_copy(update={"inner": (at,)}) for job in outer for at in range(BLOCK_FOLDS)]
    return [job.model_copy(update={"strength": strength}) for strength in study.selection.strengths for job in jobs]


def validated_together(jobs: Sequence[Job]) -> list[Sequence[Job]]:
    """Cut the inner jobs into the requests that validate them: one for each strength and repeat."""
    return [list(own) for _, own in itertools.groupby(jobs, lambda job: (job.strength, job.repeat))]


def families(jobs: Sequence[Job]) -> list[Family]:
    """Return the rows of the reply to such a request."""
    if all(len(job.inner) == 1 for job in jobs):
        return [[(start + at, at) for at in range(BLOCK_FOLDS)] for start in range(0, len(jobs), BLOCK_FOLDS)]
    return [[(at, sum(job.inner) - own) for at, job in enumerate(jobs) if own in job.inner] for own in range(GROUPS)]


def family_weights(study: Study, sites: Collection[str], outer: Job, jobs: Sequence[Job]) -> dict[int, float]:
    """Return the rows from which an outer job may choose. Weighted so, each of its subjects counts once."""
    if division(study, len(sites)) == "blocks":
        return {[job.without for job in jobs[::BLOCK_FOLDS]].index(outer.without): 1.0}
    if outer.without is None:
        return dict.fromkeys(range(GROUPS), 1 / (GROUPS - 1))
    return {fold_group(outer.fold) if outer.fold else site_groups(study, sites)[outer.without]: 1.0}


def checked_rounds(study: Study) -> list[int]:
    """Return the rounds after which a model may stop. A solver runs until it has converged."""
    rounds = study.training.rounds
    steps = [_CHECKS] if study.training.strategy == "lbfgs" else range(1, _CHECKS + 1)
    return sorted({-(-rounds * step // _CHECKS) for step in steps})
