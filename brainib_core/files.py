"""Writing files so that a kill or a power cut never leaves half of one, and naming them safely."""

import errno
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from brainib_core.errors import BrainibError

_INCIDENTAL = {".gitignore", ".DS_Store", "lost+found"}


def is_present(path: Path) -> bool:
    """Say whether a file is there. Where ``Path.exists`` says no because it cannot tell, raise the error."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def is_disk_full(error: BaseException) -> bool:
    """Say whether a write failed for want of space or of quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which then replaces ``path`` durably and in one step."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("ab") as file:
            os.fsync(file.fileno())
    except OSError:
        partial.unlink(missing_ok=True)  # Half a file would keep a full disk full.
        raise
    partial.replace(path)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Make a folder's list of names durable."""
    if os.name == "posix":  # Windows cannot open a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, content: bytes | str, *, secret: bool = False) -> None:
    """Replace ``path`` with ``content``. Only its owner can ever read a ``secret``."""
    with replacing(path) as partial:
        if secret:
            partial.unlink(missing_ok=True)
            partial.touch(0o600)
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def require_secret(path: Path) -> Path:
    """Return the path of a key file, unless other users could read it."""
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise BrainibError(f"Other users can read the keys in {path}. Run: chmod 600 {path}")
    return path


def require_vacant(path: Path, option: str = "--folder") -> None:
    """Refuse to make a folder of other things private, or to write among them."""
    if path.exists() and not (path.is_dir() and {entry.name for entry in path.iterdir()} <= _INCIDENTAL):
        raise BrainibError(f"{path} is not empty. Give {option} a new folder.")


def make_private_folder(path: Path) -> None:
    """Create a folder that only its owner can enter, and that git ignores."""
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o700)
    (path / ".gitignore").write_text("# Keys or subject-level data: never commit or share this folder.\n*\n")


@contextmanager
def exclusive(lock: Path, busy: str) -> Iterator[None]:
    """Hold a lock file, or say ``busy`` if another process does."""
    try:
        held = FileLock(lock).acquire(timeout=0.3)  # Long enough to outwait is_held.
    except Timeout:
        raise BrainibError(busy) from None
    with held:
        yield


def is_held(lock: Path) -> bool:
    """Say whether a live process holds a lock file."""
    try:
        with FileLock(lock).acquire(blocking=False):
            return False
    except Timeout:
        return True


def safe_file_name(name: str) -> str:
    """Return a user's name if it is a harmless file name, and otherwise a distinct harmless one."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]
    return name if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
