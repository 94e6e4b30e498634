"""Finding a subject's ID in a file name, however the table and the file spell it."""

import re
from collections.abc import Container

Key = tuple[str, ...]

_PREFIXES = ("sub", "subj", "subject")
# What follows one of these words in a file name is not a subject.
_OTHER_ENTITIES = {"site", "ses", "session", "run", "task", "acq", "atlas", "seg", "res", "echo", "rois", "desc"}


def _runs(text: str) -> Key:
    """Split into runs of letters and runs of digits, the latter without leading zeros."""
    return tuple(run.lstrip("0") or "0" for run in re.findall(r"\d+|[^\W\d_]+", text.casefold()))


def _without_prefix(runs: Key) -> Key:
    return runs[1:] if len(runs) > 1 and runs[0] in _PREFIXES else runs


def subject_key(text: str) -> Key:
    """Reduce an ID to what identifies it: ``sub-0050952``, ``50952`` and ``50952.0`` are one subject."""
    return _without_prefix(_runs(re.sub(r"^(\d+)[.,]0+$", r"\1", text.strip())))


def natural_order(key: Key) -> list[tuple[int, str]]:
    """Sort 9 before 10."""
    return [(len(run), run) for run in key]


def keys_in(name: str, known: Container[Key]) -> set[Key]:
    """Return the known subjects that a file or folder name could mean.

    Only whole words match, so 12 is not in 112. Where the name has ``sub``, the match must include it.
    A match inside a longer one does not count.
    """
    words = [_runs(word) for word in re.findall(r"[^\W_]+", name)]
    marked = [at for at, word in enumerate(words) if word and word[0] in _PREFIXES and words[at:] != [word[:1]]]
    spans = {
        (start, stop): key
        for start in range(len(words))
        if not start or start in marked or "".join(words[start - 1]) not in _OTHER_ENTITIES
        for stop in range(start + 1, len(words) + 1)
        if not marked or any(start <= at < stop for at in marked)
        if (key := _without_prefix(sum(words[start:stop], ()))) in known
    }
    return {
        key
        for (start, stop), key in spans.items()
        if not any(first <= start and stop <= last and last - first > stop - start for first, last in spans)
    }
