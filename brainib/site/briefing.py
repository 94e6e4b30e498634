"""A study in plain words, for the person who decides whether the site takes part."""

import dataclasses

from rich.filesize import decimal

from brainib.display import Display
from brainib.site.census import ANY_CENSUS, census_lines
from brainib.site.guarantee import on_budget, private_messages
from brainib.site.training import ANY_TRAINING, Volumes, on_blocks, on_regression, training_lines
from brainib_client.census import Census
from brainib_client.consent.approvals import Approvals
from brainib_client.consent.review import Review
from brainib_client.consent.rules import model_objection
from brainib_client.folder import SiteFolder
from brainib_client.gate import describe_cohort
from brainib_core.errors import listed
from brainib_core.evaluation.counts import BINS
from brainib_core.models.settings import has_box_cox
from brainib_core.protocol.identity import Card
from brainib_core.protocol.requests import LOSSES, Classes
from brainib_core.protocol.study import Study

_CLASSES = {
    Classes.BOTH: "both classes are large enough to report",
    Classes.ONE: "there is one class only",
    Classes.SMALL: "a class is too small to report",
}
_INNER_FOLDS = "Inner folds train for as many rounds before that, to choose its settings. "
_FURTHER = {"baseline": "a linear baseline", "halves": "models of half the sites, also with shuffled labels"}
_OPTIONAL = {
    "folds": "With k-fold or a holdout, bins, counts and AUC are sent for each fold, which can be one block.",
    "fit": "For mgin-paper's Box-Cox transform, once for each model, masked: means of powers of each region's edges.",
    "subgroups": "For subgroups, once for each fold, masked: each subgroup's 4 counts and its AUC.",
    "masks": "For GNNExplainer, once, masked: the size and the summed masks of each class in each subgroup.",
}
_PROBES = (
    "; and the AUC, its variance and the number right, with edges or parts of the model changed, and from age, sex "
    "and motion alone"
)
_LIMITS = (
    "\nOf a masked value, the coordinator can read only the sum over sites. By comparing models or studies, it can "
    "still estimate this site's group averages. A coordinator that alters its software to craft the weights can "
    "recover individuals' connectomes, and no site can detect that: approve only one that you trust. docs/privacy.md "
    "has the details.\n"
    "THE MODEL CAN GIVE AWAY WHO WAS TRAINED ON to anyone who has it and a person's scan, and so that they "
    "were in this study. On the public ABIDE data the default model does: a simple attack has an AUC of 0.72, where a "
    "guess has 0.5. Only differential privacy bounds that, and policy.epsilon in site.toml demands it."
)
_MEMBERSHIP = (
    "For the membership check, once, masked, and zeros if this site's figures are withheld: such bins of how sure the "
    "folds are of the true class, for subjects whom they held out and for those whom they trained on."
)
_NEVER = (
    "Also sent: the site's name, public keys and signatures, its clock's time, and a code when it refuses.\n"
    "Never sent: scans, graphs, IDs, table rows, file names, any subject's score, and the text of errors."
)


def brief(display: Display, site: SiteFolder, reviewed: Review) -> None:
    """Show the study, the cohort, the peers and what would leave."""
    study, kit = reviewed.proposal.study, site.kit()
    views = listed(f"{view.regions} regions ({view.atlas or 'no named atlas'})" for view in study.views)
    test = {
        "loso": "Each site's subjects are then scored by a model trained without that site.",
        "none": "Nobody is scored.",
    }.get(study.evaluate, "Each model is trained without some blocks of this site's subjects, and then scores them.")
    if study.privacy and study.in_blocks:
        test = "A secret draw holds some of this site's subjects out of each model, which then scores them."
    rounds = study.training.rounds
    guarantee = f", with differential privacy at epsilon {study.privacy.epsilon:g}" if study.privacy else ""
    settings = dataclasses.asdict(study.model) | study.training.model_dump() | study.graphs.model_dump()
    settings |= {
        "seed": study.seed,
        "min_group": study.min_group,
        "min_sites": reviewed.proposal.min_sites,
    } | study.protocol.model_dump()
    for table in ("features", "selection", "explain"):
        values = getattr(study, table).model_dump(mode="json")
        settings |= {f"{table}.{name}": value for name, value in values.items()}
    settings |= {f"privacy.{name}": value for name, value in study.privacy or ()}
    settings |= {f"denoising.{name}": value for name, value in study.denoising}
    settings |= {f"folds.{name}": value for name, value in study.folds if value and study.in_blocks}
    settings |= {"subgroups": study.subgroups.model_dump(exclude_defaults=True)} if study.subgroups else {}
    display.say(
        f"Study {reviewed.id}\nOnly the coordinator at {kit.address}, fingerprint {kit.fingerprint()}, can run it.\n\n"
        f"It trains the model {settings.pop('name')} to tell {study.label.positive} from {study.label.negative}, on "
        f"connectivity between {views}, for up to {rounds} round{'s' * (rounds > 1)}{guarantee}. "
        f"{_INNER_FOLDS * study.selection.enabled}"
        f"{test}\n"
        f"Settings: {', '.join(f'{name} {value}' for name, value in settings.items())}.\n"
    )
    _show_cohort(display, reviewed)
    _show_peers(display, site.keys.card, reviewed)
    if model_objection(study):  # The messages' sizes come from the model.
        return
    volumes, jobs = Volumes(reviewed.proposal), len(reviewed.proposal.jobs("model"))
    models = f"{'the model' if jobs == 1 else f'each of {jobs} models'} of {volumes.weights:,} weights"
    if study.privacy:
        display.say(private_messages(reviewed.proposal, volumes.every_round("model"), models))
        display.say(_NEVER)
        display.say(on_budget(site.settings().policy, Approvals(site).all(), reviewed.proposal))
    else:
        _show_study_messages(display, reviewed, volumes, models)


def show_messages(display: Display) -> None:
    """Say what any study can ask for."""
    cohort = "the number of subjects, and whether both classes are large enough to report"
    _show(
        display,
        cohort,
        "each model",
        "Every round",
        scored=True,
        measured=True,
        others=[
            *ANY_CENSUS,
            *ANY_TRAINING,
            *_OPTIONAL.values(),
            *_explained(", and for ".join(_FURTHER.values()), None),
        ],
    )


def _show_cohort(display: Display, reviewed: Review) -> None:
    study, cohort, codes = reviewed.proposal.study, reviewed.cohort, reviewed.codes
    positives = int(cohort.labels.sum())
    display.say(
        f"Your cohort: {positives} {study.label.positive} ({codes.column} = {listed(sorted(codes.positive))}) and "
        f"{len(cohort.rows) - positives} {study.label.negative} ({codes.column} = {listed(sorted(codes.negative))})."
    )
    if not study.privacy and (untrained := int((~cohort.trainable(study.min_group)).sum())):
        display.say(f"{untrained} of them are not trained on: their class is so small here that they would stand out.")
    if reviewed.trimmed:
        display.say(f"{reviewed.trimmed} more are left out, to keep this cohort apart from one already released.")
    display.division(study, [cohort])
    display.covariates(study, [cohort])
    for line in filter(None, (on_regression(study, cohort), on_blocks(reviewed.proposal))):
        display.say(line)
    display.exclusions(cohort.exclusions, None)


def _show_peers(display: Display, own: Card, reviewed: Review) -> None:
    def note(card: Card) -> str:
        if card == own:
            return "this site"
        if card in reviewed.known_peers:
            return "approved before"
        return "CHANGED: confirm it" if card.name in reviewed.changed_peers else "NEW: confirm it"

    roster = reviewed.proposal.roster
    display.say(
        "\nThe masks hide your updates only if these keys are really the other hospitals'. Confirm each fingerprint "
        "with that hospital, not with the coordinator:"
    )
    display.table(["Site", "Fingerprint", ""], ((card.name, card.fingerprint(), note(card)) for card in roster))
    if absent := [card.name for card in reviewed.known_peers if card.name not in reviewed.proposal.sites]:
        display.say(f"In an earlier study, and not in this one: {listed(absent, 30)}.\n")


def _show_study_messages(display: Display, reviewed: Review, volumes: Volumes, models: str) -> None:
    proposal, study = reviewed.proposal, reviewed.proposal.study
    subjects, classes = describe_cohort(reviewed.cohort, study.min_group)
    scored = study.evaluate != "none"
    _show(
        display,
        f"that there are {subjects} subjects, and that {_CLASSES[classes]}",
        models,
        volumes.every_round("model"),
        scored=scored,
        measured=scored and classes != Classes.SMALL,
        others=[
            *census_lines(Census(reviewed.cohort, study, reviewed.history), study),
            *training_lines(volumes),
            *_optional(study, len(volumes.jobs["model"])),
            *_explained(_further_training(volumes), study),
        ],
    )
    if reviewed.exposed:
        display.say(
            f"With so few sites ({proposal.contributors} in a sum), masks hide little: THE COORDINATOR WILL SEE THIS "
            "SITE'S UPDATES, or can work them out with one other site."
        )
    display.say(_LIMITS)


def _further_training(volumes: Volumes) -> str:
    """Name the trainings that the explanations add, with the most that they send."""
    sizes = {_FURTHER[stage]: volumes.training(stage) for stage in volumes.stages if stage in _FURTHER}
    return ", and for ".join(f"{what} (at most {decimal(total)})" for what, total in sizes.items() if total)


def _optional(study: Study, jobs: int) -> list[str]:
    asked = {
        "folds": study.in_blocks,
        "fit": has_box_cox(study.model),
        "subgroups": study.subgroups and jobs > 1,
        "masks": study.uses_gnnexplainer,
    }
    return [line for name, line in _OPTIONAL.items() if asked[name]]


def _explained(further: str, study: Study | None) -> list[str]:
    if study and not study.explain.enabled:
        return []
    probes = _PROBES * (not study or study.cross_validated)
    subgraphs = "each class's mean subgraph, also with edges added, and its nodal measures; "
    subgraphs *= not (study and study.uses_gnnexplainer)
    return [
        *([f"For the explanations, every round, masked: the same updates for {further}."] if further else []),
        "For the explanations, once, masked: which edges are observed here, and each edge's mean connectivity, mask, "
        "and importance to each model.",
        "To compare the sites, once, masked: which edges everyone here has; each edge's mean and mean size as the "
        "model reads it; the mean score; and the overall variances of these.",
        f"For the explanations, once, masked, and zeros if this site's figures are withheld: {subgraphs}"
        "each edge's class difference, its variance and its weight, and whether they were adjusted for age, sex and "
        "motion; which of those three may be set against the class here, and the "
        f"sums of their standardised products with each other and with the class{probes}.",
    ]


def _show(
    display: Display, cohort: str, models: str, when: str, *, scored: bool, measured: bool, others: list[str]
) -> None:
    lines = [
        "What leaves this site:",
        f"Once, as it is: {cohort}; and a hash of the regions' names.",
        f"{when}, masked: {LOSSES} mean losses and an update for {models}.",
    ]
    if scored:
        lines.append(f"Once, masked: how many of each class have a score in each of {BINS} bins.")
        lines.append(_MEMBERSHIP)
    if measured:
        lines.append("Once, as it is: 4 counts of right and wrong predictions, and the AUC.")
    display.say("\n  - ".join([*lines, *others]))
    display.say(_NEVER)
