"""A site's part of the explanations. Each reply is means over the site's subjects, times the site's size."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from brainib_client.engine import Engine
from brainib_client.inputs import Edges, as_subjects
from brainib_client.learner import Group, Learner, finite_scores
from brainib_core.connectome.connectivity import Scaling, fit_scaling, standardize
from brainib_core.explain import attribution
from brainib_core.explain.effects import effect_sums, usable_covariates
from brainib_core.explain.fidelity import kept_edges, probe_sums, score_keeping, with_added_edges
from brainib_core.explain.perturbation import added_edges
from brainib_core.explain.plan import CONDITIONS, MEASURES, Condition, measured_regions
from brainib_core.explain.topology import graphs_at_once, measure_areas
from brainib_core.models.registry import initial_state
from brainib_core.protocol.requests import Stage
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed
from brainib_core.training.local import SCORING_BATCH, Subjects, score

Parts = Mapping[str, ArrayLike]


class Explainer:
    """Explains on the subjects who are trained on: with any others, subtraction would give those away.

    A site that answers for its classes has no small one, so there they are everyone.
    """

    def __init__(
        self,
        study: Study,
        engine: Engine,
        learners: Mapping[Stage, Learner],
        trained: Group,
        covariates: NDArray[np.float64],
    ) -> None:
        self._study = study
        self._engine = engine
        self._learners = learners
        self._learner = learners["model"]
        self._group = trained
        self._covariates = covariates
        self._size = len(self._learner.subjects)

    def survey(self, weights: NDArray[np.float32]) -> Parts:
        """Return what needs no label."""
        trainees, edges = self._learner.trainees, np.concatenate(self._group.edges, axis=1)
        # As the model reads them: signs from other values would show, beside the importance, what covers a gap.
        standardized = torch.from_numpy(standardize(np.concatenate(self._learner.trained_edges, axis=1)))

        def explain(state: NDArray[np.float32]) -> list[Tensor]:
            model = self._learner.model(state).model
            added = attribution.contributions(model, trainees, self._study.edges).cpu()
            mask = attribution.masks(model, trainees).mean(dim=0, dtype=torch.float64).cpu()
            return [attribution.importance(added), attribution.push(added, standardized), mask]

        own, untrained = self._engine.run(explain, [weights, self._untrained])
        parts = dict(
            zip(("importance", "push", "mask", "untrained"), map(np.asarray, [*own, untrained[0]]), strict=True)
        )
        parts |= {"connectivity": fit_scaling(edges).mean, "observed": np.isfinite(edges).any(axis=0)}
        return {name: np.multiply(means, self._size, dtype=np.float64) for name, means in parts.items()}

    def compare(self, weights: NDArray[np.float32]) -> Parts:
        """Return what is told by class. Both classes weigh as the whole site, so their sizes stay here."""
        labels, least = self._group.labels, self._study.min_group
        edges = np.concatenate(self._group.edges, axis=1)
        # Where few of a class have an edge, that class's mean would be theirs.
        shown = np.all([np.isfinite(edges[members]).sum(axis=0) >= least for members in (~labels, labels)], axis=0)

        def subgraphs(perturbed: bool) -> Tensor:
            views = self._perturbed() if perturbed else self._group.edges
            mask = attribution.masks(self._learner.model(weights).model, self._subjects(views)).cpu()
            standardized = np.concatenate(list(map(Scaling.apply, self._scalings, views, strict=True)), axis=1)
            return attribution.subgraphs(mask, torch.from_numpy(standardized * shown))

        def by_class(values: Tensor) -> Tensor:
            means = [
                values[torch.from_numpy(members)].mean(dim=0, dtype=torch.float64) for members in (~labels, labels)
            ]
            return torch.stack(means) * self._size

        own, perturbed = self._engine.run(subgraphs, [False, True])
        covariates = usable_covariates(self._covariates, least)
        tensors = torch.from_numpy(edges), torch.from_numpy(labels), torch.from_numpy(covariates)
        (effects,) = self._engine.run(lambda given: effect_sums(*given, least), [tensors])
        return {
            "subgraphs": by_class(own),
            "perturbed": by_class(perturbed),
            "topology": by_class(self._topology(own)),
            "effects": effects,
            "adjusted": np.append(covariates.any(axis=0), True) * bool(effects.any()),
        }

    def probe(self, values: NDArray[np.float32]) -> Parts:
        """Score the subjects under every condition. ``values`` are weights, a ranking and the baseline's weights."""
        study, subjects = self._study, self._learner.subjects
        weights, ranking, baseline = np.split(values, np.cumsum([len(self._untrained), sum(study.edges)]))

        @torch.no_grad()
        def scores(condition: Condition) -> Tensor:
            flat = self._learner.model(self._untrained if condition.name == "untrained" else weights)
            match condition.name:
                case "keep" | "remove" | "random":
                    return score_keeping(flat.model, subjects, kept_edges(condition, ranking, study.seed), study.edges)
                case "no_graph":
                    return torch.cat([flat.model.without_graph(part.views) for part in subjects.batches(SCORING_BATCH)])
                case "perturbed":
                    return score(flat, self._subjects(self._perturbed()))
                case "baseline" if linear := self._learners.get("baseline"):
                    return score(linear.model(baseline), linear.subjects)
            return score(flat, subjects)

        return probe_sums(finite_scores(torch.stack(self._engine.run(scores, CONDITIONS))), self._group.labels)

    @cached_property
    def _untrained(self) -> NDArray[np.float32]:
        study = self._study
        return initial_state(study.model, study.regions, derive_seed(study.seed, "untrained")).numpy()

    @cached_property
    def _scalings(self) -> list[Scaling]:
        return [fit_scaling(edges) for edges in self._group.edges]

    def _perturbed(self) -> Edges:
        study, views = self._study, enumerate(self._group.edges)
        return [with_added_edges(edges, added_edges(study, view), study.graphs.density) for view, edges in views]

    def _subjects(self, views: Edges) -> Subjects:
        """Scale as the true scans were: scaled on their own, edges that were added for everyone would vanish."""
        return as_subjects(self._engine, self._study, views, self._group.labels, self._scalings)

    def _topology(self, subgraphs: Tensor) -> Tensor:
        study, device = self._study, self._engine.hardware.device
        areas = [subgraphs.new_zeros((len(subgraphs), len(MEASURES), 0))]
        for edges, regions in zip(subgraphs.split(study.edges, dim=1), measured_regions(study.regions), strict=True):
            if regions:
                batches = [(batch.to(device), regions) for batch in edges.split(graphs_at_once(regions))]
                areas.append(torch.cat(self._engine.run(lambda batch: measure_areas(*batch), batches)).cpu())
        return torch.cat(areas, dim=-1)
