"""A study's jobs and how they are cut into requests. Sites work this out too, and answer nothing else."""

from collections.abc import Iterable, Sequence

from brainib_core.protocol.requests import LOSSES
from brainib_core.protocol.study import Study


def held_out_sites(study: Study, sites: Iterable[str]) -> list[str | None]:
    """Return the site that each job holds out: None for the final model, then the folds."""
    return [None, *(sorted(sites) if study.evaluate == "loso" else [])]


def job_bytes(state_size: int) -> int:
    """Return the size of one job's part of a training reply."""
    return 8 * (LOSSES + state_size)


def in_chunks[Job](jobs: Sequence[Job], study: Study, state_size: int) -> list[Sequence[Job]]:
    """Cut the jobs into the groups that travel together."""
    size = max(1, int(study.protocol.chunk_megabytes * 1e6 // job_bytes(state_size)))
    return [jobs[at : at + size] for at in range(0, len(jobs), size)]
