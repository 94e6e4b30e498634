"""What a coordinator that follows the protocol can solve for, from everything that a run releases."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
from scipy.special import expit

import brainib
from brainib_client import group, inputs
from brainib_core.connectome.connectivity import standardize
from helpers import run, smallest_group, vector


def training_sums(traffic):
    """Yield each job of each round: the site it holds out, its weights, and its summed gradient less the penalty."""
    by_round = defaultdict(list)
    for _, request, reply in traffic:
        if request["kind"] == "train":
            by_round[request["round"]].append((request, vector(reply)))
    for replies in by_round.values():
        jobs = replies[0][0]["jobs"]
        weights = np.frombuffer(replies[0][0]["weights"], "<f4").reshape(len(jobs), -1).astype(float)
        totals = sum(values for _, values in replies).reshape(len(jobs), -1)
        for job, state, total in zip(jobs, weights, totals, strict=True):
            yield job["held_out"], state, total[3:-1] - state[:-1] * (len(state) - 1) / 2


def harvard_oxford_systems(real_data, out, traffic, sites):
    """Return the system for the counts, and one for each pattern in which the subjects have an edge."""
    abide = real_data / "abide"
    scans, table = abide / "cpac/filt_noglobal/rois_ho", abide / "Phenotypic_V1_0b_preprocessed1.csv"
    run(scans, table, out, preset="abide", rounds=2)
    x = np.concatenate([site.learner._built[1].views[0][0] for site in sites.values()])
    y = np.concatenate([site.learner._built[1].labels for site in sites.values()])
    # The noise that covers a gap is no subject's value, so it is not counted on to hide one.
    observed = np.concatenate([site.learner._built[0].views[0][0] != 0 for site in sites.values()])
    home = np.array([name for name, site in sites.items() for _ in range(len(site.learner._built[1]))])
    assert len(home) == 871
    rows = []
    for held_out, state, total in training_sums(traffic):
        rows.append(home != held_out)
        residuals = (expit(x @ state[:-1] + state[-1]) - y) * rows[-1]
        np.testing.assert_allclose(residuals @ x, total, atol=2e-3)  # So these are the sum's terms, and no others.
    assert len(rows) == 2 * 18
    counts = [*rows, y == 0, y == 1]  # The losses, the bias's gradient, and the two summed histograms.
    for site, request, _ in traffic:
        if request["kind"] == "describe":
            counts.append(home == site)
        elif request["kind"] == "measure":
            counts += [(home == site) & (y == label) for label in (0, 1)]
    census = {"account", "tabulate", "pool"}  # These cut the classes by sex, which test_census.py covers.
    whole_sites = {"describe", "train", "evaluate", "recall"}
    assert {request["kind"] for _, request, _ in traffic} == {"measure", *whole_sites, *census}
    return np.array(counts), [np.array(rows) & has for has in np.unique(observed, axis=1).T]


def test_no_small_group_can_be_isolated_in_a_harvard_oxford_run(real_data, tmp_path, traffic, sites):
    counts, edges = harvard_oxford_systems(real_data, tmp_path, traffic, sites)
    assert len(edges) > 20
    assert min(map(smallest_group, [counts, *edges])) >= 5


def test_without_the_rule_for_rare_edges_the_same_system_isolates_a_few(
    real_data, tmp_path, traffic, sites, monkeypatch
):
    monkeypatch.setattr(group, "hide_rare_edges", lambda *_: None)
    system = min(harvard_oxford_systems(real_data, tmp_path, traffic, sites)[1], key=smallest_group).astype(int)
    differences = (np.count_nonzero(a - b) for a, b in itertools.combinations(system, 2))
    assert min(filter(None, differences)) < 5


def cohort_with_a_gap(folder, sites):
    """The third subject of the first site lacks region 17."""
    scans, table = brainib.SyntheticCohort(sites=sites, regions=60).write(folder)
    series = np.loadtxt(marked := scans / "sub-0003_timeseries.tsv", skiprows=1)
    series[:, 17] = 0
    np.savetxt(marked, series)
    return scans, table


def test_two_studies_of_one_cohort_do_not_differ_by_the_subject_with_a_gap(tmp_path, traffic):
    files, first_sums = cohort_with_a_gap(tmp_path, (20,) * 4), []
    for evaluate, rounds in (("none", 1), ("loso", 30), ("kfold", 1)):
        traffic.clear()
        run(*files, tmp_path / evaluate, evaluate=evaluate, rounds=rounds)
        first_sums.append(next(total for held_out, _, total in training_sums(traffic) if held_out is None))
    np.testing.assert_allclose(first_sums[1:], [first_sums[0]] * 2, atol=1e-3)


@pytest.mark.parametrize("covered", [True, False])
def test_a_missing_region_does_not_mark_a_subject_in_the_span_of_a_small_study(tmp_path, traffic, monkeypatch, covered):
    if not covered:
        monkeypatch.setattr(inputs, "cover_gaps", lambda *_: None)
    results = run(*cohort_with_a_gap(tmp_path, (10,) * 4), tmp_path / "run")
    span = np.linalg.svd([total for *_, total in training_sums(traffic)], full_matrices=False)[2][:36]
    gap = (np.array(np.triu_indices(60, 1)) == 17).any(axis=0)
    guess = np.linalg.svd(span[:, gap])[0][:, -1] @ span  # The vector of the span that is nearest 0 there.
    subject = standardize(np.array(brainib.Store(results.folder / "sites" / "site-1").connectivity()))[2]
    match = abs(np.corrcoef(guess, subject)[0, 1])
    assert match < 0.6 if covered else match > 0.999
