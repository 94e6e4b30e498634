"""Running a study over the network: the simulation's ``ServerApp``, on the SuperLink's ``Grid``."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from flwr.serverapp import Grid

from brainib.configuration import configure, privacy_flags, study_flags, study_toml
from brainib.coordinator import FOLDER
from brainib.coordinator.proposing import complete_study, propose
from brainib.display import Display
from brainib.region_tables import Paths, as_paths, view_regions
from brainib.reporting import finish, note_setting
from brainib.results import Results
from brainib_core.documents import read_stored
from brainib_core.errors import BrainibError, listed
from brainib_core.files import exclusive, write_atomically
from brainib_core.protocol.identity import digest_of
from brainib_core.protocol.proposal import MIN_SITES, SOFTWARE, Proposal, proposal_id
from brainib_core.protocol.study import Study
from brainib_server.app import create_server_app
from brainib_server.checkpoint import Checkpoint
from brainib_server.folder import CoordinatorFolder
from brainib_server.grid import PollingGrid
from brainib_server.link.grid import LinkGrid
from brainib_server.link.state import LinkState
from brainib_server.link.stock_grid import StockGrid
from brainib_server.report.run import Setting
from brainib_server.run_folder import RunFolder
from brainib_server.seal import Seal
from brainib_server.status import read_status
from brainib_server.tracker import Tracker


def run(
    out: str | Path,
    *,
    preset: str | None = None,
    positive: str | None = None,
    negative: str | None = None,
    atlas: str | None = None,
    regions: int | Sequence[int] = (),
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
    sites: Sequence[str] = (),
    min_sites: int = MIN_SITES,
    timeout: float | None = None,
    overwrite: bool = False,
    folder: str | Path = FOLDER,
    quiet: bool = False,
) -> Results:
    """Offer a study to the sites, wait for their approval, and run it. The same call resumes it.

    Parameters
    ----------
    out
        The run's folder.
    preset, positive, negative
        The names of the two classes, or a data set that has them.
    atlas, regions
        The sites' atlas, or the number of regions in each view.
    denoise, harmonize, regress, model, evaluate, folds, repeats, group_column, rounds, selection, seed
        As for ``brainib.simulate``.
    epsilon, delta, noise, study, explain, region_table, overwrite
        The same. A simulation's ``study.toml`` names the classes and the views too.
    sites
        The roster. By default every enrolled site.
    min_sites
        Leave out an explanation whose sum would have fewer sites. Each site's policy must allow it.
    timeout
        Give up, losing nothing, when a site has owed a reply for this many seconds. By default the study waits.
    """
    flags = study_flags(
        model, evaluate, folds, repeats, group_column, rounds, seed, explain, denoise, harmonize, regress, selection
    ) | privacy_flags(epsilon, delta, noise)
    configuration = configure(Path(study) if study else None, flags | {"data": {"preset": preset}})
    wanted = complete_study(configuration, positive, negative, atlas, regions, region_table)
    paths, display = RunFolder(Path(out)), Display(quiet)
    return run_study(
        wanted,
        paths,
        Path(folder),
        display,
        keep_seed="seed" in configuration.recipe,
        overwrite=overwrite,
        sites=sites,
        min_sites=min_sites,
        timeout=timeout,
        region_table=region_table,
    )


def run_study(
    wanted: Study,
    paths: RunFolder,
    folder: Path,
    display: Display,
    *,
    keep_seed: bool,
    overwrite: bool,
    sites: Sequence[str] = (),
    min_sites: int = MIN_SITES,
    timeout: float | None = None,
    region_table: Paths = (),
) -> Results:
    """Run a complete study."""
    started, home = time.monotonic(), CoordinatorFolder.open(folder)
    with _sole_study(home):
        proposal = proposal_for(wanted, paths, home, sites, min_sites, keep_seed=keep_seed, overwrite=overwrite)
        return _conduct(home, paths, proposal, timeout, display, started, region_table, overwrite=overwrite)


def proposal_for(
    wanted: Study,
    paths: RunFolder,
    home: CoordinatorFolder,
    sites: Sequence[str],
    min_sites: int,
    *,
    keep_seed: bool,
    overwrite: bool,
) -> Proposal:
    """Return the proposal that ``paths`` holds if its terms are the same, and otherwise a new one."""
    before = _proposal_in(paths) if paths.proposal.exists() and not (overwrite and paths.results.exists()) else None
    roster = list({name.strip().casefold(): home.card(name) for name in sites}.values())
    if before and not keep_seed:
        wanted = wanted.model_copy(update={"seed": before.study.seed})
    if before and before.study == wanted and paths.has_checkpoint() and not (roster or overwrite):
        roster = list(before.roster)  # A site that has enrolled since is no reason to start again.
    roster = roster or list(home.cards().values())
    terms = wanted, set(roster), min_sites, SOFTWARE
    if before and (before.study, set(before.roster), before.min_sites, before.software) == terms:
        return before
    return propose(wanted, roster, home.begun(), keep_seed=keep_seed, min_sites=min_sites)


def resume(
    out: str | Path | None = None,
    *,
    without: Sequence[str] = (),
    timeout: float | None = None,
    grid: Grid | None = None,
    folder: str | Path = FOLDER,
    quiet: bool = False,
) -> Results:
    """Go on with the run in ``out``, by default the latest, after its last whole round.

    ``without`` names sites to leave behind. That is a new run, which the others must approve: it starts from round
    1 with other weights, so that no round is summed over two rosters. ``grid`` is the one that ``flwr run`` gives a
    ``ServerApp``, in place of the coordinator's own SuperLink.
    """
    started, home, display = time.monotonic(), CoordinatorFolder.open(folder), Display(quiet)
    if out is None:
        if not (latest := read_status(home).study):
            raise BrainibError("This coordinator has run no study. Start one with `brainib coordinator run`.")
        out = latest.out
    paths = RunFolder(Path(out))
    with _sole_study(home):
        proposal = _proposal_in(paths)
        if proposal.software != SOFTWARE:
            raise BrainibError(
                f"This run began with brainib-fed {proposal.software}. Install that, or start a new run."
            )
        leaving = {name.strip().casefold() for name in without}
        # A site that has already been left behind may be named again, since the same command must resume.
        known = {name.casefold() for other in (proposal, *home.begun()) for name in (*other.sites, *home.cards())}
        if unknown := leaving - known:
            raise BrainibError(
                f"There is no site called {listed(sorted(unknown))}. This run has {listed(proposal.sites)}."
            )
        staying = [card for card in proposal.roster if card.name.casefold() not in leaving]
        if changed := len(staying) < len(proposal.roster):
            if paths.results.exists():
                raise BrainibError(f"{paths.path} has finished. Start a new run with --site for each site that stays.")
            proposal = propose(proposal.study, staying, home.begun(), keep_seed=False, min_sites=proposal.min_sites)
            display.say("Fewer sites make a new run: it starts from round 1, once each of them has approved it.")
        return _conduct(home, paths, proposal, timeout, display, started, grid=grid, overwrite=changed)


def _sole_study(home: CoordinatorFolder) -> AbstractContextManager[None]:
    return exclusive(home.study_lock, "A study is already running. `brainib coordinator status` shows it.")


def _proposal_in(paths: RunFolder) -> Proposal:
    if not paths.proposal.is_file():
        raise BrainibError(f"{paths.path} holds no deployed run. Start one with `brainib coordinator run`.")
    return read_stored(Proposal, paths.proposal)


@contextmanager
def claimed(
    home: CoordinatorFolder, paths: RunFolder, proposal: Proposal, region_table: Paths, *, overwrite: bool
) -> Iterator[None]:
    """Hold the run's folder, with all that ``resume`` needs written in it."""
    study = proposal.study
    identity = {
        "settings": study.digest(),
        "sites": digest_of("roster", *(card.signature for card in proposal.roster)).hex(),
        "--min-sites": str(proposal.min_sites),
        "software version": SOFTWARE,
    }
    same_views = paths.setting.exists() and paths.proposal.exists() and _proposal_in(paths).study.views == study.views
    known = read_stored(Setting, paths.setting).regions if same_views else ()  # A resumed run keeps its tables.
    with paths.claim(identity, [home.path, *as_paths(region_table)], overwrite=overwrite, proposal=proposal.text()):
        if not paths.results.exists():
            write_atomically(paths.study, study_toml(study))
            note_setting(paths, study, view_regions(study, region_table, known))
        yield


def _conduct(
    home: CoordinatorFolder,
    paths: RunFolder,
    proposal: Proposal,
    timeout: float | None,
    display: Display,
    started: float,
    region_table: Paths = (),
    *,
    grid: Grid | None = None,
    overwrite: bool,
) -> Results:
    study = proposal.study
    with claimed(home, paths, proposal, region_table, overwrite=overwrite):
        if paths.results.exists():
            display.say(f"{paths.path} already holds this run, finished. Nothing was changed.")
        else:
            display.say(
                f"Study {proposal_id(proposal.text())}: {study.model.name}, {study.label.positive} against "
                f"{study.label.negative}, seed {study.seed}, at {listed(proposal.sites, 20)}."
            )
            if proposal.contributors < MIN_SITES:
                display.say(
                    f"Only {proposal.contributors} of the sites add to a sum. Unless its policy allows that, each must "
                    "approve with --accept-exposure."
                )
            with _reaching(home, proposal, grid) as sites:
                _federate(home, paths, proposal, sites, timeout, display, started)
        finish(paths, region_table)
    results = Results(paths.path)
    display.results(study, results.record, paths.path)
    return results


@contextmanager
def _reaching(home: CoordinatorFolder, proposal: Proposal, stock: Grid | None) -> Iterator[PollingGrid]:
    if stock:
        with exclusive(home.link_lock, "`brainib coordinator start` is running. Stop it to use a stock SuperLink."):
            yield StockGrid(stock, home, proposal.roster)
        return
    state = LinkState(home.database)
    try:
        yield LinkGrid(state, proposal.roster)
    finally:
        state.end_run()


def _federate(
    home: CoordinatorFolder,
    paths: RunFolder,
    proposal: Proposal,
    grid: PollingGrid,
    timeout: float | None,
    display: Display,
    started: float,
) -> None:
    seal = Seal(proposal, home.signing_key())
    tracker = Tracker(home, proposal, paths.path, display.say, timeout)
    error: str | None = "It was interrupted."
    try:
        with display.rounds(proposal.study, resuming=paths.has_checkpoint()) as show:

            def on_round(stage: str, checkpoint: Checkpoint) -> None:
                if stage in ("selection", "model"):
                    tracker.completed(checkpoint.round, selecting=stage == "selection")
                show(stage, checkpoint)

            create_server_app(proposal.study, paths, on_round, display.say, started, seal, tracker)(
                grid, grid.context()
            )
        error = None
    except BrainibError as problem:
        error = str(problem)
        raise
    finally:
        tracker.ended(error)
