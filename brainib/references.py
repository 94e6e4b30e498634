"""The two references that justify federating: each site alone, and all data pooled. Only a simulation has them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from brainib.local_run import open_sites, roll_of
from brainib_client.cohort import Cohort
from brainib_client.engine import Engine
from brainib_client.learner import Learner
from brainib_client.site import Site
from brainib_core.evaluation.counts import exact_tally, histogram
from brainib_core.evaluation.metrics import Metrics, record_groups
from brainib_core.models.linear import Linear
from brainib_core.protocol.jobs import planned_jobs
from brainib_core.protocol.requests import Classes, Job
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed
from brainib_core.training.hardware import Hardware
from brainib_core.training.local import Subjects, contribution
from brainib_server import rounds, selection
from brainib_server.comparison import folds_of
from brainib_server.evaluation import histogram_figures
from brainib_server.results import Choice, RunResults

Weights = NDArray[np.float32]


def reference_folds(
    study: Study, cohorts: Mapping[str, Cohort], hardware: Hardware, federated: RunResults
) -> dict[str, dict[str, Metrics]]:
    """Return each reference's figures on the federated run's folds, with the same subjects, scaling and start.

    Each also takes the strength, the round and the calibration that the fold's inner folds chose, except that a
    site's own model under leave-one-site-out serves every fold, and so takes only the calibration.

    Under leave-one-site-out a site has no model of its own, so "alone" is the mean of the other sites' models.
    """
    study = study.model_copy(update={"explain": study.explain.model_copy(update={"enabled": False})})
    names, folds = roll_of(study, cohorts).sites, folds_of(federated)
    jobs = [job for job in planned_jobs(study, "model", names, 1) if job.without in folds]
    choices = {choice.held_out: choice for choice in federated.selection}
    with Engine(study, hardware) as engine:
        sites = [site for site in open_sites(study, cohorts, engine) if isinstance(site, Site) and site.name in names]
        learners = {site.name: site.learner for site in sites}
        scored = [site.learner for site in sites if site.gate.description.classes != Classes.SMALL]

        def pooled(job: Job) -> Metrics:
            weights = _train(
                study, engine, job, choices, [learner for site, learner in learners.items() if job.uses(site)]
            )
            if job.held_out:
                return _site_figures(learners[job.held_out], job, [weights])
            return _fold_figures(scored, job, lambda learner: weights)

        if study.in_blocks:
            alone = engine.run(
                lambda job: _fold_figures(scored, job, lambda own: _train(study, engine, job, choices, [own])), jobs
            )
        else:
            final = Job(held_out=None, subjects=1)
            able = {site: own for site, own in learners.items() if len(set(own.trained.labels.tolist())) == 2}
            models = dict(
                zip(able, engine.run(lambda own: _train(study, engine, final, {}, [own]), able.values()), strict=True)
            )

            def others(job: Job) -> Metrics:
                theirs = (site for site in models if job.uses(site))
                calibrated = [
                    _calibrated(study, final, models[site], choices.get(job.without), [able[site]]) for site in theirs
                ]
                return _site_figures(learners[str(job.held_out)], job, calibrated)

            alone = engine.run(others, jobs)
        found = {"each site alone": alone, "all data pooled": engine.run(pooled, jobs)}
    return {name: dict(zip((str(job.without) for job in jobs), own, strict=True)) for name, own in found.items()}


def _train(study: Study, engine: Engine, job: Job, choices: selection.Choices, learners: Sequence[Learner]) -> Weights:
    """Train on these sites' subjects as one cohort, whose batches mix the sites."""
    size = sum(len(learner.everyone.labels) for learner in learners)
    state, strategy = selection.start(study, job, choices), rounds.strategy_for(study)
    strength, stop = state.job.strength, selection.last_round(study, job, choices)
    if study.fits_transforms:
        rounds.set_transforms(state, study, np.sum([learner.fit_terms([job])[0] for learner in learners], axis=0))
    flat = engine.model(state.weights)
    subjects = _joined([learner.training(job, flat.model).take(slice(None)) for learner in learners], study.seed)

    def means(seed: int) -> torch.Tensor:
        noise = torch.Generator(engine.hardware.device).manual_seed(seed)
        return contribution(engine.model(state.weights), subjects, flat.decay(size) * strength, learners[0].work, noise)

    for round_ in range(1, study.training.rounds + 1):
        flat, work = engine.model(state.weights), learners[0].work
        if isinstance(flat.model, Linear) and not work.epochs:
            everyone = torch.ones_like(subjects.labels, dtype=torch.bool)[None]
            products = flat.model.products(subjects.views)
            mean = flat.model.contributions(flat.state[None], products, subjects.labels, everyone, [size / strength])[0]
        else:
            mean = learners[0].room.run(
                partial(means, derive_seed(study.seed, "pool", job.name, round_)), len(subjects)
            )
        rounds.update(state, mean.cpu().numpy(), strategy, round_, stop)
        if state.converged or not engine.running:
            break
    return _calibrated(study, job, state.weights, choices.get(job.without), learners)


def _calibrated(
    study: Study, job: Job, weights: Weights, choice: Choice | None, learners: Sequence[Learner]
) -> Weights:
    if choice:
        levels = np.sum([learner.level(job, weights) for learner in learners], axis=0)
        selection.calibrate_weights(study, weights := weights.copy(), choice, levels)
    return weights


def _joined(parts: Sequence[Subjects], seed: int) -> Subjects:
    views = [
        tuple(map(torch.cat, zip(*view, strict=True))) for view in zip(*(part.views for part in parts), strict=True)
    ]
    labels = torch.cat([part.labels for part in parts])
    return Subjects(views, labels).take(torch.from_numpy(np.random.default_rng(seed).permutation(len(labels))))


def _fold_figures(learners: Sequence[Learner], job: Job, weights_for: Callable[[Learner], Weights]) -> Metrics:
    counts = histogram(np.empty(0, np.float32), np.empty(0, bool))
    for learner in learners:
        if len(rows := learner.split.held_out(job, learner.everyone.blocks)):
            counts += histogram(learner.scores(job, weights_for(learner)), learner.everyone.labels[rows])
    return histogram_figures(counts)


def _site_figures(learner: Learner, job: Job, models: Sequence[Weights]) -> Metrics:
    tallies = [exact_tally(learner.scores(job, weights), learner.everyone.labels) for weights in models]
    return record_groups(Metrics(n=None), tallies, max(len(tallies), 1))
