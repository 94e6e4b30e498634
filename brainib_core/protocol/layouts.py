"""The one shape that each request's weights and each reply may have."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from brainib_core.connectome.combat import MOMENTS
from brainib_core.evaluation.calibration import moment_count
from brainib_core.evaluation.counts import BINS, SUBGROUP_FIGURES, Tally
from brainib_core.explain.plan import CONDITIONS, COVARIATE_SUMS, COVARIATES, MEASURES, SITE_SHARES, measured_regions
from brainib_core.models.settings import BOX_COX_TERMS, has_box_cox, has_own_mask
from brainib_core.protocol import privacy
from brainib_core.protocol.census import EXCLUSION_REASONS
from brainib_core.protocol.inner_folds import families
from brainib_core.protocol.jobs import stages
from brainib_core.protocol.requests import (
    LOSSES,
    REGION_WORDS,
    Account,
    Compare,
    Describe,
    Description,
    Evaluate,
    Fit,
    Job,
    Level,
    Mask,
    Measure,
    Pool,
    Probe,
    Rank,
    Recall,
    Request,
    Stage,
    Stratify,
    Survey,
    Tabulate,
    Train,
    Validate,
    stage_of,
)
from brainib_core.protocol.study import Study

Parts = dict[str, NDArray[np.float64]]


class Layouts:
    """The shapes in one study, whose model has ``state_size`` values. Views' edges lie one after another."""

    def __init__(self, study: Study, state_size: int) -> None:
        self.stages = stages(study)
        self.edges = sum(study.edges)
        self._study = study
        self._state_size = state_size

    def state_size(self, stage: Stage) -> int:
        """Return the number of values in each of a stage's jobs."""
        return self.edges + 1 if stage == "baseline" else self._state_size

    def job_width(self, request: Request) -> int:
        """Return the number of values that a request carries for each job."""
        if isinstance(request, Fit):
            return 0
        if isinstance(request, Probe):
            baseline = self.state_size("baseline") * ("baseline" in self.stages)
            return self._state_size + self.edges + math.prod(COVARIATE_SUMS) + baseline
        return self.state_size(stage_of(request))

    def shapes(self, request: Request) -> dict[str, tuple[int, ...]]:
        """Return the parts of the reply, in order. An axis of 2 is the negative class, then the positive."""
        study, edges, jobs = self._study, (self.edges,), len(request.jobs)
        own_mask, subgroups = has_own_mask(study.model), len(study.subgroup_names)
        match request:
            case Describe():
                return {"description": (len(Description._fields) + REGION_WORDS,)}
            case Fit() if study.privacy:  # The count comes first.
                return {"terms": (jobs, 1 + self.edges)}
            case Train() if study.privacy:
                return {"jobs": (jobs, self._state_size - study.extras.size)}
            case Level() if study.privacy:  # The scores, and their sizes.
                return {"levels": (jobs, 2)}
            case Evaluate() if study.privacy:  # Those trained on, then those held out.
                return {"histograms": (jobs, 2, 2, privacy.BINS)}
            case Account():
                return {"preparation": (), "verdict": (), "excluded": (len(EXCLUSION_REASONS),)}
            case Tabulate():  # On classes, age and sex. How many have an age, its mean and SD. Female, then male.
                return {"verdicts": (3,), "pooling": (), "subjects": (2,), "ages": (2, 3), "sexes": (2, 2)}
            case Pool():
                return {"sexes": (2, 2), "vetoes": ()}
            case Fit() if study.features.pooled:
                return {"terms": (jobs, MOMENTS, self.edges)}
            case Fit():
                return {"terms": (jobs, BOX_COX_TERMS, sum(study.regions) * has_box_cox(study.model))}
            case Train():
                fitted = self.stages[request.stage].extras.size
                return {"jobs": (jobs, LOSSES + self.job_width(request) - fitted)}
            case Level():  # Last is the site's weight.
                return {"levels": (jobs, study.extras.parts + 1)}
            case Validate():
                return {"moments": (len(families(request.jobs)), moment_count(study.extras.parts))}
            case Evaluate():  # A holdout has its validation part after its test part.
                return {"histograms": (jobs, 1 + (study.evaluate == "holdout"), 2, BINS)}
            case Measure():
                return {"tallies": (jobs, len(Tally._fields))}
            case Recall():  # Non-members, then members.
                return {"margins": (2, BINS)}
            case Stratify():
                return {"figures": (jobs, subgroups, SUBGROUP_FIGURES)}
            case Rank():
                return {"importance": (jobs, self.edges)}
            case Survey():
                names = ("importance", "push", "untrained", *["mask"] * own_mask, "connectivity", "observed")
                kinds = len(SITE_SHARES)
                return dict.fromkeys(names, edges) | {
                    "complete": edges,  # Whether everyone has the edge.
                    "site_means": (kinds - 1, *edges),
                    "site_score": (),
                    "site_squares": (2, kinds),  # Of the means, and around them.
                }
            case Mask():  # The last row is of those who are in no subgroup.
                cells = (subgroups + 1, 2)
                return {"members": cells, "connection_masks": (*cells, *edges), "edge_masks": (*cells, *edges)}
            case Compare():
                subgraphs: dict[str, tuple[int, ...]] = {
                    "subgraphs": (2, self.edges),
                    "perturbed": (2, self.edges),
                    "topology": (2, len(MEASURES), sum(measured_regions(study.regions))),
                }
                return (subgraphs if own_mask else {}) | {
                    "effects": (3, self.edges),
                    "adjusted": (len(COVARIATES) + 1,),  # Whether each was used, then whether any edge was tested.
                    "covariates": COVARIATE_SUMS,
                    "predictors": (len(COVARIATES),),  # Whether each is among those sums.
                }
            case Probe():
                return dict.fromkeys(("auc", "correct", "variance"), (len(CONDITIONS),))

    def reply_length(self, request: Request) -> int:
        """Return the one length that a reply to this request may have."""
        return sum(map(math.prod, self.shapes(request).values()))

    def room(self, request: Request) -> int:
        """Return the size by which this kind of request is cut into chunks. A job's reply can outgrow its weights."""
        one = request.model_copy(update={"jobs": (Job(held_out=None, subjects=1),)})
        return max(self.state_size(stage_of(request)), self.reply_length(one) - LOSSES)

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
