"""An approved study, loaded: its graphs on the device, its masks, and its record of replies."""

from contextlib import ExitStack
from functools import cached_property

from brainib_client.agent.replies import Place, Replies
from brainib_client.cohort import Cohort
from brainib_client.consent import rules
from brainib_client.consent.approvals import Approval, Approvals
from brainib_client.consent.budget import budget_objection
from brainib_client.consent.history import history_of
from brainib_client.consent.members import as_pinned, members_of
from brainib_client.consent.review import labelled_cohort
from brainib_client.engine import Engine
from brainib_client.folder import SiteFolder
from brainib_client.gate import Roll
from brainib_client.private.site import PrivateSite
from brainib_client.site import Site
from brainib_core.errors import BrainibError
from brainib_core.logs import log
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.identity import digest_of
from brainib_core.protocol.requests import (
    Account,
    Compare,
    Counting,
    Describe,
    Level,
    PerSite,
    Pool,
    Rank,
    Request,
    Tabulate,
    Train,
    Validate,
    topic,
)
from brainib_core.protocol.secure_sum import Masks
from brainib_core.training.hardware import Hardware


def enforce(*objections: rules.Objection | None) -> None:
    """Refuse for the first objection. Its explanation goes to the site's own log."""
    for objection in filter(None, objections):
        raise Refusal(objection.code, objection.explanation)


class Session:
    """Hold the folder's lock to open one. It is void once ``is_current`` is false."""

    def __init__(self, folder: SiteFolder, approval: Approval, hardware: Hardware) -> None:
        self.approval = approval
        self._folder = folder
        self._file = Approvals(folder).file(approval.id)
        self._stamp = folder.stamp(self._file)
        proposal, policy = approval.proposal, folder.settings().policy
        approvals = Approvals(folder).all()
        enforce(
            rules.policy_objection(proposal, policy, exposed=approval.exposed),
            budget_objection(proposal, policy, approvals),
            rules.model_objection(proposal.study),
            rules.data_objection(proposal.study, folder.store().manifest),
        )
        cohort = self._pinned_cohort()
        self.replies = Replies(self._file.with_name("replies"))
        # Only the loaded study can release anything, so this holds for as long as the session does.
        history = history_of(proposal, approval.members, approvals, policy.min_sites)
        roll = Roll(proposal.sites, proposal.min_sites)
        with ExitStack() as stack:
            engine = stack.enter_context(Engine(proposal.study, hardware))
            given = folder.keys.name, cohort, proposal.study, engine, roll
            secret = folder.keys.study_secret(approval.id)
            self.site = PrivateSite(*given, secret) if proposal.study.privacy else Site(*given, history)
            self.close = stack.pop_all().close
        log.info("Study %s is loaded (%s).", approval.id, hardware)

    def is_current(self) -> bool:
        """Say whether the approval, the policy and the store are as they were."""
        return self._folder.stamp(self._file) == self._stamp

    def place(self, request: Request) -> Place:
        """Locate a request in the run. Only the study's own jobs, in the study's own chunks, have a place."""
        if isinstance(request, Describe):
            return Place(request.kind)
        return Place(
            topic(request), request.round if isinstance(request, Train | Validate) else 0, self.site.gate.chunk(request)
        )

    def mask(self, request: Request, digest: bytes, vector: bytes) -> bytes:
        """Mask a reply, unless it is declared per-site."""
        if isinstance(request, PerSite):
            return vector
        # A round's masks cancel only if every site got the same weights. In evaluation each gets its own fold's.
        # Shares of noise add up only if they answer one question.
        alike = self.approval.proposal.study.privacy or isinstance(request, Train | Level | Rank | Pool)
        content = digest.hex() if alike else ""
        return self._masks.apply(vector, digest_of("mask", self.approval.id, *self.place(request), content))

    def mark_released(self, request: Request) -> None:
        """Record, before a reply leaves, what later cohorts, seeds and tables must keep their distance from."""
        self._mark(summed=not isinstance(request, Describe | Account))
        if isinstance(request, Compare) and request.counted:  # Its covariates tell as much as Table 1.
            request = Tabulate(study=request.study)
        if isinstance(request, Counting) and isinstance(self.site, Site):
            self._save(told=self.site.census.told(request, self.site.name, self.approval.told))

    def _mark(self, *, summed: bool) -> None:
        approvals, approval = Approvals(self._folder), self.approval
        if approval.summed or (approval.released and not summed):
            return
        others = approvals.all()  # Another study may have been released since this one was approved.
        enforce(
            None if approval.released else rules.cohort_objection(approval.proposal.study, approval.members, others),
            rules.seed_objection(approval.proposal, others),
            budget_objection(approval.proposal, self._folder.settings().policy, others),
            rules.protocol_objection(approval.proposal.study, approval.members, others),
        )
        self._save(released=True, summed=summed)

    def _save(self, **changes: object) -> None:
        Approvals(self._folder).save(changed := self.approval.model_copy(update=changes))
        self.approval, self._stamp = changed, self._folder.stamp(self._file)

    @cached_property
    def _masks(self) -> Masks:
        return Masks(self._folder.keys.agreement_key, self.approval.proposal.roster)

    def _pinned_cohort(self) -> Cohort:
        folder, approval = self._folder, self.approval
        try:
            cohort = as_pinned(labelled_cohort(folder, approval.codes), folder, approval.members)
        except BrainibError as error:
            raise Refusal(Code.COHORT_CHANGED, str(error)) from None
        if members_of(cohort, folder, approval.proposal.study.min_group) != approval.members:
            raise Refusal(Code.COHORT_CHANGED, "An approved subject has been forgotten, or has changed in the store.")
        return cohort
