"""The Flower ``ServerApp``: a whole study, from the roster to the results, on any ``Grid``."""

import time
from collections.abc import Callable

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from brainib_core.evaluation.metrics import Metrics, OverallMetrics
from brainib_core.files import write_atomically
from brainib_core.model_file import save_model
from brainib_core.models.registry import build_model
from brainib_core.protocol.requests import Losses
from brainib_core.protocol.study import Study
from brainib_core.training.flat import FlatModel
from brainib_server import rounds
from brainib_server.checkpoint import Checkpoint, JobState, load_checkpoint, save_checkpoint
from brainib_server.evaluation import evaluate
from brainib_server.federation import Federation, Observer
from brainib_server.results import Curve, Evaluation, RunResults
from brainib_server.roster import Roster, call_roster, plan_jobs
from brainib_server.run_folder import RunFolder
from brainib_server.seal import Seal

OnRound = Callable[[Checkpoint], None]


def create_server_app(
    study: Study,
    folder: RunFolder,
    on_round: OnRound,
    started: float,
    seal: Seal | None = None,
    observer: Observer | None = None,
) -> ServerApp:
    """Return the app that runs ``study`` in a claimed folder, resuming from its checkpoint if it has one.

    ``on_round`` is called before the first round and after each. ``started`` is the ``time.monotonic()``
    from which the run's seconds count. A deployment gives a ``seal`` and an ``observer``.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        flat = FlatModel(build_model(study.model, study.regions))
        federation = Federation(grid, study.protocol.fraction_bits, len(flat.state), seal, observer or Observer())
        roster = call_roster(federation, study)
        if folder.checkpoint.exists():
            checkpoint = load_checkpoint(folder.checkpoint)
        else:
            checkpoint = Checkpoint([rounds.start(study, job) for job in plan_jobs(roster, study)])
        origin = started - checkpoint.seconds
        on_round(checkpoint)
        sizes = [parameter.numel() for parameter in flat.model.parameters()]
        for _ in rounds.train(federation, study, roster, sizes, checkpoint):
            checkpoint.seconds = time.monotonic() - origin
            save_checkpoint(folder.checkpoint, checkpoint)
            on_round(checkpoint)

        for state in checkpoint.jobs:
            path = folder.model(state.job.held_out)
            path.parent.mkdir(exist_ok=True)
            save_model(path, flat.named(torch.from_numpy(state.weights)), study, state.job.held_out)
        overall, sites, histogram = _evaluation(federation, study, roster, checkpoint)
        absent = Metrics(n=None, note=f"Took no part: fewer than {study.min_group} usable subjects.")
        solved = study.training.strategy == "lbfgs"
        results = RunResults(
            model=study.model.name,
            evaluate=study.evaluate,
            label=study.label,
            overall=overall,
            sites={site: sites.get(site, absent) for site in federation.sites},
            rounds=checkpoint.round,
            converged=all(state.converged for state in checkpoint.jobs) if solved else None,
            seconds=round(time.monotonic() - origin, 2),
            score_histogram=histogram,
            curves=[_curve(state) for state in checkpoint.jobs],
        )
        write_atomically(folder.results, results.model_dump_json(indent=1))

    return app


def _evaluation(federation: Federation, study: Study, roster: Roster, checkpoint: Checkpoint) -> Evaluation:
    if study.evaluate == "loso":
        return evaluate(federation, study, roster, checkpoint.jobs)
    note = "Not evaluated: no subject was held out."
    sites = {site: Metrics(n=cohort.subjects, note=note) for site, cohort in roster.items()}
    return Evaluation(OverallMetrics(n=checkpoint.jobs[0].job.subjects, note=note), sites, None)


def _curve(state: JobState) -> Curve:
    terms = dict(zip(Losses._fields, state.losses.T.round(6).tolist(), strict=True))
    return Curve(held_out=state.job.held_out, **terms)
