"""The reasons for which a site will not take part. ``site approve`` and the agent apply the same ones."""

from collections.abc import Sequence
from typing import NamedTuple

from brainib_client.consent.approvals import Approval
from brainib_client.consent.class_sums import explained_groups
from brainib_client.consent.members import Members, people, smallest_difference, splits
from brainib_client.folder import Policy
from brainib_client.store import Manifest
from brainib_core.errors import listed
from brainib_core.models.settings import model_names
from brainib_core.protocol.codes import Code
from brainib_core.protocol.identity import Card
from brainib_core.protocol.proposal import Proposal
from brainib_core.protocol.study import Study, View

_MAX_DROPOUT = 0.5


class Objection(NamedTuple):
    """The code is for the coordinator, and the explanation stays at the site."""

    code: Code
    explanation: str


def roster_objection(proposal: Proposal, own: Card, approvals: Sequence[Approval]) -> Objection | None:
    """Check that the site is in the roster as itself, and that an approved run has not been altered."""
    if own not in proposal.roster:
        return Objection(
            Code.SWAPPED_KEY, f"The roster lacks {own.name}, or gives it other keys. Tell the coordinator."
        )
    for approval in approvals:
        if approval.proposal.run == proposal.run and approval.text != proposal.text():
            swapped = [card.name for card in proposal.roster if card not in approval.proposal.roster]
            if swapped and proposal.sites == approval.proposal.sites:
                why = f"The keys of {listed(swapped)} were swapped after this run was approved as {approval.id}."
                return Objection(Code.SWAPPED_KEY, f"{why} Tell the coordinator and that site.")
            why = f"The study was altered after this run was approved as {approval.id}."
            return Objection(Code.ALTERED_STUDY, f"{why} Ask the coordinator for a new run.")
    return None


def known_peers(approvals: Sequence[Approval]) -> dict[str, Card]:
    """Return the card that the last approval to name a site gave it."""
    return {card.name.casefold(): card for approval in approvals for card in approval.proposal.roster}


def changed_peers(proposal: Proposal, approvals: Sequence[Approval]) -> list[str]:
    """Return the sites whose keys are not those of the last approval that named them."""
    known = known_peers(approvals)
    return [card.name for card in proposal.roster if known.get(card.name.casefold(), card) != card]


def data_objection(study: Study, manifest: Manifest) -> Objection | None:
    """Check that the store was prepared as the study needs."""

    def describe(views: Sequence[View]) -> str:
        return listed(f"{view.name} ({view.regions} regions, atlas {view.atlas or 'unnamed'})" for view in views)

    def agree(ours: View, theirs: View) -> bool:
        unnamed = ours.name.startswith("view-") or theirs.name.startswith("view-")
        named_alike = unnamed or ours.name.casefold() == theirs.name.casefold()
        return named_alike and ours.regions == theirs.regions and theirs.atlas in (None, ours.atlas)

    again = "in site.toml and run `brainib site prepare`, or ask the coordinator to correct the study."
    chosen = [manifest.views[at] for at in study.stored_views if at < len(manifest.views)]
    spare = len(manifest.views) > len(study.views) and not study.views[0].position
    if spare or len(chosen) != len(study.views) or not all(map(agree, chosen, study.views, strict=True)):
        why = f"The study has {describe(study.views)}, and this site has {describe(manifest.views)}."
        return Objection(Code.OTHER_VIEWS, f"{why} Correct data.scans or data.atlas {again}")
    limits = study.graphs.model_dump(exclude={"density"})
    if limits != manifest.graphs.model_dump(exclude={"density"}):
        wanted = " and ".join(f"{name} = {value}" for name, value in limits.items())
        return Objection(
            Code.OTHER_VIEWS, f"The study excludes scans by other limits. Set {wanted} under [graphs] {again}"
        )
    if manifest.denoising and (steps := study.denoising.differences(manifest.denoising)):
        why = "This site's images were denoised by another recipe than the study's."
        return Objection(Code.OTHER_VIEWS, f"{why} Set {listed(steps, 20)} under [denoising] {again}")
    return None


def model_objection(study: Study) -> Objection | None:
    """Check that the model is installed. A study can only name one."""
    if study.model.name in model_names():
        return None
    why = f"The model {study.model.name} is not installed here."
    return Objection(Code.OTHER_VERSION, f"{why} Install its package only if you trust it with the scans.")


def policy_objection(proposal: Proposal, policy: Policy, *, exposed: bool) -> Objection | None:
    """Check the study against the site's policy. ``exposed`` waives the least number of sites."""
    if proposal.study.min_group < policy.min_group:
        why = f"The study's min_group is {proposal.study.min_group}, and this site's policy demands {policy.min_group}."
        return Objection(Code.AGAINST_POLICY, f"{why} Ask the coordinator to raise it.")
    if getattr(proposal.study.model, "dropout", 0) > _MAX_DROPOUT:
        why = f"A dropout above {_MAX_DROPOUT} would rest a value on very few subjects."
        return Objection(Code.AGAINST_POLICY, f"{why} Ask the coordinator to change the study.")
    if proposal.contributors < policy.min_sites and not exposed:
        inner = proposal.jobs("selection") if proposal.study.selection.enabled else []
        too_few = any(job.half and len(job.half) < policy.min_sites for job in inner)
        return Objection(
            Code.AGAINST_POLICY,
            f"Only {proposal.contributors} of the sites add to a sum, and this site's policy asks for "
            f"{policy.min_sites}, so the coordinator will see this site's updates. To take part all the same, "
            "approve with --accept-exposure. If the roster is large enough, ask the coordinator to raise "
            "--min-sites instead."
            + " The inner folds train on too few sites whatever that is, so ask for --no-selection too."
            * too_few,
        )
    return None


def cohort_objection(study: Study, members: Members, approvals: Sequence[Approval]) -> Objection | None:
    """Check that the cohort is large enough, and far enough from each that has been released."""
    # A site that trained on nobody would count towards min_sites while hiding no other site's update.
    if not any(member and member.trained for member in members.values()):
        return Objection(
            Code.GROUP_TOO_SMALL,
            f"Of the {len(members)} usable subjects here, fewer than min_group = {study.min_group} can be trained "
            "on. Add subjects, or ask the coordinator to go on without this site.",
        )
    if not (released := [approval for approval in approvals if approval.released]):
        return None
    least, cohorts = least_group(study, released), [approval.members for approval in released]
    groups = [smallest_difference(cohort, members) for cohort in cohorts]
    groups += [split.smaller_part for split in splits(cohorts, members)]
    groups += explained_groups(cohorts, members)
    if (smallest := min(filter(None, groups), default=least)) < least:
        inner_blocks = not study.in_blocks and any(member and member.block is not None for member in members.values())
        return Objection(
            Code.COHORT_CHANGED,
            f"This cohort differs from what was released in study {listed(approval.id for approval in released)} by "
            f"a group of {smallest}, fewer than min_group = {least}, whom the coordinator could isolate by "
            "subtraction. In studies with explanations each class counts on its own, and so do changes to age, sex or "
            "motion. Subjects who were split for k-fold, for inner folds or into subgroups cannot be split again by "
            "another label or other subgroups. Wait for more subjects, or approve with --trim, which leaves out enough "
            "of them."
            + " This study has blocks only for its inner folds: with another label, ask for --no-selection."
            * inner_blocks,
        )
    return None


def least_group(study: Study, released: Sequence[Approval]) -> int:
    """Return the largest ``min_group`` that was promised to the site's subjects."""
    return max([study.min_group, *(approval.proposal.study.min_group for approval in released)])


def protocol_objection(study: Study, members: Members, approvals: Sequence[Approval]) -> Objection | None:
    """Check that a small class is not scored in one study and left out of another, which would give its size."""
    classes = [people(m for m in members.values() if m and m.positive == side) for side in (False, True)]
    if not 0 < min(classes) < study.min_group or study.evaluate == "none" or study.privacy:
        return None
    for approval in approvals:
        earlier = approval.proposal.study
        scored = approval.summed and earlier.evaluate != "none" and not earlier.privacy
        if scored and earlier.in_blocks != study.in_blocks:
            return Objection(
                Code.AGAINST_POLICY,
                f"A class here is small, and study {approval.id} used {earlier.evaluate}. Its figures less those of "
                f"{study.evaluate} would give that class's size. Ask for --evaluate {earlier.evaluate}.",
            )
    return None


def seed_objection(proposal: Proposal, approvals: Sequence[Approval]) -> Objection | None:
    """Check that no round will have been summed over two rosters."""
    for approval in approvals:
        if approval.summed and proposal.repeats_rounds_of(approval.proposal):
            return Objection(
                Code.AGAINST_POLICY,
                f"Study {approval.id} began from the same weights with other sites, so the difference between the "
                "two would show one site's update. Ask the coordinator for another --seed.",
            )
    return None
