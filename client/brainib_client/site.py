"""A site in a study: it keeps its graphs on the device and computes the answer to each request."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from brainib_client.cohort import Cohort
from brainib_client.engine import Engine
from brainib_client.explainer import Explainer
from brainib_client.gate import ReleaseGate
from brainib_client.learner import Group, Learner
from brainib_core.evaluation.counts import exact_tally, histogram
from brainib_core.protocol.requests import Compare, Describe, Evaluate, Measure, Probe, Rank, Request, Survey, Train
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed


class Site:
    """One hospital's cohort, ready to answer the requests of one study."""

    def __init__(self, name: str, cohort: Cohort, study: Study, engine: Engine) -> None:
        self.name = name
        self._regions = cohort.store.manifest.region_digest()
        # A gradient pass cuts its batches in this order, and IDs often follow the diagnosis.
        order = np.random.default_rng(derive_seed(study.seed, "order", name)).permutation(len(cohort.rows))
        trainable = order[cohort.trainable(study.min_group)[order]]
        everyone = Group.of(cohort, order, study.min_group)
        trained = everyone if len(trainable) == len(order) else Group.of(cohort, trainable, study.min_group)
        self._labels = everyone.labels
        self.gate = ReleaseGate(name, study, self._labels, len(engine.model().state))
        self.learner = Learner(name, study, engine, everyone, trained)
        self._learners = {
            stage: self.learner if settings is study else Learner(name, settings, engine, everyone, trained)
            for stage, settings in self.gate.layouts.stages.items()
        }
        if study.explain.enabled:
            self._explainer = Explainer(study, engine, self._learners, trained, cohort.covariates()[trainable])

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
        if isinstance(request, Compare | Probe) and not request.counted:
            return 0
        if isinstance(request, Train | Rank) and not any(job.uses(self.name) for job in request.jobs):
            return 0
        return len(self.learner.trainees if isinstance(request, Train | Rank | Survey) else self.learner.subjects)

    def _compute(self, request: Request, weights: NDArray[np.float32]) -> ArrayLike:
        pack = self.gate.layouts.pack
        match request:
            case Describe():
                return (*self.gate.description, *self._regions)
            case Train():
                return self._learners[request.stage].train(request, weights)
            case Evaluate():
                return histogram(self.learner.scores(weights[0]), self._labels)
            case Measure():
                return exact_tally(self.learner.scores(weights[0]), self._labels)
            case Rank():
                return self.learner.rank(request.jobs, weights)
            case Survey():
                return pack(request, self._explainer.survey(weights[0]))
            case Compare():
                return pack(request, self._explainer.compare(weights[0]))
            case Probe():
                return pack(request, self._explainer.probe(weights[0]))
