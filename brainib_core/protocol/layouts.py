"""The one shape that each request's weights and each reply may have."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from brainib_core.evaluation.counts import BINS, Tally
from brainib_core.explain.plan import CONDITIONS, COVARIATES, MEASURES, measured_regions
from brainib_core.protocol.jobs import stages
from brainib_core.protocol.requests import (
    LOSSES,
    REGION_WORDS,
    Compare,
    Describe,
    Description,
    Evaluate,
    Measure,
    Probe,
    Rank,
    Request,
    Stage,
    Survey,
    Train,
    stage_of,
)
from brainib_core.protocol.study import Study

Parts = dict[str, NDArray[np.float64]]


class Layouts:
    """The shapes in one study, whose model has ``state_size`` values. Views' edges lie one after another."""

    def __init__(self, study: Study, state_size: int) -> None:
        self.stages = stages(study)
        self.edges = sum(study.edges)
        self._nodes = sum(measured_regions(study.regions))
        self._state_size = state_size

    def state_size(self, stage: Stage) -> int:
        """Return the number of values in each of a stage's jobs."""
        return self.edges + 1 if stage == "baseline" else self._state_size

    def job_width(self, request: Request) -> int:
        """Return the number of values that a request carries for each job."""
        if isinstance(request, Probe):
            return self._state_size + self.edges + self.state_size("baseline") * ("baseline" in self.stages)
        return self.state_size(stage_of(request))

    def shapes(self, request: Request) -> dict[str, tuple[int, ...]]:
        """Return the parts of the reply, in order. An axis of 2 is the negative class, then the positive."""
        edges = (self.edges,)
        match request:
            case Describe():
                return {"description": (len(Description._fields) + REGION_WORDS,)}
            case Train():
                return {"jobs": (len(request.jobs), LOSSES + self.job_width(request))}
            case Evaluate():
                return {"histogram": (2, BINS)}
            case Measure():
                return {"tally": (len(Tally._fields),)}
            case Rank():
                return {"importance": (len(request.jobs), self.edges)}
            case Survey():
                return dict.fromkeys(("importance", "push", "untrained", "mask", "connectivity", "observed"), edges)
            case Compare():
                return {
                    "subgraphs": (2, self.edges),
                    "perturbed": (2, self.edges),
                    "topology": (2, len(MEASURES), self._nodes),
                    "effects": (3, self.edges),
                    "adjusted": (len(COVARIATES) + 1,),  # Whether each was used, then whether any edge was tested.
                }
            case Probe():
                return dict.fromkeys(("auc", "correct", "variance"), (len(CONDITIONS),))

    def reply_length(self, request: Request) -> int:
        """Return the one length that a reply to this request may have."""
        return sum(map(math.prod, self.shapes(request).values()))

    def pack(self, request: Request, parts: Mapping[str, ArrayLike]) -> NDArray[np.float64]:
        """Lay a reply's parts out as one vector."""
        return np.concatenate(
            [np.asarray(parts[name]).reshape(shape).ravel() for name, shape in self.shapes(request).items()]
        )

    def unpack(self, request: Request, vector: NDArray[np.float64]) -> Parts:
        """Undo ``pack``."""
        shapes = self.shapes(request)
        pieces = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
        return {name: piece.reshape(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
