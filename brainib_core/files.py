"""Writing files so that a kill never leaves half of one, and naming them safely."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which then replaces ``path`` durably and in one step."""
    partial = path.with_name(f".partial-{path.name}")
    yield partial
    with partial.open("ab") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace ``path`` with ``content``."""
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def safe_file_name(name: str) -> str:
    """Return a user's name if it is a harmless file name, and otherwise a distinct harmless one."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]
    return name if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
