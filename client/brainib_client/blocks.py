"""Dividing a cohort into the blocks that folds move whole, and into the study's subgroups.

The coordinator can solve many folds' sums for each block's own, and subtract those from the sums by class and by
subgroup. So every group that these cut out of a block has ``min_group`` people, for every edge, or is empty.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from brainib_client.cohort import Cohort
from brainib_client.covariates import quantity
from brainib_client.gate import describe_cohort
from brainib_client.table import value_key
from brainib_core.connectome.slabs import by_columns
from brainib_core.protocol.inner_folds import needs_blocks
from brainib_core.protocol.requests import Classes
from brainib_core.protocol.study import Study

Rows = list[int]
"""Some subjects, by their places in the cohort."""
_ALL_CELLS = object()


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
    known = {value_key(code): at for at, codes in enumerate(study.subgroups.values.values()) for code in codes}
    return np.array([known.get(value_key(cell), -1) for cell in cells], np.intp)


def _reportable(cohort: Cohort, blocks: NDArray[np.intp], declared: NDArray[np.intp], least: int) -> NDArray[np.intp]:
    """Take subjects out of their subgroups until no class of a block has a small part, in one or in none."""
    subgroups, families = declared.copy(), cohort.families()
    if describe_cohort(cohort, least).classes == Classes.SMALL:
        return np.full_like(declared, -1)
    for rows in places(zip(blocks.tolist(), cohort.labels.tolist(), strict=True)).values():
        own, kin = declared[rows], families[rows]
        sizes = {at: len(set(kin[own == at])) for at in set(own.tolist()) - {-1}}
        for subgroup, size in sorted(sizes.items(), key=lambda item: item[::-1]):
            if size < least or 0 < len(set(kin[own < 0])) < least:
                own[own == subgroup] = -1
        subgroups[rows] = own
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
        marks = np.concatenate([kind[:, None] & self._observed for kind in kinds], axis=1)
        # A column for each set of subjects that some sum is confined to, as a whole and within each earlier cell.
        self._marks, self._needed = _distinct_columns(marks), dict[Hashable, NDArray[np.intp]]()
        everyone, ties = list(range(len(trained))), DisjointSet(range(len(trained)))
        tied = [
            rows
            for values in (self._families.tolist(), *earlier.blocks)
            for value, rows in places(values).items()
            if value is not None
        ]
        for cell, rows in self._parts(everyone):
            totals = self._people(rows)
            self._needed[cell] = np.minimum(totals, least)
            rare = _distinct_columns(self._marks[rows][:, totals <= least])
            tied += [list(itertools.compress(rows, marked)) for marked in rare.T]
        for rows in tied:
            for first, second in itertools.pairwise(rows):
                ties.merge(first, second)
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
        counts = ((self._people(part), self._needed[cell]) for cell, part in self._parts(rows))
        return all(((people == 0) | (people >= needed)).all() for people, needed in counts)

    def _parts(self, rows: Rows) -> Iterator[tuple[Hashable, Rows]]:
        """Yield these subjects as a whole, and then those in each earlier cell."""
        yield _ALL_CELLS, rows
        for cell, own in places(self._cells[row] for row in rows).items():
            if cell is not None:
                yield cell, [rows[at] for at in own]

    def _people(self, rows: Rows) -> NDArray[np.intp]:
        families, marked = places(self._families[rows].tolist()), self._marks[rows]
        if len(families) < len(rows):
            marked = np.array([marked[own].any(axis=0) for own in families.values()])
        return np.asarray(marked.sum(axis=0))


def places[Value: Hashable](values: Iterable[Value]) -> dict[Value, Rows]:
    """Return where each distinct value stands."""
    found = defaultdict(list)
    for at, value in enumerate(values):
        found[value].append(at)
    return found


def _distinct_columns(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return flags[:, list({column.tobytes(): at for at, column in enumerate(flags.T)}.values())]


def _edge_patterns(cohort: Cohort) -> NDArray[np.bool_]:
    """Return who has an edge [subjects, patterns], once for each different answer. The first is everyone."""
    patterns = [np.ones((len(cohort.rows), 1), bool)]
    for view in range(len(cohort.store.manifest.views)):  # All of them, so that blocks do not depend on the choice.
        edges = cohort.store.connectivity(view)
        observed = by_columns(lambda slab: np.packbits(np.isfinite(slab)[cohort.rows], axis=0), edges)
        distinct = np.unique(observed[:, (observed != np.packbits(patterns[0], axis=0)).any(axis=0)], axis=1)
        patterns.append(np.unpackbits(distinct, axis=0, count=len(cohort.rows)).astype(bool))
    return np.concatenate(patterns, axis=1)
