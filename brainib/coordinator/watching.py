"""Showing where the coordinator, its sites and its study stand."""

from datetime import UTC, datetime
from pathlib import Path

from brainib.coordinator import FOLDER
from brainib.display import Display
from brainib_server.folder import CoordinatorFolder
from brainib_server.status import Progress, SiteStatus, Status, read_status

_RENEW_DAYS = 30


def status(*, folder: str | Path = FOLDER, quiet: bool = False) -> Status:
    """Show and return each site's contact, approval and round, and whom the study is waiting for."""
    state, display = read_status(CoordinatorFolder.open(folder)), Display(quiet)
    listening = "is listening" if state.listening else "is not listening: run `brainib coordinator start`"
    soon = (state.certificate_expires - datetime.now(UTC)).days < _RENEW_DAYS
    display.say(
        f"The coordinator of {state.address} {listening}. Its fingerprint is {state.fingerprint}.\nIts certificate "
        f"runs until {state.certificate_expires:%Y-%m-%d}.{' Run `brainib coordinator renew`.' if soon else ''}"
    )
    display.say(_study(state.study, state.running) if state.study else "No study has been run.")
    if not state.sites:
        display.say("No site is enrolled.")
        return state
    header = ["Site", "Connected", "Approved", "Round", "Last seen (UTC)", "Fingerprint"]
    display.table(header, ([name, *_cells(site)] for name, site in state.sites.items()))
    for name, site in state.sites.items():
        if site.holding_up:
            display.say(f"Waiting for {name} for {site.waiting_seconds:.0f} s: {site.holding_up}")
    return state


def _study(study: Progress, running: bool) -> str:
    head, stage = f"Study {study.id} in {study.out}", " of the inner folds" * study.selecting
    if running:
        later = " The model's own rounds follow." * study.selecting
        return f"{head} is running: {study.round} of at most {study.rounds} rounds{stage} are done.{later}"
    if study.finished:
        return f"{head} has finished."
    why = study.error or "Its process was killed."
    return f"{head} stopped after round {study.round}{stage}. {why}\n`brainib coordinator resume` goes on with it."


def _cells(site: SiteStatus) -> list[object]:
    words = {True: "yes", False: "no", None: "-"}
    seen = f"{site.last_seen:%Y-%m-%d %H:%M:%S}" if site.last_seen else "never"
    connected = words[site.connected] if site.enrolled else "removed"
    return [connected, words[site.approved], "-" if site.round is None else site.round, seen, site.fingerprint]
