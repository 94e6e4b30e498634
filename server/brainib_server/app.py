"""The Flower ``ServerApp``: a whole study, from the roster to the results, on any ``Grid``."""

import time
from collections.abc import Callable
from functools import partial
from typing import Literal

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from brainib_core.evaluation.metrics import Metrics, OverallMetrics
from brainib_core.files import write_atomically
from brainib_core.models.registry import state_size
from brainib_core.protocol.requests import Losses, Stage
from brainib_core.protocol.study import Study
from brainib_server import rounds, selection
from brainib_server.census import preparation_warning
from brainib_server.census_taking import call_accounts, take_census
from brainib_server.checkpoint import Checkpoint, JobState, is_worth_saving, load_checkpoint, save_checkpoint
from brainib_server.evaluation import evaluate
from brainib_server.explanations.record import save_explanations
from brainib_server.federation import Federation, Observer
from brainib_server.membership import measure_membership
from brainib_server.private.conduct import conduct
from brainib_server.results import Choice, Curve, Evaluation, RunResults
from brainib_server.roster import Roster, call_roster, plan_jobs
from brainib_server.run_folder import RunFolder
from brainib_server.saving import save_models
from brainib_server.seal import Seal

OnRound = Callable[[Stage | Literal["explain"], Checkpoint], None]


def create_server_app(
    study: Study,
    folder: RunFolder,
    on_round: OnRound,
    warn: Callable[[str], None],
    started: float,
    seal: Seal | None = None,
    observer: Observer | None = None,
) -> ServerApp:
    """Return the app that runs ``study`` in a claimed folder, resuming from its checkpoint if it has one.

    ``on_round`` is called before each stage's first round, after each round, and before the explanations.
    ``warn`` is told before round 1 of sites that were prepared otherwise. ``started`` is the ``time.monotonic()``
    from which the run's seconds count. A deployment gives a ``seal`` and an ``observer``.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        size = state_size(study.model, study.regions, study.extras)
        federation = Federation(grid, study, size, seal, observer or Observer())
        if study.privacy:
            results = conduct(federation, study, folder, partial(on_round, "model"), started)
        else:
            results = without_noise(federation)
        write_atomically(folder.ledger, federation.ledger.model_dump_json(indent=1))
        write_atomically(folder.results, results.model_dump_json(indent=1))

    def without_noise(federation: Federation) -> RunResults:
        roster, region_digest = call_roster(federation, study)
        accounts = call_accounts(federation, study, roster)
        if warning := preparation_warning(study, accounts):
            warn(warning)
        plans = {
            stage: plan_jobs(roster, own, stage, federation.min_sites)
            for stage, own in federation.layouts.stages.items()
        }
        checkpoints = {
            stage: load_checkpoint(path) for stage in plans if (path := folder.checkpoint_of(stage)).exists()
        }
        origin = started - max((checkpoint.seconds for checkpoint in checkpoints.values()), default=0.0)
        choices: dict[str | None, Choice] = {}

        def train(stage: Stage) -> list[JobState]:
            settings, chosen = federation.layouts.stages[stage], choices if stage != "baseline" else {}
            if stage not in checkpoints:
                checkpoints[stage] = Checkpoint([selection.start(settings, job, chosen) for job in plans[stage]])
            checkpoint = checkpoints[stage]
            stops = {state.job: selection.last_round(settings, state.job, chosen) for state in checkpoint.jobs}
            on_round(stage, checkpoint)
            for _ in rounds.train(federation, study, roster, stage, checkpoint, stops):
                if stage == "selection":
                    selection.validate(federation, study, roster, checkpoint)
                last = checkpoint.round == settings.training.rounds or all(one.converged for one in checkpoint.jobs)
                # A hospital answers only its latest round again, so a deployment saves every one.
                if seal or last or is_worth_saving(checkpoint, time.monotonic() - origin):
                    checkpoint.seconds = time.monotonic() - origin
                    save_checkpoint(folder.checkpoint_of(stage), checkpoint)
                on_round(stage, checkpoint)
            return checkpoint.jobs

        if "selection" in plans:
            train("selection")
            choices |= selection.choose(federation, study, roster, checkpoints["selection"], plans["model"])
        trained: dict[Stage, list[JobState]] = {"model": train("model")}
        if choices:
            selection.centre(federation, study, roster, trained["model"], choices)
        save_models(folder, study, trained["model"], region_digest)
        checkpoint = checkpoints["model"]
        evaluation = _evaluation(federation, study, roster, checkpoint)
        membership = measure_membership(federation, study, roster, checkpoint.jobs)
        if study.explain.enabled:
            from brainib_server.explanations.asking import explain  # scipy.stats takes most of a second to load.

            trained |= {
                stage: train(stage) for stage, jobs in plans.items() if jobs and stage in ("baseline", "halves")
            }
            on_round("explain", checkpoint)
            save_explanations(folder.explanations, explain(federation, study, roster, trained, evaluation))
        # Last, so that a run that is given up leaves no table for later ones to keep their distance from.
        write_atomically(folder.census, take_census(federation, study, roster, accounts).model_dump_json())
        absent = Metrics(n=None, note=f"Took no part: fewer than {study.min_group} usable subjects.")
        solved = study.training.strategy == "lbfgs"
        return RunResults(
            model=study.model.name,
            evaluate=study.evaluate,
            label=study.label,
            overall=evaluation.overall,
            sites={site: evaluation.sites.get(site, absent) for site in federation.sites},
            rounds=checkpoint.round,
            converged=all(state.converged for state in checkpoint.jobs) if solved else None,
            seconds=round(time.monotonic() - origin, 2),
            score_histogram=evaluation.score_histogram,
            subjects={site: roster[site].subjects for site in sorted(roster)},
            folds=evaluation.folds,
            validation=evaluation.validation,
            subgroups=evaluation.subgroups,
            selection=list(choices.values()),
            curves=[_curve(state) for state in checkpoint.jobs],
            membership=membership,
        )

    return app


def _evaluation(federation: Federation, study: Study, roster: Roster, checkpoint: Checkpoint) -> Evaluation:
    if study.evaluate != "none":
        return evaluate(federation, study, roster, checkpoint.jobs)
    note = "Not evaluated: no subject was held out."
    sites = {site: Metrics(n=cohort.subjects, note=note) for site, cohort in roster.items()}
    return Evaluation(OverallMetrics(n=checkpoint.jobs[0].job.subjects, note=note), sites)


def _curve(state: JobState) -> Curve:
    terms = dict(zip(Losses._fields, state.losses.T.round(6).tolist(), strict=True))
    return Curve(held_out=state.job.without, **terms)
