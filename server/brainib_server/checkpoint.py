"""Everything that training needs to go on after a kill, in one file that is replaced every round."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from brainib_core.errors import BrainibError
from brainib_core.files import replacing
from brainib_core.protocol.requests import LOSSES, Job
from brainib_server.strategies.base import Memory, Vector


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
    """The state after ``round`` rounds, which took ``seconds``."""

    jobs: list[JobState]
    round: int = 0
    seconds: float = 0.0


class _Header(BaseModel):
    version: Literal[1] = 1
    round: int
    seconds: float
    jobs: list[tuple[Job, bool, list[str]]]


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Replace the checkpoint at ``path``."""
    arrays = {
        f"{index}/{name}": array
        for index, state in enumerate(checkpoint.jobs)
        for name, array in dict(state.memory, weights=state.weights, losses=state.losses).items()
    }
    jobs = [(state.job, state.converged, list(state.memory)) for state in checkpoint.jobs]
    header = _Header(round=checkpoint.round, seconds=checkpoint.seconds, jobs=jobs)
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as partial:
        save_file(arrays, partial, {"brainib": header.model_dump_json()})


def load_checkpoint(path: Path) -> Checkpoint:
    """Read what ``save_checkpoint`` wrote."""
    try:
        with safe_open(path, "np") as file:
            header = _Header.model_validate_json((file.metadata() or {}).get("brainib", ""))
            states = []
            for index, (job, converged, names) in enumerate(header.jobs):
                arrays = {name: file.get_tensor(f"{index}/{name}") for name in ("weights", "losses", *names)}
                states.append(JobState(job, arrays.pop("weights"), converged, arrays.pop("losses"), arrays))
    except (SafetensorError, ValidationError) as error:
        raise BrainibError(
            f"The checkpoint {path} is damaged, or a newer version wrote it. Delete it to start again."
        ) from error
    return Checkpoint(states, header.round, header.seconds)
