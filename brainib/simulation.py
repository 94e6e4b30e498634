"""A whole federated study on one machine."""

import hashlib
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from brainib.configuration import configure, study_toml
from brainib.consortium import Consortium, gather
from brainib.display import Display
from brainib.grid import LocalGrid
from brainib.region_tables import Paths, as_paths, view_regions, with_cerebellum
from brainib.reporting import finish, note_setting
from brainib.results import Results
from brainib.site_folders import list_exclusions, prepare_sites
from brainib_client.app import create_client_app
from brainib_client.cohort import Cohort
from brainib_client.engine import Engine
from brainib_client.layout import Layout
from brainib_client.site import Site
from brainib_core.connectome.regions import Regions
from brainib_core.errors import BrainibError
from brainib_core.files import write_atomically
from brainib_core.protocol.study import Study
from brainib_core.threads import steady_pool
from brainib_core.training.hardware import DeviceChoice, Hardware, PrecisionChoice, choose_hardware
from brainib_server.app import create_server_app
from brainib_server.run_folder import RunFolder

Codes = str | int | Sequence[str | int]


def simulate(
    scans: Paths,
    participants: str | Path,
    out: str | Path,
    *,
    preset: str | None = None,
    id_column: str | None = None,
    site_column: str | None = None,
    label: str | None = None,
    positive: Codes | None = None,
    negative: Codes | None = None,
    ignore: Codes | None = None,
    atlas: str | None = None,
    layout: Layout | None = None,
    model: str | None = None,
    evaluate: str | None = None,
    rounds: int | None = None,
    seed: int | None = None,
    study: str | Path | None = None,
    explain: bool | None = None,
    region_table: Paths = (),
    workers: int | None = None,
    device: DeviceChoice = "auto",
    precision: PrecisionChoice = "auto",
    overwrite: bool = False,
    quiet: bool = False,
) -> Results:
    """Train and evaluate a federated model, with every site simulated on this machine.

    The same call resumes an interrupted run, and returns a finished one unchanged.

    Parameters
    ----------
    scans
        A folder of region time series, or several: each is one view of the subjects.
    participants
        The table of subjects, sites and labels.
    out
        The run's folder.
    preset
        A known data set's columns and codes: ``"abide"``.
    id_column, site_column, label
        The table's columns, where their names are not the usual ones.
    positive, negative, ignore
        The label's values for each class, and those whose subjects are left out.
    atlas
        ``"aal116"`` or ``"power264"``. Without one, regions are numbered.
    layout
        ``"time-by-regions"`` or ``"regions-by-time"``, where the files do not show which.
    model
        ``"brainib"`` (the default), ``"brainib-paper"`` or ``"linear"``.
    evaluate
        ``"loso"`` (the default) or ``"none"``.
    rounds, seed
        The number of rounds, and the seed of every random stream.
    study
        A TOML file with any of the settings in docs/settings.md. The arguments above override it.
    explain
        False leaves out the explanations and the linear baseline.
    region_table
        A table of the regions' names, networks and coordinates, or one for each view.
    workers
        How many jobs run at once; by default one a core. The result does not depend on it.
    device, precision
        By default CUDA when present, and bf16 where the hardware has it.
    overwrite
        Replace the run that ``out`` holds.
    quiet
        Print nothing.

    Returns
    -------
    Results
        The figures, as pandas tables.

    Raises
    ------
    BrainibError
        For input that cannot be used, with the cause and the next step.
    """
    started, display, folder = time.monotonic(), Display(quiet), RunFolder(Path(out))
    columns = {"id_column": id_column, "site_column": site_column, "label": label}
    codes = {"positive": positive, "negative": negative, "ignore": ignore}
    flags = {
        "seed": seed,
        "evaluate": evaluate,
        "model": {"name": model},
        "training": {"rounds": rounds},
        "explain": {"enabled": explain},
        "data": {"preset": preset, "atlas": atlas, "layout": layout} | columns | codes,
    }
    configuration = configure(Path(study) if study else None, flags)
    hardware = choose_hardware(device, precision, workers)
    folders = as_paths(scans)
    consortium = gather(folders, Path(participants), folder.path, configuration)
    regions = view_regions(consortium.study, region_table)
    consortium = replace(consortium, study=with_cerebellum(consortium.study, regions))
    settings = study_toml(consortium.study, configuration.data)
    with steady_pool(workers) as pool:
        identity = {
            "settings": hashlib.sha256(settings.encode()).hexdigest(),
            "data": consortium.data_digest(pool),
            "software version": version("brainib-fed"),
            "device or precision": str(hardware),
        }
        with folder.claim(identity, [*folders, Path(participants), *as_paths(region_table)], overwrite=overwrite):
            if folder.results.exists():
                display.say(f"{folder.path} already holds this run, finished. Nothing was changed.")
            else:
                write_atomically(folder.study, settings)
                cohorts = _prepare(consortium, regions, folder, pool, display)
                _federate(consortium.study, cohorts, folder, hardware, display, started)
            finish(folder, region_table)
    results = Results(folder.path)
    display.results(consortium.study, results.record, folder.path)
    return results


def _prepare(
    consortium: Consortium, regions: Sequence[Regions], folder: RunFolder, pool: Executor, display: Display
) -> dict[str, Cohort]:
    study, done = consortium.study, itertools.count(1)
    with display.progress("Reading scans", sum(map(len, consortium.sites.values()))) as update:
        cohorts = prepare_sites(folder.sites, consortium, pool, lambda: update(next(done)))
    exclusions = list_exclusions(folder.sites, consortium, cohorts)
    display.cohort(study, cohorts, exclusions, folder.sites)
    note_setting(folder, study, regions, [case.reason for _, case in exclusions])
    if any(len(cohort.rows) >= study.min_group for cohort in cohorts.values()):
        trained = (cohort.labels[cohort.trainable(study.min_group)] for cohort in cohorts.values())
        if len({bool(label) for labels in trained for label in labels}) < 2:
            raise BrainibError(
                "The subjects who can be trained on do not include both classes. Check --label and --positive. If a "
                "class is rare at every site, join sites (data.merge_sites) or lower min_group in a study file."
            )
    return cohorts


def _federate(
    study: Study,
    cohorts: dict[str, Cohort],
    folder: RunFolder,
    hardware: Hardware,
    display: Display,
    started: float,
) -> None:
    display.say(
        f"Training {study.model.name} with {study.training.strategy} ({hardware}, workers: {hardware.workers})."
    )
    resuming = folder.checkpoint.exists()
    with Engine(study, hardware) as engine, display.rounds(study, resuming=resuming) as on_round:
        sites = engine.run(lambda name: Site(name, cohorts[name], study, engine), cohorts)
        apps = {
            site.name: create_client_app(site.answer, cohorts[site.name].store.path / "errors.log") for site in sites
        }
        with LocalGrid(apps, hardware.workers + 1) as grid:
            create_server_app(study, folder, on_round, started)(grid, grid.context())
