"""The membership check, against scikit-learn on pooled data."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from brainib_core.evaluation.counts import histogram
from brainib_core.evaluation.membership import attack, margins
from brainib_core.model_file import load_model
from helpers import edited, pooled_features, run, vector


def test_the_figures_agree_with_those_of_the_exact_margins():
    rng = np.random.default_rng(0)
    labels, member = rng.random(20_000) < 0.3, np.arange(20_000) % 2 == 1
    sureness = rng.normal(0.3 + member, 1)
    scores = np.where(labels, sureness, -sureness)
    found = attack(margins(np.array([histogram(scores[own], labels[own]) for own in (~member, member)])))
    assert found.auc == pytest.approx(roc_auc_score(member, sureness), abs=0.003)
    assert found.true_positive_rate == pytest.approx(np.interp(0.01, *roc_curve(member, sureness)[:2]), abs=0.01)
    assert found.gives_away


def test_each_subject_is_scored_once_as_a_member_and_once_as_a_stranger(clean):
    sites, sureness = pooled_features(clean, "diagnosis", "patient"), [[], []]
    names = sorted(sites)
    for at, name in enumerate(names):
        features, labels = sites[name]
        for step, own in enumerate(sureness):
            model, _ = load_model(clean.folder / "folds" / f"{names[(at + step) % 3]}.safetensors")
            own += list((features @ model.weight.detach().numpy() + model.bias.item()) * np.where(labels, 1, -1))
    found = clean.record.membership
    assert (found.members, found.non_members, found.true_positive_rate) == (60, 60, None)
    assert found.auc == pytest.approx(roc_auc_score([0] * 60 + [1] * 60, np.concatenate(sureness)), abs=0.01)


@pytest.mark.parametrize("evaluate", ["kfold", "holdout"])
def test_a_model_that_memorises_is_caught(cohort, tmp_path, evaluate):
    settings = {"model": {"name": "linear", "prior_variance": 1e3}, "folds": {"count": 3}}
    found = run(*cohort, tmp_path / "run", settings, evaluate=evaluate, rounds=30).record.membership
    assert found.gives_away
    assert evaluate == "holdout" or found.members == found.non_members == 60


def test_a_site_with_a_small_class_adds_nothing(cohort, tmp_path, traffic):
    def thinned(frame):
        return frame.drop(frame.index[(frame.site == frame.site[0]) & (frame.diagnosis == "patient")][2:])

    results = run(cohort[0], edited(cohort[1], tmp_path / "table.csv", thinned), tmp_path / "run")
    adding = {site for site, request, reply in traffic if request["kind"] == "recall" and vector(reply).any()}
    assert adding == set(results.sites.dropna(subset="auc").index)
    assert len(adding) == 1


def test_a_tolerance_takes_the_stronger_penalty_and_gives_less_away(cohort, tmp_path):
    def chosen(strengths, tolerance):
        settings = {"selection": {"enabled": True, "strengths": strengths, "tolerance": tolerance}}
        return run(*cohort, tmp_path / f"run{tolerance}", settings, rounds=15)

    weak, lenient = chosen([0.01], 0), chosen([0.01, 30], 1)
    assert set(lenient.selection.strength) == {30}
    assert lenient.membership.auc < weak.membership.auc
