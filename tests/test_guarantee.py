"""What a private study's sites release, and what one person can change in it."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import brainib
from brainib_client.cohort import LabelCodes, select_cohort
from brainib_client.consent.approvals import Approvals
from brainib_client.engine import Engine
from brainib_client.gate import Roll
from brainib_client.private.site import PrivateSite
from brainib_core.errors import BrainibError
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.jobs import planned_jobs
from brainib_core.protocol.requests import REQUEST, Describe, Evaluate, Fit, Level, Train
from brainib_core.protocol.study import Study, View
from brainib_core.training.hardware import choose_hardware
from brainib_server import rounds
from brainib_server.federation import Question
from helpers import command, edited, outcome, run, vector
from hospitals import approve, training

ROLL = Roll(["here", "there", "yonder"])


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """One site of 12, in families of two. One subject lacks a region, and one's regions are nearly all alike."""
    root = tmp_path_factory.mktemp("people")
    scans, table = brainib.SyntheticCohort(sites=(12,), regions=12).write(root)
    edited(table, table, lambda frame: frame.assign(family=frame.index // 2))
    for path, mixing in zip(sorted(scans.iterdir()), (np.diag(np.arange(12) != 3), 1 + np.eye(12) / 5), strict=False):
        np.savetxt(path, np.loadtxt(path, skiprows=1) @ mixing)
    results = run(scans, table, root / "run", evaluate="none", rounds=1)
    store = brainib.Store(results.folder / "sites" / results.sites.index[0])
    return select_cohort(store, LabelCodes("diagnosis", frozenset({"patient"}), frozenset({"control"})), {})


def private_study(**settings):
    label, views = {"positive": "patient", "negative": "control"}, (View(name="view-1", regions=12),)
    return Study(**{"label": label, "views": views, "privacy": {"epsilon": 2}} | settings)


def releases(study, scale=0.0):
    """Each request that the study allows. ``scale`` distorts the weights, as a hostile coordinator might."""
    jobs, digest = planned_jobs(study, "model", ROLL.sites, 1), study.digest()
    weights = np.array([rounds.start(study, job).weights for job in jobs])
    for own in weights:
        rounds.fitted(study, own)["spread"][:] = 1
    with np.errstate(over="ignore"):
        weights += (scale * np.random.default_rng(0).standard_normal(weights.shape)).astype(np.float32)
    folds = [at for at, job in enumerate(jobs) if job.without]
    yield Fit(study=digest, jobs=jobs), weights[:, :0]
    yield Train(study=digest, jobs=jobs, round=1), weights
    yield Level(study=digest, jobs=jobs), weights
    yield Evaluate(study=digest, jobs=[jobs[at] for at in folds]), weights[folds]


def engine_of(study):
    return Engine(study, choose_hardware("cpu", "float32", 1))


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 0),
        ({"evaluate": "loso"}, 30),
        ({"evaluate": "kfold", "folds": {"count": 2, "group_column": "family"}}, 0.1),
        ({"privacy": {"epsilon": 2, "sample_rate": 0.5, "clip": 3}}, 1e37),
        ({"model": {"name": "brainib"}}, 0),
        ({"model": {"name": "mgin"}}, 0.1),
        ({"model": {"name": "gat"}}, 1e19),
    ],
)
def test_one_person_moves_each_release_by_at_most_its_sensitivity(people, settings, scale):
    study = private_study(**settings)
    people = people._replace(codes=replace(people.codes, group=study.folds.group_column))
    with engine_of(study) as engine:

        def site(kept):
            cohort = people._replace(rows=people.rows[kept], labels=people.labels[kept])
            return PrivateSite("here", cohort, study, engine, ROLL, b"secret")

        whole, families = site(slice(None)), people.families()
        neighbours = [site(np.arange(len(families)) != at) for at in range(4)]
        neighbours += [site(families != family) for family in np.unique(families)[:3] if study.folds.group_column]
        for request, weights in releases(study, scale):
            sums, reply = whole.sums(request, weights), whole.reply(request, weights)
            moved = np.array([np.linalg.norm(sums - other.sums(request, weights), axis=-1) for other in neighbours])
            bound = study.privacy.clip if isinstance(request, Train) else 1
            assert moved.max() <= bound * (1 + 1e-9)
            assert moved.max() > bound / 1_000 or scale > 1e9
            assert ((moved > 1e-9).sum(axis=-1) <= 1).all()  # Nobody is both trained on and held out by one job.
            assert not sums[whole.spreads(request) == 0].any()  # Where there is no noise there are no data.
            # The noise owes nothing to the cohort, so the bytes that leave move just as far as the sums.
            sent = np.frombuffer(reply, "<i8") - np.frombuffer(neighbours[0].reply(request, weights), "<i8")
            assert np.allclose(sent / 2**30, (sums - neighbours[0].sums(request, weights)).ravel(), atol=1e-8)
        asked = Describe(study=study.digest()), np.empty((0, 0), np.float32)
        assert whole.reply(*asked) == site(slice(0)).reply(*asked)


def test_each_value_has_its_stated_noise_and_no_two_questions_share_any(people):
    study = private_study(privacy={"epsilon": 2, "noise": "shared"})
    with engine_of(study) as engine:
        sites = [PrivateSite("here", people, study, engine, ROLL, bytes([key])) for key in range(12)]
        noises = []
        for request, weights in [*releases(study), *list(releases(study, 0.1))[1:]]:
            sums, spreads = sites[0].sums(request, weights), sites[0].spreads(request)[..., None]
            for site in sites:
                sent = np.frombuffer(site.reply(request, weights), "<i8").reshape(sums.shape) / 2**30
                noises.append(((sent - site.sums(request, weights)) / spreads).ravel())
            assert np.std(noises[-12:]) == pytest.approx(1, abs=3 / np.sqrt(24 * sums.size))
    assert len({round(own[0], 6) for own in noises}) == len(noises)


def test_a_private_site_answers_no_other_kind_of_request(people):
    study = private_study(evaluate="loso")
    jobs = [job.model_dump() for job in planned_jobs(study, "model", ROLL.sites, 1)]
    with engine_of(study) as engine:
        gate = PrivateSite("here", people, study, engine, ROLL, b"secret").gate
    extras = [{}, {"counted": True}, {"counted": True, "round": 1}, {"sites": ROLL.sites}, {"round": 2}]
    extras += [{"stage": "baseline", "round": 1}, {"stage": "halves"}]
    admitted = set()
    for kind in REQUEST.json_schema()["discriminator"]["mapping"]:
        for fields in ({"jobs": some} | extra for some in ([], jobs, jobs[1:], jobs[1:2]) for extra in extras):
            text = json.dumps({"study": study.digest(), "kind": kind} | fields)
            for width in (0, gate.layouts.state_size("model")):
                try:
                    gate.admit(text, bytes(4 * width * len(fields["jobs"])))
                    admitted.add((kind, len(fields["jobs"])))
                except Refusal:
                    continue
    assert admitted == {("describe", 0), ("fit", 4), ("level", 4), ("evaluate", 3)}


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"features": {"harmonize": "site"}}, "set features.harmonize to pooled"),
        ({"features": {"harmonize": "combat"}}, "set features.harmonize to pooled"),
        ({"features": {"regress": "age"}, "evaluate": "loso"}, "drop features.regress"),
        ({"model": {"name": "brainib", "beta": 0.1}}, "set model.beta to 0"),
        ({"model": {"name": "brainib-paper"}}, "BatchNorm"),
        ({"model": {"name": "mgin-paper"}}, "Box-Cox"),
        ({"selection": {"enabled": True}}, "--no-selection"),
        ({"training": {"strategy": "fedavg"}}, "set training.local_epochs to 0"),
        ({"folds": {"repeats": 2}}, "drop --repeats"),
        ({"privacy": {"delta": 1e-5}}, "privacy.epsilon"),
        ({"privacy": {}}, "privacy.epsilon"),
    ],
)
def test_what_couples_subjects_is_refused_with_its_remedy(cohort, tmp_path, settings, remedy):
    with pytest.raises(BrainibError, match=remedy):
        run(*cohort, tmp_path / "run", {"privacy": {"epsilon": 3}} | settings)


def test_a_private_run_learns_states_its_guarantee_and_sends_only_noisy_sums(tmp_path, traffic):
    data = brainib.SyntheticCohort(sites=(120, 120, 80), regions=12, effect=0.8).write(tmp_path)
    results = brainib.simulate(*data, tmp_path / "run", epsilon=8, noise="Shared", quiet=True)
    assert (results.record.model, results.record.evaluate) == ("linear", "holdout")
    assert results.overall.confidence_intervals["auc"][0] > 0.6
    assert not (results.folder / "folds").exists()
    assert [request["kind"] for site, request, _ in traffic if site == traffic[0][0]] == [
        "describe",
        "fit",
        "train",
        "level",
        "evaluate",
    ]
    for _, request, reply in traffic:
        assert not vector(reply)[:2].any() if request["kind"] == "describe" else (vector(reply) % 1).all()
    page = (results.folder / "report.html").read_text()
    assert "with epsilon 8 and delta 1e-05. That relies on every site adding its share" in page
    assert not (results.folder / "census.json").exists()
    assert len(results.edges) == 66
    again = run(*data, tmp_path / "again", epsilon=8, noise="shared")
    assert outcome(again.folder)[1] != outcome(results.folder)[1]  # The seed is public, and is not the noise's source.


def demand(site, **policy):
    text = site.settings_file.read_text().partition("\n[policy]")[0]
    site.settings_file.write_text(text + "\n[policy]\n" + "".join(f"{key} = {own}\n" for key, own in policy.items()))


def test_a_policy_refuses_a_study_without_the_guarantee_that_it_demands(hospitals):
    approve(hospitals.here, earlier := hospitals.propose())
    demand(hospitals.here, epsilon=4)
    assert hospitals.refusal(earlier) == Code.AGAINST_POLICY
    shared = hospitals.propose(privacy={"epsilon": 1, "noise": "shared"})
    for proposal, why in (
        (hospitals.propose(), "demands differential privacy"),
        (shared, "rely on the other sites' noise"),
        (hospitals.propose(privacy={"epsilon": 4.1}), "spent epsilon 0 of 4"),
        (hospitals.propose(privacy={"epsilon": 1, "delta": 1e-3}), "delta 0 of 0.0001"),
    ):
        with pytest.raises(BrainibError, match=why):
            approve(hospitals.here, proposal)
    demand(hospitals.here, epsilon=4, shared_noise="true")
    approve(hospitals.here, shared)
    assert hospitals.ask(shared).any()


def test_offers_are_told_apart_and_can_be_declined(hospitals):
    for proposal in (hospitals.propose(), hospitals.propose(privacy={"epsilon": 2})):
        assert hospitals.refusal(proposal) == Code.NOT_APPROVED
    with pytest.raises(BrainibError, match="holdout, epsilon 2, own noise") as caught:
        brainib.site.approve(folder=hospitals.here.path, quiet=True)
    (plain,) = re.findall(r"(\w+)  linear.*no noise", str(caught.value))
    assert brainib.site.withdraw(plain[:8], folder=hospitals.here.path, quiet=True) == [plain]
    assert list(Approvals(hospitals.here).offers().values()) == [proposal.text()]


def test_a_run_cannot_be_repeated_under_another_spelling_of_its_settings(hospitals):
    approve(hospitals.here, first := hospitals.propose(privacy={"epsilon": 2}))
    respelt = type(first).model_validate_json(first.text().replace('"proximal": 0.0', '"proximal": -0.0'))
    assert respelt == first
    with pytest.raises(BrainibError, match="altered after this run was approved"):
        approve(hospitals.here, respelt)


def test_another_spelling_of_the_ids_draws_the_same_folds(people):
    study, renamed = private_study(), people._replace(store=brainib.Store(people.store.path))
    subjects = renamed.store.manifest.subjects
    subjects[:] = [one.model_copy(update={"id": one.id.removeprefix("sub-")}) for one in subjects]
    with engine_of(study) as engine:
        first, second = (PrivateSite("here", own, study, engine, ROLL, b"secret") for own in (people, renamed))
        assert all(first.reply(*asked) == second.reply(*asked) for asked in releases(study))


def test_the_ledger_holds_across_rounds_restarts_withdrawals_and_studies(hospitals):
    demand(site := hospitals.here, epsilon=3)
    first, second, third = (hospitals.propose(privacy={"epsilon": own}) for own in (2, 2, 1))
    ids = [approve(site, proposal) for proposal in (first, second)]  # Neither has spent anything yet.
    reply = hospitals.ask(first)  # Each question goes to a newly started agent.
    assert np.array_equal(hospitals.ask(first), reply)
    assert hospitals.refusal(first, training(first, seed=1)) == Code.CHANGED_REQUEST
    assert hospitals.refusal(first, training(first, round_=2)) == Code.NOT_IN_STUDY
    brainib.site.withdraw(ids[0], folder=site.path, quiet=True)
    assert hospitals.refusal(second, Question(Describe(study=second.study.digest()))) == Code.AGAINST_POLICY
    assert not Approvals(site).get(ids[1]).released
    approve(site, third)
    hospitals.ask(third)
    with pytest.raises(BrainibError, match="spent epsilon 3 of 3"):
        approve(site, hospitals.propose(privacy={"epsilon": 0.1}))
    approved = [entry for entry in site.audit.entries() if entry["event"] == "approved"]
    assert [(entry["epsilon"], entry["noise"]) for entry in approved] == [(2, "own"), (2, "own"), (1, "own")]
    assert "This site has spent epsilon 3 and delta 2e-05" in command("site", "audit", "--folder", site.path).stdout
