import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm
from sklearn import metrics as oracle

from brainib_core.evaluation.counts import BINS, exact_tally, histogram, histogram_tally
from brainib_core.evaluation.metrics import Metrics, OverallMetrics, record_tally, record_within_site_auc, wilson


def sample(seed, size, scale=1.0):
    rng = np.random.default_rng(seed)
    labels = np.arange(size) % 3 == 0
    return (scale * rng.normal(0.8 * labels - 0.4)).astype(np.float32), labels


def metrics_of(tally):
    metrics = Metrics(n=0)
    record_tally(metrics, tally)
    return metrics


@given(st.integers(0, 999), st.integers(2, 80), st.integers(0, 3))
def test_metrics_match_scikit_learn_even_with_ties(seed, size, digits):
    scores, labels = sample(seed, size)
    scores = scores.round(digits)
    metrics, called = metrics_of(exact_tally(scores, labels)), scores > 0
    assert metrics.auc == pytest.approx(oracle.roc_auc_score(labels, scores))
    assert metrics.accuracy == pytest.approx(oracle.accuracy_score(labels, called))
    assert metrics.balanced_accuracy == pytest.approx(oracle.balanced_accuracy_score(labels, called))
    assert metrics.sensitivity == pytest.approx(oracle.recall_score(labels, called))
    assert metrics.specificity == pytest.approx(oracle.recall_score(~labels, ~called))
    assert metrics.f1 == pytest.approx(oracle.f1_score(labels, called))
    assert histogram_tally(histogram(scores, labels))[:4] == exact_tally(scores, labels)[:4]
    for name, (low, high) in metrics.confidence_intervals.items():
        assert 0 <= low <= getattr(metrics, name) <= high <= 1
        assert low < high


@pytest.mark.parametrize("scale", [0.3, 1, 3, 10])
@pytest.mark.parametrize("seed", range(5))
def test_histogram_auc_is_within_0_003_of_the_exact_one(scale, seed):
    scores, labels = sample(seed, 871, scale)
    counts = sum(histogram(scores[site::17], labels[site::17]) for site in range(17))
    assert counts.shape == (2, BINS)
    assert histogram_tally(counts).auc == pytest.approx(oracle.roc_auc_score(labels, scores), abs=0.003)


@pytest.mark.parametrize(("positives", "negatives", "auc"), [(5, 40, 0.9), (5, 40, 0.7), (5, 5, 0.7), (30, 30, 0.8)])
def test_the_auc_interval_holds_for_a_small_class(positives, negatives, auc):
    labels, rng = np.arange(positives + negatives) < positives, np.random.default_rng(0)
    tallies = (exact_tally(rng.normal(labels * norm.ppf(auc) * 2**0.5), labels) for _ in range(1000))
    intervals = [metrics_of(tally).confidence_intervals["auc"] for tally in tallies]
    assert np.mean([low <= auc <= high for low, high in intervals]) > 0.92


@pytest.mark.parametrize(("hits", "size"), [(0, 5), (7, 11), (576, 871), (9, 9)])
def test_wilson_matches_scipy(hits, size):
    assert wilson(hits / size, size) == pytest.approx(binomtest(hits, size).proportion_ci(method="wilson"))


@pytest.mark.parametrize("name", ["auc", "balanced_accuracy", "f1"])
def test_intervals_cover_the_truth_about_95_times_in_100(name):
    truth = getattr(metrics_of(exact_tally(*sample(0, 300_000))), name)
    intervals = [metrics_of(exact_tally(*sample(seed, 90))).confidence_intervals[name] for seed in range(1, 601)]
    assert 0.92 < np.mean([low <= truth <= high for low, high in intervals]) < 0.98


def test_within_site_auc_weights_sites_by_size_and_skips_those_with_one_class():
    sites = [sample(0, 30), sample(1, 90)]
    overall, one_class = OverallMetrics(n=0), (np.zeros(7, np.float32), np.zeros(7, bool))
    record_within_site_auc(overall, [exact_tally(*site) for site in (*sites, one_class)])
    expected = np.average([oracle.roc_auc_score(labels, scores) for scores, labels in sites], weights=[30, 90])
    assert (overall.within_site_auc, overall.within_site_auc_n) == (pytest.approx(expected), 120)
