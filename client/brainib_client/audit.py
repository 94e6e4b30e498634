"""The audit log: one JSON line an event, each signed and holding the hash of the line before.

It names no subject, so a privacy officer can hand it to an auditor.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from brainib_client.keys import SiteKeys
from brainib_core.errors import BrainibError
from brainib_core.protocol.identity import digest_of, is_signed

Entry = dict[str, Any]

_VERSION = 1
_TAIL_BYTES = 1 << 20  # Several times the longest line, which is an approval with a full roster.


class AuditLog:
    """A second file repeats the last entry's number and hash, so that a shortened log shows."""

    def __init__(self, path: Path, keys: SiteKeys) -> None:
        self.path = path
        self._head = path.with_suffix(".head")
        self._lock = FileLock(path.with_name(".audit.lock"))
        self._keys = keys

    def add(self, event: str, **details: object) -> None:
        """Append an entry, durably."""
        with self._lock, self.path.open("a+b") as log:
            # Going on from the head keeps a gap visible for good.
            number, previous = max(self._noted_head(), _last_entry(log), key=lambda end: end[0])
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            entry = {"version": _VERSION, "n": number + 1, "time": now, "event": event, **details, "previous": previous}
            line = _line(entry | {"signature": self._keys.signing_key.sign(_digest(entry)).hex()})
            partial = self._head.with_suffix(".partial")  # First, so that a full disk leaves no entry behind an error.
            partial.write_text(json.dumps([number + 1, _hash(line)]), encoding="ascii")
            log.write(line)
            log.flush()
            os.fsync(log.fileno())
            partial.replace(self._head)

    def entries(self) -> Iterator[Entry]:
        """Yield each entry with its ``hash``, and raise at the first that does not verify."""
        head, number, previous = self._noted_head(), 0, ""
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as log:
            for line in log:
                if not line.endswith(
                    b"\n"
                ):  # Being written, or cut by a kill or a full disk: its reply was never sent.
                    break
                number += 1
                entry = self._verified(line, number, previous)
                previous = _hash(line)
                if number == head[0] and previous != head[1]:
                    raise self._broken(f"entry {number} was replaced")
                yield entry | {"hash": previous}
        if number < max(head[0], 1):
            raise self._broken(f"the entries after number {number} are missing")

    def _verified(self, line: bytes, number: int, previous: str) -> Entry:
        try:
            entry: Entry = json.loads(line)
            exact = _line(entry) == line
            signature = bytes.fromhex(entry.pop("signature"))
        except ValueError, KeyError, TypeError, AttributeError, RecursionError:
            raise self._broken(f"line {number} is not an entry") from None
        if not (exact and is_signed(self._keys.card.signing_key, signature, _digest(entry))):
            raise self._broken(f"line {number} was changed")
        if (entry["n"], entry["previous"]) != (number, previous):
            raise self._broken(f"entries were removed or reordered at line {number}")
        return entry

    def _noted_head(self) -> tuple[int, str]:
        try:
            number, digest = json.loads(self._head.read_bytes())
            return int(number), str(digest)
        except FileNotFoundError, ValueError, TypeError:  # It is not synced, so a power cut can empty it.
            return 0, ""

    def _broken(self, how: str) -> BrainibError:
        return BrainibError(f"The audit log {self.path} does not verify: {how}. Compare it with a backup.")


def _last_entry(log: BinaryIO) -> tuple[int, str]:
    """Return the last whole line's number and hash, cutting off what a kill left of a further one."""
    size = log.seek(0, os.SEEK_END)
    for window in (4_096, _TAIL_BYTES):
        log.seek(max(0, size - window))
        *lines, torn = log.read().split(b"\n")
        if len(lines) > 1 or size <= window:
            break
    if torn:
        log.truncate(size - len(torn))
    try:
        return int(json.loads(lines[-1])["n"]), _hash(lines[-1] + b"\n")
    except IndexError, ValueError, KeyError, TypeError:  # Empty, or damaged in a way that `entries` reports.
        return 0, ""


def _line(entry: Entry) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _digest(entry: Entry) -> bytes:
    return digest_of("audit", json.dumps(entry))


def _hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()
