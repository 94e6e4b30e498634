"""A run's explanations, as they are stored."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from brainib_core.evaluation.metrics import Interval
from brainib_core.tensor_files import read_arrays, write_arrays

Values = NDArray[np.float64]


class Score(BaseModel):
    """Held-out figures under one condition. ``change`` is in AUC, from the whole model, with its 95% interval."""

    auc: float
    auc_interval: Interval
    accuracy: float
    change: float
    change_interval: Interval


class Fidelity(BaseModel):
    """The subgraph of one size. ``gap`` is the AUC after random removal minus that after removing the subgraph."""

    share: float
    edges: int
    keep_auc: float
    keep_accuracy: float
    remove_auc: float
    remove_accuracy: float
    random_auc: float
    random_accuracy: float
    random_range: Interval
    gap: float
    gap_interval: Interval


class Agreement(BaseModel):
    """Two rankings of the edges: Spearman's correlation, and the share of their top edges that they have in common."""

    correlation: float | None
    overlap: float


class Split(Agreement):
    """The agreement between models trained on two disjoint halves of the sites."""

    halves: tuple[tuple[str, ...], tuple[str, ...]]
    shuffled: bool


class Summary(BaseModel):
    """The figures.

    ``counted`` are the sites in the sums that depend on labels. ``tested`` of them add to the edges' effects, and
    ``adjusted`` says how many used each covariate. ``checks`` sets the importance and the mask beside what they must
    not follow. ``members`` counts the subjects in GNNExplainer's sums, by subgroup (none last) and class, and
    ``kept`` is their mean mask. ``predictors`` says at how many sites each covariate predicts the label in
    ``scores``, and ``site_shares`` how much of the variance lies between sites.
    """

    version: Literal[1] = 1
    min_sites: int
    counted: list[str]
    tested: int = 0
    adjusted: dict[str, int] = {}
    scores: dict[str, Score] = {}
    fidelity: list[Fidelity] = []
    splits: list[Split] = []
    checks: dict[str, dict[str, Agreement]] = {}
    perturbed_overlap: tuple[float, float] | None = None
    members: list[list[int]] = []
    kept: float | None = None
    predictors: dict[str, int] = {}
    site_shares: dict[str, float | None] = {}


class Explanations(NamedTuple):
    """The summary, and arrays over all views' edges or regions. Those by class are absent if no site is counted."""

    summary: Summary
    arrays: dict[str, Values]


def save_explanations(path: Path, explanations: Explanations) -> None:
    """Write both parts as one file."""
    write_arrays(path, *explanations)


def load_explanations(path: Path) -> Explanations:
    """Read what ``save_explanations`` wrote."""
    problem = f"{path} is damaged, or a newer version wrote it. Restore it, or upgrade."
    return Explanations(*read_arrays(Summary, path, problem))
