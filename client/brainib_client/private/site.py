"""Every reply of a private study: a sum over people of bounded vectors, plus noise.

Each vector is of one person alone, and no rule, refusal or size depends on the data. So adding or removing a
person moves a sum by at most its bound, whatever weights the coordinator sends.
"""

import hashlib
import math
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from brainib_client.cohort import Cohort
from brainib_client.engine import Engine
from brainib_client.gate import ReleaseGate, Roll
from brainib_client.inputs import Edges, Scans, harmonized
from brainib_client.private.chance import Chance
from brainib_client.private.people import People, Person
from brainib_core.privacy.accounting import noise_spreads
from brainib_core.privacy.features import centre_term
from brainib_core.privacy.noisy_counts import BOUNDARIES
from brainib_core.protocol.privacy import BINS, SCORE_RANGE
from brainib_core.protocol.requests import Classes, Describe, Description, Evaluate, Fit, Job, Level, Request, Train
from brainib_core.protocol.study import Study
from brainib_core.training.flat import FlatModel
from brainib_core.training.local import Subjects, score

Values = NDArray[np.float64]

_SHARDS = 8  # Fixed, so that the rounding of a sum does not depend on the workers.
_UNSAID = Description(0, Classes.SMALL)


def clipped(vector: Values, bound: float) -> Values:
    """Shorten a vector to ``bound``. One that is not finite becomes zeros, since an error would tell on its owner."""
    with np.errstate(over="ignore", invalid="ignore"):
        length = math.sqrt(np.square(vector).sum())
    return vector * (bound / max(length, bound)) if math.isfinite(length) else np.zeros_like(vector)


class PrivateSite:
    """One hospital's cohort in one private study. ``secret`` must be new for each run, and never leave the site."""

    def __init__(self, name: str, cohort: Cohort, study: Study, engine: Engine, roll: Roll, secret: bytes) -> None:
        assert study.privacy
        self.name, self._sites, self._engine = name, roll.sites, engine
        self._study, self._privacy = study, study.privacy
        self.gate = ReleaseGate(name, study, _UNSAID, len(engine.model().state), roll)
        self.people, self._chance = People(cohort, study), Chance(secret)
        self._regions = cohort.store.manifest.region_digest()

    def answer(self, record: Mapping[str, object]) -> dict[str, bytes]:
        """Answer a request as it came off a simulation's grid. Raises ``Refusal``."""
        return {"vector": self.reply(*self.gate.admit(record.get("request"), record.get("weights")))}

    def reply(self, request: Request, weights: NDArray[np.float32]) -> bytes:
        """Answer a request that the gate has admitted."""
        if isinstance(request, Describe):
            return self.gate.release(request, (*_UNSAID, *self._regions))
        sums = self.sums(request, weights)
        # Other weights get other noise, or the difference between two replies would have none.
        purpose = request.model_dump_json(), hashlib.sha256(weights.tobytes()).hexdigest()
        noise = self._chance.normal(sums.size, "noise", *purpose).reshape(sums.shape)
        return self.gate.release(request, sums + noise * self.spreads(request)[..., None])

    def group_size(self, request: Request) -> int:
        """Return how many people a reply may be computed from. It is for the site's own log."""
        return sum(map(len, self.people.families.values()))

    def sums(self, request: Request, weights: NDArray[np.float32]) -> Values:
        """Return the reply before its noise: [jobs, roles, values]. Only an evaluation has a second role."""
        roles, families = 1 + isinstance(request, Evaluate), list(self.people.families.items())
        shape = len(request.jobs), roles, self.gate.layouts.reply_length(request) // (len(request.jobs) * roles)
        bound = self._privacy.clip if isinstance(request, Train) else 1.0

        def add_up(shard: int) -> Values:
            sums = np.zeros(shape)
            for family, members in families[shard::_SHARDS]:
                read = cache(self.people.read)
                for at, job in enumerate(request.jobs):
                    if (role := int(self._holds_out(job, family))) < roles:
                        drawn = (person for person in members if self._samples(request, job, person))
                        vectors = (self._vector(request, job, weights[at], one, read(one)) for one in drawn)
                        # Clipping brings no two vectors further apart, so the bound holds for a member and for all.
                        sums[at, role] += clipped(sum((clipped(own, bound) for own in vectors), np.zeros(())), bound)
            return sums

        return np.asarray(np.sum(self._engine.run(add_up, range(_SHARDS)), axis=0))

    def spreads(self, request: Request) -> Values:
        """Return the standard deviation of this site's noise: [jobs, roles]."""
        spreads = [noise_spreads(self._study, self._sites, request, job) for job in request.jobs]
        return np.array([[own.get(self.name, 0.0) for own in roles] for roles in spreads])

    def _holds_out(self, job: Job, family: str) -> bool:
        if job.fold is None:
            return job.held_out == self.name
        return self._chance.whole("fold", family) % self._study.folds.count + 1 == job.fold

    def _samples(self, request: Request, job: Job, person: Person) -> bool:
        if not isinstance(request, Train):
            return True
        return self._chance.happens(self._privacy.sample_rate, "sample", job.name, request.round, person.name)

    def _vector(
        self, request: Request, job: Job, weights: NDArray[np.float32], person: Person, data: tuple[Edges, Edges]
    ) -> Values:
        if isinstance(request, Fit):
            return centre_term(np.concatenate(data[1], axis=1)[0])
        flat, scans = self._engine.model(weights), Scans(self._engine, self._study, *data, np.array([person.positive]))
        subjects = scans.subjects(flat.model, harmonized(self._study, flat.model, (), 0)).take(slice(None))
        if isinstance(request, Train):
            return _gradient(flat, subjects, self._chance.whole("dropout", job.name, request.round, person.name))
        own = float(score(flat, subjects))
        if isinstance(request, Level):
            return np.array([own, abs(own)]) / (SCORE_RANGE * math.sqrt(2))  # Clipping cuts it off at that range.
        return np.eye(2 * BINS)[int(np.searchsorted(BOUNDARIES, own)) + BINS * person.positive]


def _gradient(flat: FlatModel, subjects: Subjects, seed: int) -> Values:
    """Return the gradient of one person's cross-entropy. In a batch of their own, no model can mix them with others."""
    flat.gradient.zero_()
    logits = flat.model(subjects.views, torch.Generator(subjects.labels.device).manual_seed(seed)).logits
    torch.autograd.backward(functional.binary_cross_entropy_with_logits(logits, subjects.labels))
    return flat.gradient.double().cpu().numpy()
