"""Figures from histograms that carry Gaussian noise, with intervals that cover it and the sampling of subjects."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from brainib_core.evaluation.counts import Tally, histogram_tally
from brainib_core.evaluation.metrics import Interval, Metrics, Z, class_sizes
from brainib_core.protocol.privacy import BINS

Counts = NDArray[np.float64]

BOUNDARIES = np.array([NormalDist().inv_cdf(at / BINS) for at in range(1, BINS)])
"""They give a standardised score equal shares. The middle one is the decision threshold."""

DROWNED = "Too few subjects were held out for these figures to show through the noise."
_CLEAR_OF_NOISE = 2.5


def estimate(figure: Callable[[Tally], float], counts: Counts, spread: Counts | float) -> tuple[float, Interval] | None:
    """Return a share that is computed from two rows of counts, and its 95% interval, unless noise drowns a row.

    The noise in a row has the standard deviation ``spread``. Negative counts are kept, since clipping would bias it.
    """
    variances = np.broadcast_to(np.square(spread), (2,))[:, None]
    if (counts.sum(axis=1) < _CLEAR_OF_NOISE * np.sqrt(counts.shape[1] * variances[:, 0] + 1)).any():
        return None

    def at(changed: Counts) -> float:
        return figure(histogram_tally(changed))

    steps = 1e-3 * np.eye(counts.size).reshape(-1, *counts.shape)
    slopes = np.array([at(counts + step) - at(counts - step) for step in steps]).reshape(counts.shape) / 2e-3
    value, margin = at(counts), Z * math.sqrt((np.square(slopes) * (variances + counts.clip(0))).sum())
    low, middle, high = np.clip([value - margin, value, value + margin], 0, 1).tolist()
    return middle, (low, high)


def _sensitivity(tally: Tally) -> float:
    return tally.true_positive / class_sizes(tally)[0]


def _specificity(tally: Tally) -> float:
    return tally.true_negative / class_sizes(tally)[1]


_FIGURES: dict[str, Callable[[Tally], float]] = {
    "auc": lambda tally: tally.auc,
    "accuracy": lambda tally: (tally.true_positive + tally.true_negative) / sum(class_sizes(tally)),
    "balanced_accuracy": lambda tally: (_sensitivity(tally) + _specificity(tally)) / 2,
    "sensitivity": _sensitivity,
    "specificity": _specificity,
    "f1": lambda tally: 2 * tally.true_positive / (class_sizes(tally)[0] + tally.true_positive + tally.false_positive),
}


def record_noisy[Figures: Metrics](metrics: Figures, counts: Counts, spread: float) -> Figures:
    """Set every figure from the negatives' and the positives' counts. The sizes are estimates too."""
    for name, figure in _FIGURES.items():
        if not (found := estimate(figure, counts, spread)):
            metrics.note = DROWNED
            return metrics
        setattr(metrics, name, found[0])
        metrics.confidence_intervals[name] = found[1]
    sizes = counts.sum(axis=1)
    metrics.n, metrics.positives, metrics.majority_rate = round(sizes.sum()), round(sizes[1]), sizes.max() / sizes.sum()
    return metrics
