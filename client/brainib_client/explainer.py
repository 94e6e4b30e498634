"""A site's part of the explanations. Each reply is means over the site's subjects, times the site's size."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from brainib_client.engine import Engine
from brainib_client.inputs import Edges, Scans
from brainib_client.learner import Learner, finite_scores
from brainib_core.connectome.connectivity import EVERYONE, Rows, fit_scaling, observers, standardize
from brainib_core.connectome.slabs import by_columns, row_slabs
from brainib_core.explain import attribution
from brainib_core.explain.confounds import covariate_sums, predictors, site_sums, slopes_without
from brainib_core.explain.effects import effect_sums, usable_covariates
from brainib_core.explain.fidelity import kept_edges, probe_sums, score_keeping, with_added_edges
from brainib_core.explain.perturbation import added_edges
from brainib_core.explain.plan import CONDITIONS, COVARIATE_SUMS, COVARIATES, MEASURES, measured_regions
from brainib_core.explain.topology import graphs_at_once, measure_areas
from brainib_core.models.base import Model
from brainib_core.models.registry import initial_state
from brainib_core.models.settings import has_box_cox, has_own_mask
from brainib_core.protocol.requests import Job, Stage
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed
from brainib_core.training.flat import FlatModel
from brainib_core.training.local import SCORING_BATCH, Subjects, score

Parts = Mapping[str, ArrayLike]
Weights = NDArray[np.float32]


class Explainer:
    """Explains on the subjects who are trained on: with any others, subtraction would give those away.

    A site that answers for its classes has no small one, so there they are everyone. A request's jobs share the
    subjects out: each explains those whom it holds out.
    """

    def __init__(
        self, study: Study, engine: Engine, learners: Mapping[Stage, Learner], withheld: Sequence[str]
    ) -> None:
        self._study = study
        self._engine = engine
        self._learners = learners
        self._learner = learners["model"]
        self._withheld = np.isin(COVARIATES, withheld)
        self._group = self._learner.trained
        self._scratch = self._group.scratch
        self._size = len(self._learner.everyone.labels)

    def survey(self, jobs: Sequence[Job], weights: Weights) -> Parts:
        """Return what needs no label."""
        learner, edges = self._learner, self._scratch.joined(self._group.edges)

        def added(model: Model, batch: Subjects) -> Tensor:
            return attribution.contributions(model, batch, self._study.edges)

        def push(own: Tensor, features: NDArray[np.float32]) -> Tensor:
            return attribution.push(own, torch.from_numpy(standardize(features)))

        untrained = by_columns(attribution.importance, self._each_subject(jobs, weights, added, untrained=True))
        own = self._each_subject(jobs, weights, added)
        parts: dict[str, NDArray[np.generic]] = {
            "importance": by_columns(attribution.importance, own),
            # As the model reads them: signs from other values would show, beside the importance, what covers a gap.
            "push": by_columns(push, own, self._scratch.joined(learner.trained_features)),
            "untrained": untrained,
            "connectivity": fit_scaling(edges).mean,
            "observed": observers(edges) > 0,
        }
        del own
        if has_own_mask(self._study.model):
            parts["mask"] = _means(self._each_subject(jobs, weights, attribution.masks))
        parts |= site_sums(edges, self._as_read(jobs, weights), self._scores(jobs, weights))
        return {name: means.astype(np.float64) * self._size for name, means in parts.items()}

    def _as_read(self, jobs: Sequence[Job], weights: Weights) -> NDArray[np.float32]:
        """Return the observed features, each subject's under the scaling of their own job."""
        learner, found = self._learner, self._scratch.array(len(self._group.labels), sum(self._study.edges))

        def read(job: Job, model: Model, rows: NDArray[np.intp]) -> None:
            scalings = learner.scalings(job, model, training=True)
            for slab in row_slabs(len(rows), found.shape[1]):
                views = [edges[rows[slab]] for edges in learner.observed]
                scaled = [scaling.apply(edges) for scaling, edges in zip(scalings, views, strict=False)] or views
                found[rows[slab]] = np.concatenate(scaled, axis=1)

        self._each_job(jobs, weights, read)
        return found

    def _scores(self, jobs: Sequence[Job], weights: Weights) -> NDArray[np.float32]:
        @torch.no_grad()
        def scores(model: Model, batch: Subjects) -> Tensor:
            logits: Tensor = model(batch.views).logits
            return logits[:, None]

        return finite_scores(self._each_subject(jobs, weights, scores, width=1))

    def compare(self, jobs: Sequence[Job], weights: Weights) -> Parts:
        """Return what is told by class. Both classes weigh as the whole site, so their sizes stay here."""
        labels, least = self._group.labels, self._study.min_group
        edges = self._scratch.joined(self._group.edges)
        # Where few of a class have an edge, that class's mean would be theirs.
        shown = np.all([self._group.shared_by(members) >= least for members in (~labels, labels)], axis=0)
        covariates = usable_covariates(self._group.covariates, least)
        effect = partial(effect_sums, labels=torch.from_numpy(labels), covariates=torch.from_numpy(covariates))
        (effects,) = self._engine.run(partial(by_columns, partial(effect, min_group=least)), [torch.from_numpy(edges)])
        effects *= shown
        parts = {"effects": effects, "adjusted": np.append(covariates.any(axis=0), True) * bool(effects.any())}
        parts |= {"covariates": covariate_sums(self._predictors, labels), "predictors": self._predictors.any(axis=0)}
        if not has_own_mask(self._study.model):
            return parts
        scaling = fit_scaling(edges)

        def subgraphs(views: Edges, instead: Scans | None) -> Tensor:
            found, own = (
                self._each_subject(jobs, weights, attribution.masks, scored=True, instead=instead),
                self._scratch.joined(views),
            )
            for slab in row_slabs(*own.shape):
                found[slab] = attribution.subgraphs(found[slab], torch.from_numpy(scaling.apply(own[slab]) * shown))
            return found

        own, perturbed = subgraphs(self._group.edges, None), subgraphs(*self._perturbed())
        found = {"subgraphs": own, "perturbed": perturbed, "topology": self._topology(own).flatten(1)}
        by_class = {name: [_means(values, members) for members in (~labels, labels)] for name, values in found.items()}
        return parts | {name: np.array(means) * self._size for name, means in by_class.items()}

    def probe(self, jobs: Sequence[Job], values: Weights) -> Parts:
        """Score the subjects under every condition. A job has weights, a ranking and the baseline's weights."""
        sums = {name: np.zeros(len(CONDITIONS)) for name in ("auc", "correct", "variance")}
        perturbed = self._perturbed()[1]
        for job, own in zip(jobs, values, strict=True):
            labels = self._group.labels[self._learner.split.held_out(job, self._group.blocks)]
            if labels.any() and not labels.all():
                for name, part in probe_sums(self._probed(job, own, perturbed), labels).items():
                    sums[name] += part
        return sums

    def _probed(self, job: Job, values: Weights, perturbed: Scans) -> NDArray[np.float32]:
        study, learner = self._study, self._learner
        widths = len(self._untrained), sum(study.edges), math.prod(COVARIATE_SUMS)
        weights, ranking, totals, baseline = np.split(values, np.cumsum(widths))
        rows = learner.split.held_out(job, self._group.blocks)
        covariates = self._predictors[rows]
        slopes = slopes_without(totals.reshape(COVARIATE_SUMS), self._predictors, self._group.labels, rows)
        (subjects,) = self._engine.run(
            lambda own: learner.built(learner.scored(job, learner.model(own).model)), [weights]
        )

        @torch.no_grad()
        def scores(at: int) -> Tensor:
            flat = self._model(weights, untrained=(condition := CONDITIONS[at]).name == "untrained")
            match condition.name:
                case "keep" | "remove" | "random":
                    return score_keeping(flat.model, subjects, kept_edges(condition, ranking, study.seed), study.edges)
                case "covariates":
                    return torch.from_numpy(covariates @ slopes).to(subjects.labels)
                case name if name in COVARIATES:
                    return torch.from_numpy(covariates[:, COVARIATES.index(name)]).to(subjects.labels)
                case "no_graph":
                    return subjects.each(lambda batch: flat.model.without_graph(batch.views))
                case "perturbed":
                    return score(flat, learner.scored(job, flat.model, instead=perturbed))
                case "baseline" if linear := self._learners.get("baseline"):
                    flat = linear.model(baseline)
                    return score(flat, linear.scored(job, flat.model))
            return score(flat, subjects)

        return finite_scores(torch.stack(self._engine.run(scores, range(len(CONDITIONS)))))

    def _each_subject(
        self,
        jobs: Sequence[Job],
        weights: Weights,
        compute: Callable[[Model, Subjects], Tensor],
        *,
        untrained: bool = False,
        width: int | None = None,
        scored: bool = False,
        instead: Scans | None = None,
    ) -> Tensor:
        """Return [subjects, edges] in the group's order, each row from the job that explains that subject.

        They are read as in training, or else as they are ``scored``, from their own scans or those ``instead``.
        """
        learner = self._learner
        found = torch.from_numpy(self._scratch.array(len(self._group.labels), width or sum(self._study.edges)))

        def run_job(job: Job, model: Model, rows: NDArray[np.intp]) -> None:
            subjects = learner.scored(job, model, instead=instead) if scored else learner.trainees(job, model, rows)
            for batch in subjects.batches(SCORING_BATCH):
                own, rows = np.split(rows, [len(batch)])
                found[own] = batch.each(partial(compute, model)).cpu()

        self._each_job(jobs, weights, run_job, untrained=untrained)
        return found

    def _each_job(
        self,
        jobs: Sequence[Job],
        weights: Weights,
        task: Callable[[Job, Model, NDArray[np.intp]], None],
        *,
        untrained: bool = False,
    ) -> None:
        """Give a worker each job that explains anyone here, with its model and their rows."""

        def run_job(at: int) -> None:
            if len(rows := self._learner.split.held_out(jobs[at], self._group.blocks)):
                task(jobs[at], self._model(weights[at], untrained=untrained).model, rows)

        self._engine.run(run_job, range(len(jobs)))

    def _model(self, weights: Weights, *, untrained: bool) -> FlatModel:
        flat = self._learner.model(self._untrained if untrained else weights)
        if untrained:  # What was fitted before training, such as the Box-Cox transform, is not the model's.
            learnt = len(flat.parameters) + len(flat.buffers) * (not has_box_cox(self._study.model))
            flat.state[learnt:] = torch.tensor(weights[learnt:])
        return flat

    @cached_property
    def _untrained(self) -> Weights:
        study = self._study
        return initial_state(study.model, study.regions, derive_seed(study.seed, "untrained"), study.extras).numpy()

    def _perturbed(self) -> tuple[Edges, Scans]:
        study, edges = self._study, []
        for view, own in enumerate(self._group.edges):
            add = partial(with_added_edges, added=added_edges(study, view), density=study.graphs.density)
            edges.append(self._scratch.mapped_rows(add, own))

        def scans(own: Edges) -> Scans:
            return Scans(self._engine, study, own, self._learner.features_of(own), self._group.labels, self._scratch)

        return edges, self._engine.run(scans, [edges])[0]

    @cached_property
    def _predictors(self) -> NDArray[np.float64]:
        """A covariate that Table 1 withholds is not set against the label either."""
        return predictors(
            np.where(self._withheld, np.nan, self._group.covariates),
            self._group.labels,
            self._group.families,
            self._study.min_group,
        )

    def _topology(self, subgraphs: Tensor) -> Tensor:
        study, device = self._study, self._engine.hardware.device
        measured = measured_regions(study.regions)
        found = subgraphs.new_empty((len(subgraphs), len(MEASURES), sum(measured)))
        views = zip(subgraphs.split(study.edges, dim=1), found.split(measured, dim=2), measured, strict=True)
        for edges, areas, regions in views:
            if regions:
                batches = zip(edges.split(size := graphs_at_once(regions)), areas.split(size), strict=True)
                self._engine.run(lambda one: one[1].copy_(measure_areas(one[0].to(device), one[1].shape[2])), batches)
        return found


def _means(values: Tensor, members: Rows = EVERYONE) -> NDArray[np.float64]:
    return by_columns(lambda slab: slab[members].mean(dim=0, dtype=torch.float64), values)
