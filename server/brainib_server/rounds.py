"""The training loop. All jobs travel together, so 17 folds take as many rounds as one."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from brainib_core.models.registry import build_model, initial_state
from brainib_core.protocol.jobs import in_chunks
from brainib_core.protocol.requests import LOSSES, WEIGHTS_DTYPE, Job, Losses, Stage, Train
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed
from brainib_server.checkpoint import Checkpoint, JobState
from brainib_server.federation import Federation, Question
from brainib_server.roster import Roster
from brainib_server.strategies.base import Strategy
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
    return JobState(job, initial_state(study.model, study.regions, derive_seed(study.seed, "start", job.name)).numpy())


def weights_of(states: Sequence[JobState]) -> bytes:
    """Lay jobs' weights out for a request."""
    return b"".join(state.weights.astype(WEIGHTS_DTYPE, copy=False).tobytes() for state in states)


def train(federation: Federation, study: Study, roster: Roster, stage: Stage, checkpoint: Checkpoint) -> Iterator[int]:
    """Advance ``checkpoint`` until every job has converged or the rounds run out, yielding after each."""
    settings = federation.layouts.stages[stage]
    sizes = [parameter.numel() for parameter in build_model(settings.model, study.regions).parameters()]
    strategy = STRATEGIES[settings.training.strategy](settings.training, sizes)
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
                    _update(state, total / state.job.subjects, strategy, round_)
        checkpoint.round = round_
        yield round_
    for chunk in chunks:
        request = Train(study=study.digest(), stage=stage, round=1, jobs=tuple(state.job for state in chunk))
        replies = len(roster) * max(len(state.losses) for state in chunk)
        federation.ledger.add(request, replies, federation.layouts.reply_length(request))


def _update(state: JobState, mean: NDArray[np.float64], strategy: Strategy, round_: int) -> None:
    count = sum(strategy.sizes)
    losses, values = Losses(*mean[:LOSSES]), mean[LOSSES:].astype(np.float32)
    state.losses = np.vstack([state.losses, losses])
    loss = losses.cross_entropy + losses.penalty
    state.converged = strategy.step(state.weights[:count], values[:count], loss, round_, state.memory)
    state.weights[count:] = values[count:]  # Buffers are statistics: averaged, never optimised.
