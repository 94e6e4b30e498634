"""A study's jobs and how they are cut into requests. Sites work this out too, and answer nothing else."""

from collections.abc import Collection, Sequence

from brainib_core.protocol.inner_folds import inner_jobs
from brainib_core.protocol.requests import LOSSES, Job, Stage
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed


def stages(study: Study) -> dict[Stage, Study]:
    """Return the settings of each training that the study has, in order."""
    found: dict[Stage, Study] = {"selection": study, "model": study} if study.selection.enabled else {"model": study}
    if study.explains_subjects and study.cross_validated and study.model.name != "linear":
        linear = {"model": {"name": "linear"}, "training": {}, "selection": {}}
        found["baseline"] = Study.model_validate(
            dict(study) | linear | {"features": {"regress": study.features.regress}}
        )
    if study.explains_subjects and study.explain.splits:
        found["halves"] = study
    return found


def planned_jobs(study: Study, stage: Stage, sites: Collection[str], min_sites: int) -> list[Job]:
    """Return a stage's jobs, each with one subject: only the coordinator knows their sizes.

    The model has the final job and the folds, and the baseline the first repeat's. Halves come in pairs: every
    split of the sites, then every second one again with shuffled labels.
    """
    if stage == "selection":
        return inner_jobs(study, sites, planned_jobs(study, "model", sites, min_sites))
    if stage == "halves":
        splits = _splits(study, sorted(sites), min_sites)
        plan = [(half, mixed) for mixed in (False, True) for split in splits[:: 1 + mixed] for half in split]
        return [Job(held_out=None, subjects=1, half=half, shuffled=mixed) for half, mixed in plan]
    folds = [Job(held_out=site, subjects=1) for site in sorted(sites) if study.evaluate == "loso"]
    for repeat in range(1, 1 + study.folds.repeats) if study.in_blocks else ():
        count = study.folds.count if study.evaluate == "kfold" else 1
        folds += [Job(held_out=None, subjects=1, fold=fold, repeat=repeat) for fold in range(1, count + 1)]
    if study.privacy and study.evaluate == "holdout":  # A second model would halve the budget of each.
        return folds
    return ranked(folds) if stage == "baseline" else [Job(held_out=None, subjects=1), *folds]


def ranked(jobs: Sequence[Job]) -> list[Job]:
    """Keep the jobs that rank the edges on their training sites: the first repeat's folds, and the halves."""
    return [job for job in jobs if job.half or (job.without is not None and job.repeat == 1)]


def scoring(jobs: Sequence[Job], site: str) -> list[Job]:
    """Keep the jobs that hold out some of a site's subjects."""
    return [job for job in jobs if job.fold or job.held_out == site]


def recalling(jobs: Sequence[Job], site: str) -> list[Job]:
    """Keep the folds of the membership check. Where sites are held out, they are the site's own and the next one's."""
    folds = ranked(jobs)
    names = [job.held_out for job in folds]
    return [folds[(names.index(site) + step) % len(folds)] for step in range(2)] if site in names else folds


def explaining(study: Study, jobs: Sequence[Job], site: str) -> list[Job]:
    """Keep the jobs that explain a site's subjects: those that never saw them, or else the final model."""
    return scoring(ranked(jobs), site) if study.cross_validated else list(jobs[:1])


def job_bytes(state_size: int) -> int:
    """Return the size of one job's part of a training reply."""
    return 8 * (LOSSES + state_size)


def in_chunks[Item](jobs: Sequence[Item], study: Study, state_size: int) -> list[Sequence[Item]]:
    """Cut the jobs into the groups that travel together."""
    size = max(1, int(study.protocol.chunk_megabytes * 1e6 // job_bytes(state_size)))
    return [jobs[at : at + size] for at in range(0, len(jobs), size)]


def _splits(study: Study, sites: list[str], min_sites: int) -> list[list[tuple[str, ...]]]:
    """Draw different ways to halve the sites, unless a half would be too few for a sum."""
    size, found = len(sites) // 2, []
    for draw in range(40 * study.explain.splits if size >= min_sites else 0):
        order = [site for _, site in sorted((derive_seed(study.seed, "split", draw, site), site) for site in sites)]
        if (split := sorted([tuple(sorted(order[:size])), tuple(sorted(order[size:]))])) not in found:
            found.append(split)
        if len(found) == study.explain.splits:
            break
    return found
