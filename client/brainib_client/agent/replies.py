"""The replies that a site has given in one run. Each place in the run is answered once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from brainib_core.files import is_present, replacing, sync_folder, write_atomically
from brainib_core.protocol.codes import Code, Refusal

_MAGIC = b"brainib-reply-1\n"
_KEPT_ROUNDS = 2  # The coordinator's checkpoint is never more than one round behind.


class Place(NamedTuple):
    """Where a request stands in its run. ``round`` is 0 outside training."""

    kind: str
    round: int = 0
    chunk: int = 0

    def __str__(self) -> str:
        return f"{self.kind}-{self.round}-{self.chunk}"


class Replies:
    """One file a reply: the digest of its request, then the vector as it was sent."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._diverged = path / "diverged"
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)

    def replay(self, place: Place, request: bytes) -> bytes | None:
        """Return the reply already given, or None if the place is still open. Refuse any second question."""
        if is_present(file := self._path / str(place)):
            stored, head = file.read_bytes(), _MAGIC + request
            if not stored.startswith(head):
                raise Refusal(Code.CHANGED_REQUEST)
            return stored[len(head) :]
        if is_present(self._diverged):
            raise Refusal(Code.NOT_FINITE)
        if place.round and place.round < max(self._rounds(place.kind).values(), default=0):
            raise Refusal(Code.ROUND_OVER)
        return None

    @contextmanager
    def keeping(self, place: Place, request: bytes, vector: bytes) -> Iterator[None]:
        """Write a reply, which counts as given once the block has audited it. Drop those that nobody can need again.

        So a full disk neither leaves a reply to be replayed without its release in the log, nor logs one in vain.
        """
        with replacing(self._path / str(place)) as partial:
            partial.write_bytes(_MAGIC + request + vector)
            yield
        for file, round_ in self._rounds(place.kind).items():
            if round_ <= place.round - _KEPT_ROUNDS:
                file.unlink()

    def close(self) -> None:
        """End the run after an overflow. That refusal depends on the data, so it must not be asked for twice."""
        write_atomically(self._diverged, b"")

    def _rounds(self, kind: str) -> dict[Path, int]:
        return {file: int(file.name.split("-")[1]) for file in self._path.glob(f"{kind}-*")}
