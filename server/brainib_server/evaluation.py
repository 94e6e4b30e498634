"""Leave-one-site-out evaluation from counts and histograms."""

from collections.abc import Iterable, Sequence

from brainib_core.evaluation.counts import Tally, histogram_tally
from brainib_core.evaluation.metrics import (
    Metrics,
    OverallMetrics,
    class_sizes,
    record_tally,
    record_within_site_auc,
)
from brainib_core.protocol.requests import Classes, Evaluate, Measure
from brainib_core.protocol.study import Study
from brainib_server.checkpoint import JobState
from brainib_server.federation import Federation, Question
from brainib_server.results import Evaluation
from brainib_server.roster import Roster
from brainib_server.rounds import weights_of


def withheld_sites(roster: Roster, min_group: int) -> set[str]:
    """Return the sites whose own figures must not be asked for.

    The overall figures minus the published sites' give the sum over the withheld ones. So a site with a small
    class is covered by one with two full classes, large enough that its size does not tell how they split.
    """
    small = {site for site, cohort in roster.items() if cohort.classes == Classes.SMALL}
    covers = [(size, site) for site, (size, kind) in roster.items() if kind == Classes.BOTH and size >= 3 * min_group]
    if not small:
        return small
    return small | {min(covers)[1]} if covers else set(roster)


def evaluate(federation: Federation, study: Study, roster: Roster, states: Sequence[JobState]) -> Evaluation:
    """Have every site score its subjects with the model that never saw them."""
    folds = {state.job.held_out: state for state in states}

    def ask(kind: type[Evaluate | Measure], sites: Iterable[str]) -> dict[str, Question]:
        return {
            site: Question(kind(study=study.digest(), jobs=(folds[site].job,)), weights_of([folds[site]]))
            for site in sites
        }

    withheld = withheld_sites(roster, study.min_group)
    histogram = federation.total(ask(Evaluate, roster)).reshape(2, -1)
    measured = federation.each(ask(Measure, sorted(roster.keys() - withheld)))
    tallies = {site: Tally(*values) for site, values in measured.items()}

    sites = {site: Metrics(n=cohort.subjects) for site, cohort in roster.items()}
    for site, tally in tallies.items():
        record_tally(sites[site], tally)
    for site in withheld:  # One note for all, so that it does not point at the small class.
        sites[site].note = (
            f"Withheld: a class has fewer than {study.min_group} subjects, here or at a site whose figures "
            "would follow by subtraction."
        )

    overall, tally = OverallMetrics(n=int(histogram.sum())), histogram_tally(histogram)
    if any(0 < count < study.min_group for count in class_sizes(tally)):
        overall.note = f"Withheld: a class has fewer than {study.min_group} subjects in all."
        return Evaluation(overall, sites, None)
    record_tally(overall, tally)
    record_within_site_auc(overall, list(tallies.values()))
    if accuracies := [accuracy for site in tallies if (accuracy := sites[site].accuracy) is not None]:
        overall.record_mean("site_mean_accuracy", accuracies, [roster[site].subjects for site in tallies])
    if withheld:
        overall.note = "The within-site AUC and the site-mean accuracy leave out the withheld sites."
    return Evaluation(overall, sites, histogram.astype(int).tolist())
