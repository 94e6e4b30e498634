"""The steps of a simulation, which ``simulate`` takes once and ``compare`` for each of its models."""

import hashlib
import itertools
import secrets
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

from flwr.clientapp import ClientApp

from brainib.consortium import Consortium
from brainib.display import Display
from brainib.grid import LocalGrid, SimulatedGrid
from brainib.site_folders import list_exclusions, prepare_sites
from brainib_client.app import create_client_app
from brainib_client.blocks import divided
from brainib_client.cohort import Cohort
from brainib_client.engine import Engine
from brainib_client.folds import Split
from brainib_client.gate import Roll
from brainib_client.private.site import PrivateSite
from brainib_client.site import Site
from brainib_core.errors import BrainibError
from brainib_core.files import write_atomically
from brainib_core.protocol.jobs import planned_jobs
from brainib_core.protocol.study import Study
from brainib_core.seeds import derive_seed
from brainib_core.training.hardware import Hardware
from brainib_server.app import create_server_app
from brainib_server.roster import require_sites
from brainib_server.run_folder import RunFolder

Backend = Callable[[Study, Mapping[str, Cohort], Hardware], AbstractContextManager[SimulatedGrid]]


def identity_of(settings: str, data: str, hardware: Hardware) -> dict[str, str]:
    """Return all that must be the same for a run to resume."""
    return {
        "settings": hashlib.sha256(settings.encode()).hexdigest(),
        "data": data,
        "software version": version("brainib-fed"),
        "device or precision": str(hardware),
    }


def prepare_cohorts(
    consortium: Consortium, folder: Path, pool: Executor, display: Display
) -> tuple[dict[str, Cohort], list[str]]:
    """Read the scans into ``folder``, and return each site's cohort and the reason for each exclusion."""
    study, done = consortium.study, itertools.count(1)
    with display.progress("Reading scans", sum(map(len, consortium.sites.values()))) as update:
        cohorts = prepare_sites(folder, consortium, pool, lambda: update(next(done)))
    cohorts = divided_for(study, cohorts)
    exclusions = list_exclusions(folder, consortium, cohorts)
    display.cohort(study, cohorts, exclusions, folder)
    if roll_of(study, cohorts).sites:
        _require_both_classes(study, cohorts)
    for site, cohort in cohorts.items():  # A hospital's store has the rows that the join left out, too.
        cohorts[site] = cohort._replace(exclusions=[*consortium.exclusions.get(site, ()), *cohort.exclusions])
    return cohorts, [case.reason for _, case in exclusions]


def roll_of(study: Study, cohorts: Mapping[str, Cohort]) -> Roll:
    """Return the sites that have enough subjects to take part."""
    return Roll([site for site, cohort in cohorts.items() if cohort.people() >= study.min_group])


def divided_for(study: Study, cohorts: Mapping[str, Cohort]) -> dict[str, Cohort]:
    """Give the subjects the blocks and subgroups that a study needs. A simulation draws them from the seed."""

    def secret(site: str, subject: str) -> str:
        return f"{derive_seed(study.seed, 'block', site, subject):020d}"

    sites = len(roll_of(study, cohorts).sites)
    return {
        site: divided(cohort._replace(blocks=None, subgroups=None), study, sites, partial(secret, site))
        for site, cohort in cohorts.items()
    }


def open_sites(
    study: Study, cohorts: Mapping[str, Cohort], engine: Engine, roll: Roll | None = None
) -> list[Site | PrivateSite]:
    """Load these sites' graphs. The ``roll`` is needed if the study has other sites too."""
    roll = roll or roll_of(study, cohorts)

    def opened(name: str) -> Site | PrivateSite:
        given = name, cohorts[name], study, engine, roll
        return PrivateSite(*given, _secret(cohorts[name])) if study.privacy else Site(*given)

    return engine.run_on_cores(opened, cohorts)


def client_apps(
    study: Study, cohorts: Mapping[str, Cohort], engine: Engine, roll: Roll | None = None
) -> dict[str, ClientApp]:
    """Open the sites, and return the app of each."""
    return {
        site.name: create_client_app(site.answer, cohorts[site.name].store.path / "errors.log")
        for site in open_sites(study, cohorts, engine, roll)
    }


@contextmanager
def in_process(study: Study, cohorts: Mapping[str, Cohort], hardware: Hardware) -> Iterator[SimulatedGrid]:
    """Run every site in this process."""
    with (
        Engine(study, hardware) as engine,
        LocalGrid(client_apps(study, cohorts, engine), hardware.workers + 1) as grid,
    ):
        yield grid


def federate(
    study: Study,
    cohorts: Mapping[str, Cohort],
    folder: RunFolder,
    hardware: Hardware,
    display: Display,
    started: float,
    backend: Backend = in_process,
) -> None:
    """Run the coordinator's app here, and each site's on the backend."""
    display.say(
        f"Training {study.model.name} with {study.training.strategy} ({hardware}, workers: {hardware.workers})."
    )
    resuming = folder.has_checkpoint()
    if study.privacy:  # No site tells its size, so those too small to approve a study stay away, as hospitals would.
        cohorts = {site: cohorts[site] for site in roll_of(study, cohorts).sites}
        require_sites(study, cohorts)
    with backend(study, cohorts, hardware) as grid, display.rounds(study, resuming=resuming) as on_round:
        create_server_app(study, folder, on_round, display.say, started)(grid, grid.context())


def _secret(cohort: Cohort) -> bytes:
    """Return the key of a simulated site's noise. It owes nothing to the seed, and lasts as long as the run."""
    if not (path := cohort.store.path / "secret").exists():
        write_atomically(path, secrets.token_bytes(32))
    return path.read_bytes()


def _require_both_classes(study: Study, cohorts: Mapping[str, Cohort]) -> None:
    trained = {site: cohort.trainable(study.min_group) for site, cohort in cohorts.items()}
    if len({bool(label) for site, cohort in cohorts.items() for label in cohort.labels[trained[site]]}) < 2:
        raise BrainibError(
            "The subjects who can be trained on do not include both classes. Check --label and --positive. If a "
            "class is rare at every site, join sites (data.merge_sites) or lower min_group in a study file."
        )
    sites = roll_of(study, cohorts).sites
    splits = {site: Split(site, sites, study, cohorts[site]) for site in sites}
    for job in planned_jobs(study, "model", sites, 1) if study.in_blocks and not study.privacy else ():
        seen: set[bool] = set()
        for site, split in splits.items():
            labels, blocks = cohorts[site].labels, cohorts[site].blocks
            assert blocks is not None
            seen |= set(labels[trained[site]][split.training(job, blocks[trained[site]])].tolist())
        if len(seen) < 2:
            raise BrainibError(
                f"There are too few subjects for --evaluate {study.evaluate}: they move between folds in blocks of "
                f"min_group = {study.min_group} of one class, and a fold would be left without a class to train on. "
                "Add subjects, or use --evaluate none."
            )
