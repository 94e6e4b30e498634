"""From scores to counts. A subject is called positive when their log-odds are above 0."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BINS = 64

# Fixed for every study: 0.04 wide around a log-odds of 0, where a regularised model's scores crowd, and
# wider out to 30, for an overconfident one. The middle boundary is exactly the decision threshold.
_POSITIVE_BOUNDARIES = 0.2 * np.sinh(np.linspace(0, np.arcsinh(30 / 0.2), BINS // 2))
BOUNDARIES = np.concatenate([-_POSITIVE_BOUNDARIES[:0:-1], _POSITIVE_BOUNDARIES])


class Tally(NamedTuple):
    """All that the metrics need. ``auc`` is 0 unless both classes are present."""

    true_positive: float
    false_negative: float
    true_negative: float
    false_positive: float
    auc: float


SUBGROUP_FIGURES = 7
"""A tally's four counts; then, where both classes are present, n times the AUC, the positives and the negatives."""


def summable_tally(scores: NDArray[np.float32], labels: NDArray[np.bool_]) -> list[float]:
    """Return a tally in the form that can be added up over sites and folds."""
    *counts, auc = exact_tally(scores, labels)
    sizes = int(labels.sum()), int((~labels).sum())
    return [*counts, *((len(labels) * auc, *sizes) if all(sizes) else (0, 0, 0))]


def _class_counts(bins: NDArray[np.intp], labels: NDArray[np.bool_], size: int) -> NDArray[np.float64]:
    return np.bincount(bins + size * labels, minlength=2 * size).reshape(2, size).astype(np.float64)


def histogram(scores: NDArray[np.float32], labels: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Count the negatives (row 0) and the positives (row 1) in each fixed bin."""
    return _class_counts(np.searchsorted(BOUNDARIES, scores), labels, BINS)


def histogram_tally(counts: NDArray[np.float64]) -> Tally:
    """Tally a histogram: exact confusion counts, and an AUC in which scores that share a bin are tied."""
    return _tally(counts, counts.shape[1] // 2)


def exact_tally(scores: NDArray[np.float32], labels: NDArray[np.bool_]) -> Tally:
    """Tally scores with a bin for each distinct value, which makes the AUC exact."""
    values, bins = np.unique(scores, return_inverse=True)
    return _tally(_class_counts(bins, labels, len(values)), int((values <= 0).sum()))


def _tally(counts: NDArray[np.float64], first_positive_bin: int) -> Tally:
    (true_negative, false_negative) = counts[:, :first_positive_bin].sum(axis=1).tolist()
    (false_positive, true_positive) = counts[:, first_positive_bin:].sum(axis=1).tolist()
    return Tally(true_positive, false_negative, true_negative, false_positive, _auc(counts))


def _auc(counts: NDArray[np.float64]) -> float:
    """Return the share of pairs that are ranked rightly, from each class's counts in ordered bins."""
    negatives, positives = counts
    pairs = negatives.sum() * positives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else 0.0
