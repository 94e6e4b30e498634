"""What repeated k-fold and subgroups let a coordinator subtract, within one study and across several."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import brainib
from brainib_client import blocks
from brainib_client.cohort import Cohort, LabelCodes
from brainib_client.consent.approvals import Approvals
from brainib_core.protocol.requests import Job
from brainib_core.protocol.study import Study
from helpers import edited, explained, run, smallest_group, vector
from hospitals import approve

STAGES = {"column": "age", "ranges": {"young": [18, 30], "middle": [30, 50], "old": [50, 60]}}
STUDY = Study(
    label={"positive": "a", "negative": "b"}, views=[{"name": "v", "regions": 4}], evaluate="kfold", subgroups=STAGES
)
PEOPLE = st.tuples(st.booleans(), st.sampled_from([20, 20, 40, 40, 55, 70]), st.integers(0, 60), st.integers(0, 15))


@given(st.lists(PEOPLE, min_size=10, max_size=120), st.booleans())
def test_every_group_that_blocks_classes_and_subgroups_cut_out_has_five_people(people, related):
    labels, ages, families, gaps = map(np.array, zip(*people, strict=True))
    edges = np.where((np.array(np.triu_indices(4, 1))[None] == gaps[:, None, None]).any(axis=1), np.nan, 1)
    rows = [{"age": str(age), "family": str(family)} for age, family in zip(ages, families, strict=True)]
    manifest = SimpleNamespace(
        views=[None], subjects=[SimpleNamespace(id=str(at), covariates=row) for at, row in enumerate(rows)]
    )
    codes = LabelCodes("dx", frozenset(), frozenset(), group="family" if related else None, subgroup="age")
    cohort = Cohort(
        SimpleNamespace(manifest=manifest, connectivity=lambda view: edges), np.arange(len(rows)), labels, [], codes
    )
    cohort = blocks.divided(cohort, STUDY, 1, lambda subject: subject[::-1])
    assert all(len(set(cohort.blocks[cohort.families() == family])) == 1 for family in cohort.families())
    for block in set(cohort.blocks):
        inside = cohort.blocks == block
        for kind in (labels, ~labels, cohort.trainable(5)):
            for has in (True, *np.isfinite(edges).T):
                assert cohort.people(inside & kind & has) in (0, *range(min(5, cohort.people(kind & has)), 121))
        for label, subgroup in zip(labels[inside], cohort.subgroups[inside], strict=True):
            cell = inside & (labels == label) & (cohort.subgroups == subgroup)
            assert cohort.people(cell) >= min(5, cohort.people(labels == label))
    assert (cohort.subgroups == blocks.declared_subgroups(cohort, STUDY))[cohort.subgroups >= 0].all()


def released_system(folder, traffic, sites, explain=True):
    """Return the sums that 8 repeats of 10-fold release [sums, subjects], and who has each edge."""
    scans, table = brainib.SyntheticCohort(sites=(44, 27), regions=8).write(folder)
    for number in (3, 9, 10, 50):
        series = np.loadtxt(path := scans / f"sub-{number:04d}_timeseries.tsv", skiprows=1)
        series[:, number % 2] = 0
        np.savetxt(path, series)
    settings = {"subgroups": STAGES, "explain": {"splits": 0, "gnnexplainer": {"epochs": 1}}}
    run(scans, table, folder / "run", settings, model="mlp", repeats=8, rounds=1, explain=explain)
    groups = {name: site.learner.everyone for name, site in sites.items()}
    home = np.concatenate([[name] * len(group.labels) for name, group in groups.items()])
    labels, subgroups = (
        np.concatenate([getattr(g, name) for g in groups.values()]) for name in ("labels", "subgroups")
    )
    rows, checked = [], Counter()
    for name, request, reply in traffic:
        here, site = home == name, sites[name]
        for at, job in enumerate(map(Job.model_validate, request["jobs"])):
            held = here.copy()
            held[here] = np.isin(range(here.sum()), site.learner.split.held_out(job, groups[name].blocks))
            cells = [held & (labels == label) for label in (False, True)]
            if request["kind"] == "evaluate":  # The replies show that these are the sums' terms.
                counts = vector(reply).reshape(len(request["jobs"]), 2, -1)[at].sum(axis=1)
                assert counts.tolist() == [cell.sum() for cell in cells]
            elif request["kind"] == "stratify":
                counts = vector(reply).reshape(len(request["jobs"]), 3, -1)[at, :, :4].sum(axis=1)
                assert counts.tolist() == [(held & (subgroups == stage)).sum() for stage in range(3)]
                cells = [cell & (subgroups == stage) for cell in cells for stage in range(3)]
            rows += [*cells, here & ~held]  # Each site's own reply, as though there were no masks.
            checked[request["kind"]] += 1
    assert checked["evaluate"] == checked["stratify"] == 2 * 80
    assert checked["mask"] == 2 * 10 * explain
    return np.array(rows), np.unique(np.concatenate([np.isfinite(g.edges[0]) for g in groups.values()]), axis=1).T


def test_no_small_group_can_be_isolated_under_repeated_k_fold_with_subgroups(tmp_path, traffic, sites):
    system, patterns = released_system(tmp_path, traffic, sites)
    assert len(patterns) == 4
    assert smallest_group(system) >= 5
    assert min(smallest_group(system & has) for has in patterns) >= 5


def test_without_blocks_the_same_system_is_solved_for_every_subject(tmp_path, traffic, sites, monkeypatch):
    monkeypatch.setattr(blocks._Packer, "pack", lambda _, keys, subgroups: [[row] for row in range(len(keys))])
    assert np.linalg.matrix_rank(released_system(tmp_path, traffic, sites, explain=False)[0].astype(float)) == 71


def test_a_site_with_a_small_class_trains_and_is_not_scored(cohort, tmp_path, traffic):
    def four_patients(frame):
        frame.loc[frame.site == "site-3", "diagnosis"] = ["patient"] * 4 + ["control"] * 12

    results = run(
        cohort[0],
        edited(cohort[1], tmp_path / "t.csv", four_patients),
        tmp_path / "run",
        {"subgroups": STAGES},
        folds=2,
    )
    sent = {request["kind"] for site, request, reply in traffic if site == "site-3" and vector(reply).any()}
    assert sent == {"describe", "account", "train"}
    assert results.overall.n == 44


def release(hospitals, trim=False, **settings):
    study_id = approve(hospitals.here, proposal := hospitals.propose(**settings), trim=trim)
    hospitals.ask(proposal)
    members = Approvals(hospitals.here).get(study_id).members
    return {frozenset(token for token in members if members[token].block == one.block) for one in members.values()}


def test_a_site_keeps_its_blocks_in_later_studies_and_newcomers_form_their_own(hospitals):
    first = release(hospitals, evaluate="kfold")
    assert len(first) > 3
    assert release(hospitals, evaluate="holdout", seed=4, subgroups=STAGES) == first
    hospitals.prepare(hospitals.rows)
    assert first < release(hospitals, evaluate="kfold")


def test_a_forgotten_subject_takes_their_whole_block_out_of_later_studies(hospitals):
    first = release(hospitals, evaluate="kfold")
    brainib.site.forget("sub-0001", folder=hospitals.here.path, quiet=True)
    for settings in ({}, {"evaluate": "kfold"}):
        with pytest.raises(brainib.BrainibError, match="isolate by subtraction"):
            release(hospitals, **settings)
    later = release(hospitals, trim=True, evaluate="kfold")
    assert later < first
    assert len(later) >= len(first) - 2  # Nothing says that the forgotten had every edge, so one more block goes.
    assert hospitals.here.pseudonym("sub-0001") not in frozenset.union(*later)


def test_five_who_leave_from_several_blocks_are_too_few(hospitals):
    release(hospitals, evaluate="kfold")
    members = Approvals(hospitals.here).all()[0].members
    blocks_ = hospitals.rows[:30].participant_id.map(lambda name: members[hospitals.here.pseudonym(name)].block)
    hospitals.prepare(hospitals.rows[:30].drop([*blocks_.index[blocks_ == 0][:4], blocks_.index[blocks_ == 1][0]]))
    with pytest.raises(brainib.BrainibError, match="isolate by subtraction"):
        release(hospitals)


def test_blocks_are_not_cut_by_another_label(hospitals):
    release(hospitals, evaluate="kfold")
    hospitals.prepare(hospitals.rows[:30].assign(diagnosis=["patient", "control"] * 15))
    with pytest.raises(brainib.BrainibError, match="cannot be split again"):
        release(hospitals, evaluate="kfold")


def test_moving_a_subgroups_boundary_past_one_subject_isolates_nobody(hospitals):
    hospitals.prepare(hospitals.rows[:45].assign(age=range(45)))
    release(hospitals, subgroups={"column": "age", "ranges": {"young": [0, 20.5], "old": [20.5, 50]}})
    with pytest.raises(brainib.BrainibError, match="by a group of 1"):
        release(hospitals, subgroups={"column": "age", "ranges": {"young": [0, 21.5], "old": [21.5, 50]}})


def test_five_scans_of_one_person_are_one_person(hospitals):
    rows = hospitals.rows[:35].assign(person=[*range(30), *[99] * 5])
    hospitals.prepare(rows[:30])
    release(hospitals, folds={"group_column": "person"})
    hospitals.prepare(rows)
    with pytest.raises(brainib.BrainibError, match="by a group of 1"):
        release(hospitals, folds={"group_column": "person"})


def with_gaps(scans, numbers):
    for number in numbers:
        series = np.loadtxt(path := scans / f"sub-{number:04d}_timeseries.tsv", skiprows=1)
        series[:, 0] = 0
        np.savetxt(path, series)


def test_an_edge_that_only_one_persons_scans_have_is_missing(tmp_path):
    scans, table = brainib.SyntheticCohort(sites=(30,), regions=8).write(tmp_path)
    with_gaps(scans, range(6, 31))
    table = edited(table, table, lambda frame: frame.assign(person=[0] * 5 + [*range(1, 26)]))
    edges = run(scans, table, tmp_path / "run", evaluate="none", group_column="person", explain=True).edges
    assert edges.mean_z.isna().tolist() == (edges.region_a == 1).tolist()


def test_masks_with_and_without_subgroups_do_not_differ_by_one_subject(tmp_path):
    scans, table = brainib.SyntheticCohort(sites=(40,), regions=8).write(tmp_path)
    rows = pd.read_csv(table)
    young = rows.index[rows.diagnosis == "patient"][:5]
    with_gaps(scans, young[1:] + 1)
    rows.assign(age=np.where(rows.index.isin(young), 20, 40)).to_csv(table, index=False)
    settings = {"subgroups": STAGES, "explain": {"gnnexplainer": {"epochs": 2}}}
    results = run(scans, table, tmp_path / "run", settings, model="mlp", evaluate="none", rounds=1, explain=True)
    negative, positive = explained(results.folder).arrays["connection_masks"].sum(axis=0)
    assert (negative.all(), positive[7:].all(), positive[:7].any()) == (True, True, False)


def test_a_small_class_is_not_scored_in_one_study_and_left_out_of_another(hospitals):
    hospitals.prepare(hospitals.rows[:30].assign(diagnosis=["patient"] + ["control"] * 29))
    release(hospitals)
    with pytest.raises(brainib.BrainibError, match="would give that class's size"):
        release(hospitals, evaluate="kfold")
