"""A study in plain words, for the person who decides whether the site takes part."""

import dataclasses

from rich.filesize import decimal

from brainib.display import Display
from brainib_client.consent.review import Review
from brainib_client.folder import SiteFolder
from brainib_client.gate import describe_cohort
from brainib_core.errors import listed
from brainib_core.evaluation.counts import BINS, Tally
from brainib_core.protocol.jobs import held_out_sites, job_bytes
from brainib_core.protocol.requests import LOSSES, Classes, Description

_CLASSES = {
    Classes.BOTH: "both classes are large enough to report",
    Classes.ONE: "there is one class only",
    Classes.SMALL: "a class is too small to report",
}
_ALONE, _MASKED = "as it is", "masked: only the sum over sites"
_NEVER = (
    "Also sent: the site's name, public keys and signatures, its clock's time, and a code when it refuses.\n"
    "Never sent: scans, graphs, IDs, table rows, file names, any subject's score, and the text of errors."
)


def brief(display: Display, site: SiteFolder, reviewed: Review) -> None:
    """Show the study, the cohort, the peers and what would leave."""
    study, kit, cohort = reviewed.proposal.study, site.kit(), reviewed.cohort
    label, positives = study.label, int(cohort.labels.sum())
    views = listed(f"{view.regions} regions ({view.atlas or 'no named atlas'})" for view in study.views)
    test = "Each site's subjects are then scored by a model trained without that site."
    settings = {name: value for name, value in dataclasses.asdict(study.model).items() if name != "name"}
    display.say(
        f"Study {reviewed.id}\nFrom the coordinator at {kit.address}, fingerprint {kit.fingerprint()}.\n\n"
        f"It trains the model {study.model.name} to tell {label.positive} from {label.negative}, on connectivity "
        f"between {views}, for up to {study.training.rounds} rounds. "
        f"{test if study.evaluate == 'loso' else 'Nobody is scored.'}\n"
        f"Settings: min_group {study.min_group}, seed {study.seed}, {study.training.strategy}, "
        f"{study.training.local_epochs} local epochs, {listed((f'{k} {v}' for k, v in settings.items()), 30)}.\n\n"
        f"Your cohort, by the column {reviewed.codes.column}: {positives} {label.positive} "
        f"({listed(sorted(reviewed.codes.positive))}) and {len(cohort.rows) - positives} {label.negative} "
        f"({listed(sorted(reviewed.codes.negative))})."
    )
    if untrained := int((~cohort.trainable(study.min_group)).sum()):
        display.say(f"{untrained} of them are not trained on: their class is so small here that they would stand out.")
    if reviewed.trimmed:
        display.say(f"{reviewed.trimmed} more are left out, to keep this cohort apart from one already released.")
    display.exclusions(cohort.exclusions, None)
    display.say(
        "\nThe masks hide your updates only if these keys are really the other hospitals'. Confirm each fingerprint "
        "with that hospital, not with the coordinator:"
    )
    notes = {site.keys.name: "this site"} | dict.fromkeys(reviewed.changed_peers, "CHANGED since you last approved it")
    peers = ((card.name, card.fingerprint(), notes.get(card.name, "")) for card in reviewed.proposal.roster)
    display.table(["Site", "Fingerprint", ""], peers)
    _show_study_messages(display, reviewed)


def show_messages(display: Display) -> None:
    """Say what any study can ask for."""
    _show(display, "The number of subjects, and whether both classes are large enough to report", "one", "every round")


def _show_study_messages(display: Display, reviewed: Review) -> None:
    from brainib_core.models.registry import state_size  # It loads PyTorch.

    proposal, study = reviewed.proposal, reviewed.proposal.study
    size, jobs = state_size(study.model, study.regions), len(held_out_sites(study, proposal.sites))
    described = describe_cohort(reviewed.cohort.labels, study.min_group)
    each = jobs * job_bytes(size)
    when = f"every round: {decimal(each)}, at most {decimal(each * study.training.rounds)} in all"
    cohort = f"That there are {described.subjects} subjects, and that {_CLASSES[described.classes]}"
    _show(display, cohort, f"each of {jobs} ({size:,} weights each)", when, study.evaluate == "loso", described)
    if reviewed.exposed:
        display.say(
            f"With so few sites ({proposal.contributors} in a sum), masks hide little: THE COORDINATOR WILL SEE THIS "
            "SITE'S UPDATES, or can work them out with one other site."
        )
    elif study.evaluate == "loso":
        display.say("By comparing the models, the coordinator can estimate this site's group averages.")
    display.say("A trained model can reveal whether a person whose scan is known was in its training data.")


def _show(
    display: Display, cohort: str, models: str, when: str, scored: bool = True, described: Description | None = None
) -> None:
    rows = [
        (f"{cohort}; a hash of the regions' names", "once", _ALONE),
        (f"For {models} of the models: {LOSSES} mean losses and an update of the weights", when, _MASKED),
    ]
    if scored:
        rows.append((f"For each class, how many subjects' scores fall in each of {BINS} bins", "once", _MASKED))
    if scored and not (described and described.classes == Classes.SMALL):
        rows.append((f"{len(Tally._fields) - 1} counts of right and wrong predictions, and the AUC", "once", _ALONE))
    display.table(["What leaves this site", "When", "The coordinator sees it"], rows)
    display.say(_NEVER)
