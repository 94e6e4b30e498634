"""The ``brainib`` command. Each subcommand hands its options to the Python function of the same name."""

import io
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

import brainib
from brainib.terminal import printable

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # They can print local variables, and with them subjects' data.
    context_settings={"help_option_names": ["-h", "--help"]},
)
fetch = typer.Typer(help="Download public data.", no_args_is_help=True)
app.add_typer(fetch, name="fetch")

Out = Annotated[Path, Option(help="The run's folder. The same command resumes an interrupted run.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run that the folder holds.")]
Quiet = Annotated[bool, Option("--quiet", help="Print errors only.")]
_DATA, _STUDY, _MACHINE = "Reading the data", "The study", "This machine"


def _option(text: str, panel: str, metavar: str | None = None) -> object:
    return Option(help=text, rich_help_panel=panel, metavar=metavar, show_default=False)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (brainib.BrainibError, OSError) as error:
        advice = ". Check the path, its permissions and the free space." if isinstance(error, OSError) else ""
        print(printable(f"Error: {error}{advice}"), file=sys.stderr)
        raise typer.Exit(1) from None
    except MemoryError:
        print("Error: out of memory. Try fewer --workers, or an atlas with fewer regions.", file=sys.stderr)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise typer.Exit(130) from None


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
def demo(out: Out = Path("brainib-demo"), overwrite: Overwrite = False, quiet: Quiet = False) -> None:
    """Generate a synthetic four-site cohort and run the default study on it."""
    with _plain_errors():
        brainib.demo(out, overwrite=overwrite, quiet=quiet)


@app.command()
def simulate(
    context: typer.Context,
    scans: Annotated[list[Path], Option(help="A folder of region time series. Repeat it for more views.")],
    participants: Annotated[Path, Option(help="The table of subjects, sites and labels (text or xlsx).")],
    out: Out,
    preset: Annotated[str | None, _option("A known data set's columns and codes: abide.", _DATA, "NAME")] = None,
    id_column: Annotated[str | None, _option("The column of subject IDs.", _DATA, "COLUMN")] = None,
    site_column: Annotated[str | None, _option("The column of sites.", _DATA, "COLUMN")] = None,
    label: Annotated[str | None, _option("The column to predict.", _DATA, "COLUMN")] = None,
    positive: Annotated[str | None, _option("The label's positive values.", _DATA, "V[,V...]")] = None,
    negative: Annotated[
        str | None, _option("Its negative values, if not just the other one.", _DATA, "V[,V...]")
    ] = None,
    ignore: Annotated[str | None, _option("Values whose subjects are left out.", _DATA, "V[,V...]")] = None,
    atlas: Annotated[str | None, _option("aal116 or power264. Otherwise regions are numbered.", _DATA, "NAME")] = None,
    layout: Annotated[
        str | None, _option("time-by-regions or regions-by-time, if files do not show it.", _DATA, "WAY")
    ] = None,
    model: Annotated[str | None, _option("brainib (default), brainib-paper or linear.", _STUDY, "NAME")] = None,
    evaluate: Annotated[str | None, _option("loso (leave one site out; default) or none.", _STUDY, "NAME")] = None,
    rounds: Annotated[int | None, _option("Rounds of training. The default depends on the model.", _STUDY, "N")] = None,
    seed: Annotated[int | None, _option("The seed of every random stream (default 0).", _STUDY, "N")] = None,
    study: Annotated[Path | None, _option("Further settings. Flags override it.", _STUDY, "FILE.toml")] = None,
    workers: Annotated[int | None, _option("Jobs that run at once (default: one a core).", _MACHINE, "N")] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"], _option("auto takes CUDA when present.", _MACHINE)] = "auto",
    precision: Annotated[
        Literal["auto", "float32", "bf16"], _option("auto takes bf16 where the hardware has it.", _MACHINE)
    ] = "auto",
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Train and evaluate a federated model, with every site simulated on this machine."""
    with _plain_errors():
        brainib.simulate(**context.params)


@fetch.command()
def abide(
    out: Annotated[Path, Option(help="Where to put the files.")] = Path("data"),
    atlas: Annotated[Literal["aal", "ho"], Option(help="AAL-116 or Harvard-Oxford.")] = "aal",
    url: Annotated[str | None, Option(help="A mirror of the ABIDE_Initiative folder.")] = None,
) -> None:
    """Download ABIDE I's region time series (871 subjects; CC BY-NC-SA 3.0) through nilearn."""
    with _plain_errors():
        scans, participants = brainib.fetch_abide(out, atlas=atlas, url=url)
    options = [
        "--preset",
        "abide",
        "--scans",
        str(scans),
        "--participants",
        str(participants),
        "--out",
        "run",
    ]
    print("Cite Di Martino et al. 2014 and Craddock et al. 2013. Next:")
    print(f"  brainib simulate {shlex.join(options)}")


def main() -> None:
    """Run the command."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A site's name must not crash a terminal that lacks its letters.
        sys.stdout.reconfigure(errors="replace")
    app(prog_name="brainib")
