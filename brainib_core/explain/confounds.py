"""What else could explain a result: how well age, sex and motion predict the label, and how much the sites differ."""

import itertools
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from brainib_core.connectome.slabs import by_columns
from brainib_core.explain.effects import usable_covariates
from brainib_core.explain.plan import SITE_SHARES

Values = NDArray[np.float64]

_FEW_VALUES = 3


def predictors(covariates: Values, labels: NDArray[np.bool_], families: NDArray[np.intp], min_group: int) -> Values:
    """Standardise a site's covariates, with zeros for one that it may not set against the label.

    That gives each class's mean, so a class has enough known values or none. For sex, or any covariate of few values,
    it gives each class's counts, so none of those may be small.
    """
    columns: Values = usable_covariates(covariates, min_group) * len(labels) ** 0.5
    for column, known in zip(columns.T, np.isfinite(covariates).T, strict=True):
        values = np.unique(column)
        groups = [known, *(column == value for value in values if len(values) <= _FEW_VALUES)]
        cells = (group & members for group in groups for members in (labels, ~labels))
        column *= not any(0 < len(np.unique(families[cell])) < min_group for cell in cells)
    return columns


def covariate_sums(columns: Values, labels: NDArray[np.bool_]) -> Values:
    """Return the normal equations of the label on the covariates, within this site."""
    return np.asarray(columns.T @ np.column_stack([columns, labels]))


def slopes_without(
    totals: NDArray[np.float32], columns: Values, labels: NDArray[np.bool_], held_out: NDArray[np.intp]
) -> Values:
    """Solve all sites' equations less the terms of these subjects. So no fold's sums have to leave a site."""
    rest = totals - covariate_sums(columns, labels)
    if len(kept := np.setdiff1d(np.arange(len(labels)), held_out)):
        rest += covariate_sums(columns[kept] - columns[kept].mean(axis=0), labels[kept])
    # What is left of a covariate that only these subjects have is rounding, and must not count.
    slopes = np.linalg.solve(rest[:, :-1] + np.eye(len(rest)), rest[:, -1])
    return np.where(rest.diagonal() > 0.5, slopes, 0.0)


def site_sums(
    measured: NDArray[np.float32], features: NDArray[np.float32], scores: NDArray[np.float32]
) -> dict[str, Values]:
    """Return a site's terms of an analysis of variance, as means. Only edges that all its subjects have count."""
    complete, *moments = by_columns(_edge_moments, measured, features)
    kinds = [*itertools.batched(moments, 2, strict=True), _moments(scores)]
    means = [mean for mean, _ in kinds]
    return {
        "complete": complete,
        "site_means": np.array(means[:-1]),
        "site_score": means[-1],
        "site_squares": np.array([[np.square(own).mean() for own in means], [own.mean() for _, own in kinds]]),
    }


def _edge_moments(measured: NDArray[np.float32], features: NDArray[np.float32]) -> Values:
    complete = np.isfinite(measured).all(axis=0)
    kinds = (np.where(complete, own, 0) for own in (measured, features, np.abs(features)))
    return np.array([complete, *itertools.chain(*map(_moments, kinds))])


def _moments(values: NDArray[np.float32]) -> tuple[Values, Values]:
    return values.mean(axis=0, dtype=np.float64), values.var(axis=0, dtype=np.float64)


def site_shares(sums: Mapping[str, Values], subjects: int) -> dict[str, float | None]:
    """Return the share of each kind's variance that lies between sites, from the terms summed by the sites' sizes."""
    weights = np.where(sums["complete"] > 0, sums["complete"], np.inf)
    common = np.append((np.square(sums["site_means"]) / weights).mean(axis=1), sums["site_score"] ** 2 / subjects)
    between = np.maximum(sums["site_squares"][0] - common, 0)
    totals = between + sums["site_squares"][1]
    return {
        name: float(own / total) if total > 0 else None
        for name, own, total in zip(SITE_SHARES, between, totals, strict=True)
    }
