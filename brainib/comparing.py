"""``brainib compare``: several models or settings on the same splits."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd
from pydantic import BaseModel

from brainib.candidates import Candidate, Plan, read_plan
from brainib.configuration import chosen_views, study_flags, study_toml
from brainib.consortium import gather
from brainib.coordinator.proposing import complete_study
from brainib.coordinator.running import run_study
from brainib.display import Display
from brainib.local_run import divided_for, federate, identity_of, prepare_cohorts
from brainib.references import reference_folds
from brainib.region_tables import Paths, as_paths
from brainib.reporting import finish, note_setting
from brainib.results import Results
from brainib_client.cohort import Cohort
from brainib_core.documents import overlay, read_stored, validate
from brainib_core.errors import BrainibError
from brainib_core.evaluation.metrics import Metrics
from brainib_core.files import safe_file_name, write_atomically
from brainib_core.model_header import read_header
from brainib_core.protocol.features import Features
from brainib_core.protocol.study import Study
from brainib_core.spreadsheets import write_csv
from brainib_core.threads import steady_pool
from brainib_core.training.hardware import DeviceChoice, Hardware, PrecisionChoice, choose_hardware
from brainib_server.comparison import fold_table, folds_of, overlap, summary_table
from brainib_server.run_folder import RunFolder

References = dict[str, dict[str, Metrics]]

_SHOWN = {"auc": "AUC", "accuracy": "Accuracy", "f1": "F1"}


class Comparison(NamedTuple):
    """``summary`` has a row for each model, ``folds`` one for each model and fold, and ``runs`` each one's results."""

    summary: pd.DataFrame
    folds: pd.DataFrame
    runs: dict[str, Results]


class _StoredReferences(BaseModel):
    version: Literal[1] = 1
    figures: References


def compare(
    study: str | Path,
    *,
    scans: Paths = (),
    participants: str | Path | None = None,
    out: str | Path | None = None,
    preset: str | None = None,
    evaluate: str | None = None,
    folds: int | None = None,
    repeats: int | None = None,
    seed: int | None = None,
    coordinator: str | Path | None = None,
    workers: int | None = None,
    device: DeviceChoice = "auto",
    precision: PrecisionChoice = "auto",
    overwrite: bool = False,
    quiet: bool = False,
) -> Comparison:
    """Run every model of a study file's ``[compare]`` on the same splits, and test each against the first.

    The same call resumes, and repeats no finished run. The other arguments are those of ``simulate``.

    Parameters
    ----------
    study
        A study file with a ``[compare]`` table.
    scans, participants
        The data to simulate on, unless that table names them.
    out
        The comparison's folder. By default it is beside the study file, and named after it.
    coordinator
        A coordinator's folder. Each model is then a study of its enrolled sites, which approve each.
    """
    path, display = Path(study), Display(quiet)
    plan = read_plan(
        path, study_flags(None, evaluate, folds, repeats, None, None, seed, None) | {"data": {"preset": preset}}
    )
    root = Path(out) if out else path.with_name(f"{path.stem}-comparison")
    if plan.candidates[0].configuration.recipe.get("evaluate") == "none":
        raise BrainibError("A comparison needs held-out subjects. Set evaluate to loso, kfold or holdout.")
    folders = {one.name: RunFolder(root / "runs" / safe_file_name(one.name)) for one in plan.candidates}
    if coordinator:
        references = _deploy(plan, folders, Path(coordinator), display, overwrite)
    else:
        plan = plan._replace(
            scans=as_paths(scans) or plan.scans, participants=Path(participants) if participants else plan.participants
        )
        references = _simulate(plan, root, folders, choose_hardware(device, precision, workers), display, overwrite)
    runs = {name: Results(folder.path) for name, folder in folders.items()}
    first = plan.candidates[0].name
    figures = {name: folds_of(run.record) for name, run in runs.items()}
    if not figures[first]:
        raise BrainibError(f"No fold has figures to compare. {folders[first].report} says why.")
    figures |= {f"{first}, {name}": own for name, own in references.items()}
    table = fold_table(figures, {name: run.record.validation for name, run in runs.items()})
    ratio = overlap(read_header(folders[first].model()).study, len(figures[first]), len(runs[first].record.sizes))
    summary = summary_table(table, ratio)
    for name, written in (("comparison", summary.reset_index()), ("folds", table)):
        write_csv(root / f"{name}.csv", list(written.columns), written.itertuples(index=False))
    _show(display, summary, root)
    return Comparison(summary, table, runs)


def _simulate(
    plan: Plan, root: Path, folders: Mapping[str, RunFolder], hardware: Hardware, display: Display, overwrite: bool
) -> References:
    if not (plan.scans and plan.participants):
        raise BrainibError("Say where the data are, with --scans and --participants, or give --coordinator.")
    home, configuration = RunFolder(root), plan.candidates[0].configuration
    inputs = [*plan.scans, plan.participants, plan.path]
    # The table is read once, so it must give the covariates that any of the models regresses out.
    features = (Features.model_validate(one.configuration.recipe.get("features", {})) for one in plan.candidates)
    needs = overlay(configuration.recipe, {"features": {"regress": [name for own in features for name in own.regress]}})
    consortium = gather(plan.scans, plan.participants, root, configuration._replace(recipe=needs))
    studies = {one.name: _on_its_views(consortium.study, one) for one in plan.candidates}
    if home.results.exists():
        raise BrainibError(f"{root} holds a run of its own. Choose another --out folder.")
    with steady_pool(hardware.workers) as pool, ExitStack() as claims:

        @cache
        def read() -> tuple[dict[str, Cohort], list[str]]:
            """The folder itself holds only the stores, which all runs share. It is cleared, and they are read anew."""
            claims.enter_context(home.claim({"comparison": ""}, inputs, overwrite=False))
            return prepare_cohorts(consortium, home.sites, pool, display)

        data = consortium.data_digest(pool)
        if overwrite or not all(folder.results.exists() for folder in folders.values()):
            read()
        for at, (name, study) in enumerate(studies.items(), start=1):
            display.say(f"{at} of {len(studies)}: {name}")
            folder, settings = folders[name], study_toml(study, configuration.data)
            with folder.claim(identity_of(settings, data, hardware), inputs, overwrite=overwrite):
                if not folder.results.exists():
                    cohorts, reasons = read()
                    write_atomically(folder.study, settings)
                    note_setting(folder, study, consortium.regions(study), reasons)
                    federate(study, divided_for(study, cohorts), folder, hardware, display, time.monotonic())
                finish(folder, ())
        name, study = next(iter(studies.items()))
        if not (plan.references and len((record := Results(folders[name].path).record).sizes) > 1):
            return {}
        if not (stored := folders[name].references).exists():
            display.say(f"Training {name} at each site alone, and on all data pooled.")
            figures = reference_folds(study, read()[0], hardware, record)
            write_atomically(stored, _StoredReferences(figures=figures).model_dump_json())
        return read_stored(_StoredReferences, stored).figures


def _deploy(plan: Plan, folders: Mapping[str, RunFolder], home: Path, display: Display, overwrite: bool) -> References:
    common = complete_study(plan.candidates[0].configuration, None, None, None, ())
    studies = {one.name: _on_its_views(common, one) for one in plan.candidates}
    first: Results | None = None
    for at, (name, study) in enumerate(studies.items(), start=1):
        display.say(f"{at} of {len(studies)}: {name}")
        sites: Sequence[str] = list(first.record.sites) if first else ()  # The same sites and seed: the same splits.
        results = run_study(study, folders[name], home, display, keep_seed=True, sites=sites, overwrite=overwrite)
        first = first or results
        if [fold.n for fold in folds_of(results.record).values()] != [
            fold.n for fold in folds_of(first.record).values()
        ]:
            raise BrainibError("A site's cohort changed between the models. Start again in another --out folder.")
    return {}


def _on_its_views(common: Study, candidate: Candidate) -> Study:
    views = chosen_views(common.views, candidate.views) if candidate.views else common.views
    given = {"evaluate": common.evaluate, "label": common.label, "views": views}
    return validate(Study, candidate.configuration.recipe | given, f"The settings of {candidate.name}")


def _show(display: Display, summary: pd.DataFrame, root: Path) -> None:
    def cells(row: Mapping[str, float]) -> list[str]:
        means = [f"{row[name]:.3f} ({row[f'{name}_sd']:.3f})" for name in _SHOWN]
        change = f"{row['auc_difference']:+.3f} ({row['auc_low']:+.3f} to {row['auc_high']:+.3f})"
        tested = [change, f"{row['auc_p_holm']:.3g}"] if not math.isnan(row["auc_difference"]) else ["", ""]
        return [cell.replace("+nan", "-").replace("nan", "-") for cell in (*means, *tested)]

    header = ["Model", *(f"{title} (SD)" for title in _SHOWN.values()), "AUC against the first (95% CI)", "p"]
    display.table(header, ([name, *cells(dict(row))] for name, row in summary.iterrows()))
    display.say(
        f"Means over {summary['folds'].iloc[0]} folds. Paired t-tests, corrected for the folds' overlap (Nadeau and "
        "Bengio); p is also adjusted for the number of comparisons (Holm)."
    )
    if "validation_auc" in summary and summary["validation_auc"].notna().any():
        display.say(f"The validation parts choose {summary['validation_auc'].idxmax()}.")
    display.say("The best test figure of several flatters its model: report them all.")
    display.say(f"The tables are in {root}, and each model's report in {root / 'runs'}.")
