"""From a cohort's connectivity to what a model reads."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from brainib_client.engine import Engine
from brainib_client.scratch import IN_MEMORY, Scratch
from brainib_core.connectome.combat import combat
from brainib_core.connectome.connectivity import Scaling, cover_gaps, observers
from brainib_core.connectome.roots import matrix_roots
from brainib_core.connectome.slabs import row_slabs
from brainib_core.models.base import Model, View
from brainib_core.models.linear import Products
from brainib_core.privacy.features import self_standardized
from brainib_core.protocol.study import Study
from brainib_core.training.local import Subjects
from brainib_core.training.transfer import upload

Edges = list[NDArray[np.float32]]
"""Fisher z as [subjects, edges] for each view, NaN where missing."""


def copy_rows(edges: NDArray[np.float32], rows: NDArray[np.intp], scratch: Scratch) -> NDArray[np.float32]:
    """Copy these subjects' edges out of a store's."""
    return scratch.by_rows(lambda slab: edges[rows[slab]], len(rows), edges.shape[1])


def connectivity(study: Study, views: Edges, scratch: Scratch = IN_MEMORY) -> Edges:
    """Return the kind of connectivity that the study's model reads. Call it on one of the engine's workers."""
    if study.features.connectivity == "root":
        views = [
            matrix_roots(edges, regions, scratch.array(*edges.shape))
            for edges, regions in zip(views, study.regions, strict=True)
        ]
    return [scratch.mapped_rows(self_standardized, edges) for edges in views] if study.privacy else views


def harmonized(study: Study, model: Model, own: Sequence[Scaling], subjects: int) -> list[Scaling]:
    """Return the scaling that a site applies, from its ``own`` statistics and the pooled ones in the model."""
    if not study.features.pooled:
        return list(own)
    means, spreads = (
        [part.numpy() for part in values.cpu().clone().split(study.edges)]
        for values in (model.fitted.mean, model.fitted.spread)
    )
    pooled = [
        Scaling(mean, np.where(spread > 0, spread, np.float32(np.inf)))
        for mean, spread in zip(means, spreads, strict=True)
    ]
    if study.features.harmonize == "pooled":
        return pooled
    return [combat(ours, subjects, theirs) for ours, theirs in zip(own, pooled, strict=True)]


def covered(views: Edges, digests: Sequence[Sequence[str]], scratch: Scratch) -> Edges:
    """Fill the gaps with noise. It is seeded by each subject's scans, which nobody outside the site knows.

    It takes its level from the whole site, even under k-fold: two studies with different noise would differ by
    that subject alone.
    """
    filled = [scratch.mapped_rows(np.asarray, edges) for edges in views]
    for index, edges in enumerate(filled):
        cover_gaps(edges, [int(scans[index], 16) for scans in digests])
    return filled


def whole(views: Edges, scratch: Scratch) -> Edges:
    """Mark an edge that anyone lacks as missing for everyone."""
    return [
        scratch.mapped_columns(lambda slab: np.where(np.isnan(slab).any(axis=0), np.float32(np.nan), slab), edges)
        for edges in views
    ]


def has_gaps(edges: NDArray[np.float32] | Tensor) -> bool:
    """Say whether any value is missing. NaN wins a maximum, which needs no copy."""
    return bool(len(edges)) and math.isnan(edges.max())


def built(subjects: Subjects, width: int, scratch: Scratch) -> Subjects:
    """Return subjects of ``width`` edges with all their views built."""
    first, *others = row_slabs(len(subjects), width)
    start = subjects.take(first)
    if not others:
        return start
    batches = itertools.chain([start], map(subjects.take, others))
    parts = iter(scratch.stacked(len(subjects), ([*itertools.chain(*batch.views)] for batch in batches)))
    return Subjects([tuple(itertools.islice(parts, len(view))) for view in start.views], subjects.labels)


def subset(subjects: Subjects, rows: NDArray[np.intp], scratch: Scratch) -> Subjects:
    """Return these rising ``rows`` of built subjects. Those of a large cohort are copied a batch at a time."""
    if len(rows) == len(subjects):
        return subjects
    members = upload(rows, subjects.labels.device)
    if not scratch.maps(sum(part.nbytes for view in subjects.views for part in view if part.is_cpu)):
        return subjects.take(members)
    return Subjects((), subjects.labels[members], lambda batch: subjects.take(members[batch]).views)


class Scans:
    """A group's features and graphs on the device. They serve every job, however it scales them."""

    def __init__(
        self,
        engine: Engine,
        study: Study,
        views: Edges,
        features: Edges,
        labels: NDArray[np.bool_],
        scratch: Scratch = IN_MEMORY,
    ) -> None:
        model, self._device = engine.model(study=study).model, engine.hardware.device
        self.edges = [torch.from_numpy(edges).to(self._device) for edges in features]
        self.labels = self._on_device(labels).float()
        self._scratch, self._graphs = scratch, list[View]()
        for edges, regions in zip(views, study.regions, strict=True):
            graphs = (model.graph(edges[slab], regions, study.graphs.density) for slab in row_slabs(*edges.shape))
            self._graphs.append(tuple(part.to(self._device) for part in scratch.stacked(len(edges), graphs)))

    def subjects(self, model: Model, scalings: Sequence[Scaling], rows: NDArray[np.intp] | None = None) -> Subjects:
        """Return everyone, or these ``rows``, as ``model`` reads them. Without ``scalings`` they stay unscaled."""
        chosen = self._on_device(np.arange(len(self.labels)) if rows is None else rows)
        # An edge that says nothing where it was scaled is missing.
        scales = [
            (self._on_device(mean), self._on_device(spread).nan_to_num(posinf=math.nan)) for mean, spread in scalings
        ]

        def build(batch: Tensor | slice) -> list[View]:
            members, views = chosen[batch], []
            for index, (edges, graph) in enumerate(zip(self.edges, self._graphs, strict=True)):
                features = edges.index_select(0, members)
                if scales:
                    features.sub_(scales[index][0]).div_(scales[index][1])
                views.append(model.view(index, features, tuple(part.index_select(0, members) for part in graph)))
            return views

        return Subjects((), self.labels[chosen], build)

    def products(self, scalings: Sequence[Sequence[Scaling]]) -> Products:
        """Multiply many linear jobs' weights by the edges, each under its own ``scalings``, without scaling them."""

        def product(view: int, weights: Tensor) -> Tensor:
            observed = self._observed[view]
            if not scalings[0]:
                return weights @ observed.T
            mean, spread = (
                self._on_device(np.stack(part)) for part in zip(*(job[view] for job in scalings), strict=True)
            )
            scaled = weights / spread
            return scaled @ observed.T - (scaled * mean * self._present[view]).sum(dim=1, keepdim=True)

        return lambda weights: list(itertools.starmap(product, enumerate(weights)))

    @cached_property
    def _observed(self) -> list[Tensor]:
        """Linear models train on edges that everyone has or nobody does, so 0 can stand for the latter."""
        return [
            torch.nan_to_num(edges, out=self._scratch.tensor(len(edges), edges)) if has_gaps(edges) else edges
            for edges in self.edges
        ]

    @cached_property
    def _present(self) -> list[Tensor]:
        """A pooled mean can exist for an edge that nobody here has."""
        return [self._on_device(observers(edges.cpu().numpy()) > 0) for edges in self.edges]

    def _on_device(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self._device)
