"""The training loop. All jobs travel together, so 17 folds take as many rounds as one."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from brainib_core.connectome.combat import pooled_moments
from brainib_core.models.mgin import PaperMGIN
from brainib_core.models.registry import build_model, initial_state
from brainib_core.protocol.jobs import in_chunks
from brainib_core.protocol.requests import LOSSES, WEIGHTS_DTYPE, Fit, Job, Losses, Stage, Train
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed
from brainib_core.training.flat import FlatModel
from brainib_server.checkpoint import Checkpoint, JobState
from brainib_server.federation import Federation, Question
from brainib_server.roster import Roster, job_size
from brainib_server.strategies.base import Strategy, Vector
from brainib_server.strategies.fedadam import FedAdam
from brainib_server.strategies.fedavg import FedAvg
from brainib_server.strategies.lbfgs import LBFGS

STRATEGIES: dict[str, type[Strategy]] = {
    "fedavg": FedAvg,
    "fedprox": FedAvg,
    "fedadam": FedAdam,
    "lbfgs": LBFGS,
}


def start(study: Study, job: Job) -> JobState:
    """Give a job its own initial weights: folds that started alike would expose a site's first gradient."""
    seed = derive_seed(study.seed, "start", job.name)
    return JobState(job, initial_state(study.model, study.regions, seed, study.extras).numpy())


def fitted(study: Study, weights: Vector) -> dict[str, Vector]:
    """Return windows on what is fitted before training, which lies at the end of a job's weights."""
    sizes = study.extras.sizes()
    windows = np.split(weights[len(weights) - study.extras.size :], np.cumsum(list(sizes.values()), dtype=int))
    return dict(zip(sizes, windows, strict=False))


def fit_transforms(federation: Federation, study: Study, roster: Roster, stage: Stage, states: list[JobState]) -> None:
    """Fit each job's transform on its own training subjects. It then travels among the job's weights."""
    for chunk, request in _fit_requests(federation, study, stage, states):
        total = federation.total(dict.fromkeys(roster, Question(request)))
        for state, terms in zip(chunk, federation.layouts.unpack(request, total)["terms"], strict=True):
            set_transforms(state, study, terms)


def _fit_requests(
    federation: Federation, study: Study, stage: Stage, states: Sequence[JobState]
) -> Iterator[tuple[Sequence[JobState], Fit]]:
    for chunk in in_chunks(states, study, federation.layouts.room(Fit(study="", stage=stage))):
        yield chunk, Fit(study=study.digest(), stage=stage, jobs=tuple(state.job for state in chunk))


def set_transforms(state: JobState, study: Study, terms: NDArray[np.float64]) -> None:
    """Put the transform that these summed terms give into a job's weights."""
    if study.features.pooled:
        windows = fitted(study, state.weights)
        windows["mean"][:], windows["spread"][:] = pooled_moments(terms)
        return
    flat = FlatModel(model := build_model(study.model, study.regions))
    assert isinstance(model, PaperMGIN)
    model.fit(terms)
    state.weights[len(flat.parameters) : len(flat.state)] = flat.buffers.numpy()


def strategy_for(study: Study) -> Strategy:
    """Return a study's server optimiser."""
    sizes = [parameter.numel() for parameter in build_model(study.model, study.regions, study.extras).parameters()]
    return STRATEGIES[study.training.strategy](study.training, sizes)


def weights_of(states: Sequence[JobState]) -> bytes:
    """Lay jobs' weights out for a request."""
    return b"".join(state.weights.astype(WEIGHTS_DTYPE, copy=False).tobytes() for state in states)


def train(
    federation: Federation,
    study: Study,
    roster: Roster,
    stage: Stage,
    checkpoint: Checkpoint,
    stops: Mapping[Job, int | None],
) -> Iterator[int]:
    """Advance ``checkpoint`` round by round, until every job has converged or stopped, or the rounds run out."""
    settings = federation.layouts.stages[stage]
    strategy = strategy_for(settings)
    if settings.fits_transforms and not checkpoint.round:
        fit_transforms(federation, settings, roster, stage, checkpoint.jobs)
    chunks = in_chunks(checkpoint.jobs, study, len(checkpoint.jobs[0].weights))
    for round_ in range(checkpoint.round + 1, settings.training.rounds + 1):
        # A converged job stays in its chunk: the shape of a site's products, and with it their rounding, must
        # not tell one fold when another, which saw its held-out labels, stopped.
        active = [chunk for chunk in chunks if not all(state.converged for state in chunk)]
        if not active:
            break
        for chunk in active:
            jobs = tuple(state.job for state in chunk)
            request = Train(study=study.digest(), stage=stage, round=round_, jobs=jobs)
            totals = federation.total(dict.fromkeys(roster, Question(request, weights_of(chunk))))
            for state, total in zip(chunk, totals.reshape(len(chunk), -1), strict=True):
                if not state.converged:
                    update(state, total / job_size(roster, state.job), strategy, round_, stops.get(state.job))
        checkpoint.round = round_
        yield round_
    for chunk in chunks:
        request = Train(study=study.digest(), stage=stage, round=1, jobs=tuple(state.job for state in chunk))
        replies = len(roster) * max(len(state.losses) for state in chunk)
        federation.ledger.add(request, replies, federation.layouts.reply_length(request))
    for _, fit in _fit_requests(federation, settings, stage, checkpoint.jobs) if settings.fits_transforms else ():
        federation.ledger.add(fit, len(roster), federation.layouts.reply_length(fit))


def update(
    state: JobState, mean: NDArray[np.float64], strategy: Strategy, round_: int, stop: int | None = None
) -> None:
    """Take one step from the mean of the sites' replies."""
    count = sum(strategy.sizes)
    losses, values = Losses(*mean[:LOSSES]), mean[LOSSES:].astype(np.float32)
    state.losses = np.vstack([state.losses, losses])
    loss = losses.cross_entropy + losses.penalty
    state.converged = strategy.step(state.weights[:count], values[:count], loss, round_, state.memory)
    state.converged |= round_ == stop
    state.weights[count : len(values)] = values[count:]  # Buffers are statistics: averaged, never optimised.
