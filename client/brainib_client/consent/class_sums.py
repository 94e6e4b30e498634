"""How far apart two cohorts with explanations are. Those give each class's sum, adjusted for the covariates."""

from collections.abc import Iterator, Sequence

import numpy as np

from brainib_client.consent.members import Members, counterparts, moved_members, smallest_difference, splits


def explained_groups(released: Sequence[Members], new: Members) -> Iterator[int | None]:
    """Yield the size of each group that the explanations of ``new``, less earlier ones, could single out."""
    if not (_explained(new) and (earlier := list(filter(_explained, released)))):
        return
    classes = [_classes(old) for old in earlier]
    for own in _classes(new):
        for pair in classes:  # A study may name the classes the other way round.
            yield smallest_difference(
                min((len(moved_members(old, own)), at, old) for at, old in enumerate(pair))[2], own
            )
        yield from (split.smaller_part for split in splits([old for pair in classes for old in pair], own))
    for old in earlier:
        yield from _corrected(old, new)


def _explained(members: Members) -> bool:
    return any(member and member.covariates for member in members.values())


def _classes(members: Members) -> list[Members]:
    """A forgotten subject may have been in either."""
    return [{token: m for token, m in members.items() if not m or m.positive == side} for side in (False, True)]


def _corrected(old: Members, new: Members) -> Iterator[int]:
    """Yield over how many subjects, at the largest one's weight, each covariate's change is spread.

    One corrected age changes each edge's effect by a multiple of that subject's connectome. A change of units or
    codes changes no effect, so it hides nobody.
    """
    pairs = ((old[other], new[token]) for token, other in counterparts(old, new).items())
    values = np.array([(a.covariates, b.covariates) for a, b in pairs if a and b], float)
    for both in values.T if len(values) else ():
        if all(len(np.unique(row[np.isfinite(row)])) > 1 for row in both):
            before, after = np.nan_to_num(both - np.nanmean(both, axis=1, keepdims=True))
            changes = np.square(after - before * (before @ after) / (before @ before))
            if changes.sum() > 1e-20 * (after @ after):
                yield int(changes.sum() / changes.max())
