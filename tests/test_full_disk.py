"""A site whose disk is full. A link to /dev/full stands where it would write, so the kernel gives the error."""

import hashlib
from contextlib import contextmanager
from pathlib import Path

import pytest

import brainib
from brainib_client.consent.approvals import Approvals
from brainib_core.protocol.codes import Code
from helpers import outcome
from hospitals import approve
from network import STUDY, until

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@contextmanager
def no_room_for(path):
    path.parent.mkdir(exist_ok=True)
    path.symlink_to("/dev/full")
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def test_whichever_write_fails_nothing_leaves_and_the_reply_is_later_released_once(hospitals):
    site, proposal = hospitals.here, hospitals.propose()
    with no_room_for(site.path / "audit.partial"):
        assert hospitals.refusal(proposal) == Code.DISK_FULL
    assert not list(site.offers.iterdir())  # An offer that the log lacks would never be entered.
    approval = Approvals(site).file(study_id := approve(site, proposal))
    reply = approval.with_name("replies") / ".partial-train-1-0"
    for path in (site.path / "audit.partial", approval.with_name(".partial-approval.json"), reply):
        with no_room_for(path):
            assert hospitals.refusal(proposal) == Code.DISK_FULL
        assert Approvals(site).get(study_id).summed == (path == reply)
    assert not list(reply.parent.iterdir())
    vector, entries = hospitals.ask(proposal), list(site.audit.entries())
    sent = [(entry["event"], entry["digest"]) for entry in entries if entry["event"] in ("release", "replay")]
    assert sent == [("release", hashlib.sha256(vector).hexdigest())]
    assert [entry["code"] for entry in entries if entry["event"] == "refusal"] == ["DISK_FULL"] * 2
    assert not site.error_log.exists()


def test_a_study_waits_for_a_full_disk_says_so_and_goes_on(network, tmp_path, capsys):
    site, options = network.sites["site-2"], {"model": "linear", "rounds": 3, "explain": False, "seed": 31}
    with network.running(brainib.coordinator.run, tmp_path / "run", quiet=False, **STUDY | options) as future:
        brainib.site.approve(*until(Approvals(site).offers), yes=True, folder=site.path, quiet=True)
        with site.audit._lock:  # The other sites have yet to approve, so every round is still to come.
            (full := site.path / "audit.partial").symlink_to("/dev/full")
        try:
            until(lambda: network.approve_offers() or "Waiting for site-2: its disk is full" in capsys.readouterr().out)
            assert "disk is full" in network.status().sites["site-2"].holding_up
            assert network.said("site-2", "The disk that holds .* is full")
        finally:
            full.unlink()
            network.finish(future)
    simulated = brainib.simulate(network.scans, network.table, tmp_path / "local", quiet=True, **options)
    assert outcome(tmp_path / "run") == outcome(simulated.folder)
    (refusals,) = [entry for entry in site.audit.entries() if entry.get("code") == "DISK_FULL"]
    assert refusals["repeats"] == network.status().study.refusals["DISK_FULL"]
