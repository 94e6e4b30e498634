"""Everything that training needs to go on after a kill, in one file that is replaced between rounds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from brainib_core.errors import BrainibError
from brainib_core.protocol.requests import LOSSES, Job
from brainib_core.tensor_files import read_arrays, write_arrays
from brainib_server.strategies.base import Memory, Vector

_SMALL_BYTES = 2_000_000
_BYTES_A_SECOND = 5_000_000


@dataclass
class JobState:
    """A job's weights (parameters, then buffers), its optimiser's memory and its losses in each round."""

    job: Job
    weights: Vector
    converged: bool = False
    losses: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, LOSSES)))
    memory: Memory = field(default_factory=dict)


@dataclass
class Checkpoint:
    """The state after ``round`` rounds, which took ``seconds``. ``validations`` are of the inner folds so far."""

    jobs: list[JobState]
    round: int = 0
    seconds: float = 0.0
    validations: dict[str, NDArray[np.float64]] = field(default_factory=dict)


class _Header(BaseModel):
    version: Literal[1] = 1
    round: int
    seconds: float
    jobs: list[tuple[Job, bool, list[str]]]


def is_worth_saving(checkpoint: Checkpoint, seconds: float) -> bool:
    """Say whether a simulation, now at ``seconds``, should write it. A solver's can take longer than its round."""
    size = sum(array.nbytes for state in checkpoint.jobs for array in (state.weights, *state.memory.values()))
    return size <= max(_SMALL_BYTES, _BYTES_A_SECOND * (seconds - checkpoint.seconds))


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Replace the checkpoint at ``path``."""
    arrays = {
        f"{index}/{name}": array
        for index, state in enumerate(checkpoint.jobs)
        for name, array in dict(state.memory, weights=state.weights, losses=state.losses).items()
    }
    jobs = [(state.job, state.converged, list(state.memory)) for state in checkpoint.jobs]
    header = _Header(round=checkpoint.round, seconds=checkpoint.seconds, jobs=jobs)
    write_arrays(path, header, arrays | checkpoint.validations)


def load_checkpoint(path: Path) -> Checkpoint:
    """Read what ``save_checkpoint`` wrote."""
    problem = f"The checkpoint {path} is damaged, or a newer version wrote it. Delete it to start again."
    (header, stored), states = read_arrays(_Header, path, problem), []
    for index, (job, converged, names) in enumerate(header.jobs):
        try:
            arrays = {name: stored[f"{index}/{name}"] for name in ("weights", "losses", *names)}
        except KeyError:
            raise BrainibError(problem) from None
        weights, losses = arrays.pop("weights"), arrays.pop("losses")
        if (weights.ndim, weights.dtype.kind, losses.shape[1:]) != (1, "f", (LOSSES,)):
            raise BrainibError(problem)
        states.append(JobState(job, weights, converged, losses, arrays))
    return Checkpoint(
        states, header.round, header.seconds, {name: own for name, own in stored.items() if "/" not in name}
    )
