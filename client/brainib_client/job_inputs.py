"""A site's subjects as each job of one kind of model reads them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from brainib_client.adjustment import regressors, training_regressors, without
from brainib_client.cohort import shuffled_labels
from brainib_client.engine import Engine
from brainib_client.folds import Split
from brainib_client.group import Group
from brainib_client.inputs import Edges, Scans, built, connectivity, covered, harmonized, has_gaps, subset, whole
from brainib_core.connectome.combat import MOMENTS, moment_terms
from brainib_core.connectome.connectivity import EVERYONE, Scaling, fit_scaling
from brainib_core.models.base import Model
from brainib_core.models.mgin import PaperMGIN
from brainib_core.models.settings import BOX_COX_TERMS, LinearSettings
from brainib_core.protocol.requests import Job
from brainib_core.protocol.study import Study
from brainib_core.training.flat import FlatModel
from brainib_core.training.local import SCORING_BATCH, Subjects

FINAL = Job(held_out=None, subjects=1)


class JobInputs:
    """``everyone`` is scored, and ``trained`` are trained on. They are one object if they are the same subjects."""

    def __init__(self, site: str, study: Study, engine: Engine, split: Split, everyone: Group, trained: Group) -> None:
        self.split, self.everyone, self.trained = split, everyone, trained
        self._site, self._study, self._engine = site, study, engine
        self.scratch = scratch = everyone.scratch
        people = (len(np.unique(everyone.families[members])) for members in (everyone.labels, ~everyone.labels))
        self._has_small_class = 0 < min(people) < study.min_group
        # Scoring may use every covariate. Training uses those that single nobody out, which depends on the labels.
        self._regressors = regressors(study, everyone.covariates)
        adjusted = training_regressors(
            study, trained.covariates, trained.families, (trained.labels, trained.blocks, trained.subgroups)
        )
        self._features = self.features_of(everyone.edges)
        same = trained is everyone and np.array_equal(self._regressors, adjusted)
        self.observed = (
            self._features if same else without(connectivity(study, trained.edges, scratch), adjusted, scratch)
        )
        self.trained_features = self.observed
        # A linear model's sums can span the connectomes, and zeros at a region would mark a subject in that span.
        # Every linear study covers them, or the difference between two studies would be that subject.
        if isinstance(study.model, LinearSettings) and any(map(has_gaps, trained.edges)):
            # Without the site's secret scales, a sum of observed values less that span would be the cover itself.
            cover = study.model.standardize and not study.features.pooled
            self.trained_features = (
                covered(self.observed, trained.digests, scratch) if cover else whole(self.observed, scratch)
            )
        scored = Scans(engine, study, everyone.edges, self._features, everyone.labels, scratch)
        same = self.trained_features is self._features
        self._scans = (
            scored,
            scored if same else Scans(engine, study, trained.edges, self.trained_features, trained.labels, scratch),
        )
        self._own_scalings: dict[tuple[str, bool], list[Scaling]] = {}
        self._built: list[Subjects] = []
        # Where every job reads the same features, they are built once.
        if not (study.in_blocks or study.fits_transforms):
            model = self.model().model
            subjects = self.built(self.scored(FINAL, model))
            self._built = [subjects, subjects if same else self.built(self.training(FINAL, model))]
            del self._scans

    def model(self, weights: NDArray[np.float32] | None = None) -> FlatModel:
        """Return the calling thread's copy of the model."""
        return self._engine.model(weights, self._study)

    def features_of(self, views: Edges) -> Edges:
        """Return everyone's unscaled features for scoring, from their Fisher z or an altered copy of it."""
        return without(connectivity(self._study, views, self.scratch), self._regressors, self.scratch)

    def built(self, subjects: Subjects) -> Subjects:
        """Build their views once, for many passes over them."""
        return built(subjects, sum(self._study.edges), self.scratch) if subjects.build else subjects

    def training(self, job: Job, model: Model) -> Subjects:
        """Return whom a job trains on, with the labels that it sees."""
        subjects = self.trainees(job, model, self.split.training(job, self.trained.blocks))
        return replace(subjects, labels=self._shuffled_labels.to(subjects.labels)) if job.shuffled else subjects

    def trainees(self, job: Job, model: Model, rows: NDArray[np.intp]) -> Subjects:
        """Return these rows of ``trained``, as a job reads them in training."""
        if self._built:
            return subset(self._built[1], rows, self.scratch)
        return self._scans[1].subjects(model, self.scalings(job, model, training=True), rows)

    def scored(self, job: Job, model: Model, part: int = 0, instead: Scans | None = None) -> Subjects:
        """Return whom a job holds out, or their altered scans ``instead``, scaled as the true ones are."""
        if self._built and not instead:
            return self._built[0]
        rows = self.split.held_out(job, self.everyone.blocks, part)
        return (instead or self._scans[0]).subjects(model, self.scalings(job, model, training=False), rows)

    def scored_rows(self, job: Job, model: Model, rows: NDArray[np.intp]) -> Subjects:
        """Return these rows of ``everyone``, as a job reads them in scoring."""
        if self._built:
            return subset(self._built[0], rows, self.scratch)
        return self._scans[0].subjects(model, self.scalings(job, model, training=False), rows)

    def scalings(self, job: Job, model: Model, *, training: bool) -> list[Scaling]:
        """Fit on the job's training part. Where it has none, the held-out subjects are scaled on their own.

        Those who are not trained on stay out of the trainees' statistics, which would otherwise carry them. Unless
        the study splits its sites to test them, inner folds share the whole site's.
        """
        if not self._study.model.standardize:
            return []
        split = self._study.in_blocks and bool(job.fold or job.inner)
        rows = self.split.training(job if split else FINAL, self.trained.blocks)
        own = not (training or (split and len(rows)))
        key = job.model_copy(update={"strength": 1.0}).name if split else "", own
        if key not in self._own_scalings:
            views, members = (self._features, EVERYONE) if own else (self.trained_features, rows)
            self._own_scalings[key] = [fit_scaling(edges, members) for edges in views]
        size = len(self.everyone.labels if own or self._has_small_class else rows)  # ComBat's result shows it.
        return harmonized(self._study, model, self._own_scalings[key], size)

    def each_subject(self, subjects: Subjects, compute: Callable[[Subjects], Tensor]) -> Tensor:
        """Return a row for each subject, computed a batch at a time."""
        return self.scratch.stacked(
            len(subjects), ([batch.each(compute)] for batch in subjects.batches(SCORING_BATCH))
        )[0]

    def fit_terms(self, jobs: Sequence[Job]) -> NDArray[np.float64]:
        """Return each job's terms over its training subjects, times the site's size. Call it on a worker."""
        if not self._study.features.pooled:
            return self._box_cox_terms(jobs)
        reply = np.zeros((len(jobs), MOMENTS, sum(self._study.edges)))
        for row in self._own(jobs):
            # Exact means of different blocks would show their sizes, and so a small class's. It is never scored.
            job = FINAL if self._has_small_class else jobs[row]
            if len(chosen := self.split.training(job, self.trained.blocks)):
                reply[row] = np.concatenate([moment_terms(edges, chosen) for edges in self.observed], axis=1)
        return reply * len(self.everyone.labels)

    def _box_cox_terms(self, jobs: Sequence[Job]) -> NDArray[np.float64]:
        """Every feature weighs alike: its own count would say how many lack a region."""
        reply = np.zeros((len(jobs), BOX_COX_TERMS, sum(self._study.regions)))
        for row in self._own(jobs):
            for block in np.unique(self.trained.blocks[self.split.training(jobs[row], self.trained.blocks)]).tolist():
                reply[row] += self._block_terms[block]
        counts = reply[:, :1]
        return np.asarray(reply / np.where(counts > 0, counts, 1) * len(self.everyone.labels))

    @cached_property
    def _block_terms(self) -> dict[int, NDArray[np.float64]]:
        def terms(block: int) -> NDArray[np.float64]:
            model, rows = self.model().model, torch.from_numpy(np.flatnonzero(self.trained.blocks == block))
            assert isinstance(model, PaperMGIN)
            views = [
                torch.stack([model.terms(index, edges[batch]) for batch in rows.split(SCORING_BATCH)]).sum(dim=0)
                for index, edges in enumerate(self._scans[1].edges)
            ]
            return torch.cat(views, dim=1).cpu().numpy()

        return {block: terms(block) for block in np.unique(self.trained.blocks).tolist()}

    def _own(self, jobs: Sequence[Job]) -> list[int]:
        """Return the rows of the jobs that train here. The others keep their zeros."""
        return [row for row, job in enumerate(jobs) if job.uses(self._site)]

    @cached_property
    def _shuffled_labels(self) -> Tensor:
        return torch.from_numpy(shuffled_labels(self.trained.labels, self.trained.secrets, self._study.min_group))
