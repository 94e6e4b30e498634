"""Keeping the SuperLink's process alive."""

import subprocess
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime

from brainib_core.errors import BrainibError
from brainib_core.files import exclusive, require_secret
from brainib_core.logs import log
from brainib_core.monitoring import serve_health
from brainib_server.folder import HEALTH_PORT, CoordinatorFolder

MISCONFIGURED = 78  # EX_CONFIG of sysexits.h
_WATCH_SECONDS = 0.2
_RESTART_SECONDS = 0.5


def supervise(folder: CoordinatorFolder) -> None:
    """Run the SuperLink until interrupted, restarting it when it dies or its certificate is renewed."""
    settings = folder.settings()
    require_secret(folder.server_key)
    if (expires := folder.certificate_expiry()) < datetime.now(UTC):
        raise BrainibError(f"The certificate expired on {expires:%Y-%m-%d}. Run `brainib coordinator renew`.")
    with (
        exclusive(folder.link_lock, f"The coordinator in {folder.path} is already running."),
        serve_health(settings.monitoring.health, HEALTH_PORT) as report,
    ):
        _run_link(folder, report, first=True)
        while True:
            time.sleep(_RESTART_SECONDS)
            _run_link(folder, report, first=False)


def _run_link(folder: CoordinatorFolder, report: Callable[[bool], None], *, first: bool) -> None:
    certificate, expires = folder.server_key.read_bytes(), folder.certificate_expiry()
    # -P: nothing in the current folder can stand in for a module.
    command = [sys.executable, "-P", "-m", "brainib_server.link", str(folder.path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as link:
        try:
            assert link.stdout
            if (said := link.stdout.readline().strip()) != "ready":
                if link.wait() == MISCONFIGURED or first:
                    raise BrainibError(
                        said or f"The SuperLink did not start. If {folder.database} is damaged, delete it."
                    )
            else:
                log.info("The SuperLink (process %d) is listening on %s.", link.pid, folder.settings().listen_address())
            while link.poll() is None and folder.server_key.read_bytes() == certificate:
                report(datetime.now(UTC) < expires)
                time.sleep(_WATCH_SECONDS)
            log.warning(
                "%s Restarting it.",
                "The SuperLink has a new certificate." if link.poll() is None else "The SuperLink died.",
            )
        finally:
            report(False)
            link.kill()  # Its state is on disk, and sites ask again.
