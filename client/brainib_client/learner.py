"""One kind of model at a site: its training and its scores."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from brainib_client.engine import Engine
from brainib_client.folds import Split
from brainib_client.group import Group
from brainib_client.job_inputs import FINAL, JobInputs
from brainib_core.connectome.slabs import by_columns
from brainib_core.evaluation.calibration import class_moments, moment_count
from brainib_core.explain.attribution import contributions, importance
from brainib_core.models.linear import Linear
from brainib_core.models.settings import LinearSettings
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.inner_folds import families
from brainib_core.protocol.requests import LOSSES, Job, Train
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed
from brainib_core.training.local import LocalWork, contribution, score, score_parts
from brainib_core.training.memory import Room
from brainib_core.training.stacked import contributions_together, jobs_at_once
from brainib_core.training.transfer import Download, upload


def finite_scores(logits: Tensor) -> NDArray[np.float32]:
    """Return log-odds that can be counted, or refuse."""
    if not np.isfinite(values := logits.cpu().numpy()).all():
        raise Refusal(Code.NOT_FINITE)
    return values


def _cut(rows: Sequence[int], size: int) -> list[list[int]]:
    return [part.tolist() for part in np.array_split(rows, -(-len(rows) // size))]


class Learner(JobInputs):
    """Computes each job's updates and scores."""

    def __init__(self, site: str, study: Study, engine: Engine, split: Split, everyone: Group, trained: Group) -> None:
        super().__init__(site, study, engine, split, everyone, trained)
        training = study.training
        stacks = self.model().model.stacks and not (training.local_epochs or study.features.pooled)
        batch = min(len(trained.labels), training.batch_size)
        self._stack_size = jobs_at_once(batch, study.regions, engine.hardware.device) if stacks else 1
        self.room = Room(training.batch_size, study.min_group, self._stack_size, "changes the result")
        self._work = LocalWork(
            epochs=training.local_epochs,
            batch_size=training.batch_size,
            min_group=study.min_group,
            learning_rate=training.learning_rate,
            proximal=training.proximal,
            bf16=engine.hardware.bf16,
        )

    @property
    def work(self) -> LocalWork:
        """What to do in a round, in batches that fit in memory."""
        return replace(self._work, batch_size=self.room.batch)

    def train(self, request: Train, weights: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return each job's part of a round."""
        engine, jobs, rows = self._engine, request.jobs, self._own(request.jobs)
        reply = np.zeros((len(weights), LOSSES + weights.shape[1] - self._study.extras.size))

        def run_stack(rows: list[int]) -> Download:
            def attempt() -> Tensor:
                parts = [self._means(request, weights, part) for part in _cut(rows, self.room.jobs)]
                return torch.cat(parts) if len(parts) > 1 else parts[0]

            return Download(self.room.run(attempt, len(self.trained.labels), len(rows)))

        def run_together(rows: list[int]) -> Download:
            return Download(self._linear_pass([jobs[row] for row in rows], weights[rows]))

        if isinstance(self._study.model, LinearSettings) and not self.work.epochs:
            alike = ([row for row in rows if jobs[row].shuffled == shuffled] for shuffled in (False, True))
            task, groups = run_together, list(filter(None, alike))
        else:
            task, groups = run_stack, self._stacks(jobs, rows)
        for own, means in zip(groups, engine.run(task, groups), strict=True):
            reply[own] = means.wait()
        # The site weighs as its declared size, so the reply does not tell how many were trained on.
        reply *= len(self.everyone.labels)
        return reply

    def validate(self, jobs: Sequence[Job], weights: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return each family's moments of the scores."""
        everyone, rows = self.everyone, families(jobs)

        def moments(task: tuple[int, int]) -> NDArray[np.float64]:
            job, chosen = jobs[task[0]], self.split.validation(jobs[task[0]], task[1], everyone.blocks)
            if job.held_out == self._site or not len(chosen):
                return np.zeros(moment_count(self._study.extras.parts))
            flat = self.model(weights[task[0]])
            subjects = self.scored_rows(job, flat.model, chosen)
            return class_moments(finite_scores(score_parts(flat, subjects)), everyone.labels[chosen])

        found = np.array(self._engine.run(moments, itertools.chain(*rows)))
        return np.asarray(found.reshape(len(rows), -1, found.shape[1]).sum(axis=1))

    def level(self, job: Job, weights: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return each part's mean over a job's training subjects, and 1, times the site's size. Call it on a worker."""
        flat = self.model(weights)
        if not (job.uses(self._site) and len(subjects := self.training(job, flat.model))):
            return np.zeros(self._study.extras.parts + 1)
        means = finite_scores(score_parts(flat, subjects)).mean(axis=1, dtype=np.float64)
        return np.asarray(np.append(means, 1) * len(self.everyone.labels))

    def rank(self, jobs: Sequence[Job], weights: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return each edge's importance to each job that trains here, times the site's size."""
        reply = np.zeros((len(jobs), sum(self._study.edges)))

        def run_job(row: int) -> None:
            model = self.model(weights[row]).model
            if len(subjects := self.training(jobs[row], model)):
                added = self.each_subject(subjects, lambda batch: contributions(model, batch, self._study.edges))
                reply[row] = by_columns(lambda slab: importance(slab).cpu(), added) * len(self.everyone.labels)

        self._engine.run(run_job, self._own(jobs))
        return reply

    def scores(self, job: Job, weights: NDArray[np.float32], part: int = 0) -> NDArray[np.float32]:
        """Return the log-odds of those whom a job holds out. Call it on one of the engine's workers."""
        flat = self.model(weights)
        subjects = self.scored(job, flat.model, part)
        return finite_scores(score(flat, subjects)) if len(subjects) else np.empty(0, np.float32)

    def _means(self, request: Train, weights: NDArray[np.float32], rows: list[int]) -> Tensor:
        """Return the parts of a round of one job, or of several that read the same subjects: [jobs, values]."""
        jobs, flat = [request.jobs[row] for row in rows], self.model(weights[rows[0]])
        # Jobs that can be stacked share their draws, so that none depends on which others travel with it.
        stream = jobs[0].name if self._stack_size == 1 else "stacked"
        seed = derive_seed(self._study.seed, "train", self._site, stream, request.round)
        noise, subjects = torch.Generator(flat.state.device).manual_seed(seed), self.training(jobs[0], flat.model)
        decays = [flat.decay(job.subjects) * job.strength for job in jobs]
        if len(rows) == 1:
            return contribution(flat, subjects, decays[0], self.work, noise)[None]
        states = upload(weights[rows, : len(flat.parameters)], flat.state.device)
        return contributions_together(flat, states, subjects, torch.stack(decays), self.work, noise)

    def _stacks(self, jobs: Sequence[Job], rows: Sequence[int]) -> list[list[int]]:
        """Group the jobs that read the very same batches, if the model can run them at once."""
        size, alike = self._stack_size, defaultdict(list)
        if size == 1:
            return [[row] for row in rows]
        for row in rows:
            alike[jobs[row].shuffled, self.split.training(jobs[row], self.trained.blocks).tobytes()].append(row)
        return [part for own in alike.values() for part in _cut(own, size)]

    def _linear_pass(self, jobs: Sequence[Job], weights: NDArray[np.float32]) -> Tensor:
        model, members = self.model().model, np.zeros((len(jobs), len(self.trained.labels)), bool)
        assert isinstance(model, Linear)
        for flags, job in zip(members, jobs, strict=True):
            flags[self.split.training(job, self.trained.blocks)] = True
        subjects = self.training(jobs[0] if jobs[0].shuffled else FINAL, model)
        if self._built:
            products = model.products(subjects.views)
        else:
            scalings = []
            for job, own in zip(jobs, weights, strict=True):
                if self._study.features.pooled:  # Its moments lie among the job's weights.
                    self.model(own)
                scalings.append(self.scalings(job, model, training=True))
            products = self._scans[1].products(scalings)
        states, trains = (upload(array, subjects.labels.device) for array in (weights, members))
        sizes = [job.subjects / job.strength for job in jobs]
        return model.contributions(states, products, subjects.labels, trains, sizes)
