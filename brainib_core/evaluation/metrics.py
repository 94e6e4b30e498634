"""Metrics and their 95% confidence intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist

from pydantic import BaseModel

from brainib_core.evaluation.counts import Tally

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)


class Metrics(BaseModel):
    """A group's figures. One that is undefined or withheld is None, and ``note`` says why."""

    n: int | None
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    f1: float | None = None
    auc: float | None = None
    majority_rate: float | None = None
    confidence_intervals: dict[str, Interval] = {}
    note: str | None = None

    def record(self, name: str, value: float, size: float) -> None:
        """Set a figure that is as uncertain as a proportion of ``size`` subjects."""
        setattr(self, name, value)
        self.confidence_intervals[name] = wilson(value, size)

    def record_mean(self, name: str, rates: Sequence[float], sizes: Sequence[float]) -> None:
        """Set a figure that is the plain mean of independent proportions."""
        self.record(name, sum(rates) / len(rates), len(rates) ** 2 / sum(1 / size for size in sizes))

    def record_auc(self, name: str, auc: float, variance: float, smaller_class: float) -> None:
        """Set an AUC. Perfect separation has no variance, and then the smaller class bounds the evidence."""
        self.record(name, auc, auc * (1 - auc) / variance if variance > 1e-12 else smaller_class)


class OverallMetrics(Metrics):
    """The figures over all held-out subjects, and two means over sites."""

    within_site_auc: float | None = None
    within_site_auc_n: int | None = None
    site_mean_accuracy: float | None = None


def wilson(rate: float, size: float) -> Interval:
    """Return Wilson's 95% interval for a proportion."""
    pull = _Z**2 / size
    centre = (rate + pull / 2) / (1 + pull)
    half = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half))


def class_sizes(tally: Tally) -> tuple[float, float]:
    """Return the numbers of positives and negatives."""
    return tally.true_positive + tally.false_negative, tally.true_negative + tally.false_positive


def record_tally(metrics: Metrics, tally: Tally) -> None:
    """Set every figure that the tally defines."""
    positives, negatives = sizes = class_sizes(tally)
    size = positives + negatives
    metrics.record("accuracy", (tally.true_positive + tally.true_negative) / size, size)
    metrics.majority_rate = max(sizes) / size
    if positives:
        metrics.record("sensitivity", tally.true_positive / positives, positives)
        # F1 is an increasing function of TP / (TP + FP + FN), which is a proportion.
        relevant = positives + tally.false_positive
        overlap = tally.true_positive / relevant
        metrics.f1, low, high = (2 * share / (1 + share) for share in (overlap, *wilson(overlap, relevant)))
        metrics.confidence_intervals["f1"] = (low, high)
    if negatives:
        metrics.record("specificity", tally.true_negative / negatives, negatives)
    if positives and negatives:
        rates = [tally.true_positive / positives, tally.true_negative / negatives]
        metrics.record_mean("balanced_accuracy", rates, sizes)
        metrics.record_auc("auc", tally.auc, tally.auc_variance, min(sizes))
    else:
        metrics.note = "Only one class is present, so the figures that need both are undefined."


def record_within_site_auc(metrics: OverallMetrics, tallies: Sequence[Tally]) -> None:
    """Set the size-weighted mean of the AUCs of the sites that have both classes."""
    usable = [(tally, sum(class_sizes(tally))) for tally in tallies if all(class_sizes(tally))]
    if total := sum(size for _, size in usable):
        auc = sum(tally.auc * size for tally, size in usable) / total
        variance = sum(tally.auc_variance * size**2 for tally, size in usable) / total**2
        smaller_class = sum(min(class_sizes(tally)) for tally, _ in usable)
        metrics.record_auc("within_site_auc", auc, variance, smaller_class)
        metrics.within_site_auc_n = int(total)
