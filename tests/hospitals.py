"""Real site and coordinator folders, made through the Python API, and requests put straight to a site's custodian."""

import numpy as np
import pandas as pd
import pytest
from flwr.app import ConfigRecord

import brainib
from brainib.coordinator.proposing import propose
from brainib.loopback import free_port
from brainib_client.agent.custodian import Custodian
from brainib_client.agent.metrics import SiteMetrics
from brainib_client.consent.approvals import Approvals
from brainib_client.folder import SiteFolder
from brainib_core.models.registry import state_size
from brainib_core.protocol.codes import Refusal
from brainib_core.protocol.proposal import proposal_id
from brainib_core.protocol.requests import Train
from brainib_core.protocol.study import Study, View
from brainib_core.training.hardware import choose_hardware
from brainib_server.federation import Question
from brainib_server.folder import CoordinatorFolder
from brainib_server.seal import Seal

REGIONS = 12


def enrolled_site(name, folder, coordinator, **data):
    card = brainib.site.init(name, folder=folder, quiet=True, **data)
    brainib.site.join(brainib.coordinator.enroll(card, folder=coordinator, quiet=True), folder=folder, quiet=True)
    if data:
        brainib.site.prepare(folder=folder, quiet=True)
    return SiteFolder(folder)


def new_proposal(roster, explained=False, **settings):
    explain = {"enabled": explained}
    label, views = {"positive": "patient", "negative": "control"}, (View(name="view-1", regions=REGIONS),)
    study = Study(**{"label": label, "views": views, "model": {"name": "linear"}, "explain": explain} | settings)
    return propose(study, list(roster), [], keep_seed=True)


def training(proposal, round_=1, seed=0):
    """A round's question, with random weights."""
    study = proposal.study
    jobs = [job.model_copy(update={"subjects": 50}) for job in proposal.jobs("model")]
    weights = np.random.default_rng(seed).normal(
        0, 0.05, (len(jobs), state_size(study.model, study.regions, study.extras))
    )
    return Question(Train(study=study.digest(), round=round_, jobs=jobs), weights.astype("<f4").tobytes())


def approve(site, proposal, **options):
    (path := site.path.with_name(f"{proposal_id(proposal.text())}.json")).write_text(proposal.model_dump_json())
    return brainib.site.approve(path, yes=True, folder=site.path, **{"quiet": True} | options)


class Hospitals:
    """Four enrolled and prepared sites. ``here`` is the first, which has 30 subjects and 15 more to come."""

    def __init__(self, root):
        self.root = root
        self.scans, self.table = brainib.SyntheticCohort(sites=(45, 12, 12, 12), regions=REGIONS).write(root)
        self.rows = pd.read_csv(self.table)
        self.rows.drop(range(30, 45)).to_csv(self.table, index=False)
        self.enroll_all(root)

    def enroll_all(self, root):
        """Make the coordinator, and a prepared site for each one in the table."""
        brainib.coordinator.init(f"127.0.0.1:{free_port()}", folder=root / "coordinator", quiet=True)
        self.coordinator = CoordinatorFolder(root / "coordinator")
        self.sites = [
            enrolled_site(name, root / name, self.coordinator.path, scans=self.scans, participants=self.table)
            for name in self.rows.site.unique()
        ]
        self.here = self.sites[0]

    def propose(self, **settings):
        return new_proposal(self.coordinator.cards().values(), **settings)

    def prepare(self, rows):
        """Rebuild the first site's store from these rows."""
        rows.to_csv(self.table, index=False)
        return brainib.site.prepare(folder=self.here.path, quiet=True)

    def ask(self, proposal, question=None, site=None, key=None):
        """Ask a freshly started custodian, and return its words."""
        site, (request, weights) = site or self.here, question or training(proposal)
        record = ConfigRecord({"request": request.model_dump_json(), "weights": weights})
        Seal(proposal, key or self.coordinator.signing_key()).sign(record, record["request"], weights)
        custodian = Custodian(site, choose_hardware("cpu", "float32", 1), SiteMetrics(site))
        try:
            return np.frombuffer(custodian.answer(record)["vector"], "<i8")
        finally:
            custodian.close()

    def refusal(self, *arguments, **options):
        with pytest.raises(Refusal) as caught:
            self.ask(*arguments, **options)
        return caught.value.code

    def release(self, **options):
        """Approve a new run at the first site, have it answer a round, and return who was in its cohort."""
        study_id = approve(self.here, proposal := self.propose(), **options)
        self.ask(proposal)
        return set(Approvals(self.here).get(study_id).members)
