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


def possible_keys(name: str) -> set[Key]:
    """Return every subject that a file's or folder's name could mean, if they were known."""
    return set(_spans(name).values())


def keys_in(name: str, known: Container[Key]) -> set[Key]:
    """Return the known subjects that a file or folder name could mean. A match inside a longer one does not count."""
    spans = {span: key for span, key in _spans(name).items() if key in known}
    return {
        key
        for (start, stop), key in spans.items()
        if not any(first <= start and stop <= last and last - first > stop - start for first, last in spans)
    }


def _spans(name: str) -> dict[tuple[int, int], Key]:
    """Only whole words match, so 12 is not in 112. Where the name has ``sub``, a match must include it."""
    words = [_runs(word) for word in re.findall(r"[^\W_]+", name)]
    marked = [at for at, word in enumerate(words) if word and word[0] in _PREFIXES and words[at:] != [word[:1]]]
    return {
        (start, stop): _without_prefix(sum(words[start:stop], ()))
        for start in range(len(words))
        if not start or start in marked or "".join(words[start - 1]) not in _OTHER_ENTITIES
        for stop in range(start + 1, len(words) + 1)
        if not marked or any(start <= at < stop for at in marked)
    }
