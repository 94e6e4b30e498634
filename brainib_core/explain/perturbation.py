"""Where the perturbation test adds its irrelevant edges (BrainIB, section VI-B3)."""

import numpy as np
from numpy.typing import NDArray

from brainib_core.connectome.regions import atlas_regions
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed


def perturbed_regions(study: Study, view: int) -> tuple[int, ...]:
    """Return, counted from 1, the regions that the study names, or the atlas's cerebellum, or a random fifth."""
    named, count = study.explain.perturbed_regions[view : view + 1], study.regions[view]
    if chosen := (named and named[0]) or atlas_regions(study.views[view].atlas, count).cerebellum:
        return chosen
    order = np.random.default_rng(derive_seed(study.seed, "perturb", view)).permutation(count) + 1
    return tuple(sorted(order[: max(2, count // 5)].tolist()))


def added_edges(study: Study, view: int) -> NDArray[np.bool_]:
    """Flag the edges among those regions."""
    ends = np.array(np.triu_indices(study.regions[view], k=1)) + 1
    return np.asarray(np.isin(ends, perturbed_regions(study, view)).all(axis=0))
