"""One kind of model at a site: the subjects as it reads them, its training and its scores."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from brainib_client.cohort import Cohort, shuffled_labels
from brainib_client.engine import Engine
from brainib_client.inputs import Edges, as_subjects, covered, read_edges, whole
from brainib_core.explain.attribution import contributions, importance
from brainib_core.models.linear import Linear
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.requests import LOSSES, Job, Train
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed
from brainib_core.training.flat import FlatModel
from brainib_core.training.local import LocalWork, Subjects, contribution, score


class Group(NamedTuple):
    """Some of a site's subjects, apart from the store. ``digests`` are of each one's scans."""

    edges: Edges
    labels: NDArray[np.bool_]
    digests: list[list[str]]

    @classmethod
    def of(cls, cohort: Cohort, members: NDArray[np.intp], min_group: int) -> Group:
        """Read these members of a cohort."""
        rows, stored = cohort.rows[members], cohort.store.manifest.subjects
        digests = [[scan.digest for scan in stored[row].scans] for row in rows]
        return cls(read_edges(cohort.store, rows, min_group), cohort.labels[members], digests)


def finite_scores(logits: Tensor) -> NDArray[np.float32]:
    """Return log-odds that can be counted, or refuse."""
    if not logits.isfinite().all():
        raise Refusal(Code.NOT_FINITE)
    return logits.cpu().numpy()


class Learner:
    """``everyone`` is scored, and ``trained`` are trained on. They are one object if they are the same subjects."""

    def __init__(self, site: str, study: Study, engine: Engine, everyone: Group, trained: Group) -> None:
        self._site = site
        self._study = study
        self._engine = engine
        self._shuffled_labels = shuffled_labels(trained.labels, list(map(min, trained.digests)), study.min_group)
        self.subjects = self.trainees = as_subjects(engine, study, everyone.edges, everyone.labels)
        self.trained_edges = trained.edges
        # A linear model's sums can span the connectomes, and zeros at a region would mark a subject in that span.
        # Every linear study covers them, or the difference between two studies would be that subject.
        if study.model.name == "linear" and any(np.isnan(edges).any() for edges in trained.edges):
            # Without the site's secret scales, a sum of observed values less that span would be the cover itself.
            self.trained_edges = (
                covered(trained.edges, trained.digests) if study.model.standardize else whole(trained.edges)
            )
        # Centred on their own: the others' mean would carry those who are left out.
        if self.trained_edges is not everyone.edges:
            self.trainees = as_subjects(engine, study, self.trained_edges, trained.labels)
        training = study.training
        self._work = LocalWork(
            epochs=training.local_epochs,
            batch_size=training.batch_size,
            min_group=study.min_group,
            learning_rate=training.learning_rate,
            proximal=training.proximal,
            bf16=engine.hardware.bf16,
        )

    def model(self, weights: NDArray[np.float32] | None = None) -> FlatModel:
        """Return the calling thread's copy of the model."""
        return self._engine.model(weights, self._study)

    def train(self, request: Train, weights: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return each job's part of a round."""
        engine, jobs, rows = self._engine, request.jobs, self._own(request.jobs)
        reply = np.zeros((len(weights), LOSSES + weights.shape[1]))

        def run_job(row: int) -> None:
            job = jobs[row]
            seed = derive_seed(self._study.seed, "train", self._site, job.name, request.round)
            noise = torch.Generator(engine.hardware.device).manual_seed(seed)
            means = contribution(self.model(weights[row]), self._labelled(job), job.subjects, self._work, noise)
            reply[row] = means.cpu().numpy()

        def run_together(rows: list[int]) -> None:
            model, states = self.model().model, torch.from_numpy(weights[rows]).to(engine.hardware.device)
            assert isinstance(model, Linear)
            trainees, sizes = self._labelled(jobs[rows[0]]), [jobs[row].subjects for row in rows]
            reply[rows] = model.contributions(states, trainees.views, trainees.labels, sizes).cpu().numpy()

        if self._study.model.name == "linear" and not self._work.epochs:
            alike = ([row for row in rows if jobs[row].shuffled == shuffled] for shuffled in (False, True))
            engine.run(run_together, filter(None, alike))
        else:
            engine.run(run_job, rows)
        # The site weighs as its declared size, so the reply does not tell how many were trained on.
        reply *= len(self.subjects)
        return reply

    def rank(self, jobs: Sequence[Job], weights: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return each edge's importance to each job that trains here, times the site's size."""
        reply = np.zeros((len(jobs), sum(self._study.edges)))

        def run_job(row: int) -> None:
            added = contributions(self.model(weights[row]).model, self.trainees, self._study.edges)
            reply[row] = importance(added).cpu().numpy() * len(self.subjects)

        self._engine.run(run_job, self._own(jobs) if len(self.trainees) else [])
        return reply

    def scores(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return everyone's log-odds under one job's weights."""
        (logits,) = self._engine.run(lambda row: score(self.model(row), self.subjects), [weights])
        return finite_scores(logits)

    def _own(self, jobs: Sequence[Job]) -> list[int]:
        """Return the rows of the jobs that train here. The others keep their zeros."""
        return [row for row, job in enumerate(jobs) if job.uses(self._site)]

    def _labelled(self, job: Job) -> Subjects:
        return self._shuffled if job.shuffled else self.trainees

    @cached_property
    def _shuffled(self) -> Subjects:
        return Subjects(self.trainees.views, torch.from_numpy(self._shuffled_labels).to(self.trainees.labels))
