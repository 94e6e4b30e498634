"""Deciding on a proposal: everything that ``site approve`` shows, and the approval itself."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime

from brainib_client.cohort import Cohort, LabelCodes, select_cohort
from brainib_client.consent import rules
from brainib_client.consent.approvals import Approval, Approvals, parse_proposal
from brainib_client.consent.members import Members, members_of, narrowed, trimming_order
from brainib_client.exclusions import Exclusion
from brainib_client.folder import SiteFolder
from brainib_core.errors import BrainibError
from brainib_core.protocol.codes import Refusal
from brainib_core.protocol.proposal import SOFTWARE, Proposal, proposal_id


@dataclass(frozen=True)
class Review:
    """A proposal beside the site's data. ``objections`` must be empty for an approval."""

    text: str
    proposal: Proposal
    codes: LabelCodes
    cohort: Cohort
    members: Members
    trimmed: int
    exposed: bool
    changed_peers: list[str]
    objections: list[str]

    @property
    def id(self) -> str:
        """The proposal's hash."""
        return proposal_id(self.text)


def read_proposal(text: str) -> Proposal:
    """Parse a proposal for a user."""
    try:
        return parse_proposal(text)
    except Refusal:
        raise BrainibError(
            f"This is no proposal of brainib-fed {SOFTWARE}, or it was edited. Install the coordinator's version, "
            "and ask for its proposal.json again."
        ) from None


def labelled_cohort(folder: SiteFolder, codes: LabelCodes) -> Cohort:
    """Label the store's subjects. One whose erasure was interrupted is barred all the same."""
    store, forgotten = folder.store(), folder.forgotten()
    barred = (subject.id for subject in store.manifest.subjects if folder.pseudonym(subject.id) in forgotten)
    return select_cohort(store, codes, {subject: Exclusion(subject, "forgotten") for subject in barred})


def review(
    folder: SiteFolder,
    text: str,
    codes: LabelCodes,
    *,
    trim: bool = False,
    accept_exposure: bool = False,
    accept_new_keys: Collection[str] = (),
) -> Review:
    """Work out what approving would mean, and all that stands against it."""
    proposal, approvals, policy = read_proposal(text), Approvals(folder).all(), folder.settings().policy
    study, before = proposal.study, Approvals(folder).get(proposal_id(text))
    pinned = before if before and before.released else None
    cohort = labelled_cohort(folder, pinned.codes if pinned else codes)
    if pinned:
        cohort = narrowed(cohort, folder, pinned.members)
    members, size = members_of(cohort, folder, study.min_group), len(cohort.rows)
    if trim and not pinned:
        order = trimming_order(members, (approval.members for approval in approvals if approval.released))
        while order and rules.cohort_objection(study, members, approvals):
            order.pop(0)
            cohort = narrowed(cohort, folder, order)
            members = members_of(cohort, folder, study.min_group)
    found = (
        rules.roster_objection(proposal, folder.keys.card, approvals),
        rules.data_objection(study, cohort.store.manifest),
        rules.policy_objection(proposal, policy, exposed=accept_exposure),
        None if pinned else rules.seed_objection(proposal, approvals),
        None if pinned else rules.cohort_objection(study, members, approvals),
    )
    objections = [objection.explanation for objection in found if objection]
    if pinned and members != pinned.members:  # Its masks would be used a second time, on other values.
        objections.append("This run has begun with subjects who have since changed or gone. Ask for a new run.")
    changed, accepted = rules.changed_peers(proposal, approvals), {name.casefold() for name in accept_new_keys}
    objections += [
        f"The keys of {name} have changed since you last approved it. Ask that site, not the coordinator, for its "
        "fingerprint. If it matches, approve with --accept-new-key and its name."
        for name in changed
        if name.casefold() not in accepted
    ]
    exposed, trimmed = proposal.contributors < policy.min_sites, size - len(members)
    return Review(
        text, proposal, pinned.codes if pinned else codes, cohort, members, trimmed, exposed, changed, objections
    )


def approve(folder: SiteFolder, reviewed: Review) -> None:
    """Pin the proposal, the coordinator and the cohort that were reviewed."""
    assert not reviewed.objections
    approvals = Approvals(folder)
    with folder.lock:
        before = approvals.get(reviewed.id)
        released = bool(before and before.released)
        if reviewed.members.keys() & folder.forgotten() or (before and released and before.members != reviewed.members):
            raise BrainibError("The cohort changed while you were deciding. Run the command again.")
        approval = Approval(
            text=reviewed.text,
            coordinator=folder.kit().signing_key,
            codes=reviewed.codes,
            members=reviewed.members,
            exposed=reviewed.exposed,
            approved_at=datetime.now(UTC),
            released=released,
        )
        roster = {card.name: card.fingerprint() for card in reviewed.proposal.roster}
        folder.audit.add(
            "approved", study=approval.id, group=len(approval.members), exposed=approval.exposed, roster=roster
        )
        approvals.save(approval)
