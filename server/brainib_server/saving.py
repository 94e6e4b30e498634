"""Writing a run's models."""

from collections.abc import Sequence

import torch

from brainib_core.model_file import save_model
from brainib_core.model_header import Header
from brainib_core.models.registry import build_model
from brainib_core.protocol.study import Study
from brainib_core.training.flat import FlatModel
from brainib_server.checkpoint import JobState
from brainib_server.run_folder import RunFolder


def save_models(folder: RunFolder, study: Study, states: Sequence[JobState], region_digest: tuple[int, ...]) -> None:
    """Write each job's model. The first is the run's own, although in a private holdout it too holds subjects out."""
    flat = FlatModel(build_model(study.model, study.regions, study.extras))
    for at, state in enumerate(states):
        header = Header(held_out=state.job.without, study=study, region_digest=region_digest)
        save_model(folder.model(state.job.without if at else None), flat.named(torch.from_numpy(state.weights)), header)
