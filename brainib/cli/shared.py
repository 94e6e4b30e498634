"""The options and the error handling that several commands have in common."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Annotated, Literal

import typer
from typer import Option

from brainib.terminal import printable
from brainib_core.errors import BrainibError

DATA, STUDY, MACHINE = "Reading the data", "The study", "This machine"


def option(text: str, panel: str, metavar: str | None = None) -> object:
    """Describe an option that is listed under a heading."""
    return Option(help=text, rich_help_panel=panel, metavar=metavar, show_default=False)


Out = Annotated[Path, Option(help="The run's folder. The same command resumes an interrupted run.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run that the folder holds.")]
Quiet = Annotated[bool, Option("--quiet", help="Print errors only.")]

Preset = Annotated[
    str | None,
    option("A known data set's columns and codes: abide, adhd200, rest-meta-mdd, srpbs or pnc.", DATA, "NAME"),
]
IdColumn = Annotated[str | None, option("The column of subject IDs.", DATA, "COLUMN")]
SiteColumn = Annotated[str | None, option("The column of sites.", DATA, "COLUMN")]
LabelColumn = Annotated[str | None, option("The column to predict.", DATA, "COLUMN")]
Ignore = Annotated[str | None, option("Values whose subjects are left out.", DATA, "V[,V...]")]
Atlas = Annotated[
    str | None,
    option("aal116, power264, a label image or a table of coordinates; several as in aal116,power264.", DATA, "NAME"),
]
Files = Annotated[list[str] | None, option("Take only files that fit, as in '*ses-1*'. Repeatable.", DATA, "PATTERN")]
Tasks = Annotated[
    str | None, Option("--task", help="Take only these tasks.", rich_help_panel=DATA, metavar="NAME[,NAME...]")
]
Raw = Annotated[
    bool | None,
    Option("--raw/--no-raw", help="Realign and normalise the images first.", rich_help_panel=DATA, show_default=False),
]
RepetitionTime = Annotated[float | None, option("For images that have no sidecar with it.", DATA, "SECONDS")]
Layout = Annotated[
    str | None,
    option("If files do not show it: time-by-regions, regions-by-time, upper-triangle or lower-triangle.", DATA, "WAY"),
]
Values = Annotated[str | None, option("correlation or fisher-z, if matrices do not show it.", DATA, "KIND")]

Denoise = Annotated[
    str | None,
    option("The recipe for images: standard (default), brainib, rest-meta-mdd, mgin or none.", STUDY, "NAME"),
]
Harmonize = Annotated[
    str | None,
    option("site (each centres its own edges; default), combat, or pooled (all scaled alike).", STUDY, "NAME"),
]
Regress = Annotated[str | None, option("Any of age, sex and motion, to regress out.", STUDY, "NAME[,NAME...]")]
Model = Annotated[
    str | None,
    option("brainib (default), brainib-paper, mgin, mgin-paper, linear, svm, mlp, gcn, gat or gin.", STUDY, "NAME"),
]
Evaluate = Annotated[str | None, option("loso (leave one site out; default), kfold, holdout or none.", STUDY, "NAME")]
Folds = Annotated[int | None, option("The number of folds in kfold (default 10).", STUDY, "K")]
Repeats = Annotated[int | None, option("How often kfold or holdout splits anew (default 1).", STUDY, "N")]
GroupColumn = Annotated[str | None, option("Families or repeated scans, which stay together.", STUDY, "COLUMN")]
Rounds = Annotated[int | None, option("Rounds of training. The default depends on the model.", STUDY, "N")]
Selection = Annotated[
    bool | None,
    Option(
        "--selection/--no-selection",
        help="Choose settings and calibrate on inner folds (default: on for brainib).",
        rich_help_panel=STUDY,
        show_default=False,
    ),
]
Epsilon = Annotated[float | None, option("Differential privacy for each subject, over the whole study.", STUDY, "E")]
Delta = Annotated[float | None, option("With --epsilon: its delta (default 1e-5).", STUDY, "D")]
Noise = Annotated[
    str | None, option("With --epsilon: own (each site adds all of it; default) or shared.", STUDY, "NAME")
]
Seed = Annotated[int | None, option("The seed of every random stream (default 0).", STUDY, "N")]
StudyFile = Annotated[Path | None, option("Further settings. Flags override it.", STUDY, "FILE.toml")]
Explain = Annotated[
    bool | None,
    Option(
        "--explain/--no-explain",
        help="Explanations and the linear baseline (default: on).",
        rich_help_panel=STUDY,
        show_default=False,
    ),
]
RegionTable = Annotated[list[Path] | None, option("The regions' names, networks and x, y, z.", STUDY, "FILE")]

Workers = Annotated[int | None, option("Jobs that run at once (default: one a core).", MACHINE, "N")]
Device = Annotated[Literal["auto", "cpu", "cuda"], option("auto takes CUDA when present.", MACHINE)]
Precision = Annotated[Literal["auto", "float32", "bf16"], option("auto takes bf16 where the hardware has it.", MACHINE)]


_received: list[int] = []


def stop_on_signals() -> None:
    """Make a service manager's stop as clean as Ctrl-C, and remember either."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        _received.append(number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # A shell's background job ignores Ctrl-C.
        signal.signal(signal.SIGINT, interrupt)


@contextmanager
def _as_interrupt() -> Iterator[None]:
    """Undo the disguise of an interrupt that struck inside a library, such as pydantic, that raises its own error."""
    try:
        yield
    except Exception:
        if _received:
            raise KeyboardInterrupt from None
        raise


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with a message and a status instead of a traceback."""
    try:
        with _as_interrupt():
            yield
    except (BrainibError, OSError) as error:
        advice = ". Check the path, its permissions and the free space." if isinstance(error, OSError) else ""
        print(printable(f"Error: {error}{advice}"), file=sys.stderr)
        raise typer.Exit(1) from None
    except MemoryError:
        print("Error: out of memory. Try fewer --workers, or an atlas with fewer regions.", file=sys.stderr)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise typer.Exit(130) from None


@contextmanager
def service() -> Iterator[None]:
    """Like ``plain_errors``, for a process whose proper end is an interrupt."""
    with plain_errors(), suppress(KeyboardInterrupt), _as_interrupt():
        yield
