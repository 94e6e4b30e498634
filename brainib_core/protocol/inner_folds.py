"""The inner folds, on which a run chooses each model's settings without the subjects who will test it.

Sites are dealt into five groups, and one job leaves out each pair of groups. The fold that holds out a member of one
group is then validated on the other four, by jobs that saw neither. So ten jobs serve any number of sites.

With fewer sites, or where they are split to be tested, each outer job has three inner folds of blocks instead. Folds
whose numbers differ by five share theirs, which leave out all of those folds.
"""

import itertools
from collections.abc import Collection, Sequence

from brainib_core.protocol.requests import Job
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed

GROUPS = 5
"""With so many, every inner job still sums over three sites."""
BLOCK_FOLDS = 3
_CHECKS = 6

Family = list[tuple[int, int]]
"""The validations that are summed: each a job's place in its request, and the group that it is validated on."""


def needs_blocks(study: Study, sites: int) -> bool:
    """Say whether any job uses only some blocks of a site. If so, the inner folds do. Noise needs no blocks."""
    return not study.privacy and (study.in_blocks or (study.selection.enabled and sites < GROUPS))


def site_groups(study: Study, sites: Collection[str]) -> dict[str, int]:
    """Deal the sites into groups."""
    order = sorted(sites, key=lambda site: derive_seed(study.seed, "group", site))
    return {site: at % GROUPS for at, site in enumerate(order)}


def inner_jobs(study: Study, sites: Collection[str], outer: Sequence[Job]) -> list[Job]:
    """Return the jobs for each strength and repeat in turn."""
    if needs_blocks(study, len(sites)):
        first = (job for job in outer if (job.fold or 0) <= GROUPS)
        jobs = [job.model_copy(update={"inner": (at,)}) for job in first for at in range(BLOCK_FOLDS)]
    else:
        groups, pairs = site_groups(study, sites), itertools.combinations(range(GROUPS), 2)
        uses = {pair: tuple(site for site in sorted(sites) if groups[site] not in pair) for pair in pairs}
        jobs = [Job(held_out=None, subjects=1, half=half, inner=pair) for pair, half in uses.items()]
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
    if needs_blocks(study, len(sites)):
        own = outer.held_out, outer.fold and (outer.fold - 1) % GROUPS + 1
        return {[(job.held_out, job.fold) for job in jobs[::BLOCK_FOLDS]].index(own): 1.0}
    if outer.held_out is None:
        return dict.fromkeys(range(GROUPS), 1 / (GROUPS - 1))
    return {site_groups(study, sites)[outer.held_out]: 1.0}


def checked_rounds(study: Study) -> list[int]:
    """Return the rounds after which a model may stop. A solver runs until it has converged."""
    rounds = study.training.rounds
    steps = [_CHECKS] if study.training.strategy == "lbfgs" else range(1, _CHECKS + 1)
    return sorted({-(-rounds * step // _CHECKS) for step in steps})
