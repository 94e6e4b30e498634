"""The coordinator's side of a deployment. The functions mirror ``brainib coordinator``."""

from pathlib import Path
from typing import TYPE_CHECKING

from brainib.lazy import lazy_names

if TYPE_CHECKING:
    from brainib.coordinator.bundling import flower_app
    from brainib.coordinator.hosting import enroll, init, remove, renew, start
    from brainib.coordinator.running import resume, run
    from brainib.coordinator.watching import status

__all__ = ["enroll", "flower_app", "init", "remove", "renew", "resume", "run", "start", "status"]

FOLDER = Path("brainib-coordinator")

_HOMES = {
    **dict.fromkeys(("enroll", "init", "remove", "renew", "start"), "brainib.coordinator.hosting"),
    **dict.fromkeys(("resume", "run"), "brainib.coordinator.running"),
    "flower_app": "brainib.coordinator.bundling",
    "status": "brainib.coordinator.watching",
}
__getattr__ = lazy_names(__name__, _HOMES)
