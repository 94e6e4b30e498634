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
    """See ``models.fitted``. ``separation`` is the distance between the classes, in standard deviations."""

    gains: list[float]
    centres: list[float]
    prior: float
    separation: float
    subjects: int


def moment_count(parts: int) -> int:
    """Return the length of ``class_moments``."""
    return _COUNTS + 2 * parts + parts**2


def class_moments(parts: NDArray[np.float32], labels: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return the summable moments of scores [parts, subjects] from one model at one site, who are of both classes."""
    size, positives = len(labels), int(labels.sum())
    weight = positives * (size - positives) / size
    means = np.array([parts[:, members].mean(axis=1, dtype=np.float64) for members in (~labels, labels)])
    residuals, middle = parts - means[labels.astype(np.intp)].T, means.mean(axis=0)
    scatter = residuals @ residuals.T + size * np.outer(middle, middle)
    sums = weight * (means[1] - means[0]), size * middle, scatter.ravel()
    return np.concatenate([[size, positives, weight, size - 1], *sums]) / _UNIT


def calibrate(moments: NDArray[np.float64], parts: int) -> Calibration | None:
    """Fit summed moments, in which each subject counts once. Return None if they are of nobody.

    No gain is negative, and every part but the first must beat a standard error to get any. The gains go to another
    model than those validated, so a part's shifts between models and sites count as noise: they move the threshold.
    """
    from scipy.optimize import nnls  # It takes a third of a second to load, and sites never need it.

    (size, positives, weight, freedom), gaps, middles, scatter = np.split(
        moments * _UNIT, np.cumsum([_COUNTS, parts, parts])
    )
    if size < 1:
        return None
    covariance = (scatter.reshape(parts, parts) - np.outer(middles, middles) / size) / max(freedom - 1, 1)
    covariance += np.diag(1e-6 * covariance.diagonal() + 1e-7)  # A part may be constant, or a copy of another.
    gaps = gaps / weight - np.sqrt(covariance.diagonal() / weight) * (np.arange(parts) > 0)
    root = np.linalg.cholesky(covariance)
    gains = nnls(root.T, np.linalg.solve(root, gaps))[0]
    separation = math.sqrt(max(gains @ gaps, 0))
    gains[0] = max(gains[0], LEAST_GAIN)
    prior = math.log(positives / (size - positives))
    return Calibration(gains.tolist(), (middles / size).tolist(), prior, separation, round(size))
