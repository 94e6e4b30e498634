"""Fisher-z connectivity. Edges are the upper triangle, row by row; NaN marks a missing edge."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from brainib_core.connectome.slabs import by_columns, column_slabs

Rows = NDArray[np.intp] | NDArray[np.bool_] | slice
EVERYONE = slice(None)

MAX_CORRELATION = 1 - 1e-7  # Two identical regions would otherwise give an infinite z.
_FLAT_RANGE = 1e-10  # Relative to the region's own level, so units do not matter.


def edge_count(regions: int) -> int:
    """Return the number of region pairs."""
    return regions * (regions - 1) // 2


@cache
def edge_positions(regions: int) -> NDArray[np.intp]:
    """Return where each edge lies in a flattened regions x regions matrix."""
    return np.ravel_multi_index(np.triu_indices(regions, k=1), (regions, regions))


def missing_regions(series: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Flag the columns of a time x regions array that are flat or hold a non-finite value."""
    highest, lowest = series.max(axis=0), series.min(axis=0)
    with np.errstate(invalid="ignore", over="ignore"):
        varies: NDArray[np.bool_] = highest - lowest > _FLAT_RANGE * np.maximum(highest, -lowest)
    return ~varies


def fisher_z(series: NDArray[np.float64]) -> NDArray[np.float32]:
    """Return the Fisher z of Pearson's r for each pair of columns of a time x regions array."""
    missing = missing_regions(series)
    with np.errstate(invalid="ignore", divide="ignore"):
        scaled = series / np.abs(series).max(axis=0)  # Keeps the squares below in range.
        scaled -= scaled.mean(axis=0)
        scaled /= np.linalg.norm(scaled, axis=0)
    scaled[:, missing] = np.nan
    correlation = (scaled.T @ scaled).ravel()[edge_positions(series.shape[1])]
    z: NDArray[np.float32] = np.arctanh(correlation.clip(-MAX_CORRELATION, MAX_CORRELATION)).astype("f4")
    return z


def observers(
    edges: NDArray[np.float32], families: NDArray[np.intp] | None = None, members: Rows = EVERYONE
) -> NDArray[np.intp]:
    """Count the people among ``members`` who have each edge. Rows with the same number in ``families`` count once."""
    rows = np.arange(len(edges))[members]
    kin = rows if families is None else families[members]
    order = np.argsort(kin, kind="stable")
    firsts = np.unique(kin[order], return_index=True)[1]

    def count(slab: NDArray[np.float32]) -> NDArray[np.intp]:
        observed = np.isfinite(slab[rows[order]])
        return np.asarray((np.logical_or.reduceat(observed, firsts) if len(firsts) < len(rows) else observed).sum(0))

    return by_columns(count, edges)


def hide_rare_edges(edges: NDArray[np.float32], min_group: int, families: NDArray[np.intp] | None = None) -> None:
    """Mark, in place, an edge seen in fewer than ``min_group`` subjects as missing for all of them.

    Otherwise a difference between two sums over sites could isolate those subjects' values.
    """
    if (rare := observers(edges, families) < min_group).any():
        np.copyto(edges, np.nan, where=rare)


def cover_gaps(edges: NDArray[np.float32], seeds: Sequence[int]) -> None:
    """Fill, in place, each subject's missing edges with draws like the other subjects' values, by their own seed."""
    seen = observers(edges)
    if not len(columns := np.flatnonzero((seen > 0) & (seen < len(edges)))):
        return
    gappy = (edges[:, columns[slab]] for slab in column_slabs(len(edges), len(columns)))
    means, spreads = np.concatenate([(np.nanmean(own, axis=0), np.nanstd(own, axis=0)) for own in gappy], axis=1)
    for values, seed in zip(edges, seeds, strict=True):
        if (own := np.isnan(values[columns])).any():
            draws = np.random.default_rng(seed).normal(size=values.shape)
            values[columns[own]] = (means + spreads * draws[columns])[own]


class Scaling(NamedTuple):
    """A site's mean and standard deviation of each edge. The latter is infinite for an edge that says nothing."""

    mean: NDArray[np.float32]
    spread: NDArray[np.float32]

    def apply(self, edges: NDArray[np.float32]) -> NDArray[np.float32]:
        """Centre and scale. A missing edge becomes 0, the mean."""
        values: NDArray[np.float32] = np.nan_to_num(edges - self.mean, copy=False)
        values /= self.spread
        return values


def fit_scaling(edges: NDArray[np.float32], members: Rows = EVERYONE) -> Scaling:
    """Measure each edge over the ``members`` who have it."""
    mean, spread = by_columns(lambda slab: _mean_and_spread(slab[members]), edges)
    return Scaling(mean, np.where(spread > 1e-6, spread, np.float32(np.inf)))


def _mean_and_spread(edges: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    observed = np.isfinite(edges)
    complete = observed.all()  # Most are, and nansum would copy them twice.
    add, seen = np.sum if complete else np.nansum, np.maximum(len(edges) if complete else observed.sum(axis=0), 1)
    mean = (add(edges, axis=0, dtype=np.float64) / seen).astype(np.float32)
    return [mean, np.sqrt(add(np.square(edges - mean), axis=0, dtype=np.float64) / seen).astype(np.float32)]


def standardize(edges: NDArray[np.float32]) -> NDArray[np.float32]:
    """Centre and scale each edge by these subjects' own statistics."""
    return fit_scaling(edges).apply(edges)
