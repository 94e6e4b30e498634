"""One kind of model at a site: the subjects as each job reads them, its training and its scores."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from brainib_client.adjustment import regressors, training_regressors, without
from brainib_client.cohort import Cohort, shuffled_labels
from brainib_client.engine import Engine
from brainib_client.folds import Split
from brainib_client.inputs import Edges, Scans, connectivity, covered, harmonized, read_edges, whole
from brainib_core.connectome.combat import MOMENTS, moment_terms
from brainib_core.connectome.connectivity import Scaling, fit_scaling, observers
from brainib_core.evaluation.calibration import class_moments, moment_count
from brainib_core.explain.attribution import contributions, importance
from brainib_core.models.base import Model
from brainib_core.models.linear import Linear
from brainib_core.models.mgin import PaperMGIN
from brainib_core.models.settings import BOX_COX_TERMS, LinearSettings, has_box_cox
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.inner_folds import families
from brainib_core.protocol.requests import LOSSES, Job, Train
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed
from brainib_core.training.flat import FlatModel
from brainib_core.training.local import SCORING_BATCH, LocalWork, Subjects, contribution, score, score_parts
from brainib_core.training.stacked import contributions_together, jobs_at_once

_FINAL = Job(held_out=None, subjects=1)


class Group(NamedTuple):
    """Some of a site's subjects, apart from the store. ``digests`` are of each one's scans in the study.

    ``secrets`` come from all their stored scans, and so are the same whichever views a study uses.
    """

    edges: Edges
    labels: NDArray[np.bool_]
    digests: list[list[str]]
    secrets: list[str]
    blocks: NDArray[np.intp]
    subgroups: NDArray[np.intp]
    families: NDArray[np.intp]
    covariates: NDArray[np.float64]

    @classmethod
    def of(cls, cohort: Cohort, members: NDArray[np.intp], study: Study) -> Group:
        """Read these members of a cohort."""
        rows, stored, none = cohort.rows[members], cohort.store.manifest.subjects, np.full(len(members), -1)
        digests = [[stored[row].scans[view].digest for view in study.stored_views] for row in rows]
        blocks, subgroups = (none if own is None else own[members] for own in (cohort.blocks, cohort.subgroups))
        secrets, families = [min(scan.digest for scan in stored[row].scans) for row in rows], cohort.families()[members]
        edges = read_edges(cohort.store, rows, study, families)
        return cls(
            edges, cohort.labels[members], digests, secrets, blocks, subgroups, families, cohort.covariates()[members]
        )

    def shared_by(self, members: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Count, for all views' edges, the people among these members who have each."""
        return np.concatenate([observers(edges[members], self.families[members]) for edges in self.edges])


def finite_scores(logits: Tensor) -> NDArray[np.float32]:
    """Return log-odds that can be counted, or refuse."""
    if not logits.isfinite().all():
        raise Refusal(Code.NOT_FINITE)
    return logits.cpu().numpy()


class Learner:
    """``everyone`` is scored, and ``trained`` are trained on. They are one object if they are the same subjects."""

    def __init__(self, site: str, study: Study, engine: Engine, split: Split, everyone: Group, trained: Group) -> None:
        self.split, self.everyone, self.trained = split, everyone, trained
        self._site, self._study, self._engine = site, study, engine
        people = (len(np.unique(everyone.families[members])) for members in (everyone.labels, ~everyone.labels))
        self._has_small_class = 0 < min(people) < study.min_group
        # Scoring may use every covariate. Training uses those that single nobody out, which depends on the labels.
        self._regressors = regressors(study, everyone.covariates)
        self.adjusted = training_regressors(
            study, trained.covariates, trained.families, (trained.labels, trained.blocks, trained.subgroups)
        )
        self.features = self.features_of(everyone.edges)
        same = trained is everyone and np.array_equal(self._regressors, self.adjusted)
        self.observed = self.features if same else without(connectivity(study, trained.edges), self.adjusted)
        self.trained_features = self.observed
        # A linear model's sums can span the connectomes, and zeros at a region would mark a subject in that span.
        # Every linear study covers them, or the difference between two studies would be that subject.
        if isinstance(study.model, LinearSettings) and any(np.isnan(edges).any() for edges in trained.edges):
            # Without the site's secret scales, a sum of observed values less that span would be the cover itself.
            cover = study.model.standardize and not study.features.pooled
            self.trained_features = covered(self.observed, trained.digests) if cover else whole(self.observed)
        scored = Scans(engine, study, everyone.edges, self.features, everyone.labels)
        same = self.trained_features is self.features
        self._scans = (
            scored,
            scored if same else Scans(engine, study, trained.edges, self.trained_features, trained.labels),
        )
        self._own_scalings: dict[tuple[str, bool], list[Scaling]] = {}
        self._built: list[Subjects] = []
        # Where every job reads the same features, they are built once.
        if not (study.in_blocks or has_box_cox(study.model) or study.features.pooled):
            model = self.model().model
            subjects = self.scored(_FINAL, model).take(slice(None))
            self._built = [subjects, subjects if same else self.training(_FINAL, model).take(slice(None))]
            del self._scans
        training = study.training
        stacks = self.model().model.stacks and not (training.local_epochs or study.features.pooled)
        batch = min(len(trained.labels), training.batch_size)
        self._stack_size = jobs_at_once(batch, study.regions, engine.hardware.device) if stacks else 1
        self.work = LocalWork(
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

    def features_of(self, views: Edges) -> Edges:
        """Return everyone's unscaled features for scoring, from their Fisher z or an altered copy of it."""
        return without(connectivity(self._study, views), self._regressors)

    def training(self, job: Job, model: Model) -> Subjects:
        """Return whom a job trains on, with the labels that it sees."""
        subjects = self.trainees(job, model, self.split.training(job, self.trained.blocks))
        return replace(subjects, labels=self._shuffled_labels.to(subjects.labels)) if job.shuffled else subjects

    def trainees(self, job: Job, model: Model, rows: NDArray[np.intp]) -> Subjects:
        """Return these rows of ``trained``, as a job reads them in training."""
        if self._built:
            return self._built[1] if len(rows) == len(self._built[1]) else self._built[1].take(torch.from_numpy(rows))
        return self._scans[1].subjects(model, self.scalings(job, model, training=True), rows)

    def scored(self, job: Job, model: Model, part: int = 0, instead: Scans | None = None) -> Subjects:
        """Return whom a job holds out, or their altered scans ``instead``, scaled as the true ones are."""
        if self._built and not instead:
            return self._built[0]
        rows = self.split.held_out(job, self.everyone.blocks, part)
        return (instead or self._scans[0]).subjects(model, self.scalings(job, model, training=False), rows)

    def train(self, request: Train, weights: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return each job's part of a round."""
        engine, jobs, rows = self._engine, request.jobs, self._own(request.jobs)
        reply = np.zeros((len(weights), LOSSES + weights.shape[1] - sum(self._study.extras.sizes().values())))

        def run_stack(rows: list[int]) -> None:
            job, flat = jobs[rows[0]], self.model(weights[rows[0]])
            # Jobs that can be stacked share their draws, so that none depends on which others travel with it.
            stream = job.name if self._stack_size == 1 else "stacked"
            seed = derive_seed(self._study.seed, "train", self._site, stream, request.round)
            noise, subjects = torch.Generator(engine.hardware.device).manual_seed(seed), self.training(job, flat.model)
            decays = [flat.decay(jobs[row].subjects) * jobs[row].strength for row in rows]
            if len(rows) == 1:
                reply[rows] = contribution(flat, subjects, decays[0], self.work, noise).cpu().numpy()
            else:
                states = torch.from_numpy(weights[rows, : len(flat.parameters)]).to(flat.state)
                reply[rows] = (
                    contributions_together(flat, states, subjects, torch.stack(decays), self.work, noise).cpu().numpy()
                )

        def run_together(rows: list[int]) -> None:
            reply[rows] = self._linear_pass([jobs[row] for row in rows], weights[rows]).cpu().numpy()

        if isinstance(self._study.model, LinearSettings) and not self.work.epochs:
            alike = ([row for row in rows if jobs[row].shuffled == shuffled] for shuffled in (False, True))
            engine.run(run_together, filter(None, alike))
        else:
            engine.run(run_stack, self._stacks(jobs, rows))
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
            if self._built:
                subjects = self._built[0].take(torch.from_numpy(chosen))
            else:
                subjects = self._scans[0].subjects(flat.model, self.scalings(job, flat.model, training=False), chosen)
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

    def fit_terms(self, jobs: Sequence[Job]) -> NDArray[np.float64]:
        """Return each job's terms over its training subjects, times the site's size. Call it on a worker."""
        if not self._study.features.pooled:
            return self._box_cox_terms(jobs)
        reply = np.zeros((len(jobs), MOMENTS, sum(self._study.edges)))
        for row in self._own(jobs):
            # Exact means of different blocks would show their sizes, and so a small class's. It is never scored.
            job = _FINAL if self._has_small_class else jobs[row]
            if len(chosen := self.split.training(job, self.trained.blocks)):
                reply[row] = np.concatenate([moment_terms(edges[chosen]) for edges in whole(self.observed)], axis=1)
        return reply * len(self.everyone.labels)

    def _box_cox_terms(self, jobs: Sequence[Job]) -> NDArray[np.float64]:
        """Every feature weighs alike: its own count would say how many lack a region."""
        reply = np.zeros((len(jobs), BOX_COX_TERMS, sum(self._study.regions)))
        for row in self._own(jobs):
            for block in np.unique(self.trained.blocks[self.split.training(jobs[row], self.trained.blocks)]).tolist():
                reply[row] += self._block_terms[block]
        counts = reply[:, :1]
        return np.asarray(reply / np.where(counts > 0, counts, 1) * len(self.everyone.labels))

    def rank(self, jobs: Sequence[Job], weights: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return each edge's importance to each job that trains here, times the site's size."""
        reply = np.zeros((len(jobs), sum(self._study.edges)))

        def run_job(row: int) -> None:
            model = self.model(weights[row]).model
            if len(subjects := self.training(jobs[row], model)):
                added = contributions(model, subjects, self._study.edges)
                reply[row] = importance(added).cpu().numpy() * len(self.everyone.labels)

        self._engine.run(run_job, self._own(jobs))
        return reply

    def scores(self, job: Job, weights: NDArray[np.float32], part: int = 0) -> NDArray[np.float32]:
        """Return the log-odds of those whom a job holds out. Call it on one of the engine's workers."""
        flat = self.model(weights)
        subjects = self.scored(job, flat.model, part)
        return finite_scores(score(flat, subjects)) if len(subjects) else np.empty(0, np.float32)

    def _own(self, jobs: Sequence[Job]) -> list[int]:
        """Return the rows of the jobs that train here. The others keep their zeros."""
        return [row for row, job in enumerate(jobs) if job.uses(self._site)]

    def _stacks(self, jobs: Sequence[Job], rows: Sequence[int]) -> list[list[int]]:
        """Group the jobs that read the very same batches, if the model can run them at once."""
        size, alike = self._stack_size, defaultdict(list)
        if size == 1:
            return [[row] for row in rows]
        for row in rows:
            alike[jobs[row].shuffled, self.split.training(jobs[row], self.trained.blocks).tobytes()].append(row)
        return [part.tolist() for own in alike.values() for part in np.array_split(own, -(-len(own) // size))]

    def scalings(self, job: Job, model: Model, *, training: bool) -> list[Scaling]:
        """Fit on the job's training part. Where it has none, the held-out subjects are scaled on their own.

        Those who are not trained on stay out of the trainees' statistics, which would otherwise carry them. Unless
        the study splits its sites to test them, inner folds share the whole site's.
        """
        if not self._study.model.standardize:
            return []
        split = self._study.in_blocks and bool(job.fold or job.inner)
        rows = self.split.training(job if split else _FINAL, self.trained.blocks)
        own = not (training or (split and len(rows)))
        key = job.model_copy(update={"strength": 1.0}).name if split else "", own
        if key not in self._own_scalings:
            views = self.features if own else (edges[rows] for edges in self.trained_features)
            self._own_scalings[key] = list(map(fit_scaling, views))
        size = len(self.everyone.labels if own or self._has_small_class else rows)  # ComBat's result shows it.
        return harmonized(self._study, model, self._own_scalings[key], size)

    def _linear_pass(self, jobs: Sequence[Job], weights: NDArray[np.float32]) -> Tensor:
        model, members = self.model().model, np.zeros((len(jobs), len(self.trained.labels)), bool)
        assert isinstance(model, Linear)
        for flags, job in zip(members, jobs, strict=True):
            flags[self.split.training(job, self.trained.blocks)] = True
        subjects = self.training(jobs[0] if jobs[0].shuffled else _FINAL, model)
        if self._built:
            products = model.products(subjects.views)
        else:
            scalings = [
                self.scalings(job, self.model(own).model, training=True) for job, own in zip(jobs, weights, strict=True)
            ]
            products = self._scans[1].products(scalings)
        states, trains = (torch.from_numpy(array).to(subjects.labels.device) for array in (weights, members))
        sizes = [job.subjects / job.strength for job in jobs]
        return model.contributions(states, products, subjects.labels, trains, sizes)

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

    @cached_property
    def _shuffled_labels(self) -> Tensor:
        return torch.from_numpy(shuffled_labels(self.trained.labels, self.trained.secrets, self._study.min_group))
