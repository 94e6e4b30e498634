"""A site in a study: it keeps its graphs on the device and computes the answer to each request."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from brainib_client.census import Census, History
from brainib_client.cohort import Cohort
from brainib_client.engine import Engine
from brainib_client.explainer import Explainer
from brainib_client.folds import Split
from brainib_client.gate import ReleaseGate, Roll, describe_cohort
from brainib_client.group import Group
from brainib_client.learner import Learner
from brainib_client.masking import mask_sums
from brainib_client.membership import margin_counts
from brainib_core.evaluation.counts import exact_tally, histogram, summable_tally
from brainib_core.protocol import requests
from brainib_core.protocol.requests import ByClass, Classes, Request
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed

_Count = Callable[[NDArray[np.float32], NDArray[np.bool_]], ArrayLike]


class Site:
    """One hospital's cohort, ready to answer the requests of one study."""

    def __init__(
        self, name: str, cohort: Cohort, study: Study, engine: Engine, roll: Roll, history: History | None = None
    ) -> None:
        self.name = name
        self.census = Census(cohort, study, history)
        split = Split(name, roll.sites, study, cohort)
        if self.census.withholds_subgroups:
            cohort = cohort._replace(subgroups=np.full(len(cohort.rows), -1))
        self._study, self._engine = study, engine
        self._regions = cohort.store.manifest.region_digest()
        # A gradient pass cuts its batches in this order, and IDs often follow the diagnosis.
        order = np.random.default_rng(derive_seed(study.seed, "order", name)).permutation(len(cohort.rows))
        trainable = order[cohort.trainable(study.min_group)[order]]
        everyone = Group.of(cohort, order, study)
        trained = everyone if len(trainable) == len(order) else Group.of(cohort, trainable, study)
        self.gate = ReleaseGate(name, study, describe_cohort(cohort, study.min_group), len(engine.model().state), roll)
        self.learner = Learner(name, study, engine, split, everyone, trained)
        self._learners = {
            stage: self.learner if settings is study else Learner(name, settings, engine, split, everyone, trained)
            for stage, settings in self.gate.layouts.stages.items()
        }
        if study.explain.enabled:
            self._explainer = Explainer(study, engine, self._learners, self.census.withheld())

    def answer(self, record: Mapping[str, object]) -> dict[str, bytes]:
        """Answer a request as it came off a simulation's grid. Raises ``Refusal``."""
        return {"vector": self.reply(*self.gate.admit(record.get("request"), record.get("weights")))}

    def reply(self, request: Request, weights: NDArray[np.float32]) -> bytes:
        """Answer a request that the gate has admitted."""
        if self.group_size(request):
            return self.gate.release(request, self._compute(request, weights))
        return self.gate.release(request, np.zeros(self.gate.layouts.reply_length(request)))

    def group_size(self, request: Request) -> int:
        """Return how many subjects the reply to a request is computed from."""
        everyone, trained, split = self.learner.everyone, self.learner.trained, self.learner.split
        match request:
            case ByClass(counted=False):
                return 0
            case requests.Pool() if self.name not in request.sites:
                return 0
            case requests.Fit() | requests.Train() | requests.Level() | requests.Rank():
                return len(trained.labels) * any(job.uses(self.name) for job in request.jobs)
            case requests.Survey():
                return len(trained.labels)
            case requests.Evaluate() | requests.Measure() | requests.Stratify() if self._study.in_blocks:
                # A fold may hold out nobody else, and its histogram would then be a small class's own.
                if self.gate.description.classes == Classes.SMALL:
                    return 0
                parts = [(job, part) for job in request.jobs for part in range(self._parts(request))]
                return len({row for job, part in parts for row in split.held_out(job, everyone.blocks, part).tolist()})
        return len(everyone.labels)

    def _compute(self, request: Request, weights: NDArray[np.float32]) -> ArrayLike:
        pack = self.gate.layouts.pack
        match request:
            case requests.Describe():
                return (*self.gate.description, *self._regions)
            case requests.Account() | requests.Tabulate() | requests.Pool():
                return pack(request, self.census.answer(request))
            case requests.Fit():
                return self._engine.run(self.learner.fit_terms, [request.jobs])[0]
            case requests.Train():
                return self._learners[request.stage].train(request, weights)
            case requests.Level():
                return self._engine.run(
                    lambda row: self.learner.level(request.jobs[row], weights[row]), range(len(weights))
                )
            case requests.Validate():
                return self.learner.validate(request.jobs, weights)
            case requests.Evaluate():
                return self._counted(request, weights, histogram)
            case requests.Measure():
                return self._counted(request, weights, exact_tally)
            case requests.Stratify():
                return self._counted(request, weights, summable_tally)
            case requests.Recall():
                return margin_counts(self.name, self._study, self._engine, self.learner, request.jobs, weights)
            case requests.Rank():
                return self.learner.rank(request.jobs, weights)
            case requests.Survey():
                return pack(request, self._explainer.survey(request.jobs, weights))
            case requests.Compare():
                return pack(request, self._explainer.compare(request.jobs, weights))
            case requests.Mask():
                return pack(request, mask_sums(self._study, self._engine, self.learner, request.jobs, weights))
            case requests.Probe():
                return pack(request, self._explainer.probe(request.jobs, weights))

    def _parts(self, request: Request) -> int:
        return 1 + (isinstance(request, requests.Evaluate) and self._study.evaluate == "holdout")

    def _counted(self, request: Request, weights: NDArray[np.float32], count: _Count) -> ArrayLike:
        """Reduce the scores of each job's held-out parts, as a whole or in each subgroup."""
        everyone, subgroups = self.learner.everyone, range(len(self._study.subgroup_names))

        def reduce(task: tuple[int, int]) -> ArrayLike:
            job, part = request.jobs[task[0]], task[1]
            rows = self.learner.split.held_out(job, everyone.blocks, part)
            scores, labels = self.learner.scores(job, weights[task[0]], part), everyone.labels[rows]
            if not isinstance(request, requests.Stratify):
                return count(scores, labels)
            return np.array(
                [count(scores[own], labels[own]) for at in subgroups for own in [everyone.subgroups[rows] == at]]
            )

        return np.array(self._engine.run(reduce, np.ndindex(len(weights), self._parts(request))))
