"""Messages' content, in files beside the SuperLink's database, which then holds only their envelopes.

SQLite would write megabytes again each time a message changes state. The files need not be durable: they outlive
either process, and after a power cut the study starts a new Flower run and sites replay.
"""

from pathlib import Path

from flwr.proto.recorddict_pb2 import RecordDict


class Spool:
    """A request and its reply are both filed under the request's ID."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.mkdir(exist_ok=True)

    def put(self, message_id: str, content: RecordDict, *, reply: bool) -> None:
        """File content, before its envelope is stored."""
        self._file(message_id, reply).write_bytes(content.SerializeToString())

    def fill(self, message_id: str, content: RecordDict, *, reply: bool) -> None:
        """Read content into an empty record."""
        content.MergeFromString(self._file(message_id, reply).read_bytes())

    def drop(self, message_id: str = "*") -> None:
        """Delete what is filed under an ID, by default under any."""
        for file in self._path.glob(f"{message_id}.*"):
            file.unlink(missing_ok=True)

    def _file(self, message_id: str, reply: bool) -> Path:
        return self._path / f"{message_id}.{'reply' if reply else 'request'}"
