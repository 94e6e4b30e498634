"""Saying yes to a study, and taking that back."""

from collections.abc import Collection, Mapping
from pathlib import Path

from brainib.display import Display
from brainib.site import FOLDER
from brainib.site.briefing import brief
from brainib.site.data import label_codes
from brainib_client.consent import review as consent
from brainib_client.consent.approvals import Approvals
from brainib_client.folder import SiteFolder
from brainib_core.documents import read_json
from brainib_core.errors import BrainibError
from brainib_core.protocol.proposal import Proposal, proposal_id


def approve(
    study: str | Path | None = None,
    *,
    yes: bool = False,
    trim: bool = False,
    accept_exposure: bool = False,
    accept_new_key: Collection[str] = (),
    folder: str | Path = FOLDER,
    quiet: bool = False,
) -> str:
    """Show a study, ask, and pin it with the site's cohort and the roster's keys. Return its ID.

    Parameters
    ----------
    study
        The start of its ID, or the coordinator's ``proposal.json``. By default, the one study that awaits a decision.
    yes
        Do not ask. It needs the whole ID or the file, so that the coordinator cannot choose what is approved.
    trim
        Leave out enough subjects to keep the cohort ``min_group`` away from each that has been released.
    accept_exposure
        Take part although the study has fewer sites than the policy asks for.
    accept_new_key
        The peers whose changed keys you have confirmed with them.
    """
    site, display = SiteFolder.open(folder), Display(quiet and yes)
    text = find_study(site, study)
    if yes and not (study and (Path(study).is_file() or _plain(study) == proposal_id(text))):
        raise BrainibError("--yes needs the study's whole ID, or its proposal.json. Run without it to see the study.")
    reviewed = review_study(site, text, trim=trim, accept_exposure=accept_exposure, accept_new_keys=accept_new_key)
    brief(display, site, reviewed)
    if reviewed.objections:
        raise BrainibError("\n  ".join(["This study cannot be approved as it stands:", *reviewed.objections]))
    if not yes and not _confirmed():
        raise BrainibError(f"Not approved. To approve without a question: brainib site approve {reviewed.id} --yes")
    consent.approve(site, reviewed)
    display.say(f"Approved {reviewed.id}. `brainib site withdraw` stops it at any time.")
    return reviewed.id


def withdraw(study: str | None = None, *, folder: str | Path = FOLDER, quiet: bool = False) -> list[str]:
    """Stop answering for a study, by default for every one, and return their IDs. What has left stays released.

    An offer that is named is declined.
    """
    approvals, display = Approvals(SiteFolder.open(folder)), Display(quiet)
    standing = {approval.id: approval.text for approval in approvals.all() if not approval.withdrawn_at}
    if study and any(offer.startswith(_plain(study)) for offer in approvals.offers()):
        approvals.decline(declined := proposal_id(_choose(standing | approvals.offers(), study, "known")))
        display.say(f"Declined {declined}. The coordinator is not told, and offers it again while its run waits.")
        return [declined]
    if not standing:
        raise BrainibError("This site has no approval to withdraw.")
    chosen = [proposal_id(_choose(standing, study, "approved"))] if study else list(standing)
    for study_id in chosen:
        approvals.withdraw(study_id)
        display.say(f"Withdrew from {study_id}. To go on after all: brainib site approve {study_id}")
    return chosen


def find_study(site: SiteFolder, study: str | Path | None) -> str:
    """Return the text of the proposal that the user means."""
    if study and (Path(study).is_file() or Path(study).suffix):
        return read_json(Proposal, Path(study), "proposal").text()  # As it travels, however it was saved.
    approvals = Approvals(site)
    offers = approvals.offers()
    known = offers | {approval.id: approval.text for approval in approvals.all()} if study else offers
    if not known:
        raise BrainibError(
            "No study awaits a decision. One arrives while `brainib site start` and the coordinator's "
            "`brainib coordinator run` are both running. Or give the path of its proposal.json."
        )
    return _choose(known, study, "known" if study else "waiting")


def review_study(
    site: SiteFolder,
    text: str,
    *,
    trim: bool = False,
    accept_exposure: bool = False,
    accept_new_keys: Collection[str] = (),
) -> consent.Review:
    """Set a proposal beside the site's data and policy."""
    before = Approvals(site).get(proposal_id(text))
    codes = before.codes if before else label_codes(site, site.store().manifest, consent.read_proposal(text).study)
    return consent.review(
        site, text, codes, trim=trim, accept_exposure=accept_exposure, accept_new_keys=accept_new_keys
    )


def _plain(study: str | Path | None) -> str:
    return str(study or "").strip().casefold()


def _choose(texts: Mapping[str, str], study: str | Path | None, kind: str) -> str:
    matches = [study_id for study_id in texts if study_id.startswith(_plain(study))]
    if len(matches) == 1:
        return texts[matches[0]]
    described = (f"{study_id}  {_summary(texts[study_id])}" for study_id in matches or texts)
    problem = "Several studies could be meant" if matches else f"No study's ID starts with {study}"
    raise BrainibError("\n  ".join([f"{problem}. Give one of the {kind} ones:", *described]))


def _summary(text: str) -> str:
    study = Proposal.model_validate_json(text).study
    privacy = f"epsilon {study.privacy.epsilon:g}, {study.privacy.noise} noise" if study.privacy else "no noise"
    return f"{study.model.name}, {study.label.positive} against {study.label.negative}, {study.evaluate}, {privacy}"


def _confirmed() -> bool:
    try:
        return (
            input("\nHave you confirmed the fingerprints, and do you approve? Type yes: ").strip().casefold() == "yes"
        )
    except EOFError:
        return False
