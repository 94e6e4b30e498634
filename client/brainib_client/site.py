"""A site in a study: it keeps its graphs on the device and computes the answer to each request."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from brainib_client.cohort import Cohort
from brainib_client.engine import Engine
from brainib_client.gate import ReleaseGate
from brainib_client.store import Store
from brainib_core.connectome.connectivity import cover_gaps, hide_rare_edges, standardize
from brainib_core.evaluation.counts import exact_tally, histogram
from brainib_core.models.linear import Linear
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.requests import LOSSES, Describe, Evaluate, Measure, Request, Train
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed
from brainib_core.training.local import LocalWork, Subjects, contribution, score


class Site:
    """One hospital's cohort, ready to answer the requests of one study."""

    def __init__(self, name: str, cohort: Cohort, study: Study, engine: Engine) -> None:
        self.name = name
        self._regions = cohort.store.manifest.region_digest()
        self._study = study
        self._engine = engine
        # A gradient pass cuts its batches in this order, and IDs often follow the diagnosis.
        order = np.random.default_rng(derive_seed(study.seed, "order", name)).permutation(len(cohort.rows))
        trainable = cohort.trainable(study.min_group)[order]
        rows, self._labels = cohort.rows[order], cohort.labels[order]
        self.gate = ReleaseGate(name, study, self._labels, len(engine.model().state))
        self._subjects = self._trainees = self._load(cohort.store, rows, self._labels)
        # A linear model's sums can span the connectomes, and zeros at a region would mark a subject in that span.
        # Every linear study covers them, or the difference between two studies would be that subject.
        scans = (scan for row in rows for scan in cohort.store.manifest.subjects[row].scans)
        cover = study.model.name == "linear" and any(scan.missing_regions for scan in scans)
        if cover or not trainable.all():  # Centred on their own: the others' mean would carry those who are left out.
            self._trainees = self._load(cohort.store, rows[trainable], self._labels[trainable], cover)
        training = study.training
        self._work = LocalWork(
            epochs=training.local_epochs,
            batch_size=training.batch_size,
            min_group=study.min_group,
            learning_rate=training.learning_rate,
            proximal=training.proximal,
            bf16=engine.hardware.bf16,
        )

    def answer(self, record: Mapping[str, object]) -> dict[str, bytes]:
        """Answer a request as it came off a simulation's grid. Raises ``Refusal``."""
        return {"vector": self.reply(*self.gate.admit(record.get("request"), record.get("weights")))}

    def reply(self, request: Request, weights: NDArray[np.float32]) -> bytes:
        """Answer a request that the gate has admitted."""
        return self.gate.release(request, self._compute(request, weights))

    def group_size(self, request: Request) -> int:
        """Return how many subjects the reply to a request is computed from."""
        return len(self._trainees if isinstance(request, Train) else self._subjects)

    def _load(self, store: Store, rows: NDArray[np.intp], labels: NDArray[np.bool_], cover: bool = False) -> Subjects:
        study, device, views = self._study, self._engine.hardware.device, []
        for index, regions in enumerate(study.regions):
            connectivity = store.connectivity(index)[rows]
            hide_rare_edges(connectivity, study.min_group)
            if cover:  # Seeded by the scan itself, which nobody outside the site knows.
                cover_gaps(connectivity, [int(store.manifest.subjects[row].scans[index].digest, 16) for row in rows])
            features = standardize(connectivity) if study.model.standardize else np.nan_to_num(connectivity)
            view = self._engine.model().model.prepare(features, connectivity, regions, study.graphs.density)
            views.append(tuple(tensor.to(device) for tensor in view))
        return Subjects(views, torch.from_numpy(labels).float().to(device))

    def _compute(self, request: Request, weights: NDArray[np.float32]) -> ArrayLike:
        match request:
            case Describe():
                return (*self.gate.description, *self._regions)
            case Train():
                return self._train(request, weights)
            case Evaluate():
                return histogram(self._scores(weights), self._labels)
            case Measure():
                return exact_tally(self._scores(weights), self._labels)

    def _train(self, request: Train, weights: NDArray[np.float32]) -> NDArray[np.float64]:
        engine, trainees = self._engine, self._trainees
        # The job that holds this site out keeps its zeros.
        rows = [row for row, job in enumerate(request.jobs) if job.held_out != self.name]
        reply = np.zeros((len(weights), LOSSES + weights.shape[1]))

        def run_job(row: int) -> None:
            job = request.jobs[row]
            seed = derive_seed(self._study.seed, "train", self.name, job.name, request.round)
            noise = torch.Generator(engine.hardware.device).manual_seed(seed)
            means = contribution(engine.model(weights[row]), trainees, job.subjects, self._work, noise)
            reply[row] = means.cpu().numpy()

        def run_together(rows: list[int]) -> None:
            model, states = engine.model().model, torch.from_numpy(weights[rows]).to(engine.hardware.device)
            assert isinstance(model, Linear)
            sizes = [request.jobs[row].subjects for row in rows]
            reply[rows] = model.contributions(states, trainees.views, trainees.labels, sizes).cpu().numpy()

        if rows and self._study.model.name == "linear" and not self._work.epochs:
            engine.run(run_together, [rows])
        else:
            engine.run(run_job, rows)
        # The site weighs as its declared size, so the reply does not tell how many were trained on.
        reply *= len(self._subjects)
        return reply

    def _scores(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        (logits,) = self._engine.run(lambda row: score(self._engine.model(row), self._subjects), weights)
        if not logits.isfinite().all():
            raise Refusal(Code.NOT_FINITE)
        return logits.cpu().numpy()
