"""GNNExplainer at a site. Each subject's masks are added to their group's sum at once, and kept nowhere."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from brainib_client.engine import Engine
from brainib_client.learner import Learner
from brainib_core.explain.gnnexplainer import edge_masks, subjects_at_once
from brainib_core.models.graph_model import GraphModel
from brainib_core.protocol.requests import Job
from brainib_core.protocol.study import Study
from brainib_core.training.memory import Room

_BATCHES_AT_ONCE = 32


def mask_sums(
    study: Study, engine: Engine, learner: Learner, jobs: Sequence[Job], weights: NDArray[np.float32]
) -> dict[str, NDArray[np.float64]]:
    """Return the number of subjects and the sums of their masks, by subgroup (none last) and class."""
    group, size = learner.trained, subjects_at_once(study.regions, engine.hardware.device)
    room = Room(size)
    cells = group.subgroups, group.labels.astype(np.intp)
    members = np.zeros((len(study.subgroup_names) + 1, 2))
    sums = np.zeros((*members.shape, 2, sum(study.edges)))

    def explain(batch: tuple[int, NDArray[np.intp]]) -> NDArray[np.float32]:
        model = learner.model(weights[batch[0]]).model
        assert isinstance(model, GraphModel)
        subjects, settings = learner.trainees(jobs[batch[0]], model, batch[1]), study.explain.gnnexplainer
        return subjects.each(lambda own: torch.stack(edge_masks(model, own, settings), dim=1), room=room).cpu().numpy()

    held_out = (learner.split.held_out(job, group.blocks) for job in jobs)
    batches = [
        (at, rows[start : start + size]) for at, rows in enumerate(held_out) for start in range(0, len(rows), size)
    ]
    for start in range(0, len(batches), _BATCHES_AT_ONCE):
        some = batches[start : start + _BATCHES_AT_ONCE]
        for (_, rows), masks in zip(some, engine.run(explain, some), strict=True):
            for row, own in zip(rows, masks, strict=True):
                sums[cells[0][row], cells[1][row]] += own
    np.add.at(members, cells, 1)
    for subgroup, label in set(zip(*cells, strict=True)):
        people = group.shared_by((cells[0] == subgroup) & (cells[1] == label))
        # Where few have an edge, the sum would be theirs. So would the class's in another study, less the rest.
        sums[:, label] *= (people == 0) | (people >= study.min_group)
    return {"members": members, "connection_masks": sums[:, :, 0], "edge_masks": sums[:, :, 1]}
