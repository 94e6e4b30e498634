"""Dealing a site's blocks into folds, stratified by class and then by subgroup."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from brainib_client.blocks import places
from brainib_client.cohort import Cohort
from brainib_client.gate import describe_cohort
from brainib_core.protocol.inner_folds import BLOCK_FOLDS, GROUPS, needs_blocks, site_groups
from brainib_core.protocol.requests import Classes, Job
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed


class Split:
    """Which of a site's blocks each job trains on. The deal is no secret: who is in a block is."""

    def __init__(self, site: str, sites: Sequence[str], study: Study, cohort: Cohort) -> None:
        self._parts = 2 if study.evaluate == "holdout" else 1
        self._folds = {
            repeat: _deal(site, sites, study, cohort, study.folds.count, repeat)
            for repeat in range(1, 1 + study.folds.repeats * study.in_blocks)
        }
        self._own_group, self._inner = site_groups(study, sites).get(site, -1), None
        if study.selection.enabled and needs_blocks(study, len(sites)):
            validates = describe_cohort(cohort, study.min_group).classes == Classes.BOTH
            self._inner = np.where(validates, _deal(site, sites, study, cohort, BLOCK_FOLDS, repeat=0) - 1, -1)

    def training(self, job: Job, blocks: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the places, among subjects in these blocks, of those whom a job trains on."""
        kept = self._outside_fold(job, blocks)
        return np.flatnonzero(kept & ~np.isin(self._groups(job, blocks), job.inner) if job.inner else kept)

    def validation(self, job: Job, group: int, blocks: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return those of a group that an inner fold leaves out, less any whom its outer fold holds out."""
        return np.flatnonzero(self._outside_fold(job, blocks) & (self._groups(job, blocks) == group))

    def held_out(self, job: Job, blocks: NDArray[np.intp], part: int = 0) -> NDArray[np.intp]:
        """Return those whom it is tested on, or for ``part`` 1 validated on. Without a fold that is everyone."""
        if job.fold is None:
            return np.arange(len(blocks))
        return np.flatnonzero(self._folds[job.repeat][blocks] == job.fold + part)

    def _outside_fold(self, job: Job, blocks: NDArray[np.intp]) -> NDArray[np.bool_]:
        if job.fold is None:
            return np.ones(len(blocks), bool)
        distances = self._folds[job.repeat][blocks] - job.fold
        return ~np.isin(distances % GROUPS if job.inner and self._parts == 1 else distances, range(self._parts))

    def _groups(self, job: Job, blocks: NDArray[np.intp]) -> NDArray[np.intp]:
        if self._inner is None:
            return np.full(len(blocks), self._own_group)
        # A site that would drop out of a sum, and leave the others exposed, trains on all it has and validates nothing.
        filled = set(self._inner[self._outside_fold(job, np.arange(len(self._inner)))].tolist())
        return self._inner[blocks] if len(filled) > 1 else np.full(len(blocks), -1)


def _first_fold(site: str, sites: Sequence[str], study: Study, count: int, repeat: int) -> int:
    """Space the sites' starts evenly, so that the folds fill alike although a small site reaches only a few."""
    order = sorted(sites, key=lambda name: derive_seed(study.seed, "deal", repeat, name))
    return order.index(site) * count // len(sites) if site in order else 0


def _deal(site: str, sites: Sequence[str], study: Study, cohort: Cohort, parts: int, repeat: int) -> NDArray[np.intp]:
    """Return each block's fold, from 1. Both classes go round the folds in step, so a fold has both where it can."""
    if cohort.blocks is None or cohort.subgroups is None:
        return np.empty(0, np.intp)
    count, start = cohort.blocks.max() + 1, _first_fold(site, sites, study, parts, repeat)
    hands: list[list[int]] = []
    members = places(cohort.blocks.tolist())
    piles = defaultdict[int, tuple[list[int], list[int]]](lambda: ([], []))
    for block in np.random.default_rng(derive_seed(study.seed, "deal", repeat)).permutation(count).tolist():
        labels = cohort.labels[members[block]]
        if labels.all() or not labels.any():
            piles[int(cohort.subgroups[members[block]].max())][int(labels[0])].append(block)
        else:
            hands.append([block])
    spare: tuple[list[int], list[int]] = [], []
    for pile in piles.values():
        hands += map(list, zip(*pile, strict=False))
        for own, rest in zip(pile, spare, strict=True):
            rest += own[min(map(len, pile)) :]
    hands += [[*spare[0][at : at + 1], *spare[1][at : at + 1]] for at in range(max(map(len, spare)))]
    folds = np.empty(count, np.intp)
    for at, hand in enumerate(hands):
        folds[hand] = (start + at) % parts + 1
    return folds
