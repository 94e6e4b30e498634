"""Whole studies on synthetic cohorts: right answers, and the same answers however they are computed."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import brainib
from helpers import edited, needs_cuda, outcome, pooled_features, run

SMALL = {
    "brainib": {"model": {"name": "brainib"}, "training": {"rounds": 2, "batch_size": 12}},
    "brainib-paper": {"model": {"name": "brainib-paper", "layers": 2, "hidden": 16}, "training": {"rounds": 3}},
    "linear": {"model": {"name": "linear"}},
}
every_model = pytest.mark.parametrize("settings", SMALL.values(), ids=SMALL)


@pytest.mark.parametrize("prior_variance", [0.05, 2.0, 100.0])
def test_federated_linear_is_scikit_learn_on_the_pooled_features(cohort, tmp_path, prior_variance):
    results = run(*cohort, tmp_path / "run", {"model": {"name": "linear", "prior_variance": prior_variance}})
    assert results.record.converged
    sites = pooled_features(results, "diagnosis", "patient")
    for held_out, (features, labels) in sites.items():
        x, y = map(np.concatenate, zip(*(pair for site, pair in sites.items() if site != held_out), strict=True))
        oracle = LogisticRegression(alpha=x.shape[1] / prior_variance, tol=1e-10, max_iter=5000).fit(x, y)
        ours, expected = load_file(results.folder / "folds" / f"{held_out}.safetensors"), oracle.predict_proba(features)
        np.testing.assert_allclose(expit(features @ ours["weight"] + ours["bias"]), expected[:, 1], atol=1e-3)
        assert results.sites.auc[held_out] == pytest.approx(roc_auc_score(labels, expected[:, 1]))
        assert results.sites.accuracy[held_out] == pytest.approx(oracle.score(features, labels))


@every_model
def test_flipping_a_sites_labels_leaves_its_fold_bit_identical(cohort, tmp_path, settings):
    def flip(frame):
        here = frame.site == "site-2"
        frame.loc[here, "diagnosis"] = frame.diagnosis[here].map({"patient": "control", "control": "patient"})

    before = run(*cohort, tmp_path / "a", settings)
    after = run(cohort[0], edited(cohort[1], tmp_path / "flipped.csv", flip), tmp_path / "b", settings)
    models = outcome(before.folder)[1], outcome(after.folder)[1]
    assert [name for name in models[0] if models[0][name] == models[1][name]] == ["site-2.safetensors"]
    assert after.sites.auc["site-2"] == pytest.approx(1 - before.sites.auc["site-2"])


@every_model
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_the_result_does_not_depend_on_the_number_of_workers(cohort, tmp_path, settings, precision):
    runs = (run(*cohort, tmp_path / str(n), settings, workers=n, precision=precision) for n in (1, 2, 5))
    outcomes = [outcome(results.folder) for results in runs]
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_the_result_depends_on_the_seed_but_not_on_row_order(cohort, tmp_path):
    table, settings = edited(cohort[1], tmp_path / "t.csv", lambda frame: frame[::-1]), SMALL["brainib"]
    usual = outcome(run(*cohort, tmp_path / "a", settings).folder)
    assert outcome(run(cohort[0], table, tmp_path / "b", settings).folder) == usual
    assert outcome(run(*cohort, tmp_path / "c", settings, seed=1).folder)[0] != usual[0]


@pytest.mark.parametrize(("model", "rounding"), [("brainib", 1e-4), ("brainib-paper", 0)])
def test_chunks_change_only_the_rounding_of_stacked_jobs(cohort, tmp_path, model, rounding):
    studies = (SMALL[model] | {"protocol": {"chunk_megabytes": size}} for size in (16, 0.001))
    runs = [run(*cohort, tmp_path / str(at), study, precision="float32") for at, study in enumerate(studies)]
    for name in ("model", "folds/site-1", "folds/site-2", "folds/site-3"):
        models = (load_file(results.folder / f"{name}.safetensors") for results in runs)
        torch.testing.assert_close(*models, rtol=rounding, atol=rounding)


@pytest.mark.parametrize("model", ["brainib", "linear"])
@pytest.mark.parametrize(
    ("strategy", "epochs"), [("fedavg", 0), ("fedavg", 2), ("fedprox", 1), ("fedadam", 0), ("fedadam", 1)]
)
def test_every_strategy_learns_with_its_defaults(cohort, tmp_path, model, strategy, epochs):
    # Inner folds with local epochs are slow, so only one such strategy has them.
    selecting = model == "brainib" and (not epochs or strategy == "fedprox")
    settings = {
        "training": {"strategy": strategy, "local_epochs": epochs},
        "selection": {"enabled": selecting, "strengths": [1]},
    }
    assert run(*cohort, tmp_path / "run", settings, model=model).overall.auc > 0.75


def test_a_part_that_shifts_between_models_does_not_move_the_threshold(cohort, tmp_path):
    """The classes are far apart at once, while each model's messages are still little more than a random offset."""
    overall = run(*cohort, tmp_path / "run", model="brainib").overall
    assert min(overall.auc, overall.accuracy) > 0.9


def test_the_papers_model_learns_a_strong_signal(tmp_path):
    files = brainib.SyntheticCohort(sites=(32, 32, 32), regions=10, effect=1.5).write(tmp_path)
    results = run(*files, tmp_path / "run", SMALL["brainib-paper"], rounds=30)
    assert results.overall.within_site_auc > 0.9
    assert (results.curves.information > 0).all()
    model, _ = brainib.load_model(results.folder / "model.safetensors")
    assert all(buffer.ne(0).all() and buffer.ne(1).all() for buffer in model.buffers())


def test_the_graph_branch_finds_a_signal_that_no_linear_model_can_see(tmp_path):
    files = brainib.SyntheticCohort(sites=(32,) * 5, regions=16, signal="nonlinear", effect=1.0, seed=11).write(
        tmp_path
    )
    assert run(*files, tmp_path / "linear").overall.auc < 0.6
    assert run(*files, tmp_path / "graph", model="brainib").overall.auc > 0.8
    # A matrix root is not linear in the correlations, and would show the readout some of this signal.
    without = {"model": {"graph_weight": 0}, "features": {"connectivity": "fisher-z"}, "selection": False}
    assert run(*files, tmp_path / "without", without).overall.auc < 0.6


@pytest.mark.parametrize("model", ["brainib", "linear"])
def test_labels_shuffled_within_sites_give_chance(tmp_path, model):
    scans, table = brainib.SyntheticCohort(sites=(100,) * 5, regions=8).write(tmp_path)

    def shuffle(frame):
        frame["diagnosis"] = frame.groupby("site").diagnosis.transform(np.random.default_rng(0).permutation)

    table = edited(table, tmp_path / "shuffled.csv", shuffle)
    results = run(scans, table, tmp_path / "run", {"training": {"rounds": 12, "batch_size": 100}}, model=model)
    assert results.overall.auc == pytest.approx(0.5, abs=0.07)


@every_model
def test_without_evaluation_the_final_model_is_the_same(cohort, tmp_path, settings):
    results = [run(*cohort, tmp_path / how, settings, evaluate=how) for how in ("loso", "none")]
    torch.testing.assert_close(*(load_file(r.folder / "model.safetensors") for r in results), rtol=0, atol=1e-4)
    assert (results[1].overall.n, results[1].overall.auc) == (60, None)


@every_model
def test_views_of_different_sizes_and_tasks(cohort, tmp_path, settings):
    other = tmp_path / "other"
    other.mkdir()
    for path in cohort[0].iterdir():
        series = np.loadtxt(path, skiprows=1)
        for task, regions in (("rest", slice(0, 7)), ("nback", slice(7, 13))):
            np.save(other / f"{path.name[:8]}_task-{task}.npy", series[:, regions])
    (other / "sub-0003_task-rest.npy").unlink()
    results = run([cohort[0], other], cohort[1], tmp_path / "run", settings)
    _, study = brainib.load_model(results.folder / "model.safetensors")
    assert [(view.name, view.regions) for view in study.views] == [("view-1", 13), ("nback", 6), ("rest", 7)]
    assert results.overall.n == 59
    assert results.exclusions.subject.tolist() == ["sub-0003"]


def test_a_runs_study_file_repeats_it_from_a_copy_of_the_data(cohort, clean, tmp_path):
    scans = shutil.copytree(cohort[0], tmp_path / "moved")
    again = brainib.simulate(scans, cohort[1], tmp_path / "run", study=clean.folder / "study.toml", quiet=True)
    assert outcome(again.folder) == outcome(clean.folder)


def test_a_runs_study_file_does_not_misname_other_classes(cohort, clean, tmp_path):
    swapped = run(*cohort, tmp_path, study=clean.folder / "study.toml", positive="control")
    assert (swapped.record.label.positive, swapped.overall.sensitivity) == ("control", clean.overall.specificity)


def test_a_solver_that_runs_out_of_rounds_says_so(cohort, tmp_path, capsys):
    assert brainib.simulate(*cohort, tmp_path, model="linear", rounds=2, explain=False).record.converged is False
    assert "Raise --rounds" in capsys.readouterr().out


def test_divergence_is_an_error_with_advice(cohort, tmp_path):
    settings = {"training": {"strategy": "fedavg", "local_epochs": 0, "server_learning_rate": 1e6}}
    with pytest.raises(brainib.BrainibError, match=r"NOT_FINITE.*learning_rate"):
        run(*cohort, tmp_path / "run", settings)


@every_model
def test_bf16_runs_whole_studies(cohort, tmp_path, settings):
    exact, rounded = (run(*cohort, tmp_path / p, settings, precision=p, device="cpu") for p in ("float32", "bf16"))
    assert rounded.curves.cross_entropy.mean() == pytest.approx(exact.curves.cross_entropy.mean(), rel=0.1)


@needs_cuda
@every_model
def test_cuda_is_repeatable_and_agrees_with_the_cpu(cohort, tmp_path, settings):
    cpu, first, second = (run(*cohort, tmp_path / d, settings, device=d) for d in ("cpu", "cuda", "auto"))
    assert outcome(first.folder) == outcome(second.folder)
    assert first.curves.cross_entropy.mean() == pytest.approx(cpu.curves.cross_entropy.mean(), rel=0.3)
