"""What stands in for site centring, which would make each subject's features depend on all the others'."""

import numpy as np
from numpy.typing import NDArray

COUNT_WEIGHT = 0.4
"""A subject's vector for the pooled mean starts with this, which counts them. The features make its length up to 1."""


def self_standardized(edges: NDArray[np.float32]) -> NDArray[np.float32]:
    """Give each subject's observed edges [subjects, edges] a mean of 0 and a mean square of 1, by their own values."""
    seen = np.maximum(np.isfinite(edges).sum(axis=1, keepdims=True), 1)
    centred = edges - np.nansum(edges, axis=1, keepdims=True, dtype=np.float64) / seen
    spread = np.sqrt(np.nansum(np.square(centred), axis=1, keepdims=True) / seen)
    return np.asarray(centred / np.where(spread > 0, spread, 1), np.float32)


def centre_term(features: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the vector of a subject's self-standardised features, all views side by side."""
    return np.concatenate([[COUNT_WEIGHT], np.nan_to_num(features) * _feature_weight(len(features))])


def pooled_centre(total: NDArray[np.float64], spread: float) -> tuple[float, NDArray[np.float64]]:
    """From the noisy sum of those vectors to the number of subjects and their mean, shrunk by the noise's share."""
    count = max(total[0], spread, 1e-9) / COUNT_WEIGHT
    mean = total[1:] * max(0.0, 1 - spread**2 / np.square(total[1:]).mean()) / (count * _feature_weight(len(total) - 1))
    return count, mean / max(1.0, np.sqrt(np.square(mean).mean()))  # No mean is longer than its members.


def _feature_weight(edges: int) -> float:
    return float(np.sqrt((1 - COUNT_WEIGHT**2) / edges))
