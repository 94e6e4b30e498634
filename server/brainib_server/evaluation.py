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
from brainib_core.protocol.requests import Classes, Count, Evaluate, Measure
from brainib_core.protocol.study import Study
from brainib_server.checkpoint import JobState
from brainib_server.federation import Federation, Question
from brainib_server.results import Evaluation
from brainib_server.roster import Roster
from brainib_server.rounds import weights_of


def withheld_sites(roster: Roster, min_group: int) -> dict[str, str]:
    """Return the sites whose figures by class must not be asked for, each with the reason.

    The overall figures minus the published sites' give the sum over the withheld ones. So that sum must
    hold ``min_group`` subjects of each class, which one more site with two full classes guarantees.
    """
    small = f"Withheld: a class has fewer than {min_group} subjects here."
    reasons = {site: small for site, cohort in roster.items() if cohort.classes == Classes.SMALL}
    if not reasons:
        return reasons
    full = [(cohort.subjects, site) for site, cohort in roster.items() if cohort.classes == Classes.BOTH]
    cover = [min(full)[1]] if full else roster
    return dict.fromkeys(cover, "Withheld: another site's small class could be found by subtraction.") | reasons


def evaluate(federation: Federation, study: Study, roster: Roster, states: Sequence[JobState]) -> Evaluation:
    """Have every site score its subjects with the model that never saw them."""
    folds = {state.job.held_out: state for state in states}

    def ask(kind: type[Evaluate | Count | Measure], sites: Iterable[str]) -> dict[str, Question]:
        return {
            site: Question(kind(study=study.digest(), jobs=(folds[site].job,)), weights_of([folds[site]]))
            for site in sites
        }

    withheld = withheld_sites(roster, study.min_group)
    histogram = federation.total(ask(Evaluate, roster)).reshape(2, -1)
    measured = federation.each(ask(Measure, sorted(roster.keys() - withheld.keys())))
    tallies = {site: Tally(*values) for site, values in measured.items()}

    sites = {site: Metrics(n=roster[site].subjects, note=withheld.get(site)) for site in sorted(roster)}
    for site, tally in tallies.items():
        record_tally(sites[site], tally)
    for site, (correct,) in federation.each(ask(Count, withheld)).items():
        sites[site].record("accuracy", correct / roster[site].subjects, roster[site].subjects)

    tally, size = histogram_tally(histogram), int(histogram.sum())
    overall = OverallMetrics(n=size)
    publishable = not any(0 < count < study.min_group for count in class_sizes(tally))
    if publishable:
        record_tally(overall, tally)
    else:
        overall.record("accuracy", (tally.true_positive + tally.true_negative) / size, size)
        overall.note = f"Withheld: a class has fewer than {study.min_group} subjects in all."
    record_within_site_auc(overall, list(tallies.values()))
    accuracies = [metrics.accuracy for metrics in sites.values() if metrics.accuracy is not None]
    overall.record_mean("site_mean_accuracy", accuracies, [roster[site].subjects for site in sites])
    return Evaluation(overall, sites, histogram.astype(int).tolist() if publishable else None)
