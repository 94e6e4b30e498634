"""Who takes part, and the jobs that follow from that."""

from collections import defaultdict
from collections.abc import Collection

from brainib_core.errors import BrainibError, listed
from brainib_core.protocol.jobs import planned_jobs
from brainib_core.protocol.requests import REGION_WORDS, Classes, Describe, Description, Job, Stage
from brainib_core.protocol.study import Study
from brainib_server.federation import Federation, Question

Roster = dict[str, Description]


def call_sites(federation: Federation, study: Study) -> tuple[Roster, tuple[int, ...]]:
    """Return what every site says of its cohort, and the digest of their regions' names."""
    replies = federation.each(dict.fromkeys(federation.sites, Question(Describe(study=study.digest()))))
    digest = _common_regions({site: tuple(map(int, reply[-REGION_WORDS:])) for site, reply in replies.items()})
    return {
        site: Description(int(size), Classes(int(classes))) for site, (size, classes, *_) in replies.items()
    }, digest


def call_roster(federation: Federation, study: Study) -> tuple[Roster, tuple[int, ...]]:
    """Return the sites that have enough subjects to take part, and the digest of their regions' names.

    The largest come first, since they take the longest.
    """
    sites, digest = call_sites(federation, study)
    roster = {site: sites[site] for site in sorted(sites, key=lambda site: -sites[site].subjects)}
    roster = {site: cohort for site, cohort in roster.items() if cohort.subjects}
    require_sites(study, roster)
    return roster, digest


def require_sites(study: Study, roster: Collection[str]) -> None:
    """Refuse a study for which too few sites have enough subjects."""
    if not roster:
        raise BrainibError(
            f"No site has min_group = {study.min_group} usable subjects. Check the site column and the exclusions."
        )
    if study.evaluate == "loso" and len(roster) < 2:
        raise BrainibError(
            f"Leave-one-site-out needs two sites with at least {study.min_group} usable subjects, and there "
            f"is only {listed(roster)}. Check the site column, or split its subjects: --evaluate kfold."
        )


def plan_jobs(roster: Roster, study: Study, stage: Stage, min_sites: int) -> list[Job]:
    """Return a stage's jobs with their sizes."""
    everyone = sum(cohort.subjects for cohort in roster.values())
    return [
        job.model_copy(update={"subjects": everyone if job.inner else job_size(roster, job)})
        for job in planned_jobs(study, stage, roster, min_sites)
    ]


def job_size(roster: Roster, job: Job) -> int:
    """Return the number of subjects at a job's sites, by which its sums are weighted."""
    return sum(cohort.subjects for site, cohort in roster.items() if job.uses(site))


def _common_regions(digests: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    groups = defaultdict(list)
    for site, digest in digests.items():
        if any(digest):
            groups[digest].append(site)
    if len(groups) > 1:
        sides = " against ".join(listed(sites) for sites in sorted(groups.values(), key=len))
        raise BrainibError(
            f"The sites' files name different regions, or put them in different orders: {sides}. `brainib site "
            "check` shows a site's order, and data.regions in its site.toml sets it. Then start a new run."
        )
    return next(iter(groups), (0,) * REGION_WORDS)
