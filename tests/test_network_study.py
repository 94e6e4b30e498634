"""Whole studies, with real processes and TLS."""

import json
import os
import signal
from collections import Counter

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import brainib
from brainib_core.monitoring import is_serving
from brainib_server.checkpoint import load_checkpoint
from brainib_server.run_folder import RunFolder
from helpers import command, explained, outcome, slow
from network import STUDY, until

ROUNDS = 18


@pytest.fixture(scope="module")
def simulated(network, tmp_path_factory):
    out = tmp_path_factory.mktemp("simulated")
    return brainib.simulate(network.scans, network.table, out, rounds=ROUNDS, explain=False, quiet=True).folder


@slow
def test_the_demo_over_the_network_gives_the_demos_results(demo, tmp_path):
    done, local = demo
    for finished in (done, command("demo", "--out", tmp_path / "network", "--network")):
        assert finished.returncode == 0, finished.stderr
    assert outcome(tmp_path / "network") == outcome(local)
    deployed, simulated = explained(tmp_path / "network"), explained(local)
    # Halves of four sites are too few for a deployment's sums.
    assert deployed.summary == simulated.summary.model_copy(update={"min_sites": 3, "splits": []})
    np.testing.assert_equal(deployed.arrays | {"repeats": 0}, simulated.arrays | {"repeats": 0})
    page = (tmp_path / "network" / "report.html").read_text()
    assert all(part in page for part in ("Synthetic data", "network 1", "it needs 6 sites", "replies were masked"))


def test_halves_over_the_network_are_the_simulations(network, tmp_path):
    simulated = brainib.simulate(network.scans, network.table, tmp_path / "local", rounds=3, quiet=True).folder
    with network.running(brainib.coordinator.run, tmp_path / "run", rounds=3, min_sites=2, **STUDY) as future:
        deployed = network.finish(future, accept_exposure=True).folder
    for name in ("edges", "repeatability", "fidelity"):
        assert (deployed / f"explanations/{name}.csv").read_bytes() == (
            simulated / f"explanations/{name}.csv"
        ).read_bytes()
    entries = (entry for site in network.sites.values() for entry in site.audit.entries())
    sent = [e for e in entries if e["event"] == "release" and e["study"] == network.status().study.id]
    ledger = json.loads((deployed / "released.json").read_text())["topics"]
    assert Counter(entry["type"] for entry in sent) == {name: entry["replies"] for name, entry in ledger.items()}
    assert {entry["type"] for entry in sent if not entry["masked"]} == {"describe", "account", "measure", "tabulate"}


def test_kills_and_cuts_in_mid_round_lose_nothing(network, simulated, tmp_path):
    out = tmp_path / "run"
    study = network.launch(None, "run", "--study", simulated / "study.toml", "--out", out, log="killed")

    def done(stage):
        return load_checkpoint(path).round if (path := RunFolder(out).checkpoint_of(stage)).exists() else 0

    def mid_round(stage):
        """Wait for a further round of a stage, in which some site has answered and another has not."""
        begun = done(stage)
        until(lambda: network.approve_offers() or done(stage) > begun)
        network.services["site-2"].send_signal(signal.SIGSTOP)
        until(lambda: [name for name, site in network.status().sites.items() if site.holding_up] == ["site-2"])
        assert network.status().study.selecting == (stage == "selection")

    def cut(upstream, part):
        cuts = []
        network.tap.cuts = lambda up, chunk: up == upstream and part in chunk and not cuts and not cuts.append(1)
        until(lambda: cuts)

    mid_round("selection")
    network.services["site-2"].kill()
    network.start("site-2")
    mid_round("selection")
    os.kill(int(network.said("coordinator", r"process (\d+)")), signal.SIGKILL)
    network.services["site-2"].send_signal(signal.SIGCONT)
    mid_round("selection")
    study.kill()
    study.wait()
    network.services["site-2"].send_signal(signal.SIGCONT)
    assert "Its process was killed" in command("coordinator", "status", "--folder", network.coordinator.path).stdout
    study = network.launch(None, "resume", log="killed")
    cut(False, b"weights")
    cut(True, b"vector")
    mid_round("model")
    network.services[None].kill()  # The supervisor, and with it the SuperLink.
    network.services[None].wait()
    network.start(None)
    network.services["site-2"].send_signal(signal.SIGCONT)
    assert study.wait(180) == 0, network.log("killed").read_text()
    assert outcome(out) == outcome(simulated)
    study_id = network.status().study.id
    entries = [e for site in network.sites.values() for e in site.audit.entries() if e.get("study") == study_id]
    assert sum(entry["event"] == "replay" for entry in entries) >= 4
    released = Counter(entry["type"] for entry in entries if entry["event"] == "release")
    expected = {"train_selection": ROUNDS, "validate": 6 * 2, "train": brainib.Results(simulated).record.rounds}
    assert {name: released[name] / 4 for name in expected} == expected


def test_the_coordinator_receives_no_id_path_or_exception(network, tmp_path):
    network.run(tmp_path / "run", rounds=2)
    site = network.sites["site-3"]
    # With inner folds the approval itself would miss the file, since it draws their blocks.
    with network.running(brainib.coordinator.run, tmp_path / "failing", rounds=2, selection=False, **STUDY) as future:
        array = (site.store_path / "connectivity-0.npy").rename(tmp_path / "aside")
        try:
            with pytest.raises(brainib.BrainibError, match="site-3 answered SITE_FAILURE"):
                network.finish(future)
        finally:
            array.rename(site.store_path / "connectivity-0.npy")
    assert "CANARYFOLDER" in site.error_log.read_text()
    received = b"".join(network.tap.received)
    assert received.count(b"vector") > 4 * 4
    assert b"SITE_FAILURE" in received
    store = site.store()
    scans = [store.connectivity()[0, :4].tobytes(), store.timeseries()[0][0, :4].tobytes()]
    traces = [b"CANARY", b"canary", b"Traceback", b"Error", b".npy", b".tsv", bytes(network.root.parent), *scans]
    assert not [trace for trace in traces if trace in received]
    assert len(network.proxy.carried) > 10_000
    assert b"vector" not in network.proxy.carried


def test_a_study_waits_says_for_whom_and_goes_on_without_a_site_only_as_a_new_run(network, tmp_path, capsys):
    out, options = tmp_path / "run", {"model": "linear", "evaluate": "none"} | STUDY
    leaver = network.sites["site-4"]
    with network.running(brainib.coordinator.run, out, timeout=6, quiet=False, **options) as future:
        until(lambda: network.approve_offers() or (out / "checkpoints").exists())
        brainib.site.withdraw(folder=leaver.path, quiet=True)
        assert "withdrawn" in until(
            lambda: "withdrawn" in (why := network.status().sites["site-4"].holding_up or "") and why
        )
        status = json.loads(command("coordinator", "status", "--json", "--folder", network.coordinator.path).stdout)
        with pytest.raises(brainib.BrainibError, match=r"Gave up after 6 s\. Waiting for site-4: it has withdrawn"):
            future.result()
    assert [(site["connected"], site["approved"]) for site in status["sites"].values()] == [(True, True)] * 3 + [
        (True, False)
    ]
    assert "Waiting for site-4" in capsys.readouterr().out
    with pytest.raises(brainib.BrainibError, match="Waiting for each of site-1, site-2, site-3: it has not approved"):
        brainib.coordinator.resume(without=["SITE-4"], timeout=2, **network.home)
    with network.running(brainib.coordinator.resume, without=["site-4"]) as future:
        results = network.finish(future)
    assert (results.overall.n, list(results.sites.index)) == (42, ["site-1", "site-2", "site-3"])
    assert brainib.load_model(out / "model.safetensors")[1].seed == 1
    with pytest.raises(brainib.BrainibError, match="began from seed 1 with other sites"):
        network.run(tmp_path / "again", seed=1, **options)


def test_sites_whose_regions_disagree_are_found_before_round_1(network, tmp_path):
    manifests = {site.store_path / "store.json": None for site in network.sites.values()}
    for at, path in enumerate(manifests):
        manifests[path] = path.read_text()
        order = "abcdefghijkl" if at else "bacdefghijkl"
        path.write_text(json.dumps(json.loads(manifests[path]) | {"region_names": [list(order)]}))
    try:
        with pytest.raises(brainib.BrainibError, match="different orders: site-1 against site-2, site-3, site-4"):
            network.run(tmp_path / "order")
    finally:
        for path, text in manifests.items():
            path.write_text(text)
    with pytest.raises(brainib.BrainibError, match="OTHER_VIEWS"):
        brainib.coordinator.run(tmp_path / "atlas", preset="abide", atlas="aal", timeout=60, **network.home)
    assert not list(tmp_path.glob("*/checkpoints"))


def test_metrics_and_health_follow_a_run_and_a_renewal(network, tmp_path):
    def scrape(party):
        text = httpx.get(network.said(party, r"Metrics: (\S+)"), trust_env=False).text
        assert "CANARY" not in text
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return {(sample.name, *sample.labels.values()): sample.value for sample in samples}

    before = network.said("coordinator", r"process (\d+)")
    brainib.coordinator.renew(**network.home)
    until(lambda: network.said("coordinator", r"process (\d+)") != before)
    rounds = network.run(tmp_path / "run", rounds=3, explain=False).record.rounds
    home, site = scrape("coordinator"), scrape("site-1")
    assert home[("brainib_coordinator_study_round",)] == rounds
    assert home[("brainib_coordinator_round_seconds_count",)] == 3 + rounds  # The inner folds' count too.
    assert home["brainib_coordinator_site_connected", "site-1"] == site[("brainib_site_connected",)] == 1
    assert site[("brainib_site_round",)] == rounds
    assert site["brainib_site_bytes_total", "sent"] > 10_000
    assert all(is_serving(network.said(party, r"gRPC health: (\S+)")) for party in ("coordinator", "site-1"))
    findings = brainib.site.check(folder=network.sites["site-4"].path, quiet=True)
    assert [finding.name for finding in findings if finding.ok][-4:] == ["Connection", "Certificate", "Clock", "Study"]


@slow
def test_models_are_compared_under_k_fold_at_real_sites(network, tmp_path):
    (study := tmp_path / "study.toml").write_text(f"""
        seed = 77
        folds = 2
        label = {{ positive = "patient", negative = "control" }}
        views = [{{ name = "view-1", regions = {STUDY["regions"]} }}]
        subgroups = {{ column = "age", ranges = {{ adult = [18, 99] }} }}
        explain = {{ splits = 0, gnnexplainer = {{ epochs = 2 }} }}
        training = {{ rounds = 2 }}
        compare = {{ models = ["mgin-paper", "svm"] }}
    """)

    def compare(folder, timeout, quiet):
        return brainib.compare(study, coordinator=folder, quiet=quiet)

    with network.running(compare) as future:
        summary, folds, runs = network.finish(future)
    assert list(summary.index) == ["mgin-paper", "svm"]
    assert folds.groupby("model").n.sum().tolist() == [54, 54]
    assert runs["mgin-paper"].subgroups.n["adult"] == 54
    assert len(runs["mgin-paper"].explanations["gnnexplainer_edges"])
    sent = [entry for entry in network.sites["site-1"].audit.entries() if entry["event"] == "release"]
    assert {"fit", "stratify", "mask"} <= {entry["type"] for entry in sent if entry["masked"]}
