"""Deciding on a proposal: everything that ``site approve`` shows, and the approval itself."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime

from brainib_client.blocks import divided
from brainib_client.census import History, Told
from brainib_client.cohort import Cohort, LabelCodes, select_cohort
from brainib_client.consent import rules
from brainib_client.consent.approvals import Approval, Approvals, parse_proposal
from brainib_client.consent.budget import budget_objection
from brainib_client.consent.history import history_of
from brainib_client.consent.members import Members, as_pinned, earlier_divisions, members_of, narrowed, next_to_trim
from brainib_client.exclusions import Exclusion
from brainib_client.folder import SiteFolder
from brainib_core.errors import BrainibError
from brainib_core.protocol.codes import Refusal
from brainib_core.protocol.identity import Card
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
    known_peers: list[Card]
    objections: list[str]
    history: History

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
            f"This study is for another version of brainib-fed than {SOFTWARE}. Install the coordinator's version."
        ) from None


def labelled_cohort(folder: SiteFolder, codes: LabelCodes) -> Cohort:
    """Label the store's subjects. One whose erasure was interrupted is barred all the same."""
    store, forgotten = folder.store(), folder.forgotten()
    barred = (subject.id for subject in store.manifest.subjects if folder.pseudonyms(subject) & forgotten)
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
    """Work out what approving would mean, and all that stands against it.

    The first approval of a run pins its cohort. For a later one, give that approval's ``codes``.
    """
    proposal, approvals, policy = read_proposal(text), Approvals(folder).all(), folder.settings().policy
    study, pinned = proposal.study, Approvals(folder).get(proposal_id(text))
    cohort = labelled_cohort(folder, codes)
    released = [approval for approval in approvals if approval.released]

    def divide(cohort: Cohort) -> Cohort:
        earlier = earlier_divisions([one.members for one in released], members_of(cohort, folder, study.min_group))
        return divided(
            cohort, study, len(proposal.roster), lambda subject: folder.keys.pseudonym("block", subject), earlier
        )

    cohort = as_pinned(cohort, folder, pinned.members) if pinned else divide(cohort)
    members, size = members_of(cohort, folder, study.min_group), len(cohort.rows)
    while trim and not pinned and members and rules.cohort_objection(study, members, approvals):
        leaving = next_to_trim([approval.members for approval in released], members, rules.least_group(study, released))
        cohort = divide(narrowed(cohort, folder, members.keys() - {leaving}))
        members = members_of(cohort, folder, study.min_group)
    found = (
        rules.roster_objection(proposal, folder.keys.card, approvals),
        rules.data_objection(study, cohort.store.manifest),
        rules.model_objection(study),
        rules.policy_objection(proposal, policy, exposed=accept_exposure),
        budget_objection(proposal, policy, approvals),
        None if pinned and pinned.summed else rules.seed_objection(proposal, approvals),
        None if pinned and pinned.summed else rules.protocol_objection(study, members, approvals),
        None if pinned and pinned.released else rules.cohort_objection(study, members, approvals),
    )
    objections = [objection.explanation for objection in found if objection]
    if pinned and members != pinned.members:  # The coordinator may have its size, or sums under its masks.
        objections.append("This run was approved with subjects who have since changed or gone. Ask for a new run.")
    changed, accepted = rules.changed_peers(proposal, approvals), {name.casefold() for name in accept_new_keys}
    objections += [
        f"The keys of {name} have changed since you last approved it. Ask that site, not the coordinator, for its "
        "fingerprint. If it matches, approve with --accept-new-key and its name."
        for name in changed
        if name.casefold() not in accepted
    ]
    exposed, trimmed = proposal.contributors < policy.min_sites, size - len(members)
    known = list(rules.known_peers(approvals).values())
    history = history_of(proposal, members, approvals, policy.min_sites)
    return Review(text, proposal, codes, cohort, members, trimmed, exposed, changed, known, objections, history)


def approve(folder: SiteFolder, reviewed: Review) -> None:
    """Pin the proposal, the coordinator and the cohort that were reviewed."""
    assert not reviewed.objections
    approvals = Approvals(folder)
    with folder.lock:
        before = approvals.get(reviewed.id)
        if reviewed.members.keys() & folder.forgotten() or (before and before.members != reviewed.members):
            raise BrainibError("The cohort changed while you were deciding. Run the command again.")
        approval = Approval(
            text=reviewed.text,
            coordinator=folder.kit().signing_key,
            codes=reviewed.codes,
            members=reviewed.members,
            exposed=reviewed.exposed,
            approved_at=datetime.now(UTC),
            released=bool(before and before.released),
            summed=bool(before and before.summed),
            told=before.told if before else Told(),
        )
        roster = {card.name: card.fingerprint() for card in reviewed.proposal.roster}
        privacy = reviewed.proposal.study.privacy
        terms = privacy.model_dump(include={"epsilon", "delta", "noise"}) if privacy else {}
        folder.audit.add(
            "approved", study=approval.id, group=len(approval.members), exposed=approval.exposed, roster=roster, **terms
        )
        approvals.save(approval)
