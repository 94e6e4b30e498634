"""``brainib coordinator``."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from brainib import coordinator
from brainib.cli import shared
from brainib.cli.shared import STUDY, Quiet, option, plain_errors

app = typer.Typer(help="Enroll hospitals, and run studies with them.", no_args_is_help=True)

_OWN = "An institution's certificate"
Folder = Annotated[Path, Option(help="The coordinator's own folder.", envvar="BRAINIB_COORDINATOR")]
Certificate = Annotated[Path | None, option("The server's certificate, with any intermediates.", _OWN, "FILE.pem")]
Key = Annotated[Path | None, option("Its private key.", _OWN, "FILE.pem")]
Authority = Annotated[Path | None, option("The CA that sites are to trust.", _OWN, "FILE.pem")]
Preset = Annotated[str | None, option("A known data set's classes, as in abide.", STUDY, "NAME")]
Positive = Annotated[str | None, option("The positive class's name.", STUDY, "NAME")]
Negative = Annotated[str | None, option("The negative class's name.", STUDY, "NAME")]
Atlas = Annotated[str | None, option("aal116 or power264.", STUDY, "NAME")]
Regions = Annotated[list[int] | None, option("For another atlas, its size; one for each view.", STUDY, "N")]
Sites = Annotated[list[str] | None, Option("--site", help="A site that takes part. By default, all.", metavar="NAME")]
MinSites = Annotated[int, Option(help="Leave out an explanation whose sum would have fewer sites.", metavar="N", min=1)]
Timeout = Annotated[
    float | None, Option(help="Give up when a site is this late. By default, wait.", metavar="SECONDS", min=0)
]


@app.command()
def init(
    context: typer.Context,
    address: Annotated[str, Option(help="What sites dial. The port is 8443 unless given.", metavar="HOST:PORT")],
    listen: Annotated[str | None, Option(help="Where to listen, if that differs.", metavar="HOST:PORT")] = None,
    certificate: Certificate = None,
    key: Key = None,
    ca: Authority = None,
    folder: Folder = coordinator.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Make the coordinator's keys, CA and server certificate."""
    with plain_errors():
        coordinator.init(**context.params)


@app.command()
def enroll(
    context: typer.Context,
    card: Annotated[Path, Argument(help="The card.json that a site sent.")],
    out: Annotated[Path | None, Option(help="Where to write the kit. By default, kits/ in the folder.")] = None,
    folder: Folder = coordinator.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Admit a site, and write the kit to send back to it."""
    with plain_errors():
        coordinator.enroll(**context.params)


@app.command()
def start(context: typer.Context, folder: Folder = coordinator.FOLDER, quiet: Quiet = False) -> None:
    """Run the Flower SuperLink that sites connect to, until stopped."""
    with shared.service():
        coordinator.start(**context.params)


@app.command()
def run(
    context: typer.Context,
    out: shared.Out,
    preset: Preset = None,
    positive: Positive = None,
    negative: Negative = None,
    atlas: Atlas = None,
    regions: Regions = None,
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
    sites: Sites = None,
    min_sites: MinSites = 3,
    timeout: Timeout = None,
    overwrite: shared.Overwrite = False,
    folder: Folder = coordinator.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Offer a study to the sites, wait for their approval, and run it."""
    with plain_errors():
        coordinator.run(**context.params)


@app.command()
def flower_app(
    context: typer.Context,
    directory: Annotated[Path, Argument(help="Where to write the app.", metavar="APP")],
    out: shared.Out,
    preset: Preset = None,
    positive: Positive = None,
    negative: Negative = None,
    atlas: Atlas = None,
    regions: Regions = None,
    study: shared.StudyFile = None,
    region_table: shared.RegionTable = None,
    sites: Sites = None,
    min_sites: MinSites = 3,
    overwrite: shared.Overwrite = False,
    folder: Folder = coordinator.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Write a study as a Flower app, for `flwr run` on a stock SuperLink."""
    with plain_errors():
        coordinator.flower_app(**context.params)


@app.command()
def status(
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False, folder: Folder = coordinator.FOLDER
) -> None:
    """Show each site's contact, approval and round, and who is holding the study up."""
    with plain_errors():
        state = coordinator.status(folder=folder, quiet=as_json)
        if as_json:
            print(state.model_dump_json(indent=1, ensure_ascii=True))


@app.command()
def resume(
    context: typer.Context,
    out: Annotated[Path | None, Argument(help="The run's folder. By default, the latest.", metavar="[RUN]")] = None,
    without: Annotated[
        list[str] | None, Option(help="Start again without this site, once the others approve.", metavar="SITE")
    ] = None,
    timeout: Timeout = None,
    folder: Folder = coordinator.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Go on with a study after its last whole round."""
    with plain_errors():
        coordinator.resume(**context.params)


@app.command()
def remove(
    context: typer.Context,
    site: Annotated[str, Argument(help="The site's name.")],
    folder: Folder = coordinator.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Shut a site out at once."""
    with plain_errors():
        coordinator.remove(**context.params)


@app.command()
def renew(
    context: typer.Context,
    certificate: Certificate = None,
    key: Key = None,
    ca: Authority = None,
    folder: Folder = coordinator.FOLDER,
    quiet: Quiet = False,
) -> None:
    """Replace the server's certificate, without stopping a study."""
    with plain_errors():
        coordinator.renew(**context.params)
