"""The ``brainib`` command. Each subcommand hands its options to the Python function of the same name."""

import atexit
import gc
import io
import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import brainib
from brainib.cli import coordinator, shared, site
from brainib.cli.shared import DATA, MACHINE, Out, Overwrite, Quiet, option, plain_errors

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # They can print local variables, and with them subjects' data.
    context_settings={"help_option_names": ["-h", "--help"]},
)
fetch = typer.Typer(help="Download public data.", no_args_is_help=True)
app.add_typer(site.app, name="site")
app.add_typer(coordinator.app, name="coordinator")
app.add_typer(fetch, name="fetch")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("brainib-fed"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Federated training of interpretable graph networks on fMRI."""


@app.command()
def demo(
    context: typer.Context,
    out: Annotated[
        Path | None, Option(help="The run's folder: brainib-demo, or brainib-demo-network.", show_default=False)
    ] = None,
    network: Annotated[
        bool, Option("--network", help="Run a coordinator and four sites as processes, over TLS on loopback.")
    ] = False,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Generate a synthetic four-site cohort and run the default study on it."""
    with plain_errors():
        brainib.demo(**context.params)


@app.command()
def simulate(
    context: typer.Context,
    scans: Annotated[list[Path], Option(help="A folder of images, time series or matrices. Repeat it for more views.")],
    participants: Annotated[Path, Option(help="The table of subjects, sites and labels (text or xlsx).")],
    out: Out,
    preset: shared.Preset = None,
    id_column: shared.IdColumn = None,
    site_column: shared.SiteColumn = None,
    label: shared.LabelColumn = None,
    positive: Annotated[str | None, option("The label's positive values.", DATA, "V[,V...]")] = None,
    negative: Annotated[str | None, option("Its negative values, if not just the other one.", DATA, "V[,V...]")] = None,
    ignore: shared.Ignore = None,
    atlas: shared.Atlas = None,
    layout: shared.Layout = None,
    values: shared.Values = None,
    files: shared.Files = None,
    tasks: shared.Tasks = None,
    raw: shared.Raw = None,
    repetition_time: shared.RepetitionTime = None,
    denoise: shared.Denoise = None,
    harmonize: shared.Harmonize = None,
    regress: shared.Regress = None,
    model: shared.Model = None,
    evaluate: shared.Evaluate = None,
    folds: shared.Folds = None,
    repeats: shared.Repeats = None,
    group_column: shared.GroupColumn = None,
    rounds: shared.Rounds = None,
    selection: shared.Selection = None,
    epsilon: shared.Epsilon = None,
    delta: shared.Delta = None,
    noise: shared.Noise = None,
    seed: shared.Seed = None,
    study: shared.StudyFile = None,
    explain: shared.Explain = None,
    region_table: shared.RegionTable = None,
    workers: shared.Workers = None,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    backend: Annotated[
        Literal["local", "ray"], option("Run the sites in this process (default) or on Ray.", MACHINE)
    ] = "local",
    ray_address: Annotated[
        str | None, option("An existing Ray cluster (default: RAY_ADDRESS, or a new local one).", MACHINE, "HOST:PORT")
    ] = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Train and evaluate a federated model, with every site simulated on this machine."""
    with plain_errors():
        brainib.simulate(**context.params)


@app.command()
def compare(
    context: typer.Context,
    study: Annotated[Path, Argument(help="A study file that lists models or a grid of settings.", metavar="STUDY")],
    scans: Annotated[list[Path] | None, option("A folder of scans, unless STUDY names them.", DATA)] = None,
    participants: Annotated[Path | None, option("The table of subjects, unless STUDY names it.", DATA)] = None,
    out: Annotated[Path | None, Option(help="The comparison's folder. By default, beside STUDY.")] = None,
    preset: shared.Preset = None,
    evaluate: shared.Evaluate = None,
    folds: shared.Folds = None,
    repeats: shared.Repeats = None,
    seed: shared.Seed = None,
    coordinator: Annotated[
        Path | None, Option(help="Run at this coordinator's sites instead of simulating.", metavar="FOLDER")
    ] = None,
    workers: shared.Workers = None,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Run several models or settings on the same splits, and test their differences."""
    with plain_errors():
        brainib.compare(**context.params)


@app.command()
def report(
    context: typer.Context,
    run: Annotated[Path, Argument(help="A finished run's folder.", metavar="RUN_DIR")],
    region_table: shared.RegionTable = None,
    quiet: Quiet = False,
) -> None:
    """Write a run's report, figures and tables again."""
    with plain_errors():
        brainib.report(**context.params)


@app.command()
def health(
    address: Annotated[str, Argument(help="127.0.0.1:9471 for a coordinator, and 127.0.0.1:9473 for a site.")],
) -> None:
    """Ask a running site or coordinator whether it is well, and exit with 0 if so."""
    from brainib_core.monitoring import is_serving

    with plain_errors():
        serving = is_serving(address)
    print("SERVING" if serving else "NOT_SERVING")
    raise typer.Exit(not serving)


@fetch.command()
def abide(
    out: Annotated[Path, Option(help="Where to put the files.")] = Path("data"),
    atlas: Annotated[Literal["aal", "ho"], Option(help="AAL-116 or Harvard-Oxford.")] = "aal",
    url: Annotated[str | None, Option(help="A mirror of the ABIDE_Initiative folder.")] = None,
) -> None:
    """Download ABIDE I's region time series (871 subjects; CC BY-NC-SA 3.0) through nilearn."""
    with plain_errors():
        scans, participants = brainib.fetch_abide(out, atlas=atlas, url=url)
    options = ["--preset", "abide", "--scans", str(scans), "--participants", str(participants), "--out", "run"]
    print("Cite Di Martino et al. 2014 and Craddock et al. 2013. Next:")
    print(f"  brainib simulate {shlex.join(options)}")


def main() -> None:
    """Run the command."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A site's name must not crash a terminal that lacks its letters.
        sys.stdout.reconfigure(errors="replace")
    shared.stop_on_signals()
    # Searching PyTorch's many objects for cycles, as they load and at the end, would take over a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    app(prog_name="brainib")
