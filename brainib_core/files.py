"""Writing files so that a kill never leaves half of one, and naming them safely."""

import hashlib
import os
import re
from pathlib import Path


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace ``path`` with ``content``, durably and in one step."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def safe_file_name(name: str) -> str:
    """Return a user's name if it is a harmless file name, and otherwise a distinct harmless one."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]
    return name if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
