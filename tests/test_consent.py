"""What a site agrees to, and what it then answers."""

import itertools
import shutil

import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

import brainib
from brainib import BrainibError
from brainib_client.consent.members import Member, smallest_difference, splits
from brainib_client.keys import SiteKeys
from brainib_client.learner import Learner
from brainib_core.protocol.codes import Code
from brainib_core.protocol.requests import Describe
from brainib_server.federation import Question
from hospitals import approve, new_proposal, training


def test_approval_shows_the_study_the_cohort_the_peers_and_the_true_size_of_a_reply(hospitals, capsys):
    approve(hospitals.here, proposal := hospitals.propose(), quiet=False)
    shown, patients = capsys.readouterr().out, (hospitals.rows.diagnosis[:30] == "patient").sum()
    assert f"{patients} patient (diagnosis = patient) and {30 - patients} control" in shown
    assert all(site.keys.card.fingerprint() in shown for site in hospitals.sites)
    assert shown.count("NEW: confirm it") == 3
    assert f"Every round ({hospitals.ask(proposal).nbytes / 1e3:.1f} kB;" in shown
    approve(hospitals.here, hospitals.propose(), quiet=False)
    assert capsys.readouterr().out.count("approved before") == 3


@pytest.mark.parametrize(("typed", "approved"), [("YES ", True), ("y", False), ("", False)])
def test_only_yes_approves_an_offer(hospitals, monkeypatch, typed, approved):
    assert hospitals.refusal(proposal := hospitals.propose()) == Code.NOT_APPROVED
    with pytest.raises(BrainibError, match="whole ID"):
        brainib.site.approve(yes=True, folder=hospitals.here.path)
    monkeypatch.setattr("builtins.input", lambda _: typed)
    if approved:
        brainib.site.approve(folder=hospitals.here.path)
        assert hospitals.ask(proposal).any()
    else:
        with pytest.raises(BrainibError, match="Not approved"):
            brainib.site.approve(folder=hospitals.here.path)
        assert hospitals.refusal(proposal) == Code.NOT_APPROVED


def test_a_reply_is_replayed_after_a_restart_and_never_recomputed(hospitals, monkeypatch):
    approve(hospitals.here, proposal := hospitals.propose())
    first = hospitals.ask(proposal)
    with monkeypatch.context() as patch:
        patch.delattr(Learner, "train")
        np.testing.assert_array_equal(hospitals.ask(proposal), first)
    assert hospitals.refusal(proposal, training(proposal, seed=1)) == Code.CHANGED_REQUEST
    hospitals.ask(proposal, training(proposal, 3))
    assert hospitals.refusal(proposal, training(proposal, 1, seed=1)) == Code.ROUND_OVER
    events = [entry["event"] for entry in hospitals.here.audit.entries()]
    assert events[-8:] == ["request", "release", "request", "replay", "refusal", "request", "release", "refusal"]


def test_only_the_kits_coordinator_and_the_studys_own_jobs_are_answered(hospitals):
    approve(hospitals.here, proposal := hospitals.propose())
    assert hospitals.refusal(proposal, key=Ed25519PrivateKey.generate()) == Code.BAD_SIGNATURE
    request, weights = training(proposal)
    one_job = Question(request.model_copy(update={"jobs": request.jobs[:1]}), weights[: len(weights) // 5])
    assert hospitals.refusal(proposal, one_job) == Code.NOT_IN_STUDY
    assert hospitals.refusal(proposal.model_copy(update={"software": "0.0.1"})) == Code.OTHER_VERSION


def test_an_overflow_is_an_error_and_ends_the_run(hospitals):
    approve(hospitals.here, proposal := hospitals.propose())
    request, weights = training(proposal)
    assert (
        hospitals.refusal(proposal, Question(request, (np.frombuffer(weights, "<f4") * 1e9).tobytes()))
        == Code.NOT_FINITE
    )
    assert hospitals.refusal(proposal) == Code.NOT_FINITE


def test_a_withdrawal_holds_even_for_a_reply_being_computed_and_can_be_undone(hospitals, monkeypatch):
    study_id, train = approve(hospitals.here, proposal := hospitals.propose()), Learner.train

    def withdraw_meanwhile(*arguments):
        brainib.site.withdraw(study_id[:6].upper(), folder=hospitals.here.path, quiet=True)
        return train(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "train", withdraw_meanwhile)
        assert hospitals.refusal(proposal) == Code.STOPPED
    assert hospitals.refusal(proposal) == Code.WITHDRAWN
    assert "release" not in [entry["event"] for entry in hospitals.here.audit.entries()]
    brainib.site.approve(study_id, yes=True, folder=hospitals.here.path, quiet=True)
    assert hospitals.ask(proposal).any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_group": 2}, "policy demands 5"),
        ({"views": ({"name": "view-1", "regions": 116, "atlas": "aal116"},)}, "this site has view-1 .12 regions"),
        ({"views": ({"name": "a", "regions": 12}, {"name": "b", "regions": 12})}, "Correct data.scans"),
        ({"graphs": {"min_volumes": 100}}, "min_volumes = 100"),
        ({"model": {"name": "brainib", "dropout": 0.99}}, "dropout"),
        ({"label": {"positive": "autism", "negative": "control"}}, r"does not map patient.*\[data.classes\]"),
    ],
)
def test_a_study_that_does_not_suit_the_site_cannot_be_approved(hospitals, settings, message):
    with pytest.raises(BrainibError, match=message):
        approve(hospitals.here, proposal := hospitals.propose(**settings))
    assert hospitals.refusal(proposal) in (Code.NOT_APPROVED, Code.OTHER_VIEWS)


def test_too_few_sites_need_a_yes_to_exposure(hospitals, capsys):
    proposal = new_proposal(site.keys.card for site in hospitals.sites[:3])
    with pytest.raises(BrainibError, match="--accept-exposure"):
        approve(hospitals.here, proposal)
    approve(hospitals.here, proposal, accept_exposure=True, quiet=False)
    assert "THE COORDINATOR WILL SEE THIS SITE'S UPDATES" in capsys.readouterr().out
    assert hospitals.ask(proposal).any()


def test_a_peers_changed_key_must_be_accepted_by_name(hospitals):
    approve(hospitals.here, hospitals.propose())
    proposal = new_proposal([*(site.keys.card for site in hospitals.sites[:3]), SiteKeys.generate("site-4").card])
    with pytest.raises(BrainibError, match="keys of site-4 have changed"):
        approve(hospitals.here, proposal)
    assert approve(hospitals.here, proposal, accept_new_key=["SITE-4"])


def test_a_round_is_never_summed_over_two_rosters(hospitals):
    hospitals.release()
    roster = [site.keys.card for site in hospitals.sites[:3]]
    with pytest.raises(BrainibError, match="another --seed"):
        approve(hospitals.here, new_proposal(roster, evaluate="none"))
    assert approve(hospitals.here, new_proposal(roster, evaluate="none", seed=1))


def test_an_approval_pins_the_cohort(hospitals):
    approve(hospitals.here, proposal := hospitals.propose())
    hospitals.prepare(hospitals.rows)
    approve(hospitals.here, proposal)
    assert hospitals.ask(proposal, Question(Describe(study=proposal.study.digest())))[0] / 2**30 == 30
    hospitals.prepare(hospitals.rows.drop(0))
    assert hospitals.refusal(proposal) == Code.COHORT_CHANGED
    with pytest.raises(BrainibError, match="Ask for a new run"):
        approve(hospitals.here, proposal)


@pytest.mark.parametrize(("rows", "trimmed"), [(range(33), 30), (range(1, 30), 25), (range(2, 45), 40)])
def test_a_cohort_near_a_released_one_is_refused_until_trimmed(hospitals, rows, trimmed):
    hospitals.release()
    hospitals.prepare(hospitals.rows.loc[rows])
    with pytest.raises(BrainibError, match=r"fewer than min_group = 5.*--trim"):
        hospitals.release()
    assert len(hospitals.release(trim=True)) == trimmed


def test_one_changed_label_is_refused_and_five_new_subjects_are_not(hospitals):
    hospitals.release()
    rows = hospitals.rows[:30].copy()
    rows.loc[0, "diagnosis"] = "control" if rows.diagnosis[0] == "patient" else "patient"
    hospitals.prepare(rows)
    with pytest.raises(BrainibError, match="a group of 1,"):
        hospitals.release()
    hospitals.prepare(hospitals.rows[:35])
    assert len(hospitals.release()) == 35


def test_a_cohort_that_was_only_described_keeps_the_next_at_a_distance_but_frees_its_seed(hospitals):
    approve(hospitals.here, proposal := hospitals.propose())
    hospitals.ask(proposal, Question(Describe(study=proposal.study.digest())))
    assert approve(hospitals.here, new_proposal([site.keys.card for site in hospitals.sites[:3]], evaluate="none"))
    hospitals.prepare(hospitals.rows[1:30])
    with pytest.raises(BrainibError, match="a group of 1,"):
        hospitals.release()
    hospitals.prepare(hospitals.rows[:30])
    assert hospitals.ask(proposal).any()


def people(numbers, trained=True, missing=()):
    return {str(who): Member(not trained, trained, [f"scan {who}"], [list(missing)]) for who in numbers}


def test_subjects_who_may_not_be_in_the_training_sums_hide_nobody_there():
    old = people(range(30))
    newcomers = people([30]) | people(range(31, 35), missing=[3]) | people(range(35, 39), trained=False)
    assert smallest_difference(old, old | newcomers) == 1
    forgotten, staying = dict.fromkeys("ab"), people(range(3, 30))
    assert smallest_difference(old | forgotten | people([40, 41], trained=False), staying) == 3
    assert min(split.smaller_part for split in splits([old | forgotten], staying)) == 3


def test_no_combination_of_cohorts_isolates_the_forgotten(hospitals):
    cohorts = [hospitals.release()]
    for size in (35, 40):
        leaving = max(cohorts[-1] & cohorts[0])
        (subject,) = (name for name in hospitals.rows.participant_id if hospitals.here.pseudonym(name) == leaving)
        brainib.site.forget(subject, folder=hospitals.here.path, quiet=True)
        cohorts.append(hospitals.release(trim=True))
        hospitals.prepare(hospitals.rows[:size])
        cohorts.append(hospitals.release(trim=True))
    people = sorted(set.union(*cohorts))
    system = np.array([[token in cohort for token in people] for cohort in cohorts])
    sizes = {np.count_nonzero(signs @ system) for signs in itertools.product((-1, 0, 1), repeat=len(cohorts))}
    assert min(sizes - {0}) >= 5


@given(
    st.lists(st.sets(st.integers(0, 5), min_size=1), min_size=2, max_size=4), st.sets(st.integers(0, 17), max_size=2)
)
def test_cohorts_that_the_rule_admits_leave_no_small_combination(blocks, toggled):
    cohorts = [{3 * block + at for block in chosen for at in range(3)} for chosen in blocks]
    cohorts[-1] ^= toggled
    members = [{str(who): Member(True, True, [f"scan {who}"], [[]]) for who in cohort} for cohort in cohorts]
    admitted = not any(0 < split.smaller_part < 3 for split in splits(members[:-1], members[-1]))
    columns = np.array([[who in cohort for who in set.union(*cohorts)] for cohort in cohorts])
    assert admitted == (np.unique(columns, axis=1, return_counts=True)[1].min() >= 3)


def test_forget_erases_a_subject_under_every_id_for_good(hospitals):
    here, first = hospitals.here, hospitals.rows[:1]
    shutil.copy(hospitals.scans / "sub-0001_timeseries.tsv", hospitals.scans / "sub-0900_timeseries.tsv")
    rows = pd.concat([hospitals.rows[:30], first.assign(participant_id="sub-0900")])
    store = hospitals.prepare(rows)
    traces = [b"sub-0001", b"sub-0900", store.connectivity()[0].tobytes(), store.timeseries()[0].tobytes()]
    others = np.array(store.connectivity()[1:30])
    study_id = approve(here, proposal := hospitals.propose())
    hospitals.ask(proposal)
    assert brainib.site.forget("1", folder=here.path, quiet=True) == [study_id]
    for _ in range(2):
        kept = b"".join(path.read_bytes() for path in here.path.rglob("*") if path.is_file())
        assert not [trace for trace in traces if trace in kept]
        np.testing.assert_array_equal(here.store().connectivity(), others)
        hospitals.prepare(rows)
    assert hospitals.refusal(proposal, training(proposal, 2)) == Code.COHORT_CHANGED
    with pytest.raises(BrainibError, match="No subject"):
        brainib.site.forget("sub-7777", folder=here.path)


def test_a_list_of_forgotten_subjects_that_cannot_be_reached_is_not_taken_as_empty(hospitals):
    (unreachable := hospitals.here.path / "forgotten.json").symlink_to(unreachable)
    with pytest.raises(OSError, match=r"forgotten\.json"):
        hospitals.prepare(hospitals.rows[:30])


def test_forget_reaches_an_earlier_scan_that_is_filed_under_another_id(hospitals):
    approve(hospitals.here, hospitals.propose())
    shutil.copy(scan := hospitals.scans / "sub-0001_timeseries.tsv", hospitals.scans / "sub-0900_timeseries.tsv")
    scan.write_text("\n".join(scan.read_text().splitlines()[:-3]))
    hospitals.prepare(pd.concat([hospitals.rows[:30], hospitals.rows[:1].assign(participant_id="sub-0900")]))
    brainib.site.forget("sub-0001", folder=hospitals.here.path, quiet=True)
    assert len(hospitals.here.store().manifest.subjects) == 29


def test_forget_follows_a_changed_id_into_earlier_studies(hospitals):
    study_id = approve(hospitals.here, hospitals.propose())
    (hospitals.scans / "sub-0001_timeseries.tsv").rename(hospitals.scans / "sub-0900_timeseries.tsv")
    hospitals.prepare(hospitals.rows[:30].replace("sub-0001", "sub-0900"))
    assert brainib.site.forget("sub-0900", folder=hospitals.here.path, quiet=True) == [study_id]
