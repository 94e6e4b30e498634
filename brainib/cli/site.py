"""``brainib site``."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from brainib import site
from brainib.cli import shared
from brainib.cli.shared import DATA, Quiet, option, plain_errors
from brainib_core.errors import BrainibError

app = typer.Typer(help="Take part in studies as a hospital.", no_args_is_help=True)

Folder = Annotated[Path, Option(help="The site's own folder.", envvar="BRAINIB_SITE")]
Study = Annotated[str | None, Argument(help="The start of a study's ID, or its proposal.json.", show_default=False)]


@app.command()
def init(
    context: typer.Context,
    name: Annotated[str, Option(help="The site's name in the consortium.")],
    scans: Annotated[
        list[Path] | None, option("A folder of images, time series or matrices; one for each view.", DATA)
    ] = None,
    participants: Annotated[Path | None, option("The table of subjects and labels (text or xlsx).", DATA)] = None,
    preset: shared.Preset = None,
    id_column: shared.IdColumn = None,
    site_column: shared.SiteColumn = None,
    label: shared.LabelColumn = None,
    classes: Annotated[
        list[str] | None,
        Option("--class", help="A class and its values, as autism=1,3.", rich_help_panel=DATA, metavar="NAME=V[,V...]"),
    ] = None,
    ignore: shared.Ignore = None,
    atlas: shared.Atlas = None,
    layout: shared.Layout = None,
    values: shared.Values = None,
    files: shared.Files = None,
    tasks: shared.Tasks = None,
    raw: shared.Raw = None,
    repetition_time: shared.RepetitionTime = None,
    denoise: shared.Denoise = None,
    proxy: Annotated[str | None, Option(help="An HTTPS proxy, as http://HOST:PORT.", metavar="URL")] = None,
    folder: Folder = site.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Make the site's keys, its public card and its site file."""
    with plain_errors():
        codes: dict[str, list[str]] = {}
        for given in classes or ():
            class_name, equals, values = given.partition("=")
            if not (equals and class_name.strip()):
                raise BrainibError(f"--class {given} is not NAME=VALUE. Write it as in --class autism=1.")
            codes.setdefault(class_name.strip(), []).extend(filter(None, map(str.strip, values.split(","))))
        context.params["classes"] = codes
        site.init(**context.params)


@app.command()
def join(
    context: typer.Context,
    kit: Annotated[Path, Argument(help="The kit that the coordinator sent.")],
    replace: Annotated[bool, Option("--replace", help="Accept another coordinator or CA than before.")] = False,
    folder: Folder = site.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Take the coordinator's kit."""
    with plain_errors():
        site.join(**context.params)


@app.command()
def prepare(
    context: typer.Context, workers: shared.Workers = None, folder: Folder = site.FOLDER, quiet: Quiet = False
) -> None:
    """Read the site's files into its store."""
    with plain_errors():
        site.prepare(**context.params)


@app.command()
def check(
    context: typer.Context,
    study: Study = None,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    folder: Folder = site.FOLDER,
) -> None:
    """Check data, device, certificate, clock and connection, and show what would leave."""
    with plain_errors():
        if failed := [finding.name for finding in site.check(**context.params) if not finding.ok]:
            raise BrainibError(f"These checks failed: {', '.join(failed)}. The lines marked PROBLEM say what to do.")


@app.command()
def start(
    context: typer.Context,
    workers: shared.Workers = None,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    folder: Folder = site.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Connect to the coordinator, and answer for approved studies until stopped."""
    with shared.service():
        site.start(**context.params)


@app.command()
def approve(
    context: typer.Context,
    study: Study = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask. It needs the whole ID or the file.")] = False,
    trim: Annotated[bool, Option("--trim", help="Leave out subjects who could be isolated by subtraction.")] = False,
    accept_exposure: Annotated[
        bool, Option("--accept-exposure", help="Take part with too few sites to hide this one's updates.")
    ] = False,
    accept_new_key: Annotated[
        list[str] | None, Option(help="A peer whose new fingerprint you have confirmed.", metavar="SITE")
    ] = None,
    folder: Folder = site.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Show a study in plain words, and ask whether the site takes part."""
    with plain_errors():
        site.approve(**context.params)


@app.command()
def withdraw(
    context: typer.Context,
    study: Annotated[str | None, Argument(help="The start of a study's ID. By default, every study.")] = None,
    folder: Folder = site.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Withdraw an approval, or decline an offer. Nothing more leaves for that study."""
    with plain_errors():
        site.withdraw(**context.params)


@app.command()
def audit(
    last: Annotated[int, Option(help="How many entries to show. All are verified.", metavar="N")] = 20,
    anchor: Annotated[str | None, Option(help="A hash from an earlier audit, to find.", metavar="HASH")] = None,
    as_json: Annotated[bool, Option("--json", help="Print every entry as a line of JSON.")] = False,
    folder: Folder = site.FOLDER,
) -> None:
    """Verify and show the log of every request, refusal and release."""
    with plain_errors():
        entries = site.audit(last=last, anchor=anchor, folder=folder, quiet=as_json)
        if as_json:
            print(*map(json.dumps, entries), sep="\n")


@app.command()
def forget(
    context: typer.Context,
    subject: Annotated[str, Argument(help="The subject's ID.", metavar="ID")],
    folder: Folder = site.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Erase a subject from the store for good, and list the studies affected."""
    with plain_errors():
        site.forget(**context.params)


@app.command()
def predict(
    context: typer.Context,
    model: Annotated[Path, Argument(help="A run's model.safetensors.", metavar="MODEL")],
    scans: Annotated[list[Path], Option(help="A scan or a folder of them; one for each view.")],
    out: Annotated[Path | None, Option(help="A folder for predictions.csv and subgraphs.csv.")] = None,
    participants: Annotated[
        Path | None, Option(help="A table of age, sex and motion, if the model needs them. By default, the site's.")
    ] = None,
    reference: Annotated[
        list[Path] | None, Option(help="The site's reference scans, the first time. By default, the store.")
    ] = None,
    refit: Annotated[bool, Option("--refit", help="Replace the site's frozen statistics.")] = False,
    region_table: shared.RegionTable = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the predictions in --out.")] = False,
    folder: Folder = site.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Score new subjects, here alone. This is research software, not a diagnostic device."""
    with plain_errors():
        site.predict(**context.params)
