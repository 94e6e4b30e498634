"""ComBat (Johnson et al. 2007; Fortin et al. 2018) from sums over sites.

Only each edge's pooled mean and spread need other sites. The empirical Bayes step borrows across a site's own edges,
so a site does it alone, without labels, whether or not it was among those pooled.
"""

import numpy as np
from numpy.typing import NDArray

from brainib_core.connectome.connectivity import EVERYONE, Rows, Scaling, fit_scaling, observers

MOMENTS = 3
"""For each edge: a weight, and that times the site's mean and times its variance."""

_ITERATIONS = 12


def moment_terms(edges: NDArray[np.float32], members: Rows = EVERYONE) -> NDArray[np.float64]:
    """Return the terms [MOMENTS, edges] of a site's ``members``, at a weight of 1.

    An edge that anyone there lacks adds nothing: its exact moments would show a linear model's cover for the gap.
    """
    own = fit_scaling(edges, members)
    complete = (observers(edges) == len(edges)) & np.isfinite(own.spread)
    return np.where(complete, [np.ones(len(complete)), own.mean, np.square(own.spread, dtype=np.float64)], 0.0)


def pooled_moments(terms: NDArray[np.float64]) -> NDArray[np.float64]:
    """From summed terms to each edge's mean and its spread within sites [2, edges], or zeros where no site has it."""
    mean, variance = terms[1:] / np.where(terms[0] > 0, terms[0], np.inf)
    return np.array([mean, np.sqrt(variance)])


def combat(own: Scaling, subjects: int, pooled: Scaling) -> Scaling:
    """Shrink a site's own means and spreads towards what its other edges suggest, relative to the pooled ones."""
    usable = np.isfinite(own.spread) & np.isfinite(pooled.spread)
    unit = pooled.spread[usable].astype(np.float64)
    shift, variance = (own.mean - pooled.mean)[usable] / unit, np.square(own.spread[usable] / unit)
    mean, spread = own.mean.copy(), np.where(usable, own.spread, np.float32(np.inf))
    # A site that is alone in the pool differs from it by rounding only, which gives no prior.
    if subjects < 2 or len(unit) < 2 or min(shift.var(), variance.var()) < 1e-10:
        return Scaling(mean, spread)
    estimate = variance * subjects / (subjects - 1)
    shape = 2 + estimate.mean() ** 2 / estimate.var(ddof=1)  # The inverse gamma prior, by its moments.
    scale, evidence = estimate.mean() * (shape - 1), subjects * shift.var(ddof=1)
    for _ in range(_ITERATIONS):
        shrunk = (evidence * shift + estimate * shift.mean()) / (evidence + estimate)
        squares = subjects * (variance + np.square(shift - shrunk))
        estimate = (squares / 2 + scale) / (subjects / 2 + shape - 1)
    mean[usable], spread[usable] = pooled.mean[usable] + unit * shrunk, unit * np.sqrt(estimate)
    return Scaling(mean, spread)
