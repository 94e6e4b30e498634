"""A hospital's side of a deployment. The functions mirror ``brainib site``."""

from pathlib import Path
from typing import TYPE_CHECKING

from brainib.lazy import lazy_names

if TYPE_CHECKING:
    from brainib.site.approving import approve, withdraw
    from brainib.site.auditing import audit
    from brainib.site.checking import check
    from brainib.site.joining import init, join, start
    from brainib.site.predicting import predict
    from brainib.site.preparing import forget, prepare

__all__ = ["approve", "audit", "check", "forget", "init", "join", "predict", "prepare", "start", "withdraw"]

FOLDER = Path("brainib-site")

_HOMES = {
    "approve": "brainib.site.approving",
    "audit": "brainib.site.auditing",
    "check": "brainib.site.checking",
    "forget": "brainib.site.preparing",
    "init": "brainib.site.joining",
    "join": "brainib.site.joining",
    "predict": "brainib.site.predicting",
    "prepare": "brainib.site.preparing",
    "start": "brainib.site.joining",
    "withdraw": "brainib.site.approving",
}
__getattr__ = lazy_names(__name__, _HOMES)
