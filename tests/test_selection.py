"""Inner folds: what they choose, from whom, and the calibration."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import brainib
from brainib_core.evaluation.calibration import LEAST_GAIN, calibrate, class_moments
from brainib_core.models.settings import BrainIBSettings, Extras
from brainib_core.protocol.codes import Refusal
from brainib_core.protocol.inner_folds import families, family_weights, validated_together
from brainib_core.protocol.jobs import planned_jobs
from brainib_core.protocol.requests import Train, Validate
from brainib_core.protocol.study import Study
from brainib_core.training.flat import FlatModel
from brainib_core.training.local import LocalWork, Subjects, contribution
from brainib_core.training.stacked import contributions_together
from brainib_server.report.finding import finding, on_lopsided_sites
from helpers import edited, gate_of, model_and_batch, needs_cuda, noise, outcome, run

NAMES = {"label": {"positive": "a", "negative": "b"}, "views": [{"name": "v", "regions": 9}]}
SELECTING = {"selection": {"enabled": True, "strengths": [0.1, 10]}}


def test_the_calibration_is_scikit_learns_discriminant():
    rng = np.random.default_rng(0)
    labels = rng.random(400_000) < 0.3
    parts = (rng.normal(size=(len(labels), 2)) @ [[1, 0.3], [0, 2]] + labels[:, None] * [1, 2] + 3).astype(np.float32)
    fit = calibrate(class_moments(parts.T, labels), 2)
    expected = LinearDiscriminantAnalysis().fit(parts, labels).predict_proba(parts)[:, 1]
    assert (
        np.abs(expit((parts - parts.mean(axis=0, dtype=float) - fit.shifts) @ fit.gains + fit.prior) - expected).max()
        < 0.005
    )


def test_a_part_gets_no_gain_for_luck_for_telling_sites_apart_or_for_pointing_the_wrong_way():
    rng, moments = np.random.default_rng(1), 0
    for patients in (80, 20):
        labels, luck = np.arange(100) < patients, rng.normal(size=(3, 100))
        luck -= np.array([luck[:, labels == label].mean(axis=1) for label in (False, True)])[labels.astype(int)].T
        moments += class_moments(np.float32(luck + np.outer([-1, 0.1, 0], labels) + [[0], [0], [patients]]), labels)
    assert calibrate(moments, 3).gains == [LEAST_GAIN, 0, 0]


@given(st.integers(5, 40), st.integers(0, 99))
def test_a_site_has_no_part_in_its_own_folds_choice(count, seed):
    study, sites = Study.model_validate(NAMES | {"seed": seed}), [f"site {number}" for number in range(count)]
    jobs = validated_together(planned_jobs(study, "selection", sites, 3))[0]
    assert len(jobs) == 10
    assert min(len(job.half) for job in jobs) >= 3
    for outer in planned_jobs(study, "model", sites, 3)[1:]:
        ((row, _),) = family_weights(study, sites, outer, jobs).items()
        assert not any(jobs[at].uses(outer.held_out) for at, _ in families(jobs)[row])


@pytest.mark.parametrize("evaluate", ["loso", "kfold", "holdout"])
def test_no_two_jobs_start_alike_whatever_the_sites_are_called(evaluate):
    study = Study.model_validate(NAMES | {"evaluate": evaluate, "folds": {"repeats": 2}})
    names = [job.name for stage in ("selection", "model") for job in planned_jobs(study, stage, ["1", "2", "None"], 1)]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    ("sizes", "settings"),
    [
        ((20,) * 5, {"model": {"name": "linear"}, "features": {"harmonize": "combat", "regress": True}}),
        ((20,) * 3, {"model": {"name": "brainib"}, "training": {"rounds": 3}}),
    ],
)
def test_flipping_a_sites_labels_changes_nothing_in_its_fold(tmp_path, sizes, settings):
    scans, table = brainib.SyntheticCohort(sites=sizes, regions=8, effect=0.6).write(tmp_path)

    def flip(frame):
        own = frame.site == "site-2"
        frame.loc[own, "diagnosis"] = frame.diagnosis[own].map({"patient": "control", "control": "patient"})

    tables = {"true": table, "flipped": edited(table, tmp_path / "flipped.csv", flip)}
    true, flipped = (
        outcome(run(scans, own, tmp_path / name, SELECTING | settings).folder) for name, own in tables.items()
    )
    assert [name for name in true[1] if true[1][name] == flipped[1][name]] == ["site-2.safetensors"]
    same = [ours["held_out"] for ours in true[0]["selection"] if ours in flipped[0]["selection"]]
    assert same == ["site-2"]


@pytest.mark.parametrize(
    ("evaluate", "count"), [("loso", 10), ("none", 10), ("holdout", 4), ("kfold", 3), ("kfold", 7)]
)
def test_those_who_validate_were_neither_trained_on_nor_held_out(tmp_path, sites, evaluate, count):
    files = brainib.SyntheticCohort(sites=(60, 60), regions=6).write(tmp_path)
    settings = SELECTING | {"evaluate": evaluate, "folds": {"count": count, "repeats": 2}}
    results = run(*files, tmp_path / "run", settings, rounds=2)
    study, learner = sites["site-1"]._study, sites["site-1"].learner
    split, blocks, choices = learner.split, learner.everyone.blocks, iter(results.record.selection)
    chunks = validated_together(planned_jobs(study, "selection", sites, 1))
    for outer, choice in zip(planned_jobs(study, "model", sites, 1), choices, strict=True):
        jobs, allowed = chunks[outer.repeat - 1], set(split.training(outer, blocks)) if outer.uses("site-1") else set()
        assert 0 < choice.validated <= 120 - 10 * (outer.without is not None)
        for row in family_weights(study, sites, outer, jobs):
            for job, group in ((jobs[at], group) for at, group in families(jobs)[row] if jobs[at].uses("site-1")):
                trained, validated = set(split.training(job, blocks)), set(split.validation(job, group, blocks))
                assert trained
                assert not trained & validated
                assert trained | validated <= allowed


def test_the_threshold_suits_a_rare_class(tmp_path):
    files = brainib.SyntheticCohort(sites=(80,) * 5, regions=16, effect=0.36, prevalence=(0.15,) * 5).write(tmp_path)
    fixed = run(*files, tmp_path / "fixed", {"model": {"name": "linear", "prior_variance": 0.2}})
    chosen = run(*files, tmp_path / "chosen", SELECTING | {"model": {"name": "linear", "prior_variance": 0.2}})
    assert fixed.overall.balanced_accuracy < 0.6 < 0.75 < chosen.overall.balanced_accuracy
    assert [choice.threshold for choice in chosen.record.selection] == pytest.approx([0.15] * 6)


def test_the_defaults_find_an_interaction_that_no_edge_shows(tmp_path):
    files = brainib.SyntheticCohort(sites=(48,) * 5, regions=20, signal="interaction", effect=1.0).write(tmp_path)
    assert run(*files, tmp_path / "linear").overall.auc < 0.6
    results = run(*files, tmp_path / "run", model="brainib")
    assert results.overall.auc > 0.8
    assert all(choice.gains["modules"] > 0 for choice in results.record.selection)


@pytest.mark.parametrize("prevalence", [(0.85, 0.8, 0.2, 0.15, 0.15), (1, 1, 0, 0, 0)])
def test_a_label_that_follows_the_site_is_no_signal(tmp_path, prevalence):
    files = brainib.SyntheticCohort(sites=(40,) * 5, regions=8, signal="none", prevalence=prevalence).write(tmp_path)
    results = run(*files, tmp_path / "run", model="brainib", rounds=2)
    assert finding(results.record).headline.startswith("There is no evidence of a signal")
    assert "site-1, site-2" in on_lopsided_sites(Study.model_validate(NAMES), results.record)


def test_the_gate_admits_only_the_studys_strengths_and_checks():
    study = Study.model_validate(NAMES)
    gate, sites = gate_of(study, 9, 9), ["here", "there"]
    inner, outer = (
        validated_together(planned_jobs(study, "selection", sites, 1))[0],
        planned_jobs(study, "model", sites, 1),
    )

    def training(strength):
        return Train(
            study=study.digest(), round=1, jobs=[job.model_copy(update={"strength": strength}) for job in outer]
        )

    def validating(round_, jobs=inner):
        return Validate(study=study.digest(), round=round_, jobs=jobs, counted=True)

    assert gate.chunk(training(4.0)) == gate.chunk(validating(4)) == 0
    for request in (training(5.0), validating(5), validating(4, inner[:3]), validating(4, outer)):
        with pytest.raises(Refusal, match="NOT_IN_STUDY"):
            gate.chunk(request)
    with pytest.raises(Refusal, match="GROUP_TOO_SMALL"):
        gate_of(study, 9, 2).release(validating(4), np.zeros(gate.layouts.reply_length(validating(4))))


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=needs_cuda),
    ],
)
def test_stacked_jobs_have_the_gradients_that_they_have_alone(device):
    model, views, labels = model_and_batch(BrainIBSettings(mask=False, dropout=0, beta=0.1))  # So it draws nothing.
    model.extend(Extras(parts=4))
    flat, work = FlatModel(model.to(device)), LocalWork(0, 6, 5, 0, 0, bf16=False)
    subjects = Subjects([tuple(part.to(device) for part in views[0])], labels.to(device))
    states = flat.parameters + 0.05 * torch.randn(3, len(flat.parameters), generator=noise()).to(device)
    decays = torch.stack([flat.decay(size) for size in (10, 20, 30)])
    together = contributions_together(flat, states, subjects, decays, work, torch.Generator(device))
    for state, decay, found in zip(states, decays, together, strict=True):
        flat.parameters.copy_(state)
        assert torch.allclose(found, contribution(flat, subjects, decay, work, torch.Generator(device)), atol=1e-4)
