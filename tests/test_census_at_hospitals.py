"""Table 1 at real site folders: what is shown, sent, masked and remembered."""

import json
from contextlib import closing

import numpy as np
import pandas as pd

import brainib
from brainib_client.agent.session import Session
from brainib_client.consent.approvals import Approvals
from brainib_core.protocol.census import Verdict
from brainib_core.protocol.layouts import Layouts
from brainib_core.protocol.requests import Account, Compare, Pool, Tabulate
from brainib_core.training.hardware import choose_hardware
from brainib_server.federation import Question
from hospitals import REGIONS, Hospitals, approve


def asked(hospitals, proposal, kind=Tabulate):
    request = kind(study=proposal.study.digest())
    return Layouts(proposal.study, 0).unpack(request, hospitals.ask(proposal, Question(request)) / 2**30)


def test_a_hospital_sends_what_it_was_shown_and_remembers_it(hospitals, capsys):
    rows = hospitals.rows.assign(sex="M")
    hospitals.prepare(rows.drop(range(30, 45)))
    study_id = approve(hospitals.here, first := hospitals.propose(), quiet=False)
    sent, briefing = asked(hospitals, first), capsys.readouterr().out
    assert sent["verdicts"].tolist() == [Verdict.GIVEN] * 3
    assert all(part in briefing for part in (f"patient {sent['ages'][1, 1]:g} (SD", "denoising.low_pass 0.08"))

    rows.loc[0, "age"] += 3
    hospitals.prepare(rows.drop(range(30, 45)))
    approve(hospitals.here, second := hospitals.propose())
    assert asked(hospitals, second)["verdicts"].tolist() == [Verdict.GIVEN, Verdict.NEAR_EARLIER, Verdict.GIVEN]

    brainib.site.forget(rows.participant_id[1], folder=hospitals.here.path, quiet=True)
    assert hospitals.here.pseudonym(rows.participant_id[1]) not in Approvals(hospitals.here).get(study_id).told.ages
    approve(hospitals.here, third := hospitals.propose(), trim=True)
    assert not asked(hospitals, third)["sexes"].any()


def test_the_explanations_set_sex_against_the_label_only_where_table_1_would_give_it(hospitals):
    """Five patients join, one of them a woman. The first study is given up before its Table 1."""
    rows = hospitals.rows.copy()
    rows.loc[:44, "diagnosis"] = ["patient", "control"] * 15 + ["patient"] * 15
    rows.loc[:44, "sex"] = list("FFMM" * 7 + "FF" + "FMMMM" + "M" * 10)
    for size, used in ((30, [1, 1, 1]), (35, [1, 0, 1])):
        hospitals.prepare(rows.drop(range(size, 45)))
        study_id = approve(hospitals.here, proposal := hospitals.propose(explained=True, evaluate="none"))
        request = Compare(study=proposal.study.digest(), jobs=proposal.jobs("model"), counted=True)
        weights = np.ones((1, sum(proposal.study.edges) + 1), "<f4")
        hospitals.ask(proposal, Question(request, weights.tobytes()))
        approval = Approvals(hospitals.here).get(study_id)
        with closing(Session(hospitals.here, approval, choose_hardware("cpu", "float32", 1))) as session:
            unmasked = np.frombuffer(session.site.reply(request, weights), "<i8") / 2**30
            assert session.site.gate.layouts.unpack(request, unmasked)["predictors"].tolist() == used


def test_an_approval_that_never_showed_a_census_sends_none(hospitals):
    file = Approvals(hospitals.here).file(approve(hospitals.here, proposal := hospitals.propose()))
    stored = json.loads(file.read_text())
    del stored["told"], stored["codes"]["demographics"]
    file.write_text(json.dumps(stored))
    for kind in (Account, Tabulate):
        assert not any(part.any() for part in asked(hospitals, proposal, kind).values())
    assert hospitals.ask(proposal).any()


class FiveHospitals(Hospitals):
    """Each class has two women, but for the first site's controls."""

    def __init__(self, root):
        scans, table = brainib.SyntheticCohort(sites=(24, 12, 12, 12, 12), regions=REGIONS).write(root)
        self.rows = rows = pd.read_csv(table)
        women = np.where((rows.site == "site-1") & (rows.diagnosis == "control"), 6, 2)
        rows["sex"] = np.where(rows.groupby(["site", "diagnosis"]).cumcount() < women, "F", "M")
        rows.to_csv(table, index=False)
        self.scans, self.table = scans, table
        self.enroll_all(root)


def test_five_hospitals_give_a_masked_total_by_sex_and_keep_later_subgroups_from_it(tmp_path):
    hospitals = FiveHospitals(tmp_path)
    rows, proposal = hospitals.rows, hospitals.propose()
    pool, replies = Pool(study=proposal.study.digest(), sites=tuple(sorted(proposal.sites))), []
    for site in hospitals.sites:
        approve(site, proposal)
        replies.append(hospitals.ask(proposal, Question(pool), site))
    total, expected = np.sum(replies, axis=0) / 2**30, pd.crosstab(rows.diagnosis, rows.sex).to_numpy()
    assert total[:4].tolist() == expected.ravel().tolist()
    assert not total[4:].any()
    assert np.all(np.array(replies) % 2**30)

    later = hospitals.propose(subgroups={"column": "sex", "values": {"women": ["F"], "men": ["M"]}})
    approval = Approvals(hospitals.here).get(approve(hospitals.here, later))
    with closing(Session(hospitals.here, approval, choose_hardware("cpu", "float32", 1))) as session:
        assert any(member.subgroup == 0 for member in session.approval.members.values())
        assert (session.site.learner.everyone.subgroups == -1).all()
