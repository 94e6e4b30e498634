"""A cohort as an approval pins it, and how far two cohorts are apart."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from brainib_client.cohort import Cohort
from brainib_client.folder import SiteFolder


class Member(NamedTuple):
    """A subject's class, the pseudonym of each of their scans, and each scan's missing regions."""

    positive: bool
    trained: bool
    scans: list[str]
    missing: list[list[int]]


Members = dict[str, Member | None]
"""By pseudonym, in the cohort's order. None stands for a subject who has since been forgotten."""


def members_of(cohort: Cohort, folder: SiteFolder, min_group: int) -> Members:
    """Describe a cohort without an ID."""
    members: Members = {}
    for row, positive, trained in zip(cohort.rows, cohort.labels, cohort.trainable(min_group), strict=True):
        subject = cohort.store.manifest.subjects[row]
        scans = [folder.keys.pseudonym("scan", scan.digest) for scan in subject.scans]
        missing = [scan.missing_regions for scan in subject.scans]
        members[folder.pseudonym(subject.id)] = Member(bool(positive), bool(trained), scans, missing)
    return members


def narrowed(cohort: Cohort, folder: SiteFolder, kept: Iterable[str]) -> Cohort:
    """Keep the subjects with these pseudonyms."""
    wanted, subjects = set(kept), cohort.store.manifest.subjects
    keep = np.array([folder.pseudonym(subjects[row].id) in wanted for row in cohort.rows], dtype=bool)
    return cohort._replace(rows=cohort.rows[keep], labels=cohort.labels[keep])


def counterparts(old: Members, new: Members) -> dict[str, str]:
    """Map subjects of ``new`` to themselves in ``old``. A subject whose ID has changed is known by their scans."""
    pairs = {token: token for token in new if token in old}
    by_scan = {scan: token for token, member in old.items() if member and token not in new for scan in member.scans}
    for token, member in new.items():
        if member and token not in pairs and (same := {by_scan[scan] for scan in member.scans if scan in by_scan}):
            pairs[token] = min(same)
    return pairs


def smallest_difference(old: Members, new: Members) -> int | None:
    """Return the smallest group that subtracting the two cohorts' sums could single out, or None if they agree.

    Each kind of change counts on its own: a study of another label changes many subjects' classes, and that
    must not excuse one subject more or less.
    """
    pairs = counterparts(old, new)
    moved = [old[token] for token in old.keys() - pairs.values()] + [new[token] for token in new.keys() - pairs.keys()]
    both = [(a, b) for token, other in pairs.items() if (a := old[other]) and (b := new[token])]
    relabelled = sum(a.positive != b.positive for a, b in both)
    rescanned = sum(not (set(a.scans) <= set(b.scans) or set(b.scans) <= set(a.scans)) for a, b in both)
    retrained = sum(a.trained != b.trained for a, b in both) + sum(not member or member.trained for member in moved)
    changes = (0, relabelled, len(both) - relabelled, rescanned)  # The third is for classes named the other way round.
    groups = [len(moved) + change for change in changes] + [retrained]
    groups += _edge_groups(moved) if moved else []
    return min((group for group in groups if group), default=None)


def _edge_groups(members: list[Member | None]) -> list[int]:
    """Return how many of these subjects have an edge, for each kind of edge: min_group holds for every one."""
    gaps = [{(view, at) for view, regions in enumerate(m.missing) for at in regions} if m else set() for m in members]
    places = {place for gap in gaps for place in gap}
    observed = np.array([[True, *(place not in gap for place in places)] for gap in gaps], np.float32)
    return [int(count) for count in np.unique(observed.T @ observed)]


def trimming_order(new: Members, released: Iterable[Mapping[str, object]]) -> list[str]:
    """Return whom to leave out first: newcomers, then by pseudonym, which no label or coordinator can steer."""
    known = {token for members in released for token in members}
    return sorted(new, key=lambda token: (token in known, token))
