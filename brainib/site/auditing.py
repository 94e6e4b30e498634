"""Showing and verifying a site's audit log."""

from collections import Counter, defaultdict
from pathlib import Path

from rich.filesize import decimal

from brainib.display import Display
from brainib.site import FOLDER
from brainib.site.guarantee import on_budget
from brainib_client.audit import Entry
from brainib_client.consent.approvals import Approvals
from brainib_client.folder import SiteFolder
from brainib_core.errors import BrainibError

_COLUMNS = ("n", "time", "event", "study", "type", "round", "bytes", "group", "digest")
_HIDDEN = {*_COLUMNS, "version", "previous", "hash", "chunk", "roster"}
_SHORT = 8
_TRAFFIC = ("request", "release", "replay", "refusal")


def audit(
    *, last: int = 20, anchor: str | None = None, folder: str | Path = FOLDER, quiet: bool = False
) -> list[Entry]:
    """Verify the whole audit log, show each study's totals and the ``last`` entries, and return every entry.

    ``anchor`` is a hash that an earlier audit printed: the log must still hold that entry and all before it.
    """
    site, display = SiteFolder.open(folder), Display(quiet)
    log = site.audit
    entries = list(log.entries())
    if anchor and not any(entry["hash"] == anchor.strip().casefold() for entry in entries):
        raise BrainibError(f"No entry of {log.path} has that hash, so it was cut or rewritten. Check the whole hash.")
    if last > 0:
        display.table([*map(str.capitalize, _COLUMNS), ""], map(_row, entries[-last:]))
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for entry in (entry for entry in entries if entry["event"] in _TRAFFIC):
        total = totals[entry.get("study", "none named")]
        total[entry["event"]] += entry.get("repeats", 1)
        total["bytes"] += entry["bytes"] if entry["event"] in ("release", "replay") else 0
    epsilons = {entry["study"]: f"{entry['epsilon']:g}" for entry in entries if "epsilon" in entry}
    if totals:
        display.table(
            ["Study", "Requests", "Releases", "Sent again", "Refusals", "Sent", "Epsilon"],
            (
                (study, *(total[event] for event in _TRAFFIC), decimal(total["bytes"]), epsilons.get(study, "none"))
                for study, total in totals.items()
            ),
        )
    if budget := on_budget(site.settings().policy, Approvals(site).all()):
        display.say(budget)
    display.say(
        f"All {len(entries)} entries of {log.path} verify. Keep the last one's hash elsewhere, for --anchor:\n"
        f"  {entries[-1]['hash']}"
    )
    return entries


def _row(entry: Entry) -> list[object]:
    shown = entry | {name: entry[name][:_SHORT] for name in ("study", "digest") if name in entry}
    shown["time"] = entry["time"][:19].replace("T", " ")
    rest = ", ".join(f"{name} {value}" for name, value in entry.items() if name not in _HIDDEN)
    return [*(shown.get(name) or "" for name in _COLUMNS), rest]
