"""A site's part of the membership check: how sure the folds are of subjects whom they did and did not train on."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from brainib_client.engine import Engine
from brainib_client.learner import Learner, finite_scores
from brainib_core.evaluation.counts import BINS, histogram
from brainib_core.evaluation.membership import margins
from brainib_core.protocol.requests import Job
from brainib_core.protocol.study import Study
from brainib_core.training.local import score


def margin_counts(
    site: str, study: Study, engine: Engine, learner: Learner, jobs: Sequence[Job], weights: NDArray[np.float32]
) -> NDArray[np.float64]:
    """Return the histograms of the non-members' margins, then the members'. Each subject is at most once in either."""
    everyone, split = learner.everyone, learner.split

    def roles(job: Job) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        tested, nobody = split.held_out(job, everyone.blocks), np.empty(0, np.intp)
        if job.fold is None:
            return (nobody, tested) if job.uses(site) else (tested, nobody)
        if study.evaluate == "holdout":
            return tested, split.training(job, everyone.blocks)
        following = job.model_copy(update={"fold": job.fold % study.folds.count + 1})
        return tested, split.held_out(following, everyone.blocks)

    def count(at: int) -> NDArray[np.float64]:
        flat, counts = learner.model(weights[at]), np.zeros((2, BINS))
        for own, rows in zip(counts, roles(jobs[at]), strict=True):
            if len(rows):
                scores = finite_scores(score(flat, learner.scored_rows(jobs[at], flat.model, rows)))
                own += margins(histogram(scores, everyone.labels[rows]))
        return counts

    return np.asarray(np.sum(engine.run(count, range(len(jobs))), axis=0))
