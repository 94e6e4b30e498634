"""``brainib compare``, and a model from another package."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from statsmodels.stats.multitest import multipletests

import brainib
from brainib.candidates import read_plan
from brainib.configuration import study_flags
from brainib_server.comparison import corrected_test
from helpers import command, pooled_features, run
from hospitals import approve


def compare(folder, files, table, **settings):
    (path := folder / "study.toml").write_text(tomli_w.dumps(settings | {"compare": table}))
    return brainib.compare(path, scans=files[0], participants=files[1], quiet=True)


def test_models_share_their_splits_and_the_tests_are_nadeau_and_bengios(tmp_path):
    files = brainib.SyntheticTasks(120, 10, 900, subnetwork=4).write(tmp_path)
    table = {"models": ["linear"], "grid": {"views": [["emoid", "nback"], "emoid", 2]}}
    settings = {"folds": {"count": 4, "repeats": 3}, "data": {"label": "sex", "positive": "male"}}
    summary, folds, runs = compare(tmp_path, files, table, **settings)
    assert list(summary.index) == ["linear views=emoid+nback", "linear views=emoid", "linear views=2"]
    assert (folds.groupby("fold").n.nunique() == 1).all()
    assert summary.auc.idxmax() == "linear views=emoid+nback"
    alone = runs["linear views=2"]
    assert [view.name for view in brainib.load_model(alone.folder / "model.safetensors")[1].views] == ["nback"]
    again = run(*files, tmp_path / "again", study=alone.folder / "study.toml")
    pd.testing.assert_frame_equal(again.folds, alone.folds)

    aucs = folds.pivot(index="fold", columns="model", values="auc")
    plain = [stats.ttest_rel(aucs[name], aucs[summary.index[0]]).statistic for name in summary.index[1:]]
    expected = 2 * stats.t.sf(np.abs(plain) / np.sqrt(1 + 12 / 3), 11)
    np.testing.assert_allclose(summary.auc_p[1:], expected)
    np.testing.assert_allclose(summary.auc_p_holm[1:], multipletests(expected, method="holm")[1])
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "study-comparison" / "comparison.csv").auc_sd, aucs.std()[summary.index], rtol=1e-5
    )


def test_a_later_model_regresses_and_selects_although_the_first_does_not(cohort, tmp_path):
    table = {"models": ["linear", {"name": "linear", "regress": "age", "selection": True}], "references": False}
    second = list(compare(tmp_path, cohort, table, selection=False).runs.values())[1]
    alone = run(*cohort, tmp_path / "alone", regress="age", selection=True)
    assert second.record.selection == alone.record.selection != []


def test_the_references_are_scikit_learn_at_each_site_and_pooled(cohort, clean, tmp_path):
    folds = compare(tmp_path, cohort, {"models": ["linear", "svm"]}).folds.set_index(["model", "fold"]).auc
    sites = pooled_features(clean, "diagnosis", "patient")

    def auc(test, *training):
        x, y = map(np.concatenate, zip(*(sites[site] for site in training), strict=True))
        oracle = LogisticRegression(alpha=78 / 2, tol=1e-9).fit(x, y)
        return roc_auc_score(sites[test][1], oracle.decision_function(sites[test][0]))

    for test in sites:
        others = sites.keys() - {test}
        assert folds["linear, all data pooled", test] == pytest.approx(auc(test, *others))
        assert folds["linear, each site alone", test] == pytest.approx(np.mean([auc(test, site) for site in others]))


def test_the_command_with_a_holdout_resumes_and_chooses_by_validation(tmp_path):
    brainib.SyntheticCohort(sites=(60, 50), regions=8, effect=0.7).write(tmp_path)
    table = {"scans": "scans", "participants": "participants.csv", "models": ["mgin-paper", "linear"]}
    study = {"evaluate": "holdout", "folds": {"count": 4, "repeats": 2}, "training": {"rounds": 5}, "compare": table}
    (path := tmp_path / "study.toml").write_text(tomli_w.dumps(study))
    finished = command("compare", path)
    assert finished.returncode == 0, finished.stderr
    assert "The validation parts choose linear" in finished.stdout
    assert "mgin-paper, each site alone" in finished.stdout
    stores = [tmp_path / "study-comparison" / "sites" / "site-1" / "store.json"]
    written = {path: path.stat().st_mtime_ns for path in [*tmp_path.glob("*/runs/*/*.json"), *stores]}
    assert len(brainib.compare(path, quiet=True).summary) == 4
    assert written == {path: path.stat().st_mtime_ns for path in written}


def plan(tmp_path, text):
    (tmp_path / "study.toml").write_text(text)
    return read_plan(tmp_path / "study.toml", study_flags(*[None] * 8) | {"data": {}}).candidates


def test_a_grid_reaches_only_the_models_that_have_the_setting(tmp_path):
    text = 'compare.models = ["brainib-paper", "linear", {name = "mgin", layers = 1}]\n'
    text += "compare.grid = {K = [2, 4], layers = [2]}"
    candidates = plan(tmp_path, text)
    assert [one.name for one in candidates] == [
        "brainib-paper group_size=2 layers=2",
        "brainib-paper group_size=4 layers=2",
        "linear",
        "mgin layers=1",
    ]
    assert candidates[1].configuration.recipe["model"] == {"name": "brainib-paper", "group_size": 4, "layers": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1", "2 to 100 things"),
        ('compare.models = ["linear", "svm"]\ncompare.grid.beta = [0, 1]', "beta in .* is no setting of linear, svm"),
        ('compare.models = ["linear", "cnn"]', "'cnn' is not one of"),
        ('model = "mgin"\ncompare.grid.layers = [1, 9]', "(?s)mgin layers=9.*model.layers"),
        ("compare.grid.beta = []", "grid.beta"),
        ("compare.modls = []", "modls: there is no such setting"),
    ],
)
def test_a_wrong_plan_is_refused_before_any_data_are_read(tmp_path, text, message):
    with pytest.raises(brainib.BrainibError, match=message):
        plan(tmp_path, text)


def test_identical_folds_give_no_false_certainty():
    assert corrected_test(np.zeros(5), 0.25).p == 1
    assert np.isnan(corrected_test(np.full(5, 0.1), 0.25).p)


def test_the_model_in_the_docs_runs_once_it_is_installed(cohort, hospitals, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "comparing.md").read_text()
    (package := tmp_path / "package" / "my_models-1.dist-info").mkdir(parents=True)
    (package.parent / "my_models.py").write_text(re.search(r"```python\n(# my_models.py.*?)```", page, re.DOTALL)[1])
    (package / "METADATA").write_text("Name: my-models\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[brainib.models]\ntiny = my_models:Tiny\n")
    with monkeypatch.context() as installed:
        installed.syspath_prepend(package.parent)
        study = {"model": {"name": "tiny", "options": {"hidden": 3}}, "explain": {"gnnexplainer": {"epochs": 3}}}
        results = run(*cohort, tmp_path / "run", study, explain=True, report=True)
        assert results.overall.auc > 0.7
        assert len(results.explanations["gnnexplainer_edges"])
        with pytest.raises(brainib.BrainibError, match=r"Check model\.options"):
            run(*cohort, tmp_path / "wrong", {"model": {"name": "tiny", "options": {"width": 3}}})
        proposal = hospitals.propose(model={"name": "tiny"})
    with pytest.raises(brainib.BrainibError, match=r"tiny is not installed here.*only if you trust it"):
        approve(hospitals.here, proposal)
