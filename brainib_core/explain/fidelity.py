"""How well a fold scores its held-out site with some edges removed (BrainIB, Table IX), or added (section VI-B3)."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from brainib_core.explain.attribution import keeping
from brainib_core.explain.plan import CONDITIONS, Condition, edges_in
from brainib_core.models.base import Model
from brainib_core.seeds import derive_seed
from brainib_core.training.local import Subjects


def kept_edges(condition: Condition, ranking: NDArray[np.float32], seed: int) -> NDArray[np.bool_]:
    """Flag the edges that a condition leaves in. A random draw is the same at every site."""
    if condition.name == "random":
        ranking = np.random.default_rng(derive_seed(seed, "remove", condition.draw)).random(len(ranking), np.float32)
    count = edges_in(condition.share, len(ranking))
    weakest = np.partition(ranking, -count)[-count]
    chosen: NDArray[np.bool_] = ranking > weakest
    chosen[np.flatnonzero(ranking == weakest)[: count - chosen.sum()]] = True  # Of tied edges, the first.
    return chosen if condition.name == "keep" else ~chosen


@torch.no_grad()
def score_keeping(model: Model, subjects: Subjects, kept: NDArray[np.bool_], edges: Sequence[int]) -> Tensor:
    """Return each subject's log-odds from these edges alone."""
    keep = torch.from_numpy(kept[None]).to(subjects.labels)
    return subjects.each(lambda batch: model(keeping(model, batch.views, keep, edges)).logits)


def with_added_edges(edges: NDArray[np.float32], added: NDArray[np.bool_], density: float) -> NDArray[np.float32]:
    """Make the ``added`` edges as strong as the median edge of each subject's graph.

    They change for everyone, also where they were strong or missing: a sum must not count those few subjects.
    """
    strong = np.quantile(np.nan_to_num(np.abs(edges)), 1 - density / 2, axis=1, keepdims=True)
    return np.where(added, strong, edges).astype(np.float32)


def probe_sums(scores: NDArray[np.float32], labels: NDArray[np.bool_]) -> dict[str, NDArray[np.float64]]:
    """From each condition's scores [conditions, n]: n times the AUC, the number right, and n^2 times a variance.

    The variance is that of the paired difference in AUC (DeLong et al. 1988) from the whole model or, for the
    removal of the subgraph, from the mean of the random removals.
    """
    positives, negatives = scores[:, labels], scores[:, ~labels]
    variance, sides = np.zeros(len(scores)), (_shares_below(positives, negatives), _shares_below(negatives, positives))
    for at, condition in enumerate(CONDITIONS):
        against = ("random", condition.share) if condition.name == "remove" else ("whole", 0.0)
        reference = [other[:2] == against for other in CONDITIONS]
        variance[at] = sum(np.var(side[at] - side[reference].mean(axis=0), ddof=1) / side.shape[1] for side in sides)
    size, correct = len(labels), ((scores > 0) == labels).sum(axis=1, dtype=np.float64)
    return {"auc": size * sides[0].mean(axis=1), "correct": correct, "variance": size**2 * variance}


def _shares_below(scores: NDArray[np.float32], others: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the share of the other class that each score exceeds, with half for a tie."""
    pairs = zip(scores, np.sort(others, axis=1), strict=True)
    counts = [np.searchsorted(ranked, own, "left") + np.searchsorted(ranked, own, "right") for own, ranked in pairs]
    return np.array([count / (2 * others.shape[1]) for count in counts])
