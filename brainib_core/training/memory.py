"""Doing less at once when a GPU's memory runs out."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from brainib_core.logs import log
from brainib_core.training.replay import stop_replays


@dataclass
class Room:
    """How many jobs, and how many subjects of each, go through a model at once. Both only ever fall."""

    batch: int
    least: int = 1
    jobs: int = 1
    effect: str = "changes only the rounding"
    """What smaller batches do to the result, for the log."""

    def run[Result](self, work: Callable[[], Result], subjects: int, jobs: int = 1) -> Result:
        """Repeat ``work`` on so many subjects and jobs until it fits. It reads the sizes here, and starts afresh."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if not (remedy := self._shrink(min(subjects, self.batch), min(jobs, self.jobs))):
                    raise
            log.warning("GPU memory ran out. Going on %s.", remedy)

    def _shrink(self, batch: int, jobs: int) -> str:
        """Give up what changes the result least."""
        if stop_replays():
            return "without CUDA graphs, more slowly"
        if jobs > 1:
            self.jobs = -(-jobs // 2)
            return f"with jobs {self.jobs} at a time, which changes only the rounding"
        if batch > self.least:
            self.batch = max(-(-batch // 2), self.least)
            return f"with batches of {self.batch}, which {self.effect}"
        return ""
