"""Regressing age, sex and motion out of the features. The slopes are the site's own, and never leave it."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from brainib_client.covariates import Coding
from brainib_client.exclusions import Unusable
from brainib_client.inputs import Edges
from brainib_client.reference import Adjustment
from brainib_client.scratch import IN_MEMORY, Scratch
from brainib_client.store import Subject
from brainib_core.connectome.slabs import by_columns
from brainib_core.errors import listed
from brainib_core.explain.effects import centred_covariates, fit_covariates, usable_covariates
from brainib_core.explain.plan import COVARIATES
from brainib_core.protocol.study import Study

MAX_LEVERAGE = 0.5


def regressors(study: Study, covariates: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the centred covariates [subjects, kinds], with zeros for one that is not regressed out."""
    return usable_covariates(np.where(np.isin(COVARIATES, study.features.regress), covariates, np.nan), study.min_group)


def training_regressors(
    study: Study, covariates: NDArray[np.float64], families: NDArray[np.intp], cells: Sequence[NDArray[Any]]
) -> NDArray[np.float64]:
    """Keep those that single nobody out. ``cells`` has the labels, the blocks and the subgroups.

    Sums by those and by the covariates can be combined at will. So a covariate is left in if only a few people differ
    from their cell's usual value, or if one could make up most of a combination.
    """
    if not (columns := regressors(study, covariates)).any():
        return columns
    places = np.unique(np.column_stack(cells), axis=0, return_inverse=True)[1]
    design = np.eye(places.max() + 1)[places]
    allowed = np.maximum(np.bincount(families, _leverages(design)), MAX_LEVERAGE) + 1e-9
    for column in columns.T[::-1]:  # Motion has the first claim.
        usual = np.array([statistics.mode(sorted(column[places == place])) for place in range(places.max() + 1)])
        differing, wider = len(np.unique(families[column != usual[places]])), np.column_stack([design, column])
        if 0 < differing < study.min_group or (np.bincount(families, _leverages(wider)) > allowed).any():
            column[:] = 0
        else:
            design = wider
    return columns


def slopes(edges: NDArray[np.float32], columns: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each edge's least-squares slopes [kinds, edges]. A missing value counts as the mean."""
    seen = np.maximum(np.isfinite(edges).sum(axis=0), 1)
    centred = np.nan_to_num(edges - np.nansum(edges, axis=0, dtype=np.float64) / seen)
    return np.asarray(np.einsum("ks,se->ke", np.linalg.pinv(columns, 1e-8), centred))


def without(views: Edges, columns: NDArray[np.float64], scratch: Scratch = IN_MEMORY) -> Edges:
    """Subtract what the covariates explain. Each edge keeps its mean."""
    if not columns.any():
        return views
    return [scratch.mapped_columns(lambda slab: _less(slab, columns, slopes(slab, columns)), edges) for edges in views]


def fit_adjustment(views: Edges, subjects: Sequence[Subject], coding: Coding, min_group: int) -> Adjustment:
    """Fit what a study's scoring regresses out, in a form that serves other subjects too."""
    transform = fit_covariates(values := coding.values(subjects), min_group)
    columns = centred_covariates(values, transform)
    return Adjustment(coding, transform, [by_columns(lambda slab: slopes(slab, columns), edges) for edges in views])


def adjusted(views: Edges, subjects: Sequence[Subject], adjustment: Adjustment, scratch: Scratch = IN_MEMORY) -> Edges:
    """Subtract what these subjects' covariates explain, by frozen slopes."""
    columns = centred_covariates(adjustment.coding.values(subjects), adjustment.transform)

    def adjust(edges: NDArray[np.float32], own: NDArray[np.float64]) -> NDArray[np.float32]:
        return scratch.by_rows(lambda slab: _less(edges[slab], columns[slab], own), *edges.shape)

    return [adjust(edges, own) for edges, own in zip(views, adjustment.slopes, strict=True)]


def substitutions(subject: Subject, adjustment: Adjustment) -> list[str]:
    """Say which of a subject's values are not taken as they stand. Other codes of sex make them ``Unusable``."""
    coding, notes = adjustment.coding, []
    for name in adjustment.regressed:
        at, cell = COVARIATES.index(name), subject.covariates.get(coding.columns[name], "")
        value, (lowest, highest) = coding.values([subject])[0, at], adjustment.transform[:2, at]
        if name == "sex" and not coding.knows_sex(cell or ""):
            raise Unusable(
                "unknown sex code", f"{cell} is not among the reference's, {listed(coding.sexes)}: use those"
            )
        if np.isnan(value):
            state = "differs between their rows" if cell is None else f"is {cell}" if cell else "is missing"
            notes.append(f"{name} {state}, so the reference's mean was used")
        elif not lowest <= value <= highest:
            notes.append(f"{name} {cell} is beyond the reference's range, so its nearest end was used")
    return notes


def _less(edges: NDArray[np.float32], columns: NDArray[np.float64], own: NDArray[np.float64]) -> NDArray[np.float32]:
    return np.asarray(edges - np.einsum("sk,ke->se", columns, own), np.float32)


def _leverages(design: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray((design * np.linalg.pinv(design, 1e-8).T).sum(axis=1))
