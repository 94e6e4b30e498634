"""Centring, training and standardising a private study's jobs."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from brainib_core.models.registry import build_model
from brainib_core.privacy.accounting import noise_spreads
from brainib_core.privacy.features import pooled_centre
from brainib_core.protocol.jobs import in_chunks
from brainib_core.protocol.privacy import SCORE_RANGE
from brainib_core.protocol.requests import Evaluate, Fit, Job, Level, Train
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed
from brainib_core.training.flat import FlatModel
from brainib_core.training.local import Subjects, score
from brainib_server import rounds
from brainib_server.checkpoint import Checkpoint, JobState
from brainib_server.federation import Federation, Question

Values = NDArray[np.float64]

_STAND_INS = 64
MEAN_SIZE = math.sqrt(2 / math.pi)  # Of a standard normal value.


def noisy_sums(
    federation: Federation, study: Study, request: Fit | Train | Level | Evaluate, states: Sequence[JobState]
) -> Iterator[tuple[JobState, Values, Values]]:
    """Ask every site about each job. Yield it with its sums [roles, values], and their noise's standard deviations."""
    for chunk in in_chunks(states, study, federation.layouts.room(request)):
        asked = request.model_copy(update={"jobs": tuple(state.job for state in chunk)})
        question = Question(asked, b"" if isinstance(asked, Fit) else rounds.weights_of(chunk))
        totals = federation.total(dict.fromkeys(federation.sites, question)).reshape(len(chunk), -1)
        for state, total in zip(chunk, totals, strict=True):
            roles = noise_spreads(study, federation.sites, asked, state.job)
            yield state, total.reshape(len(roles), -1), np.array([math.hypot(*own.values()) for own in roles])


def start(federation: Federation, study: Study, jobs: Sequence[Job]) -> Checkpoint:
    """Give each job its first weights, and the noisy mean and number of its training subjects."""
    states = [rounds.start(study, job) for job in jobs]
    for state, (total,), (spread,) in noisy_sums(federation, study, Fit(study=study.digest()), states):
        count, mean = pooled_centre(total, spread)
        windows, state.memory["subjects"] = rounds.fitted(study, state.weights), np.array([count])
        windows["mean"][:], windows["spread"][:] = mean, math.sqrt(max(1 - np.square(mean).mean(), 0.1))
        if study.model.name == "linear":  # Its random start hides first gradients, as the noise does here.
            state.weights[: sum(study.edges)] = 0
    return Checkpoint(states)


def train(federation: Federation, study: Study, checkpoint: Checkpoint) -> Iterator[int]:
    """Advance ``checkpoint`` round by round. There is no penalty: the clipping has changed the loss's scale."""
    assert study.privacy
    strategy = rounds.strategy_for(study)
    for round_ in range(checkpoint.round + 1, study.training.rounds + 1):
        request = Train(study=study.digest(), round=round_)
        for state, (total,), _ in noisy_sums(federation, study, request, checkpoint.jobs):
            mean = (total / (state.memory["subjects"] * study.privacy.sample_rate)).astype(np.float32)
            strategy.step(state.weights[: len(mean)], mean, math.nan, round_, state.memory)
        checkpoint.round = round_
        yield round_


def standardize(federation: Federation, study: Study, states: Sequence[JobState]) -> None:
    """Give each job's scores a mean of about 0 and a spread of about 1, which the histograms' few bins need."""
    for state in states:
        flat, subjects = stand_ins(study, state)
        scores = score(flat, subjects).double()
        _rescale(study, state, float(scores.mean()), float(scores.std()) or 1.0)
    for state, (total,), (spread,) in noisy_sums(federation, study, Level(study=study.digest()), states):
        unit = SCORE_RANGE * math.sqrt(2) / float(state.memory["subjects"][0])
        (mean, size), trust = total * unit, 1 / (1 + (spread * unit) ** 2)
        # Real edges vary together, so real scores spread at least as widely as the stand-ins'.
        width = math.sqrt(max((size / MEAN_SIZE) ** 2 - mean**2, 1))
        _rescale(study, state, trust * mean, min(1 + trust * (width - 1), SCORE_RANGE))


def stand_ins(study: Study, state: JobState) -> tuple[FlatModel, Subjects]:
    """Return a job's model, and random subjects for it. They are nobody's data, so they spend no budget."""
    flat = FlatModel(build_model(study.model, study.regions, study.extras))
    flat.state.copy_(torch.from_numpy(state.weights))
    views, centres = [], np.split(rounds.fitted(study, state.weights)["mean"], np.cumsum(study.edges)[:-1])
    for index, (regions, centre, features) in enumerate(
        zip(study.regions, centres, stand_in_features(study), strict=True)
    ):
        graph = flat.model.graph(0.2 * (1 + centre + features), regions, study.graphs.density)
        views.append(flat.model.view(index, torch.from_numpy(features), graph))
    return flat, Subjects(views, torch.zeros(_STAND_INS))


def stand_in_features(study: Study) -> list[NDArray[np.float32]]:
    """Return their standardised features in each view."""
    rng = np.random.default_rng(derive_seed(study.seed, "stand-ins"))
    return [rng.standard_normal((_STAND_INS, edges), np.float32) for edges in study.edges]


def _rescale(study: Study, state: JobState, mean: float, spread: float) -> None:
    windows = rounds.fitted(study, state.weights)
    windows["centres"] += mean / windows["gains"].sum()
    windows["gains"] /= spread
