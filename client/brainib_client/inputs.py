"""From a cohort's connectivity to what a model reads."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from brainib_client.engine import Engine
from brainib_client.store import Store
from brainib_core.connectome.connectivity import Scaling, cover_gaps, fit_scaling, hide_rare_edges
from brainib_core.protocol.study import Study
from brainib_core.training.local import Subjects

Edges = list[NDArray[np.float32]]
"""Fisher z as [subjects, edges] for each view, NaN where missing."""


def read_edges(store: Store, rows: NDArray[np.intp], min_group: int) -> Edges:
    """Copy these subjects' edges out of the store, less those that too few of them have."""
    views = [store.connectivity(index)[rows] for index in range(len(store.manifest.views))]
    for edges in views:
        hide_rare_edges(edges, min_group)
    return views


def covered(views: Edges, digests: Sequence[Sequence[str]]) -> Edges:
    """Fill the gaps with noise. It is seeded by each subject's scans, which nobody outside the site knows."""
    filled = [edges.copy() for edges in views]
    for index, edges in enumerate(filled):
        cover_gaps(edges, [int(scans[index], 16) for scans in digests])
    return filled


def whole(views: Edges) -> Edges:
    """Mark an edge that anyone lacks as missing for everyone."""
    return [np.where(np.isnan(edges).any(axis=0), np.float32(np.nan), edges) for edges in views]


def as_subjects(
    engine: Engine, study: Study, views: Edges, labels: NDArray[np.bool_], scalings: Sequence[Scaling] = ()
) -> Subjects:
    """Prepare subjects for a study's model, on the device. Without ``scalings`` they are scaled on their own."""
    model, device, prepared = engine.model(study=study).model, engine.hardware.device, []
    for index, (edges, regions) in enumerate(zip(views, study.regions, strict=True)):
        if study.model.standardize:
            features = (scalings[index] if scalings else fit_scaling(edges)).apply(edges)
        else:
            features = np.nan_to_num(edges)
        view = model.prepare(features, edges, regions, study.graphs.density)
        prepared.append(tuple(tensor.to(device) for tensor in view))
    return Subjects(prepared, torch.from_numpy(labels).float().to(device))
