"""Cohorts that do not fit in memory, replies that must not pile up, and the sizes of messages."""

import json
import multiprocessing
import sys
import threading
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ConfigRecord, RecordDict

import brainib
from brainib.grid import LocalGrid
from brainib_client import scratch
from brainib_client.agent.custodian import Custodian
from brainib_client.agent.metrics import SiteMetrics
from brainib_core.connectome import slabs
from brainib_core.explain import plan
from brainib_core.model_header import read_header
from brainib_core.models.registry import state_size
from brainib_core.protocol.jobs import planned_jobs
from brainib_core.protocol.layouts import Layouts
from brainib_core.protocol.requests import REQUEST, Fit, Rank, Train, topic
from brainib_core.protocol.sizes import largest_messages
from brainib_core.training.hardware import choose_hardware
from brainib_server import checkpoint
from brainib_server.seal import Seal
from helpers import explained, outcome, run, vector
from hospitals import approve, training
from scale import Size, limit_memory, write_cohort

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
ROOM_MEGABYTES = 44


def assert_same(first, second):
    assert outcome(first) == outcome(second)
    np.testing.assert_equal(explained(first).arrays, explained(second).arrays)
    assert explained(first).summary == explained(second).summary


def study_of(folder, out):
    cohort, settings = (folder / "scans", folder / "participants.csv"), {"explain": {"splits": 0}}
    run(*cohort, folder / out, settings, explain=True, rounds=3, evaluate="kfold", folds=2, workers=1)


def study_in_little_memory(root):
    """The thresholds shrink with the limit, so that a small store is enough to pass it."""
    scratch.IN_MEMORY_BYTES, slabs.SLAB_VALUES, plan.MAX_MEASURED_REGIONS = 500_000, 50_000, 0
    threading.stack_size(2**20)
    write_cohort(root / "tiny", Size(20, 1, 180))
    study_of(root / "tiny", "warm-up")
    limit_memory(ROOM_MEGABYTES)
    study_of(root, "limited")
    with pytest.raises(MemoryError):
        brainib.Store(root / "limited" / "sites" / "site-1").connectivity().copy()


@on_linux
def test_a_site_whose_edges_do_not_fit_in_memory_gives_the_same_results(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "MAX_MEASURED_REGIONS", 0)  # At this size they take long. The next test has them.
    write_cohort(tmp_path, Size(720, 1, 180))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(study_in_little_memory, tmp_path).result()
    study_of(tmp_path, "free")
    assert_same(tmp_path / "limited", tmp_path / "free")


def test_slabs_and_files_change_no_bit_of_the_default_model(tmp_path, monkeypatch):
    scans, table = brainib.SyntheticCohort(sites=(30, 12), regions=24).write(tmp_path)
    series = np.loadtxt(gappy := scans / "sub-0002_timeseries.tsv", skiprows=1)
    np.savetxt(gappy, series * (np.arange(24) != 3), delimiter="\t")
    settings = {"selection": {"strengths": [1.0]}, "explain": {"splits": 0}}
    options = {"model": "brainib", "rounds": 1, "explain": True, "regress": "age", "workers": 1}
    run(scans, table, tmp_path / "whole", settings, **options)
    monkeypatch.setattr(scratch, "IN_MEMORY_BYTES", 1_000)
    monkeypatch.setattr(slabs, "SLAB_VALUES", 1_000)
    run(scans, table, tmp_path / "slabs", settings, **options)
    assert_same(tmp_path / "whole", tmp_path / "slabs")


@on_linux
def test_working_files_have_no_name_and_go_when_a_subject_is_forgotten(hospitals, monkeypatch):
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line for line in lines if str(site.path) in line and ".npy" not in line]

    monkeypatch.setattr(scratch, "IN_MEMORY_BYTES", 1_000)
    approve(site := hospitals.here, proposal := hospitals.propose())
    request, weights = training(proposal)
    record = ConfigRecord({"request": request.model_dump_json(), "weights": weights})
    Seal(proposal, hospitals.coordinator.signing_key()).sign(record, record["request"], weights)
    custodian = Custodian(site, choose_hardware("cpu", "float32", 1), SiteMetrics(site))
    custodian.answer(record)
    assert mapped()
    assert all(line.endswith("(deleted)") for line in mapped())
    brainib.site.forget("sub-0001", folder=site.path, quiet=True)
    custodian.tidy()
    assert not mapped()


def test_a_folder_that_cannot_take_working_files_is_named(tmp_path):
    with pytest.raises(brainib.BrainibError, match=r"gone has no room for 40\.0 MB"):
        scratch.Scratch(tmp_path / "gone").array(1_000, 10_000)


def test_replies_do_not_pile_up_in_a_simulation():
    answered, collected = [], 0
    apps = {str(site): lambda message, context: answered.append(message) or message for site in range(100)}
    with LocalGrid(apps, parallel=2) as grid:
        messages = [grid.create_message(RecordDict(), "query", node, "") for node in grid.get_node_ids()]
        waiting = list(grid.push_messages(messages))
        while waiting:
            for reply in grid.pull_messages(waiting):
                assert len(answered) - collected <= 4
                waiting.remove(reply.metadata.message_id)
                collected += 1
    assert collected == 100


def test_a_simulation_that_skips_checkpoints_keeps_the_last(cohort, clean, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SMALL_BYTES", 0)
    monkeypatch.setattr(checkpoint, "_BYTES_A_SECOND", 0)
    assert outcome(run(*cohort, tmp_path).folder) == outcome(clean.folder)
    assert checkpoint.load_checkpoint(tmp_path / "checkpoints" / "latest.safetensors").round == clean.record.rounds


def test_every_message_keeps_to_its_stated_size(tmp_path, traffic):
    """This model is smaller than its replies on moments."""
    cohort, chunk = brainib.SyntheticCohort(sites=(20, 20), regions=30).write(tmp_path), 22_000
    settings = {
        "model": {"name": "gcn", "hidden": 2, "layers": 1},
        "protocol": {"chunk_megabytes": chunk / 1e6},
        "selection": {"enabled": True, "strengths": [1.0]},
        "explain": {"splits": 1, "gnnexplainer": {"epochs": 1}},
    }
    run(*cohort, tmp_path / "run", settings, explain=True, rounds=1, harmonize="pooled", workers=1)
    seen = defaultdict(int)
    for _, fields, reply in traffic:
        size = max(len(fields.pop("weights")), vector(reply).nbytes)
        request = REQUEST.validate_json(json.dumps(fields))
        seen[topic(request)] = max(seen[topic(request)], size)
        assert size <= chunk or not isinstance(request, Fit | Train | Rank)
    study = read_header(tmp_path / "run" / "model.safetensors").study
    layouts = Layouts(study, state_size(study.model, study.regions, study.extras))
    stated = largest_messages(
        study, layouts, lambda stage: planned_jobs(study, stage, ["site-1", "site-2"], 1), "site-1"
    )
    assert {"fit", "train", "rank", "validate", "survey", "compare", "mask", "probe"} <= stated.keys()
    assert {name: seen[name] for name in stated} == stated
    assert all(size <= chunk for name, size in seen.items() if name not in stated)
