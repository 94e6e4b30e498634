"""Where a coordinator, its sites and its study stand. The study's process writes its part to a file."""

import time
from datetime import UTC, datetime

from pydantic import BaseModel, ValidationError

from brainib_core.files import is_held
from brainib_core.protocol.codes import ADVICE, Code
from brainib_core.protocol.fleet import HEARTBEAT_SECONDS
from brainib_core.protocol.identity import Card
from brainib_server.folder import CoordinatorFolder

COMPUTING = "it is computing."


class SiteProgress(BaseModel):
    """A site in the study. ``approved`` is None until it has answered; ``asked_at`` is set while it owes a reply."""

    card: Card
    approved: bool | None = None
    round: int = 0
    refusal: Code | None = None
    asked_at: float | None = None


class Progress(BaseModel):
    """``progress.json``: the running or the last study. Nothing depends on it but the status.

    While ``selecting``, the rounds are the inner folds'. The model's then count from 0 again.
    """

    out: str
    id: str
    rounds: int
    round: int = 0
    selecting: bool = False
    finished: bool = False
    error: str | None = None
    sites: dict[str, SiteProgress] = {}
    refusals: dict[str, int] = {}
    rounds_timed: int = 0
    seconds_timed: float = 0.0


class SiteStatus(BaseModel):
    """``approved`` and ``round`` are None outside the study. ``holding_up`` says why the study is waiting."""

    fingerprint: str
    enrolled: bool
    connected: bool
    last_seen: datetime | None
    approved: bool | None = None
    round: int | None = None
    waiting_seconds: float | None = None
    holding_up: str | None = None


class Status(BaseModel):
    """``listening`` is about ``coordinator start``, and ``running`` about the study's process."""

    address: str
    fingerprint: str
    certificate_expires: datetime
    listening: bool
    running: bool
    study: Progress | None
    sites: dict[str, SiteStatus]


def read_status(folder: CoordinatorFolder) -> Status:
    """Gather the status from the folder."""
    try:
        study = Progress.model_validate_json(folder.progress.read_bytes())
    except FileNotFoundError, ValidationError:
        study = None
    listening, running = is_held(folder.link_lock), is_held(folder.study_lock)
    members = study.sites if study else {}
    cards = folder.cards() | {name: site.card for name, site in members.items() if running}
    sites = {name: _contact(folder, cards[name], listening) for name in sorted(cards)}
    for name in sites.keys() & members.keys():
        site, member = sites[name], members[name]
        site.approved, site.round = member.approved, member.round
        if running and member.asked_at:
            site.waiting_seconds = round(time.time() - member.asked_at, 1)
            site.holding_up = _why(site, member.refusal, listening)
    return Status(
        address=folder.settings().address,
        fingerprint=folder.fingerprint(),
        certificate_expires=folder.certificate_expiry(),
        listening=listening,
        running=running,
        study=study,
        sites=sites,
    )


def _contact(folder: CoordinatorFolder, card: Card, listening: bool) -> SiteStatus:
    key = card.node_pem()
    seen = folder.seen_file(key).stat() if folder.seen_file(key).exists() else None
    return SiteStatus(
        fingerprint=card.fingerprint(),
        enrolled=folder.card_file(key).exists(),
        connected=bool(listening and seen and seen.st_size and time.time() - seen.st_mtime < 3 * HEARTBEAT_SECONDS),
        last_seen=datetime.fromtimestamp(seen.st_mtime, UTC) if seen else None,
    )


def _why(site: SiteStatus, refusal: Code | None, listening: bool) -> str:
    if not listening:
        return "the coordinator is not listening. Run `brainib coordinator start`."
    if not site.enrolled:
        return "it has been removed. Enroll it again, or go on without it."
    if not site.connected:
        return "it is not connected. Its data manager runs `brainib site start`."
    return ADVICE[refusal] if refusal in (Code.NOT_APPROVED, Code.WITHDRAWN, Code.DISK_FULL) else COMPUTING
