"""Evaluation from counts and histograms."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from brainib_core.evaluation.counts import BINS, Tally, histogram_tally
from brainib_core.evaluation.metrics import (
    NO_PAIRS,
    Metrics,
    OverallMetrics,
    class_sizes,
    record_groups,
    record_within_site_auc,
    with_both_classes,
)
from brainib_core.protocol.jobs import in_chunks, scoring
from brainib_core.protocol.requests import Classes, Evaluate, Job, Measure, Recall, Scoring, Stratify
from brainib_core.protocol.study import Study
from brainib_server.checkpoint import JobState
from brainib_server.explanations.record import Values
from brainib_server.federation import Federation, Question
from brainib_server.results import Evaluation
from brainib_server.roster import Roster
from brainib_server.rounds import weights_of


def withheld_sites(roster: Roster, study: Study) -> set[str]:
    """Return the sites whose own figures must not be asked for.

    The overall figures minus the published sites' give the sum over the withheld ones. So a site with a small
    class is covered by one with two full classes, large enough that its size does not tell how they split.
    Under k-fold it is not scored at all, and needs no cover.
    """
    small = {site for site, cohort in roster.items() if cohort.classes == Classes.SMALL}
    covers = [
        (size, site) for site, (size, kind) in roster.items() if kind == Classes.BOTH and size >= 3 * study.min_group
    ]
    if not small or study.in_blocks:
        return small
    return small | {min(covers)[1]} if covers else set(roster)


def counted_sites(study: Study, roster: Roster, min_sites: int) -> list[str]:
    """Return the sites that add to the sums by class or subgroup, or none if they are too few for a sum.

    A site whose own figures are withheld does not: the sums less the other sites' figures would give those away.
    """
    withheld = withheld_sites(roster, study)
    sites = sorted(site for site, cohort in roster.items() if cohort.classes == Classes.BOTH and site not in withheld)
    return sites if len(sites) >= min(min_sites, len(roster)) else []


def evaluate(federation: Federation, study: Study, roster: Roster, states: Sequence[JobState]) -> Evaluation:
    """Have every site score its subjects with the models that never saw them."""
    asking, withheld = Scorer(federation, study, states), withheld_sites(roster, study)
    repeats = study.folds.repeats if study.in_blocks else 1
    histograms = asking.total(Evaluate, roster)
    tallies = asking.each(sorted(roster.keys() - withheld))
    sites = {
        site: record_groups(Metrics(n=None), tallies[site], repeats)
        if site in tallies
        else Metrics(n=None if study.in_blocks else cohort.subjects, note=_why_withheld(study))
        for site, cohort in roster.items()
    }
    by_repeat = histograms[:, 0].reshape(repeats, -1, 2, BINS).sum(axis=1)
    overall = record_groups(OverallMetrics(n=None), list(map(histogram_tally, by_repeat)), repeats)
    if any(0 < count < study.min_group for count in by_repeat.sum(axis=-1).flat):
        note = f"Withheld: a class has fewer than {study.min_group} subjects in all."
        return Evaluation(OverallMetrics(n=overall.n, note=note), sites)
    record_within_site_auc(overall, [tally for own in tallies.values() for tally in own], repeats)
    if tested := [metrics for metrics in sites.values() if metrics.accuracy is not None and metrics.n]:
        overall.record_mean("site_mean_accuracy", [m.accuracy or 0 for m in tested], [m.n or 0 for m in tested])
    if withheld and not study.in_blocks:
        overall.note = "The within-site AUC and the site-mean accuracy leave out the withheld sites."
    first = {site: with_both_classes(own[: len(own) // repeats]) for site, own in tallies.items()}
    names = [str(state.job.without) for state in states if state.job.fold]
    parts = [dict(zip(names, map(histogram_figures, part), strict=False)) for part in histograms.swapaxes(0, 1)]
    return Evaluation(
        overall,
        sites,
        by_repeat[0].astype(int).tolist(),
        groups={site: list(map(class_sizes, own)) for site, own in first.items()},
        folds=parts[0],
        validation=parts[1] if len(parts) > 1 else {},
        subgroups=_subgroups(asking, study, roster, counted_sites(study, roster, federation.min_sites), repeats),
    )


def histogram_figures(counts: NDArray[np.float64]) -> Metrics:
    """Return the figures of one fold."""
    return record_groups(Metrics(n=None), [histogram_tally(counts)])


class Scorer:
    """Asks each site about the jobs that ``pick`` keeps, by default those that hold out its subjects."""

    def __init__(
        self,
        federation: Federation,
        study: Study,
        states: Sequence[JobState],
        pick: Callable[[Sequence[Job], str], list[Job]] = scoring,
    ) -> None:
        self._federation, self._study, self._pick = federation, study, pick
        self._states = {state.job: state for state in states}

    def total(
        self, kind: type[Evaluate | Stratify | Recall], sites: Collection[str], counted: Collection[str] = ()
    ) -> Values:
        """Return the sum over sites, with a row for each job. Leave-one-site-out has one row for all its folds."""
        rows: list[Values] = []
        for questions in self._questions(kind, sites, counted):
            request = next(iter(questions.values())).request
            rows += self._federation.layouts.unpack(request, self._federation.total(questions)).values()
        return np.concatenate(rows)

    def each(self, sites: Collection[str]) -> dict[str, list[Tally]]:
        """Return each site's own tally under each job."""
        tallies: dict[str, list[Tally]] = {site: [] for site in sites}
        for questions in self._questions(Measure, sites):
            for site, values in self._federation.each(questions).items():
                tallies[site] += map(Tally._make, itertools.batched(values, len(Tally._fields), strict=True))
        return tallies

    def _questions(
        self, kind: type[Scoring | Recall], sites: Collection[str], counted: Collection[str] = ()
    ) -> Iterator[dict[str, Question]]:
        study, digest, jobs_trained = self._study, self._study.digest(), list(self._states)
        size = self._federation.layouts.room(kind.model_construct())
        for chunks in zip(*(in_chunks(self._pick(jobs_trained, site), study, size) for site in sites), strict=True):
            weights = {jobs: weights_of([self._states[job] for job in jobs]) for jobs in set(map(tuple, chunks))}
            questions = {}
            for site, jobs in zip(sites, map(tuple, chunks), strict=True):
                fields = {"study": digest, "jobs": jobs} | ({"counted": site in counted} if counted else {})
                questions[site] = Question(kind.model_validate(fields), weights[jobs])
            yield questions


def _why_withheld(study: Study) -> str:
    if study.in_blocks:
        return f"Trained on but not scored: a class has fewer than {study.min_group} subjects here."
    # One note for all, so that it does not point at the small class.
    return (
        f"Withheld: a class has fewer than {study.min_group} subjects, here or at a site whose figures would follow "
        "by subtraction."
    )


def _subgroups(asking: Scorer, study: Study, roster: Roster, counted: list[str], repeats: int) -> dict[str, Metrics]:
    nobody = Metrics(n=None, note=f"No held-out group of {study.min_group} of one class is in this subgroup.")
    found = dict.fromkeys(study.subgroup_names, nobody)
    sums = asking.total(Stratify, roster, counted).sum(axis=0) / repeats if found and counted else ()
    for name, row in zip(found, sums, strict=False):
        *counts, ranked, positives, negatives = map(float, row)
        if any(counts):
            found[name] = metrics = record_groups(Metrics(n=None), [Tally._make([*counts, 0.0])])
            if positives:
                metrics.record_auc("auc", [Tally(positives, 0, negatives, 0, ranked / (positives + negatives))])
            elif metrics.confidence_intervals.pop("auc", None):
                metrics.auc, metrics.note = None, NO_PAIRS
    return found
