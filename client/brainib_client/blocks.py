"""Dividing a cohort into the blocks that folds move whole, and into the study's subgroups.

The coordinator can solve many folds' sums for each block's own, and subtract those from the sums by class and by
subgroup. So every group that these cut out of a block has ``min_group`` people, for every edge, or is empty.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from brainib_client.cohort import Cohort
from brainib_client.covariates import quantity
from brainib_client.gate import describe_cohort
from brainib_client.table import value_key
from brainib_core.protocol.inner_folds import needs_blocks
from brainib_core.protocol.requests import Classes
from brainib_core.protocol.study import Study

Rows = list[int]
"""Some subjects, by their places in the cohort."""


class Earlier(NamedTuple):
    """Each subject's block in each released study, and a value that is equal for those never released apart."""

    blocks: Sequence[Sequence[int | None]] = ()
    cells: Sequence[Hashable] = ()


def divided(
    cohort: Cohort, study: Study, sites: int, secret: Callable[[str], str], earlier: Earlier | None = None
) -> Cohort:
    """Give each subject a block (-1 if jobs use whole sites) and a subgroup. ``secret`` makes an ID a sort key."""
    if not ((needs_blocks(study, sites) or study.subgroups) and len(cohort.rows)):
        return cohort
    declared, blocks = declared_subgroups(cohort, study), np.full(len(cohort.rows), -1)
    if needs_blocks(study, sites):
        subjects = [cohort.store.manifest.subjects[row] for row in cohort.rows]
        # Blocks that only the inner folds use are drawn from the scans, which a simulation has too.
        keys = [secret(one.id) if study.in_blocks else min(scan.digest for scan in one.scans) for one in subjects]
        packed = _Packer(cohort, study.min_group, earlier or Earlier()).pack(keys, declared)
        for number, rows in enumerate(sorted(packed, key=lambda rows: min(keys[row] for row in rows))):
            blocks[rows] = number
    return cohort._replace(blocks=blocks, subgroups=_reportable(cohort, blocks, declared, study.min_group))


def declared_subgroups(cohort: Cohort, study: Study) -> NDArray[np.intp]:
    """Return each subject's place among the study's subgroups, or -1."""
    if not (study.subgroups and cohort.codes.subgroup):
        return np.full(len(cohort.rows), -1)
    cells = cohort.cells(cohort.codes.subgroup)
    if study.subgroups.ranges:
        return np.array([study.subgroups.of_number(quantity(cell)) for cell in cells], np.intp)
    places = {value_key(code): at for at, codes in enumerate(study.subgroups.values.values()) for code in codes}
    return np.array([places.get(value_key(cell), -1) for cell in cells], np.intp)


def _reportable(cohort: Cohort, blocks: NDArray[np.intp], declared: NDArray[np.intp], least: int) -> NDArray[np.intp]:
    """Take subjects out of their subgroups until no class of a block has a small part, in one or in none."""
    subgroups, families = declared.copy(), cohort.families()
    if describe_cohort(cohort, least).classes == Classes.SMALL:
        return np.full_like(declared, -1)
    for block, label in set(zip(blocks.tolist(), cohort.labels.tolist(), strict=True)):
        cell = (blocks == block) & (cohort.labels == label)
        sizes = {at: len(set(families[cell & (declared == at)])) for at in set(declared[cell].tolist()) - {-1}}
        for subgroup, size in sorted(sizes.items(), key=lambda item: item[::-1]):
            if size < least or 0 < len(set(families[cell & (subgroups < 0)])) < least:
                subgroups[cell & (declared == subgroup)] = -1
    return subgroups


class _Packer:
    """Packs subjects into as many sound blocks as it can, each of one class and subgroup where possible."""

    def __init__(self, cohort: Cohort, least: int, earlier: Earlier) -> None:
        from scipy.cluster.hierarchy import DisjointSet  # Every command loads this module, and few need scipy.

        self._labels, self._families = cohort.labels, cohort.families()
        self._cells = list(earlier.cells) or [None] * len(cohort.rows)
        self._observed = _edge_patterns(cohort)
        trained = cohort.trainable(least)
        kinds = [np.ones_like(trained), trained, cohort.labels, ~cohort.labels]
        history = [np.array([cell == own for cell in self._cells]) for own in set(self._cells)]
        marks = [(kind & old)[:, None] & self._observed for kind in kinds for old in (kinds[0], *history)]
        # A column for each set of subjects that some sum is confined to.
        self._marks = np.unique(np.concatenate([np.unique(own, axis=1) for own in marks], axis=1), axis=1)
        totals = self._people(list(range(len(trained))))
        self._needed = np.minimum(totals, least)
        ties = DisjointSet(range(len(trained)))
        rare = [[at if marked else None for marked in self._marks[:, at]] for at in np.flatnonzero(totals <= least)]
        for values in (self._families.tolist(), *earlier.blocks, *rare):
            first: dict[object, int] = {}
            for row, value in enumerate(values):
                ties.merge(row, row if value is None else first.setdefault(value, row))
        self._units: list[Rows] = [sorted(unit) for unit in ties.subsets()]

    def pack(self, keys: Sequence[str], subgroups: NDArray[np.intp]) -> list[Rows]:
        """Return the blocks. Subjects without gaps come first, so that few blocks grow to make up for those."""
        units = sorted(self._units, key=lambda rows: (-self._observed[rows].mean(), min(keys[row] for row in rows)))

        def classes(rows: Rows) -> frozenset[bool]:
            return frozenset(self._labels[rows].tolist())

        def stratum(rows: Rows) -> Hashable:
            return classes(rows), frozenset(subgroups[rows].tolist()), frozenset(self._cells[row] for row in rows)

        blocks: list[Rows] = []
        for kind in (stratum, classes, bool):
            alike = defaultdict(list)
            for unit in units:
                alike[kind(unit)].append(unit)
            units = [unit for members in alike.values() for unit in self._fill(members, blocks)]
        if rest := list(itertools.chain(*units)):
            blocks.sort(key=lambda rows: (classes(rows) != classes(rest), len(set(subgroups[rows])) < 2, len(rows)))
            while not self._is_sound(rest):  # The whole cohort is sound, so this ends.
                rest += blocks.pop(next((at for at, rows in enumerate(blocks) if self._is_sound(rows + rest)), 0))
            blocks.append(rest)
        return blocks

    def _fill(self, units: Iterable[Rows], blocks: list[Rows]) -> list[Rows]:
        """Add blocks of these units, spread the last few over them, and return those that fit nowhere."""
        made, waiting, left = list[Rows](), list[Rows](), []
        for unit in units:
            waiting.append(unit)
            if self._is_sound(rows := list(itertools.chain(*waiting))):
                made.append(rows)
                waiting = []
        for unit in waiting:
            if home := next((rows for rows in sorted(made, key=len) if self._is_sound(rows + unit)), None):
                home += unit
            else:
                left.append(unit)
        blocks += made
        return left

    def _is_sound(self, rows: Rows) -> bool:
        counts = self._people(rows)
        return bool(((counts == 0) | (counts >= self._needed)).all())

    def _people(self, rows: Rows) -> NDArray[np.intp]:
        families, places = np.unique(self._families[rows], return_inverse=True)
        marked = np.zeros((len(families), self._marks.shape[1]), bool)
        np.logical_or.at(marked, places, self._marks[rows])
        return np.asarray(marked.sum(axis=0))


def _edge_patterns(cohort: Cohort) -> NDArray[np.bool_]:
    """Return who has an edge [subjects, patterns], once for each different answer. The first is everyone."""
    patterns = [np.ones((len(cohort.rows), 1), bool)]
    for view in range(len(cohort.store.manifest.views)):  # All of them, so that blocks do not depend on the choice.
        observed = np.packbits(np.isfinite(cohort.store.connectivity(view))[cohort.rows], axis=0)
        distinct = np.unique(observed[:, (observed != np.packbits(patterns[0], axis=0)).any(axis=0)], axis=1)
        patterns.append(np.unpackbits(distinct, axis=0, count=len(cohort.rows)).astype(bool))
    return np.concatenate(patterns, axis=1)
