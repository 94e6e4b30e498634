"""Waiting out a full disk. Nothing leaves that has not been recorded, so the site refuses until there is room."""

from collections.abc import Iterator
from contextlib import contextmanager

from brainib_client.agent.metrics import SiteMetrics
from brainib_client.folder import SiteFolder
from brainib_core.files import is_disk_full
from brainib_core.logs import log
from brainib_core.protocol.codes import Code, Refusal


class FullDisk:
    """Counts the refusals that the audit log has no room for."""

    def __init__(self, folder: SiteFolder, metrics: SiteMetrics) -> None:
        self._folder = folder
        self._metrics = metrics
        self._refusals = 0

    @contextmanager
    def as_refusal(self) -> Iterator[None]:
        """Turn a write that finds no room into a refusal, after which the coordinator asks again."""
        try:
            yield
        except OSError as error:
            if not is_disk_full(error):
                raise
            if not self._refusals:
                log.warning(
                    "The disk that holds %s is full, so nothing is sent and the study waits. Make room, without "
                    "deleting anything in that folder, and it goes on by itself.",
                    self._folder.path,
                )
            self._refusals += 1
            self._metrics.refusals.labels(Code.DISK_FULL.name).inc()
            raise Refusal(Code.DISK_FULL) from None

    def audit(self) -> None:
        """Enter the refusals so far."""
        if self._refusals:
            self._folder.audit.add("refusal", code=Code.DISK_FULL.name, repeats=self._refusals)
            self._refusals = 0
            log.info("The disk has room again.")
