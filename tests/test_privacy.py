import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import brainib
from brainib_client.learner import Learner
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.requests import RECORD, Classes, Describe, Description, Evaluate, Job, Measure, Train
from brainib_core.protocol.study import Study
from brainib_server.evaluation import withheld_sites
from helpers import bare_cohort, edited, gate_of, pooled_features, reasons, run, vector

STUDY = Study(label={"positive": "a", "negative": "b"}, views=[{"name": "v", "regions": 3}])
DIGEST, OWN, OTHER = STUDY.digest(), Job(held_out="here", subjects=40), Job(held_out="there", subjects=40)
JOBS = [Job(held_out=None, subjects=80), OWN, OTHER]


def gate(positives=6, negatives=6):
    return gate_of(STUDY, positives, negatives)


def refusal(action, *arguments):
    with pytest.raises(Refusal) as caught:
        action(*arguments)
    return caught.value.code


@pytest.mark.parametrize(
    ("request_", "classes", "code"),
    [
        (Describe(study="another"), (6, 6), Code.OTHER_STUDY),
        (Evaluate(study=DIGEST, jobs=[OTHER]), (6, 6), Code.NOT_IN_STUDY),
        (Measure(study=DIGEST, jobs=[OWN, OTHER]), (6, 6), Code.NOT_IN_STUDY),
        (Train(study=DIGEST, jobs=JOBS, round=STUDY.training.rounds + 1), (6, 6), Code.NOT_IN_STUDY),
        (Train(study=DIGEST, jobs=[OTHER, OTHER], round=1), (6, 6), Code.NOT_IN_STUDY),
        (Train(study=DIGEST, jobs=JOBS, round=1), (2, 2), Code.GROUP_TOO_SMALL),
        (Evaluate(study=DIGEST, jobs=[OWN]), (2, 2), Code.GROUP_TOO_SMALL),
        (Measure(study=DIGEST, jobs=[OWN]), (4, 60), Code.GROUP_TOO_SMALL),
    ],
)
def test_the_gate_refuses_what_the_study_does_not_allow(request_, classes, code):
    assert refusal(gate(*classes).admit, request_.model_dump_json(), bytes(16 * len(request_.jobs))) == code


def test_the_gate_releases_only_the_declared_shape():
    request = Measure(study=DIGEST, jobs=[OWN])
    assert len(gate().release(request, np.ones(5))) == 40
    assert refusal(gate().release, request, np.ones(12)) == Code.NOT_IN_STUDY
    assert refusal(gate().release, request, np.full(5, np.nan)) == Code.NOT_FINITE
    assert refusal(gate().admit, request.model_dump_json(), bytes(15)) == Code.MALFORMED_REQUEST


@given(st.one_of(st.text(), st.binary(), st.none(), st.just("[" * 100_000), st.just(pickle.dumps(print))))
def test_anything_but_a_request_is_refused(text):
    assert refusal(gate().admit, text, b"") == Code.MALFORMED_REQUEST


def test_each_site_is_handed_its_own_subjects_only(clean):
    for site, size in zip(clean.sites.index, (24, 20, 16), strict=True):
        subjects = brainib.Store(clean.folder / "sites" / site).manifest.subjects
        assert [subject.covariates["site"] for subject in subjects] == [site] * size


def test_no_id_or_path_is_in_a_reply_or_outside_the_sites_folder(cohort, tmp_path, traffic):
    scans = tmp_path / "CANARYFOLDER"
    scans.mkdir()
    for path in cohort[0].iterdir():
        shutil.copy(path, scans / path.name.replace("sub-", "sub-CANARY"))
    table = tmp_path / "table.csv"
    table.write_text(cohort[1].read_text().replace("sub-", "CANARY"))
    out = run(scans, table, tmp_path / "run", model="brainib", rounds=2, explain=True, report=True).folder
    files = filter(Path.is_file, out.rglob("*"))
    holders = {path.relative_to(out).parts[0] for path in files if b"CANARY" in path.read_bytes()}
    assert holders == {"sites"}
    assert (out / "sites").stat().st_mode & 0o077 == 0
    assert {request["kind"] for _, request, _ in traffic} == {
        "describe",
        "account",
        "tabulate",
        "train",
        "validate",
        "level",
        "evaluate",
        "measure",
        "recall",
        "rank",
        "survey",
        "compare",
        "probe",
    }
    for *_, reply in traffic:
        assert [(name, list(record)) for name, record in reply.content.items()] == [(RECORD, ["vector"])]
        assert b"CANARY" not in reply.content[RECORD]["vector"]


def test_an_exception_leaves_as_a_code_and_its_text_stays(cohort, tmp_path, traffic, monkeypatch):
    def fail(*_):
        raise KeyError("CANARY")

    monkeypatch.setattr(Learner, "train", fail)
    with pytest.raises(brainib.BrainibError, match="SITE_FAILURE") as caught:
        run(*cohort, tmp_path / "run")
    assert "CANARY" not in f"{caught.value}{traffic}"
    assert any("CANARY" in log.read_text() for log in tmp_path.glob("run/sites/*/errors.log"))


def test_a_site_adds_zeros_for_its_own_fold_and_for_an_edge_that_few_of_its_subjects_have(cohort, tmp_path, traffic):
    scans = shutil.copytree(cohort[0], tmp_path / "scans")
    for path in sorted(scans.iterdir())[1:24]:  # At site-1, only the first subject has region 1.
        series = np.loadtxt(path, skiprows=1)
        series[:, 0] = 0
        np.savetxt(path, series)
    run(scans, cohort[1], tmp_path / "run", {"model": {"name": "linear", "prior_variance": 1e15}}, rounds=1)
    ((request, reply),) = [(q, reply) for site, q, reply in traffic if site == "site-1" and q["kind"] == "train"]
    jobs = dict(zip([job["held_out"] for job in request["jobs"]], vector(reply).reshape(4, -1), strict=True))
    assert not jobs["site-1"].any()
    assert not jobs[None][3:15].any()
    assert jobs[None][15:].all()


@pytest.mark.parametrize("model", ["linear", "brainib"])
def test_subtracting_two_folds_does_not_give_a_sites_first_gradient(tmp_path, traffic, model):
    files = brainib.SyntheticCohort(sites=(60,) * 4 + (10,), regions=20).write(tmp_path)
    run(*files, tmp_path / "run", model=model, rounds=1)
    trained = [entry for entry in traffic if entry[1]["kind"] == "train"]
    sent = [np.frombuffer(q["weights"], "<f4").reshape(len(q["jobs"]), -1) for _, q, _ in trained]
    starts = np.concatenate(sent)[:, :100]
    assert len(np.unique(starts, axis=0)) == len(starts) // 5  # Nor do any two inner folds start alike.
    replies = {site: vector(reply).reshape(6, -1)[:, 3:] for site, q, reply in trained if q["stage"] == "model"}
    total, own = sum(replies.values()), replies["site-5"][0]
    assert np.linalg.norm(total[0] - total[5] - own) > np.linalg.norm(own)


def relabelled(cohort, tmp_path, site, patients):
    def change(frame):
        rows = frame.index[frame.site == site]
        frame.loc[rows, "diagnosis"] = ["patient"] * patients + ["control"] * (len(rows) - patients)

    return run(cohort[0], edited(cohort[1], tmp_path / "table.csv", change), tmp_path / "run")


def test_a_small_class_is_withheld_and_so_is_a_site_that_would_give_it_away(cohort, tmp_path, traffic):
    results = relabelled(cohort, tmp_path, "site-2", 3)
    by_class = results.sites[
        ["accuracy", "sensitivity", "specificity", "balanced_accuracy", "f1", "auc", "majority_rate"]
    ]
    assert by_class.isna().sum(axis=1).to_dict() == {"site-1": 0, "site-2": 7, "site-3": 7}
    assert "fewer than 5" in results.sites.note["site-2"]
    assert results.sites.note["site-3"] == results.sites.note["site-2"]
    assert [site for site, request, _ in traffic if request["kind"] == "measure"] == ["site-1"]
    assert (results.overall.n, results.overall.within_site_auc_n) == (60, 24)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)).filter(lambda s: sum(s) >= 5), min_size=2))
def test_what_subtraction_leaves_never_holds_a_small_class(sites):
    descriptions = {str(index): gate(*sizes).description for index, sizes in enumerate(sites)}
    withheld = withheld_sites(descriptions, STUDY)
    left = np.sum([sites[int(site)] for site in withheld] or [(0, 0)], axis=0)
    assert len(withheld) == len(sites) or not any(0 < size < 5 for size in left)


def test_a_lone_patient_cannot_be_read_from_the_difference_between_two_models(tmp_path):
    files = brainib.SyntheticCohort(sites=(16, 16, 12), regions=60).write(tmp_path)
    results = relabelled(files, tmp_path, "site-3", 1)
    features, labels = pooled_features(results, "diagnosis", "patient")["site-3"]
    final, fold = (load_file(results.folder / f"{name}.safetensors")["weight"] for name in ("model", "folds/site-3"))
    assert abs(np.corrcoef(final - fold, features[labels][0])[0, 1]) < 0.2
    assert reasons(results) == {"sub-0033": "scored but not trained on"}
    assert results.overall.n == 44


@pytest.mark.parametrize(
    ("positives", "negatives", "trained"), [(5, 200, 205), (4, 4, 8), (0, 5, 5), (3, 17, 17), (9, 1, 9), (2, 3, 0)]
)
def test_who_is_trained_on(positives, negatives, trained):
    assert bare_cohort(positives, negatives).trainable(5).sum() == trained


@pytest.mark.parametrize("model", ["linear", "brainib", "brainib-paper"])
def test_a_site_with_nobody_to_train_on_is_still_scored(tmp_path, model):
    files = brainib.SyntheticCohort(sites=(16, 16, 5), regions=8).write(tmp_path)
    results = run(*files, tmp_path / "run", model=model, rounds=2)
    assert (results.overall.n, len(results.exclusions)) == (37, 5)


def test_a_site_with_one_class_trains_and_its_undefined_figures_are_null(cohort, tmp_path):
    results = relabelled(cohort, tmp_path, "site-3", 0)
    site = results.record.sites["site-3"]
    assert (site.n, site.auc, site.sensitivity, site.specificity) == (16, None, None, site.accuracy)
    assert "one class" in site.note
    assert results.overall.n == 60


def test_a_site_smaller_than_min_group_releases_nothing(cohort, tmp_path, traffic):
    def split(frame):
        frame.loc[:2, "site"] = "tiny"

    results = run(cohort[0], edited(cohort[1], tmp_path / "table.csv", split), tmp_path / "run")
    sent = [vector(reply).tolist() for site, _, reply in traffic if site == "tiny"]
    assert sent == [[*Description(0, Classes.SMALL), 0, 0]]
    assert (results.overall.n, results.record.sites["tiny"].n) == (57, None)
    assert list(reasons(results).values()) == ["site too small"] * 3
