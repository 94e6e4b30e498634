"""The apps under stock Flower: ``flwr run`` on a ``flower-superlink``, with real processes and TLS."""

import re

import pytest
from flwr.app import ConfigRecord, Context, Message, Metadata, RecordDict

import brainib
from brainib import flower_apps
from brainib_core.protocol.codes import Code
from brainib_core.protocol.fleet import PREFIX, ObjectRoute, Route
from brainib_core.protocol.requests import MESSAGE_TYPE, RECORD
from brainib_server.seal import Seal
from helpers import outcome, slow
from hospitals import approve, training
from network import STUDY
from stock_flower import StockFlower


def declare_public(site):
    site.settings_file.write_text(f"{site.settings_file.read_text()}\n[policy]\npublic_data = true\n")


def written_app(network, root, capsys, settings):
    """Write the app, and return it with the registrations that it printed and the same study's ordinary run."""
    (study := root / "study.toml").write_text(f"model.name = 'linear'\nexplain.enabled = false\n{settings}")
    ordinary = network.run(root / "ordinary", study=study).folder
    app = brainib.coordinator.flower_app(
        root / "app", root / "run", study=study, folder=network.coordinator.path, **STUDY
    )
    return app, re.findall("flwr supernode register .*", capsys.readouterr().out), ordinary


@pytest.mark.parametrize("lossy", [False, pytest.param(True, marks=slow)])
def test_flwr_run_with_our_agents_gives_the_coordinators_run(network, tmp_path, capsys, lossy):
    app, registrations, ordinary = written_app(network, tmp_path, capsys, "seed = 41\ntraining.rounds = 2")
    # A request and a reply are lost: Flower offers each once.
    breaks = [(False, b"weights"), (True, b"/push-messages")] * lossy

    def cuts(upstream, chunk):
        return any(up == upstream and part in chunk and not breaks.remove((up, part)) for up, part in list(breaks))

    streams = len(network.tap.received)
    with StockFlower(network, app) as flower:
        for line in registrations:
            flower.call(line)
        network.tap.cuts = cuts
        log = flower.run()
        finding = next(
            f for f in brainib.site.check(folder=network.sites["site-1"].path, quiet=True) if f.name == "Connection"
        )
    network.ready()
    assert (tmp_path / "run" / "report.html").exists(), log
    assert outcome(tmp_path / "run") == outcome(ordinary)
    assert {path.name for path in (tmp_path / "run").rglob("*")} == {path.name for path in ordinary.rglob("*")}
    assert (breaks, finding.ok, network.status().study.finished) == ([], True, True)
    routes = set(re.findall(rb"POST (\S+) HTTP/1.1", b"".join(network.tap.received[streams:])))
    assert {(PREFIX + route).encode() for route in ObjectRoute} < routes
    assert routes <= {(PREFIX + route).encode() for route in (*Route, *ObjectRoute)}  # Never the bundle's.
    for site in network.sites.values():
        entries = [entry for entry in site.audit.entries() if entry.get("study") == network.status().study.id]
        events = [entry["event"] for entry in entries]
        assert events.index("offered") < events.index("approved") < events.index("release")
        assert [entry["masked"] for entry in entries if entry["event"] == "release" and entry["type"] == "train"] == [
            True
        ] * 2


def test_the_client_app_answers_only_for_a_site_that_declares_its_data_public(hospitals):
    site, proposal = hospitals.here, hospitals.propose()
    approve(site, proposal)
    request, weights = training(proposal)
    record = ConfigRecord({"request": request.model_dump_json(), "weights": weights})
    Seal(proposal, hospitals.coordinator.signing_key()).sign(record, record["request"], weights)

    def reply(node_config):
        metadata = Metadata(1, "1", 1, 2, "", "", 2e9, 60.0, MESSAGE_TYPE)
        context = Context(1, 2, node_config, RecordDict(), {"brainib-site": str(site.path), "public_data": True})
        return flower_apps.client(Message(RecordDict({RECORD: record}), metadata=metadata), context)

    own = {"brainib-site": str(site.path)}
    assert [reply(config).error.code for config in ({}, {"brainib-site": "absent"}, own)] == [Code.NOT_PUBLIC] * 3
    assert list(site.audit.entries())[-1]["code"] == "NOT_PUBLIC"
    declare_public(site)
    assert reply(own).content[RECORD]["vector"] == hospitals.ask(proposal).tobytes()


def test_an_app_is_not_written_among_other_files_or_around_its_run(hospitals, tmp_path):
    options = STUDY | {"folder": hospitals.coordinator.path}
    with pytest.raises(brainib.BrainibError, match="is not empty"):
        brainib.coordinator.flower_app(tmp_path, tmp_path / "run", **options)
    with pytest.raises(brainib.BrainibError, match="Give an --out outside"):
        brainib.coordinator.flower_app(tmp_path / "app", tmp_path / "app" / "run", **options)


@slow
def test_a_stock_supernode_takes_part_only_with_public_data_and_a_killed_agent_returns(network, tmp_path, capsys):
    app, registrations, ordinary = written_app(network, tmp_path, capsys, "seed = 42\ntraining.rounds = 2")
    site = network.sites["site-1"]
    settings = site.settings_file.read_text()
    with StockFlower(network, app) as flower:
        flower.callback(site.settings_file.write_text, settings)
        for line in registrations[1:]:
            flower.call(line)
        flower.supernode("site-1")
        assert "site-1 answered NOT_PUBLIC" in flower.run()
        declare_public(site)
        network.services["site-2"].kill()
        network.start("site-2")
        log = flower.run()
    assert (tmp_path / "run" / "report.html").exists(), log
    assert outcome(tmp_path / "run") == outcome(ordinary)
