"""Timing the rounds of a study from outside, by when its checkpoint is replaced."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from brainib_server.run_folder import RunFolder


@contextmanager
def timed_rounds(out: Path) -> Iterator[list[float]]:
    """Yield a list that, on exit, holds the seconds of each round but the first."""
    stamps, seconds, over = set(), [], threading.Event()

    def watch() -> None:
        while not over.wait(0.02):
            with suppress(FileNotFoundError):
                stamps.add(RunFolder(out).checkpoint.stat().st_mtime)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield seconds
    finally:
        over.set()
        watcher.join()
    seconds += [after - before for before, after in itertools.pairwise(sorted(stamps))]
