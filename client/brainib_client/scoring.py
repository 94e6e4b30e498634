"""Fitting a site's reference, and scoring one new subject against it. Nothing here is ever sent."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from brainib_client.adjustment import adjusted, fit_adjustment
from brainib_client.covariates import Coding
from brainib_client.engine import Engine
from brainib_client.inputs import Scans, connectivity, harmonized
from brainib_client.new_scans import NewSubject
from brainib_client.reference import Reference
from brainib_client.scratch import Scratch
from brainib_core.connectome.connectivity import fit_scaling, hide_rare_edges
from brainib_core.explain import attribution
from brainib_core.explain.gnnexplainer import edge_masks
from brainib_core.models.graph_model import GraphModel
from brainib_core.protocol.study import Study
from brainib_core.training.local import Subjects, score


class Scored(NamedTuple):
    """A subject's log-odds, and for all views' edges their subgraph and what each adds to the log-odds."""

    positive: bool
    log_odds: float
    subgraph: NDArray[np.float32]
    contribution: NDArray[np.float32]


def fit_reference(
    study: Study, members: Sequence[NewSubject], coding: Coding, pseudonyms: set[str], scratch: Scratch
) -> Reference:
    """Measure the edges as a study's scoring does. Call it on one of the engine's workers."""
    views = [scratch.array(len(members), width) for width in study.edges]
    for at, edges in enumerate(views):
        np.stack([one.edges[at] for one in members], out=edges)
        hide_rare_edges(edges, study.min_group)
    features, subjects, adjustment = connectivity(study, views, scratch), [one.subject for one in members], None
    if study.features.regress:
        adjustment = fit_adjustment(features, subjects, coding, study.min_group)
        features = adjusted(features, subjects, adjustment, scratch)
    return Reference(
        list(map(fit_scaling, features)), list(map(fit_scaling, views)), len(members), pseudonyms, adjustment
    )


def score_subject(
    engine: Engine, study: Study, weights: NDArray[np.float32], new: NewSubject, reference: Reference
) -> Scored:
    """Score a subject in a batch of their own, so that not even the rounding depends on anyone else."""
    pairs = list(zip(new.edges, reference.scalings, strict=True))
    # What the site's reference lacks is missing, as it was in training.
    views = [np.where(np.isfinite(scaling.spread), own, np.float32(np.nan))[None] for own, scaling in pairs]
    flat, features = engine.model(weights), connectivity(study, views)
    if reference.adjustment:
        features = adjusted(features, [new.subject], reference.adjustment)
    scans = Scans(engine, study, views, features, np.zeros(1, bool))
    scalings = harmonized(study, flat.model, reference.scalings, reference.subjects)
    subject = scans.subjects(flat.model, scalings if study.model.standardize else ()).take(slice(None))
    logits = score(flat, subject)
    if isinstance(flat.model, GraphModel):  # Without a label, what is explained is the prediction.
        predicted = Subjects(subject.views, (logits > 0).float())
        subgraph = edge_masks(flat.model, predicted, study.explain.gnnexplainer).connections[0].cpu()
    else:
        standardized = torch.from_numpy(
            np.concatenate([scaling.apply(own[0]) for own, scaling in zip(views, reference.fisher_z, strict=True)])
        )
        subgraph = attribution.subgraphs(attribution.masks(flat.model, subject)[0].cpu(), standardized)
    added = attribution.contributions(flat.model, subject, study.edges)[0].cpu()
    return Scored(bool(logits > 0), flat.model.fitted.log_odds(float(logits)), subgraph.numpy(), added.numpy())
