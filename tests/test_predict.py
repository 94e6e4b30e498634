"""Scoring new subjects at a site."""

import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import brainib
from brainib import BrainibError
from helpers import command, run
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
    return sorted(scans.iterdir()), pd.read_csv(table), run(scans, table, root / "run", model="brainib")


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
