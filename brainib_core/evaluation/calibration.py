"""Weighing and calibrating the parts of a score, from their moments in each class.

This is linear discriminant analysis within sites. Unlike logistic recalibration it needs one sum and no iteration, and
unlike a histogram it has no bin that could hold one subject.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LEAST_GAIN = 0.01
"""The first part's, so that a model without evidence still ranks its subjects, and can be explained."""

_COUNTS = 4
_UNIT = 64.0  # Keeps a large site's sums of squares within the fixed point.


class Calibration(NamedTuple):
    """See ``models.fitted``. ``separation`` is the distance between the classes, in standard deviations.

    ``shifts`` lead from each part's mean over everyone to the middle between the classes. The means themselves differ
    from one model to the next, so they cannot be taken from the inner folds.
    """

    gains: list[float]
    shifts: list[float]
    prior: float
    separation: float
    subjects: int


def moment_count(parts: int) -> int:
    """Return the length of ``class_moments``."""
    return _COUNTS + parts + parts**2


def class_moments(parts: NDArray[np.float32], labels: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return the summable moments of scores [parts, subjects] from one model at one site. One class is only counted."""
    size, positives = len(labels), int(labels.sum())
    moments = np.zeros(moment_count(len(parts)))
    moments[:2] = size, positives
    if 0 < positives < size:
        weight = positives * (size - positives) / size
        means = np.array([parts[:, members].mean(axis=1, dtype=np.float64) for members in (~labels, labels)])
        residuals = parts - means[labels.astype(np.intp)].T
        moments[2:] = weight, size - 2, *(weight * (means[1] - means[0])), *(residuals @ residuals.T).flat
    return moments / _UNIT


def calibrate(moments: NDArray[np.float64], parts: int) -> Calibration | None:
    """Fit summed moments, in which each subject counts once. Return None if no group had both classes.

    No gain is negative, and every part but the first must beat a standard error to get any.
    """
    from scipy.optimize import nnls  # It takes a third of a second to load, and sites never need it.

    (size, positives, weight, freedom), sums, scatter = np.split(moments * _UNIT, np.cumsum([_COUNTS, parts]))
    if weight <= 0:
        return None
    covariance = scatter.reshape(parts, parts) / max(freedom, 1)
    covariance += np.diag(1e-6 * covariance.diagonal() + 1e-7)  # A part may be constant, or a copy of another.
    gaps = sums / weight - np.sqrt(covariance.diagonal() / weight) * (np.arange(parts) > 0)
    root = np.linalg.cholesky(covariance)
    gains = nnls(root.T, np.linalg.solve(root, gaps))[0]
    separation = math.sqrt(max(gains @ gaps, 0))
    gains[0] = max(gains[0], LEAST_GAIN)
    prior = math.log(positives / (size - positives))
    return Calibration(
        gains.tolist(), ((0.5 - positives / size) * sums / weight).tolist(), prior, separation, round(size)
    )
