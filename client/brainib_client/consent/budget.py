"""A site's privacy ledger. Its entries are the approvals, which are never deleted.

A study is charged in full before its first reply leaves. It then cannot spend more, because the gate admits only the
study's own requests and each is answered once. Studies add up plainly: that holds even if each was chosen in the light
of the last.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from brainib_client.consent.approvals import Approval
from brainib_client.consent.rules import Objection
from brainib_client.folder import Policy
from brainib_core.protocol.codes import Code
from brainib_core.protocol.proposal import Proposal

_ROUNDING = 1 + 1e-9


class Spent(NamedTuple):
    """The sums over the private studies, and the number of other studies, which no guarantee covers."""

    epsilon: float
    delta: float
    uncovered: int


def spent(approvals: Sequence[Approval], also: Proposal | None = None) -> Spent:
    """Add up the studies that have released anything, withdrawn ones too. ``also`` counts once either way."""
    text = also and also.text()  # Proposals can be equal and yet have different IDs, as with 0.0 and -0.0.
    begun = [approval.proposal for approval in approvals if approval.released and approval.text != text]
    settings = [proposal.study.privacy for proposal in (*begun, also) if proposal]
    private = list(filter(None, settings))
    return Spent(
        math.fsum(own.epsilon for own in private), math.fsum(own.delta for own in private), len(settings) - len(private)
    )


def budget_objection(proposal: Proposal, policy: Policy, approvals: Sequence[Approval]) -> Objection | None:
    """Check that a site that demands a guarantee would keep it."""
    if policy.epsilon is None:
        return None
    before, after, privacy = spent(approvals), spent(approvals, proposal), proposal.study.privacy
    if not privacy:
        why = "This site's policy demands differential privacy. Ask the coordinator for a study with --epsilon."
    elif privacy.noise == "shared" and not policy.shared_noise:
        why = (
            "This study's guarantee would rely on the other sites' noise. Ask the coordinator for --noise own, or if "
            "you trust them all, set shared_noise = true under [policy]."
        )
    elif after.epsilon > policy.epsilon * _ROUNDING or after.delta > policy.delta * _ROUNDING:
        why = (
            f"This site has spent epsilon {before.epsilon:g} of {policy.epsilon:g} and delta {before.delta:g} of "
            f"{policy.delta:g}, and the study needs {privacy.epsilon:g} and {privacy.delta:g}. Ask the coordinator for "
            "a study that needs less, or to go on without this site."
        )
    else:
        return None
    return Objection(Code.AGAINST_POLICY, why)
