"""``brainib report``, which also ends every run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from brainib.display import Display
from brainib.region_tables import Paths, view_regions
from brainib.results import Results
from brainib_core.connectome.regions import Regions
from brainib_core.files import exclusive, write_atomically
from brainib_core.protocol.study import Study
from brainib_server.report.run import Setting, load_run
from brainib_server.run_folder import RunFolder


def report(run: str | Path, *, region_table: Paths = (), quiet: bool = False) -> Path:
    """Write a finished run's ``report.html``, figures and tables again, and return the page's path.

    Parameters
    ----------
    run
        The run's folder. No site is asked anything.
    region_table
        A table of a view's regions, or one for each view. The run keeps it.
    """
    folder = RunFolder(Results(run).folder)
    with exclusive(folder.lock, f"Another command is using {run}. Wait for it."):
        finish(folder, region_table, again=True)
    Display(quiet).say(f"The report is {folder.report}.")
    return folder.report


def note_setting(
    folder: RunFolder, study: Study, regions: Sequence[Regions], reasons: Iterable[str] | None = None
) -> None:
    """Keep what the report needs and no site sends. ``reasons`` has one for each of a simulation's exclusions."""
    counts = {reason: count if count >= study.min_group else None for reason, count in sorted(Counter(reasons).items())}
    setting = Setting(
        regions=list(regions),
        synthetic=folder.synthetic.exists(),
        exclusions=None if reasons is None or study.privacy else counts,
    )
    write_atomically(folder.setting, setting.model_dump_json())


def finish(folder: RunFolder, region_table: Paths, *, again: bool = False) -> None:
    """Write the report, unless it is there and nothing has changed. Hold the folder's lock."""
    run = load_run(folder)
    regions = view_regions(run.study, region_table, run.setting.regions)
    if again or regions != run.setting.regions or not folder.report.exists():
        from brainib_server.report.page import write_report  # It loads matplotlib.

        setting = run.setting.model_copy(update={"regions": regions})
        write_report(replace(run, setting=setting), folder)
        write_atomically(folder.setting, setting.model_dump_json())
