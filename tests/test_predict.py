"""Scoring new subjects at a site."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import brainib
from brainib import BrainibError
from brainib_client.learner import Learner
from brainib_core.model_file import load_model
from helpers import command, edited, run
from hospitals import approve


class Newcomer:
    """A site that took no part in training, with 30 reference scans and 20 new ones, and no table."""

    def __init__(self, root, scans, model):
        self.folder, self.model, self.reference, self.new = root / "site", model, root / "reference", root / "new"
        brainib.site.init("newcomer", folder=self.folder, quiet=True)
        for folder, paths in ((self.reference, scans[:30]), (self.new, scans[30:50])):
            folder.mkdir()
            for path in paths:
                shutil.copy(path, folder)

    def predict(self, scans=None, **options):
        return brainib.site.predict(self.model, scans or self.new, folder=self.folder, quiet=True, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    scans, table = brainib.SyntheticCohort(sites=(50, 30, 30), regions=12, effect=0.7).write(root)
    results = run(scans, table, root / "run", {"model": "brainib", "selection": {"strengths": [1]}}, rounds=6)
    return sorted(scans.iterdir()), pd.read_csv(table), results


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A cohort with few patients. Its first site has an extreme age, a missing one, a third sex and a lost region."""
    root = tmp_path_factory.mktemp("awkward")
    scans, table = brainib.SyntheticCohort(sites=(32, 30, 30), regions=12, prevalence=(0.3,) * 3).write(root)
    rows = pd.read_csv(table, dtype=str)
    rows.loc[0, "age"], rows.loc[1, "age"], rows.loc[2, "sex"] = "400", "", "9"
    rows.to_csv(table, index=False)
    path = scans / "sub-0004_timeseries.tsv"
    pd.read_csv(path, sep="\t").assign(region_3=0).to_csv(path, sep="\t", index=False)
    return sorted(scans.iterdir()), table


@pytest.fixture(scope="module")
def regressing(awkward, tmp_path_factory):
    settings = {"features": {"regress": True}, "evaluate": "none"}
    return run(awkward[0][0].parent, awkward[1], tmp_path_factory.mktemp("regressing") / "run", settings).folder


@pytest.fixture
def listed(awkward, regressing, tmp_path):
    """A newcomer with a frozen reference, for a model that regresses, and a table without sites or labels."""
    site = Newcomer(tmp_path, awkward[0], regressing)
    site.table = edited(awkward[1], tmp_path / "new.csv", lambda rows: rows.drop(columns=["site", "diagnosis"]))
    site.scores = site.predict(reference=site.reference, participants=site.table).scores.set_index("subject")
    return site


@pytest.fixture
def site(trained, tmp_path):
    return Newcomer(tmp_path, trained[0], trained[2].folder / "folds" / "site-1.safetensors")


def test_a_site_with_its_whole_cohort_as_reference_repeats_its_held_out_figures(site, trained):
    scans, table, results = trained
    scores = site.predict(scans[:50], reference=scans[:50]).scores
    assert roc_auc_score(table.diagnosis[:50] == "patient", scores.probability) == pytest.approx(
        results.sites.auc["site-1"]
    )
    assert (scores.prediction == table.diagnosis[:50]).mean() == pytest.approx(results.sites.accuracy["site-1"])


@pytest.mark.parametrize(
    ("model", "features"),
    [
        ("brainib", {"connectivity": "root", "regress": True}),
        ("linear", {"connectivity": "root", "regress": ["sex", "motion"], "harmonize": "combat"}),
        ("linear", {"harmonize": "pooled"}),
    ],
)
def test_a_held_out_site_gets_the_scores_that_the_study_gave_it(awkward, tmp_path, monkeypatch, model, features):
    (scans, table), given, scores = awkward, {}, Learner.scores

    def scoring(learner, job, *arguments):
        found = scores(learner, job, *arguments)
        if job.held_out == "site-1" and len(found):
            given.update(zip(learner.everyone.secrets, found, strict=True))
        return found

    monkeypatch.setattr(Learner, "scores", scoring)
    settings = {"model": model, "features": features, "selection": {"enabled": True, "strengths": [1]}}
    fold = run(scans[0].parent, table, tmp_path / "run", settings, rounds=4).folder / "folds" / "site-1.safetensors"
    prior, folder = float(load_model(fold)[0].fitted.prior), tmp_path / "site"
    own = edited(table, tmp_path / "own.csv", lambda rows: rows[rows.site == "site-1"])
    brainib.site.init("site-1", scans=scans[0].parent, participants=own, folder=folder, quiet=True)
    stored = brainib.site.prepare(folder=folder, quiet=True).manifest.subjects
    expected = np.array([given[subject.scans[0].digest] for subject in stored])
    for options in ({}, {"reference": scans[:32], "participants": table, "refit": True}):
        found = brainib.site.predict(fold, scans[:32], folder=folder, quiet=True, **options).scores
        np.testing.assert_allclose(found.log_odds, expected + prior, atol=1e-5)
        assert list(found.prediction == "patient") == list(expected > 0)
    assert found.note.str.contains(f"patient above a probability of {1 / (1 + np.exp(-prior)):.3f}").all()


def test_a_value_that_is_not_taken_as_it_stands_is_noted(listed):
    notes = listed.predict(listed.reference, participants=listed.table).scores.note
    assert notes[0].startswith("age 400 is beyond the reference's range")
    assert notes[1].startswith("age is missing, so the reference's mean was used")
    assert notes[2].startswith("sex is 9, so")
    assert notes[3].startswith("This is research")


def test_a_row_gives_the_same_bits_alone_in_other_spellings_and_for_each_session(listed, tmp_path):
    rows = pd.read_csv(listed.table).set_index("participant_id")
    for name in rows[30:50].drop_duplicates("sex").index:  # Alone, neither has the other's code beside theirs.
        (sessions := tmp_path / name).mkdir()
        for session in "ab":
            shutil.copy(listed.new / f"{name}_timeseries.tsv", sessions / f"{name}_ses-{session}.tsv")
        age, sex, motion = rows.loc[name]
        word = {"F": "female", "M": "male"}[sex]
        (table := sessions / "table.tsv").write_text(f"ID\tGender\tAge\tFD\n{name[-2:]}\t{word}\t{age}y\t{motion}")
        assert list(listed.predict(sessions, participants=table).scores.log_odds) == [listed.scores.log_odds[name]] * 2


def test_without_a_row_or_in_other_codes_of_sex_nobody_is_scored(listed, tmp_path):
    def change(rows):
        rows.loc[31, "sex"] = "2"
        return rows.drop(30)

    scores = listed.predict(participants=edited(listed.table, tmp_path / "t.csv", change)).scores.set_index("subject")
    assert "Not scored, no row" in scores.note["sub-0031"]
    assert "Not scored, unknown sex code" in scores.note["sub-0032"]
    pd.testing.assert_series_equal(scores.log_odds.dropna(), listed.scores.log_odds[2:], check_exact=True)


def test_a_table_that_will_not_do_is_refused_with_the_next_step(listed, tmp_path):
    with pytest.raises(BrainibError, match=r"regresses out age, sex, motion.*Give --participants"):
        listed.predict()
    with pytest.raises(BrainibError, match=r"regresses out motion, for which .* has no column"):
        listed.predict(participants=edited(listed.table, tmp_path / "t.csv", lambda rows: rows.drop(columns="mean_fd")))
    short = edited(listed.table, tmp_path / "t.csv", lambda rows: rows[2:])
    with pytest.raises(BrainibError, match="2 reference scans have no row"):
        listed.predict(participants=short, reference=listed.reference, refit=True)


def test_forgetting_takes_the_frozen_covariates_too_and_needs_no_pytorch(listed):
    script = "import sys, brainib; brainib.site.forget('1', folder=sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, listed.folder], check=True, capture_output=True)
    assert not list((listed.folder / "references").iterdir())


def test_one_at_a_time_gives_the_same_bits_and_each_has_their_own_subgraph(site):
    together, alone = site.predict(reference=site.reference), site.predict(site.new / "sub-0035_timeseries.tsv")
    for whole, part in zip(together, alone, strict=True):
        pd.testing.assert_frame_equal(whole[whole.subject == "sub-0035"].reset_index(drop=True), part, check_exact=True)
    assert together.subgraphs.groupby("subject").weight.sum().nunique() == 20


def test_the_linear_model_scores_as_scikit_learn_scales(cohort, clean, tmp_path):
    site = Newcomer(tmp_path, sorted(cohort[0].iterdir()), clean.folder)
    edges = np.concatenate([brainib.Store(clean.folder / "sites" / name).connectivity() for name in clean.sites.index])
    model = load_file(clean.folder / "model.safetensors")
    expected = StandardScaler().fit(edges[:30]).transform(edges[30:50]) @ model["weight"] + model["bias"]
    np.testing.assert_allclose(site.predict(reference=site.reference).scores.log_odds, expected, atol=1e-5)


def test_the_reference_must_be_large_enough_and_stays_frozen(site, trained):
    with pytest.raises(BrainibError, match="20 reference scans or more, and there are 19"):
        site.predict(reference=trained[0][:19])
    first = site.predict(reference=site.reference).scores
    with pytest.raises(BrainibError, match=r"frozen.*--refit"):
        site.predict(reference=site.new)
    pd.testing.assert_frame_equal(site.predict(reference=site.reference).scores, first)
    assert not site.predict(reference=site.new, refit=True).scores.equals(first)


def test_the_command_says_what_it_is_and_keeps_a_bad_scan_from_stopping_the_rest(site, tmp_path):
    np.savetxt(site.new / "=short.tsv", np.random.default_rng(0).normal(size=(20, 12)))
    options = ["--scans", site.new, "--reference", site.reference, "--folder", site.folder, "--out", tmp_path / "out"]
    finished = command("site", "predict", site.model, *options)
    assert "research software, not a diagnostic device" in finished.stdout
    scores = pd.read_csv(tmp_path / "out" / "predictions.csv").set_index("subject")
    assert (scores.probability.count(), "too few volumes" in scores.note["'=short"]) == (20, True)
    assert (tmp_path / "out").stat().st_mode & 0o077 == 0
    with pytest.raises(BrainibError, match="--overwrite"):
        site.predict(out=tmp_path / "out")
    entries = brainib.site.audit(folder=site.folder, quiet=True)
    assert [entry["event"] for entry in entries] == ["created", "referenced", "predicted"]


def test_other_regions_are_refused(cohort, site):
    with pytest.raises(BrainibError, match="13 regions, and the model reads 12"):
        site.predict(cohort[0])


def test_regions_in_another_order_are_found_and_can_be_put_right(cohort, tmp_path):
    def renamed(folder, order):
        folder.mkdir()
        for path in cohort[0].iterdir():
            pd.read_csv(path, sep="\t").set_axis(names, axis=1)[order].to_csv(folder / path.name, sep="\t", index=False)
        return folder

    names = [f"area {letter}" for letter in "abcdefghijklm"]
    usual, reversed_ = renamed(tmp_path / "usual", names), renamed(tmp_path / "reversed", names[::-1])
    site = Newcomer(tmp_path, [], run(usual, cohort[1], tmp_path / "run").folder)
    expected = site.predict(usual, reference=usual).scores
    with pytest.raises(BrainibError, match="another order"):
        site.predict(reversed_)
    (site.folder / "site.toml").write_text(f"[data]\nregions = {names}")
    pd.testing.assert_frame_equal(site.predict(reversed_).scores, expected)


def test_tasks_are_matched_by_name(cohort, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for path in cohort[0].iterdir():
        for task, regions in (("rest", slice(0, 6)), ("nback", slice(6, 12))):
            np.save(scans / f"{path.name[:8]}_task-{task}.npy", np.loadtxt(path, skiprows=1)[:, regions])
    site = Newcomer(tmp_path, [], run(scans, cohort[1], tmp_path / "run").folder)
    everyone, files = site.predict(scans, reference=scans).scores, sorted(scans.glob("sub-0002*"), reverse=True)
    assert site.predict(files).scores.log_odds.item() == everyone.log_odds[1]
    with pytest.raises(BrainibError, match="reads the views nback, rest"):
        site.predict(files[0])


def test_a_small_site_that_took_part_uses_its_cohort_and_forgetting_reaches_the_statistics(
    hospitals, trained, tmp_path
):
    small, proposal = hospitals.sites[1], hospitals.propose()
    (study := tmp_path / "study.toml").write_text('model = "linear"\nexplain = false')
    model = run(hospitals.scans, hospitals.table, tmp_path / "run", study=study).folder
    options = {"scans": hospitals.scans / "sub-0046_timeseries.tsv", "folder": small.path, "quiet": True}
    with pytest.raises(BrainibError, match="there are 12"):
        brainib.site.predict(model, **options)
    approve(small, proposal)
    hospitals.ask(proposal, site=small)
    assert len(brainib.site.predict(model, **options).scores) == len(list(small.references.iterdir())) == 1
    brainib.site.forget("sub-0046", folder=small.path, quiet=True)
    assert not list(small.references.iterdir())
    with pytest.raises(BrainibError, match="forgotten"):
        brainib.site.predict(model, **options)


def test_a_subject_known_only_from_a_reference_file_can_be_forgotten(site):
    for session, name in enumerate(("sub-0001", "sub-0002")):
        (site.reference / f"{name}_timeseries.tsv").rename(site.reference / f"sub-0777_ses-{session}_timeseries.tsv")
    site.predict(reference=site.reference)
    brainib.site.forget("777", folder=site.folder, quiet=True)
    assert not list((site.folder / "references").iterdir())
    site.predict(reference=site.reference)
    assert brainib.site.audit(folder=site.folder, quiet=True)[-2]["group"] == 28
