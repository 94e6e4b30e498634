"""A private study and the site's budget, in the words of the person who approves it."""

from collections.abc import Sequence

from brainib_client.consent.approvals import Approval
from brainib_client.consent.budget import spent
from brainib_client.folder import Policy
from brainib_core.privacy.accounting import epsilon_alone
from brainib_core.protocol.privacy import BINS
from brainib_core.protocol.proposal import Proposal


def on_budget(policy: Policy, approvals: Sequence[Approval], also: Proposal | None = None) -> str:
    """Say what the site has spent, or would have with ``also``. A site that has no use for a budget gets no line."""
    total = spent(approvals, also)
    if not (total.epsilon or policy.epsilon):
        return ""
    limit = f"Its policy allows {policy.epsilon:g} and {policy.delta:g}" if policy.epsilon else "It has set no limit"
    return (
        f"{'With this study, this site would have' if also else 'This site has'} spent epsilon {total.epsilon:g} and "
        f"delta {total.delta:g}. {limit}."
        + f" Studies without noise, which no guarantee covers: {total.uncovered}."
        * bool(total.uncovered)
    )


def private_messages(proposal: Proposal, every_round: str, models: str) -> str:
    """Say what a private study sends, and what it guarantees."""
    study, privacy = proposal.study, proposal.study.privacy
    assert privacy
    lines = [
        "What leaves this site:",
        "Once, as it is: a hash of the regions' names.",
        "Once for each model, masked and with noise: the number of training subjects and the sum of their features.",
        f"{every_round}, masked and with noise: the sum of the subjects' clipped gradients for {models}.",
        "Once for each model, masked and with noise: the sum of the training subjects' scores, and of their sizes.",
    ]
    if study.evaluate != "none":
        lines.append(
            f"Once for each fold, masked and with noise: how many of each class have a score in each of {BINS} bins, "
            "among those trained on and those held out."
        )
    noise = "This site adds all of the noise, so that holds whatever the coordinator and the other sites do."
    if privacy.noise == "shared" and len(proposal.roster) > 1:
        noise = (
            "THAT RELIES ON THE OTHER SITES adding their shares of the noise, and keeping those and their masks from "
            "the coordinator. Each of them knows its own share, and so sees less noise. "
            f"This site's share alone gives epsilon {epsilon_alone(study, len(proposal.roster)):.3g}."
        )
    return (
        "\n  - ".join(lines)
        + f"\nTogether these are differentially private, with epsilon {privacy.epsilon:g} and delta {privacy.delta:g} "
        f"for adding or removing one subject. {noise} docs/guarantee.md has the limits."
    )
