"""A whole federated study on one machine."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from brainib.backends import BackendName, choose_backend
from brainib.configuration import configure, privacy_flags, study_flags, study_toml
from brainib.consortium import gather
from brainib.display import Display
from brainib.local_run import federate, identity_of, prepare_cohorts
from brainib.region_tables import Paths, as_paths, view_regions, with_cerebellum
from brainib.reporting import finish, note_setting
from brainib.results import Results
from brainib_client.layout import Layout
from brainib_client.matrices import Values
from brainib_core.files import write_atomically
from brainib_core.threads import steady_pool
from brainib_core.training.hardware import DeviceChoice, PrecisionChoice, choose_hardware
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
    atlas: Paths | None = None,
    layout: Layout | None = None,
    values: Values | None = None,
    files: str | Sequence[str] | None = None,
    tasks: str | Sequence[str] | None = None,
    raw: bool | None = None,
    repetition_time: float | None = None,
    denoise: str | None = None,
    harmonize: str | None = None,
    regress: str | Sequence[str] | None = None,
    model: str | None = None,
    evaluate: str | None = None,
    folds: int | None = None,
    repeats: int | None = None,
    group_column: str | None = None,
    rounds: int | None = None,
    selection: bool | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    noise: str | None = None,
    seed: int | None = None,
    study: str | Path | None = None,
    explain: bool | None = None,
    region_table: Paths = (),
    workers: int | None = None,
    device: DeviceChoice = "auto",
    precision: PrecisionChoice = "auto",
    backend: BackendName = "local",
    ray_address: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Results:
    """Train and evaluate a federated model, with every site simulated on this machine.

    The same call resumes an interrupted run, and returns a finished one unchanged.

    Parameters
    ----------
    scans
        A folder of images, region time series or connectivity matrices, or several: each is one view of the subjects.
    participants
        The table of subjects, sites and labels.
    out
        The run's folder.
    preset
        A known data set's columns and codes: ``"abide"``, ``"adhd200"``, ``"rest-meta-mdd"``, ``"srpbs"`` or ``"pnc"``.
    id_column, site_column, label
        The table's columns, where their names are not the usual ones.
    positive, negative, ignore
        The label's values for each class, and those whose subjects are left out.
    atlas
        ``"aal116"``, ``"power264"``, a label image or a table of coordinates. Images are read in each of several;
        time series take one for each view, as in ``"aal116,none"``, and without one their regions are numbered.
    layout
        ``"time-by-regions"`` or ``"regions-by-time"``, where the files do not show which. For matrices stored
        as vectors, ``"upper-triangle"`` or ``"lower-triangle"``.
    values
        ``"correlation"`` or ``"fisher-z"``, where matrices do not show which they hold.
    files, tasks
        Take only the files that fit these patterns, such as ``"*ses-1*"``, and only these tasks.
    raw
        Realign and normalise the images first. It needs the extra ``raw``.
    repetition_time
        In seconds, for images that have no sidecar with it.
    denoise
        The recipe for images: ``"standard"``, ``"brainib"``, ``"rest-meta-mdd"``, ``"mgin"`` or ``"none"``.
    harmonize
        ``"site"`` (the default: each site centres and scales its own edges), ``"combat"``, or ``"pooled"``, which
        scales a held-out site by the training sites' statistics.
    regress
        Any of ``"age"``, ``"sex"`` and ``"motion"``, which each site regresses out of its edges.
    model
        ``"brainib"`` (the default), ``"brainib-paper"``, ``"mgin"``, ``"mgin-paper"``, or a baseline: ``"linear"``,
        ``"svm"``, ``"mlp"``, ``"gcn"``, ``"gat"`` or ``"gin"``.
    evaluate
        ``"loso"`` (the default), ``"kfold"`` (the default for a single site), ``"holdout"`` or ``"none"``.
    folds, repeats
        The number of folds (10), and how often the subjects are split anew (once).
    group_column
        The column that names families or repeated scans, which no split separates.
    rounds, seed
        The number of rounds, and the seed of every random stream.
    selection
        Whether inner folds choose the penalties and the last round, and calibrate the score. By default they do for
        ``"brainib"`` only.
    epsilon, delta
        Differential privacy for each subject, over the whole study. The default is then ``"linear"`` with a holdout.
    noise
        ``"own"`` (the default), where each site adds all of the noise, or ``"shared"``, which relies on the others.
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
    backend
        ``"ray"`` runs the sites in Flower's Ray actors, with the same results. It needs the extra ``ray``.
    ray_address
        An existing Ray cluster, as ``"HOST:PORT"`` or ``"auto"``. By default ``RAY_ADDRESS``, or else a local one.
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
    flags = study_flags(
        model, evaluate, folds, repeats, group_column, rounds, seed, explain, denoise, harmonize, regress, selection
    ) | privacy_flags(epsilon, delta, noise)
    flags["data"] = {"preset": preset, "atlas": atlas, "layout": layout, "values": values} | columns | codes
    flags["data"] |= {"files": files or None, "tasks": tasks, "raw": raw, "repetition_time": repetition_time}
    configuration = configure(Path(study) if study else None, flags)
    hardware = choose_hardware(device, precision, workers)
    sites = choose_backend(backend, ray_address, workers, display.say)
    folders = as_paths(scans)
    consortium = gather(folders, Path(participants), folder.path, configuration, as_paths(region_table))
    regions = view_regions(consortium.study, region_table, consortium.regions(consortium.study))
    consortium = replace(consortium, study=with_cerebellum(consortium.study, regions))
    settings = study_toml(consortium.study, configuration.data)
    with steady_pool(workers) as pool:
        identity = identity_of(settings, consortium.data_digest(pool), hardware)
        with folder.claim(identity, [*folders, Path(participants), *as_paths(region_table)], overwrite=overwrite):
            if folder.results.exists():
                display.say(f"{folder.path} already holds this run, finished. Nothing was changed.")
            else:
                write_atomically(folder.study, settings)
                cohorts, reasons = prepare_cohorts(consortium, folder.sites, pool, display)
                note_setting(folder, consortium.study, regions, reasons)
                federate(consortium.study, cohorts, folder, hardware, display, started, sites)
            finish(folder, region_table)
    results = Results(folder.path)
    display.results(consortium.study, results.record, folder.path)
    return results
