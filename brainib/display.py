"""What a run shows in the terminal. Names from users' files are printed as text, never as markup."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Table
from rich.text import Text

from brainib.terminal import printable
from brainib_client.blocks import declared_subgroups
from brainib_client.cohort import Cohort
from brainib_client.exclusions import Exclusion
from brainib_client.lists import QUALITY_PAGE
from brainib_core.errors import listed
from brainib_core.evaluation.metrics import Metrics
from brainib_core.explain.plan import COVARIATES
from brainib_core.protocol.jobs import stages
from brainib_core.protocol.study import Study
from brainib_server.checkpoint import Checkpoint
from brainib_server.report.choices import on_choices, on_unvalidated
from brainib_server.report.features import on_adaptation
from brainib_server.report.finding import MORE_SIGNAL, finding, on_folds, on_lopsided_sites
from brainib_server.report.leakage import on_guarantee, on_membership
from brainib_server.results import RunResults
from brainib_server.run_folder import RunFolder

_COLUMNS = {
    "accuracy": "Acc.",
    "majority_rate": "Majority",
    "balanced_accuracy": "Bal. acc.",
    "sensitivity": "Sens.",
    "specificity": "Spec.",
    "f1": "F1",
    "auc": "AUC",
}
_HEADLINES = {
    "auc": "AUC",
    "within_site_auc": "Within-site AUC",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "site_mean_accuracy": "Site-mean accuracy",
}
_STAGES = {
    "selection": "Training the inner folds, which choose the settings.",
    "baseline": "Training the linear baseline.",
    "halves": "Training on halves of the sites, to see whether the explanation repeats.",
    "explain": "Explaining.",
}
_LOG_SECONDS, _LOG_WIDTH = 15, 200


class Display:
    """Progress and results, or nothing at all if ``quiet``."""

    def __init__(self, quiet: bool) -> None:
        self._console = Console(quiet=quiet, markup=False, highlight=False, emoji=False)

    def say(self, text: str) -> None:
        """Print a line."""
        self._console.print(printable(text), soft_wrap=True)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Print a table. A log file gets every row on one line."""
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for title in header:
            table.add_column(title, overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(str(cell))) for cell in row))
        if not self._console.is_terminal:
            self._console.width = _LOG_WIDTH
        self._console.print(table)

    @contextmanager
    def progress(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        """Show a bar with the time left, and yield the function that sets how much is done.

        A log file gets a line now and then instead.
        """
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            "elapsed,",
            TimeRemainingColumn(),
            "left",
        )
        live = self._console.is_interactive
        bar = Progress(
            TextColumn(title),
            *columns,
            console=self._console,
            transient=True,
            disable=not live,
            refresh_per_second=2,
            speed_estimate_period=600,
        )
        task, logged, first = bar.add_task(title, total=total), time.monotonic(), True

        def update(done: int) -> None:
            nonlocal logged, first
            if first:  # What a resumed run had done before says nothing about its speed.
                bar.reset(task, completed=done)
                first = False
            bar.update(task, completed=done)
            if not live and time.monotonic() - logged > _LOG_SECONDS and (left := bar.tasks[0].time_remaining):
                logged = time.monotonic()
                self.say(f"{title} {done}/{total}, {left // 60:.0f}:{left % 60:02.0f} left")

        with bar:
            yield update

    @contextmanager
    def rounds(self, study: Study, *, resuming: bool) -> Iterator[Callable[[str, Checkpoint], None]]:
        """Show each stage's progress, and yield the function to call with the stage and each checkpoint."""
        solvers = {str(stage): settings.training.strategy == "lbfgs" for stage, settings in stages(study).items()}
        bars: dict[str, Callable[[int], None]] = {}
        with ExitStack() as shown:

            def on_round(stage: str, checkpoint: Checkpoint) -> None:
                if stage not in bars:
                    shown.close()
                    if stage in _STAGES or bars:
                        self.say(_STAGES.get(stage, "Training the model and its folds."))
                    if resuming and checkpoint.round and stage in ("selection", "model"):
                        self.say(f"Resuming after round {checkpoint.round}.")
                    if stage not in solvers:
                        return
                    # The solver stops when it has converged, so its rounds say nothing about the time left.
                    bar = ("Converged", len(checkpoint.jobs)) if solvers[stage] else ("Round", study.training.rounds)
                    bars[stage] = shown.enter_context(self.progress(*bar))
                bars[stage](sum(job.converged for job in checkpoint.jobs) if solvers[stage] else checkpoint.round)

            yield on_round

    def cohort(
        self,
        study: Study,
        cohorts: Mapping[str, Cohort],
        exclusions: Sequence[tuple[str, Exclusion]],
        folder: Path,
    ) -> None:
        """Say who takes part, by class name, and who does not and why."""
        active = [cohort for cohort in cohorts.values() if cohort.people() >= study.min_group]
        size = sum(len(cohort.rows) for cohort in active)
        positives = sum(int(cohort.labels.sum()) for cohort in active)
        self.say(
            f"{size} subjects at {len(active)} site{'s' * (len(active) != 1)}, {listed(study.regions)} regions. "
            f"Positive class: {study.label.positive} ({positives}). "
            f"Negative class: {study.label.negative} ({size - positives})."
        )
        stored = (cohort.store.manifest.subjects[row] for cohort in active for row in cohort.rows)
        if gaps := sum(any(scan.missing_regions for scan in subject.scans) for subject in stored):
            self.say(
                f"{gaps} of them have flat or missing regions, whose edges count as missing ({folder}/quality.csv)."
            )
        self.division(study, active)
        self.covariates(study, list(cohorts.values()))
        self.exclusions([case for _, case in exclusions], folder)
        self.say(f"Check the scans' quality in {folder / QUALITY_PAGE}.")

    def division(self, study: Study, cohorts: Sequence[Cohort]) -> None:
        """Say how the subjects are split into blocks and subgroups."""
        if not cohorts:
            return
        codes, size = cohorts[0].codes, sum(len(cohort.rows) for cohort in cohorts)
        if codes.group:
            self.say(f"{codes.group} makes {sum(cohort.people() for cohort in cohorts)} groups, which stay together.")
        if blocks := sum(int(cohort.blocks.max()) + 1 for cohort in cohorts if cohort.blocks is not None):
            folds = "folds" if study.in_blocks else "the inner folds"
            self.say(f"Subjects move between {folds} in {blocks} fixed blocks of {study.min_group} or more.")
        if study.subgroups:
            declared = np.concatenate([declared_subgroups(cohort, study) for cohort in cohorts])
            shown = sum(int((cohort.subgroups >= 0).sum()) for cohort in cohorts if cohort.subgroups is not None)
            counts = (f"{(declared == at).sum()} {name}" for at, name in enumerate(study.subgroup_names))
            self.say(f"Subgroups by {codes.subgroup}: {listed(counts, 20)}; {(declared < 0).sum()} in none.")
            if hidden := size - int((declared < 0).sum()) - shown:
                self.say(f"{hidden} of them count in no subgroup's figures, since a group under min_group would show.")

    def covariates(self, study: Study, cohorts: Sequence[Cohort]) -> None:
        """Say which columns hold the covariates, what they are used for, and how many values are unusable."""
        if (columns := cohorts[0].codes.covariates) is None:
            return
        unknown = np.isnan(np.concatenate([cohort.covariates() for cohort in cohorts])).sum(axis=0)
        parts = []
        for name, count in zip(COVARIATES, unknown.tolist(), strict=True):
            gaps = f"; {count} missing or unreadable, taken as the site's mean" if count else ""
            if study.explain.enabled or name in study.features.regress:
                parts.append(f"{name} ({columns[name]}{gaps})" if name in columns else f"{name} (no column)")
        uses = ["the edges' effects and the comparison with the model"] * study.explain.enabled
        uses += [f"regressing out {listed(study.features.regress)}"] if study.features.regress else []
        self.say(f"Covariates: {listed(parts)}. They are for {', and for '.join(uses)}. data.covariates names others.")

    def exclusions(self, exclusions: Sequence[Exclusion], folder: Path | None) -> None:
        """Count the exclusions by reason. ``folder`` has their full list."""
        by_reason = defaultdict(list)
        for case in exclusions:
            by_reason[case.reason].append(case)
        if by_reason:
            self.say(f"Left out ({folder}/exclusions.csv):" if folder else "Left out:")
        for reason, cases in by_reason.items():
            names = listed((case.subject or case.detail for case in cases), 3)
            example = f" ({cases[0].detail})" if cases[0].subject else ""
            self.say(f"  {len(cases)} {reason}: {names}{example}")

    def results(self, study: Study, results: RunResults, folder: Path) -> None:
        """Print the table of held-out figures and the headline ones with their intervals."""
        by_site = {} if results.privacy else results.sites
        if results.evaluate != "none" and by_site:
            title = "Held-out site" if results.evaluate == "loso" else "Site"
            self._table(title, results.sites, results.overall)
        if results.subgroups:
            self._table("Subgroup", results.subgroups)
        notes = defaultdict(list)
        for site, metrics in (*by_site.items(), *results.subgroups.items(), ("Overall", results.overall)):
            notes[metrics.note].append(site)
        for note, sites in notes.items():
            if note:
                self.say(f"{listed(sites)}: {note}")
        overall = results.overall
        for name, title in _HEADLINES.items():
            if interval := overall.confidence_intervals.get(name):
                beside = f"; majority rate {_figure(overall.majority_rate)}" if name == "accuracy" else ""
                figure = _figure(getattr(overall, name))
                self.say(f"{title:<19}{figure}  (95% CI {interval[0]:.3f} to {interval[1]:.3f}{beside})")
        chosen = on_choices(study, results), on_unvalidated(study, results)
        for line in filter(
            None, (on_adaptation(study), on_lopsided_sites(study, results), *on_folds(study, results), *chosen)
        ):
            self.say(line)
        if results.converged is False:
            self.say(f"The solver had not converged after {results.rounds} rounds. Raise --rounds.")
        remedy = MORE_SIGNAL * bool(results.privacy and results.overall.auc is None and results.evaluate != "none")
        for line in filter(None, (on_membership(results), on_guarantee(results), finding(results).headline, remedy)):
            self.say(line)
        rounds = f"{results.rounds} round{'s' * (results.rounds > 1)}"
        self.say(f"{results.model}: {rounds}, {results.seconds:.0f} s. Results are in {folder}.")
        self.say(f"Open {RunFolder(folder).report} in a browser.")

    def _table(self, heading: str, rows: Mapping[str, Metrics], overall: Metrics | None = None) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        table.add_column(heading, overflow="fold")
        for title in ("n", *_COLUMNS.values()):
            table.add_column(title, justify="right", no_wrap=True)

        def cells(metrics: Metrics) -> list[str]:
            return [str(metrics.n or "-"), *(_figure(getattr(metrics, name)) for name in _COLUMNS)]

        for site, metrics in rows.items():
            table.add_row(Text(printable(site)), *cells(metrics))
        if overall:
            table.add_row("Overall", *cells(overall), style="bold")
        self._console.print(table)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
