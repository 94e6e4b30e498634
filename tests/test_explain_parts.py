"""What a site computes for the explanations, against independent oracles."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from statsmodels.stats.multitest import multipletests

from brainib_client.cohort import shuffled_labels
from brainib_client.covariates import covariate_values
from brainib_client.store import Subject
from brainib_core.explain import attribution
from brainib_core.explain.effects import effect_sums, usable_covariates
from brainib_core.explain.fidelity import probe_sums
from brainib_core.explain.plan import CONDITIONS, Condition
from brainib_core.explain.topology import measure_areas, nodal_measures
from brainib_core.models.settings import BrainIBSettings, LinearSettings, PaperSettings
from brainib_core.protocol.jobs import planned_jobs
from brainib_core.protocol.study import Study
from brainib_core.training.local import Subjects
from brainib_server.explanations.statistics import edge_effects
from helpers import model_and_batch
from topology import networkx_areas, networkx_measures

MODELS = [BrainIBSettings(), PaperSettings(layers=2, hidden=8), LinearSettings()]
every_model = pytest.mark.parametrize("settings", MODELS, ids=lambda settings: settings.name)


@given(st.integers(2, 18), st.floats(0, 1), st.integers(0, 999))
def test_the_six_measures_are_networkxs(size, density, seed):
    upper = np.triu(
        np.random.default_rng(seed).random((3, size, size)) < np.multiply.outer([1, 0.5, 0.2], [[density]]), 1
    )
    graphs = (upper | upper.transpose(0, 2, 1)).astype(np.float32)
    np.testing.assert_allclose(
        nodal_measures(torch.from_numpy(graphs)), list(map(networkx_measures, graphs)), atol=1e-5
    )


def test_their_areas_over_the_densities_are_too():
    weights = np.random.default_rng(0).random((2, 435), np.float32)
    expected = [networkx_areas(row, 30) for row in weights]
    np.testing.assert_allclose(measure_areas(torch.from_numpy(weights), 30), expected, atol=1e-5)


@every_model
def test_a_removed_edge_is_a_missing_edge(settings):
    edges = np.random.default_rng(0).normal(size=(6, 36)).astype(np.float32)
    model, keep = model_and_batch(settings)[0], np.arange(36) % 3 > 0
    removed = model.keeping(model.prepare(edges, edges, 9, 1.0), torch.from_numpy(keep[None]).float())
    missing = model.prepare(edges * keep, np.where(keep, edges, np.nan), 9, 1.0)
    torch.testing.assert_close(model([removed]).logits, model([missing]).logits)


@pytest.mark.parametrize("settings", [BrainIBSettings(), LinearSettings()], ids=lambda settings: settings.name)
def test_a_contribution_is_the_change_that_weakening_an_edge_makes(settings):
    model, views, labels = model_and_batch(settings, dtype=torch.float64)
    added = attribution.contributions(model, Subjects(views, labels), [36])
    for edge, step in enumerate(1e-7 * torch.eye(36, dtype=torch.float64)):
        stronger = model(attribution.keeping(model, views, 1 + step[None], [36])).logits
        torch.testing.assert_close(added[:, edge], (stronger - model(views).logits) / 1e-7, atol=1e-5, rtol=1e-4)


def test_an_edge_that_is_merely_strong_has_no_importance():
    added = torch.tensor([[5.0, 0.1], [5.0, -0.1]])
    assert attribution.importance(added).tolist() == pytest.approx([0, 0.1])


def sums_of(edges, labels, covariates):
    return effect_sums(*map(torch.from_numpy, (edges, labels, usable_covariates(covariates, 5))), 5).numpy()


def test_an_edges_effect_uses_those_who_have_it_and_its_weight_does_not_count_them():
    rng, labels = np.random.default_rng(0), np.arange(40) < 16
    edges, covariates = rng.normal(size=(40, 4)), rng.uniform(size=(40, 3))
    edges[3, 1] = edges[20:24, 2] = edges[4:16, 3] = np.nan
    total, _, weight = sums_of(edges, labels, covariates)
    design = sm.add_constant(np.column_stack([labels, covariates]))
    expected = [sm.OLS(edges[:, edge], design, missing="drop").fit().params[1] for edge in range(3)]
    np.testing.assert_allclose(total[:3] / weight[:3], expected)
    assert weight.tolist() == [weight[0]] * 3 + [0]  # Four patients have the last edge.


def test_of_100_shuffles_within_sites_at_most_10_give_a_significant_edge():
    rng = np.random.default_rng(1)
    sites = [
        (rng.standard_t(5, (size, 200)) * scale + rng.normal(size=(size, 1)) + scale, np.arange(size) < patients)
        for size, patients, scale in ((12, 5, 3.0), (40, 30, 1.0), (80, 20, 0.5))
    ]
    covariates, found = [rng.normal(size=(len(labels), 3)) for _, labels in sites], 0
    for _ in range(100):
        sums = sum(sums_of(x, rng.permutation(y), c) for (x, y), c in zip(sites, covariates, strict=True))
        effects = edge_effects(sums)
        found += (effects["q"] <= 0.05).any()
    assert found <= 10
    np.testing.assert_allclose(effects["q"], multipletests(effects["p"], method="fdr_bh")[1])


def test_an_effect_of_motion_is_not_taken_for_one_of_the_class():
    rng, labels = np.random.default_rng(0), np.arange(200) < 100
    motion = rng.normal(size=(200, 1)) + labels[:, None]
    edges = rng.normal(size=(200, 50)) + motion
    raw, adjusted = (edge_effects(sums_of(edges, labels, given))["q"] for given in (motion * np.nan, motion))
    assert (raw < 0.05).all()
    assert not (adjusted < 0.05).any()


@given(st.lists(st.sampled_from([0, 1, 2, 3, 30, 1e6, np.nan]), min_size=10, max_size=30))
def test_no_covariate_singles_a_subject_out(values):
    used = usable_covariates(np.array(values, float)[:, None], 5)[:, 0]
    assert np.square(used).max() <= 0.2 + 1e-9
    assert not used.any() or len(used) - np.unique(used, return_counts=True)[1].max() >= 5


@pytest.mark.parametrize("males", [14, 13])
def test_a_covariate_that_is_nearly_the_label_releases_nothing(males):
    labels, edges = np.arange(30) < 15, np.random.default_rng(0).normal(size=(30, 3))
    assert not sums_of(edges, labels, (np.arange(30) < males)[:, None].astype(float)).any()


def test_covariates_are_read_as_people_type_them():
    ages = ["25", "25,5", "89+", "034Y", "-9999", "n/a", "20-25"]
    sexes = ["M", "male", "f", "Female", "", "other", "m"]
    subjects = [Subject(id="", covariates={"A": a, "S": s}, scans=[]) for a, s in zip(ages, sexes, strict=True)]
    expected = [[25, 25.5, 89, 34, np.nan, np.nan, np.nan], [1, 1, 0, 0, np.nan, np.nan, 1], [np.nan] * 7]
    np.testing.assert_array_equal(covariate_values(subjects, {"age": "A", "sex": "S"}).T, expected)


def test_probes_give_scikit_learns_auc_and_the_jackknifes_variance():
    rng, labels = np.random.default_rng(0), np.arange(60) < 25
    scores = (rng.normal(size=(len(CONDITIONS), 60)) + labels).round(1).astype(np.float32)
    sums, at = probe_sums(scores, labels), CONDITIONS.index(Condition("perturbed"))
    np.testing.assert_allclose(sums["auc"] / 60, [roc_auc_score(labels, row) for row in scores])
    rest = ~np.eye(60, dtype=bool)
    left_out = np.array(
        [roc_auc_score(labels[k], scores[at, k]) - roc_auc_score(labels[k], scores[0, k]) for k in rest]
    )
    jackknife = sum(left_out[side].var() * (side.sum() - 1) for side in (labels, ~labels))
    assert sums["variance"][at] / 60**2 == pytest.approx(jackknife)


@given(st.integers(0, 40), st.integers(0, 40))
def test_shuffled_labels_say_nothing_of_the_true_ones_and_single_nobody_out(positives, negatives):
    labels, secrets = np.arange(positives + negatives) < positives, list(map(str, range(positives + negatives)))
    shuffled = shuffled_labels(labels, secrets, 5)
    assert (shuffled_labels(labels[::-1], secrets[::-1], 5)[::-1] == shuffled).all()
    if len(set(shuffled ^ labels)) < 2:  # No new division of the subjects.
        assert min(positives, negatives) < 11
    else:
        assert shuffled.sum() == positives
        assert abs((shuffled & labels).sum() - positives**2 / len(labels)) < 1
        leverage = (
            sm.OLS(np.arange(len(labels)), sm.add_constant(np.c_[labels, shuffled] * 1.0))
            .fit()
            .get_influence()
            .hat_matrix_diag
        )
        assert leverage.max() - 1 / len(labels) <= 0.2 + 1e-9


@given(st.integers(1, 9), st.integers(1, 4))
def test_halves_are_disjoint_different_and_large_enough(count, min_sites):
    study = Study(label={"positive": "a", "negative": "b"}, views=[{"name": "v", "regions": 3}], explain={"splits": 4})
    sites = list("abcdefghi"[:count])
    halves = [job.half for job in planned_jobs(study, "halves", sites, min_sites) if not job.shuffled]
    assert len(set(halves)) == len(halves) == (2 * {2: 1, 3: 3, 4: 3}.get(count, 4) if count >= 2 * min_sites else 0)
    assert all(len(half) >= min_sites for half in halves)
    assert all(sorted(a + b) == sites for a, b in zip(halves[::2], halves[1::2], strict=True))
