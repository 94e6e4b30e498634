"""A dry run: everything that could stop the site from taking part. No study's data are sent."""

import ssl
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from brainib.display import Display
from brainib.site import FOLDER
from brainib.site.approving import find_study, review_study
from brainib.site.briefing import brief, show_messages
from brainib.site.data import declared_classes, label_values, read_data
from brainib.site.guarantee import on_budget
from brainib_client.agent.connection import Connection, SignOnRefused
from brainib_client.consent.approvals import Approvals
from brainib_client.folder import SiteFolder
from brainib_client.store import MANIFEST
from brainib_client.table import value_key
from brainib_core.errors import BrainibError, listed
from brainib_core.files import is_held
from brainib_core.protocol.fleet import CLOCK_TOLERANCE_SECONDS
from brainib_core.protocol.proposal import SOFTWARE, proposal_id
from brainib_core.training.hardware import DeviceChoice, PrecisionChoice, choose_hardware


class Finding(NamedTuple):
    """The outcome of one check."""

    name: str
    ok: bool
    text: str


def check(
    study: str | Path | None = None,
    *,
    device: DeviceChoice = "auto",
    precision: PrecisionChoice = "auto",
    folder: str | Path = FOLDER,
    quiet: bool = False,
) -> list[Finding]:
    """Check the data, the device, the certificate, the clock and the connection, and show what would leave.

    ``study`` is the start of an ID, or a ``proposal.json``. By default it is the latest offered or approved.
    """
    site, display = SiteFolder.open(folder), Display(quiet)
    findings: list[Finding] = []

    def note(finding: Finding) -> bool:
        findings.append(finding)
        display.say(f"{'ok' if finding.ok else 'PROBLEM':<8}{finding.name:<12}{finding.text}")
        return finding.ok

    def attempt(name: str, probe: Callable[[], str]) -> bool:
        try:
            return note(Finding(name, True, probe()))
        except BrainibError as error:
            return note(Finding(name, False, str(error)))

    if not attempt("Site", lambda: _identity(site)):
        return findings
    prepared = attempt("Data", lambda: _data(site)) and attempt("Classes", lambda: _classes(site))
    attempt("Device", lambda: str(choose_hardware(device, precision)))
    attempt("Audit log", lambda: f"{sum(1 for _ in site.audit.entries())} entries verify")
    heard: dict[str, str] = {}
    if attempt("Connection", lambda: _connection(site, heard)):
        for name, text in heard.items():
            note(Finding(name, True, text))
    if prepared and site.kit_file.exists() and (chosen := find_study(site, study) if study else _latest_study(site)):
        attempt("Study", lambda: _study(site, chosen, display))
    else:
        show_messages(display)
    return findings


def _identity(site: SiteFolder) -> str:
    read_data(site)
    policy = site.settings().policy
    budget = on_budget(policy, Approvals(site).all())
    return (
        f"{site.keys.name}, fingerprint {site.keys.card.fingerprint()}, brainib-fed {SOFTWARE}; policy: min_group "
        f"{policy.min_group}, min_sites {policy.min_sites}" + (budget and f". {budget}")
    )


def _data(site: SiteFolder) -> str:
    manifest, data = site.store().manifest, read_data(site)
    table = site.path / Path(data.participants or "").expanduser()
    if table.is_file() and table.stat().st_mtime > (site.store_path / MANIFEST).stat().st_mtime:
        raise BrainibError(f"{table.name} has changed since the store was built. Run `brainib site prepare`.")
    views = []
    for view, names in zip(manifest.views, manifest.region_names, strict=True):
        order = f"ordered {listed(names, 4)}" if names else f"atlas {view.atlas}" if view.atlas else "numbered"
        views.append(f"{view.regions} regions ({order})")
    left_out = f"{len(manifest.exclusions)} left out ({site.store_path}/exclusions.csv)"
    return f"{len(manifest.subjects)} subjects with {listed(views)}; {left_out}"


def _classes(site: SiteFolder) -> str:
    data, manifest = read_data(site), site.store().manifest
    column, values = label_values(site, data, manifest)
    names = {code: name for name, codes in declared_classes(data, column).items() for code in codes}
    names |= dict.fromkeys(map(value_key, data.ignore), "ignored")
    counts = Counter(names.get(code, code) for code in map(value_key, values))
    counts["without a label"] = len(manifest.subjects) - len(values)
    return f"{column}: {listed(f'{count} {name}' for name, count in counts.most_common() if count)}"


def _connection(site: SiteFolder, heard: dict[str, str]) -> str:
    kit, running = site.kit(), is_held(site.agent_lock)
    with Connection(kit, site.keys, site.settings().network.proxy) as connection:
        try:
            connection.activate()
        except SignOnRefused:
            if running:
                return f"a stock SuperLink answers at {kit.address}; the running agent's log says if it is signed on"
            raise
        if not running:
            connection.deactivate()
    expires = datetime.fromtimestamp(ssl.cert_time_to_seconds(connection.certificate["notAfter"]), UTC)
    heard["Certificate"] = f"issued by the kit's CA, valid until {expires:%Y-%m-%d}"
    off = "less than that" if connection.clock_ahead is None else f"{abs(connection.clock_ahead):.0f} s"
    heard["Clock"] = f"it may be {CLOCK_TOLERANCE_SECONDS} s from the coordinator's, and is {off}"
    agent = "the agent is running" if running else "start the agent with `brainib site start`"
    return f"enrolled at {kit.address}, fingerprint {kit.fingerprint()}; {agent}"


def _latest_study(site: SiteFolder) -> str | None:
    approvals = Approvals(site)
    standing = [approval.text for approval in reversed(approvals.all()) if not approval.withdrawn_at]
    return next(iter([*approvals.offers().values(), *standing]), None)


def _study(site: SiteFolder, text: str, display: Display) -> str:
    approval = Approvals(site).get(proposal_id(text))
    standing = approval and not approval.withdrawn_at and approval.coordinator == site.kit().signing_key
    reviewed = review_study(site, text, accept_exposure=bool(approval and approval.exposed))
    display.say("")
    brief(display, site, reviewed)
    display.say("")
    if reviewed.objections:
        over = f"If that study is over or unwanted: brainib site withdraw {reviewed.id}"
        raise BrainibError(" ".join([*reviewed.objections, over]))
    return f"{reviewed.id} {'is approved' if standing else 'can be approved with `brainib site approve`'}"
