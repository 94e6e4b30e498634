"""Writing a study as a Flower app: a shim over the installed package, which holds no secret."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from brainib.configuration import configure
from brainib.coordinator import FOLDER
from brainib.coordinator.proposing import complete_study
from brainib.coordinator.running import claimed, proposal_for
from brainib.display import Display
from brainib.region_tables import Paths
from brainib_core import FLOWER_SWITCHES
from brainib_core.errors import BrainibError
from brainib_core.files import require_vacant, safe_file_name, write_atomically
from brainib_core.protocol.proposal import MIN_SITES, SOFTWARE, proposal_id
from brainib_server.folder import CoordinatorFolder
from brainib_server.run_folder import RunFolder

_MODULE = "brainib_study"
# Flower looks for an assignment to each name, so a bare import would not do.
_SHIM = "from brainib import flower_apps\n\nserver = flower_apps.server\nclient = flower_apps.client\n"


def flower_app(
    directory: str | Path,
    out: str | Path,
    *,
    preset: str | None = None,
    positive: str | None = None,
    negative: str | None = None,
    atlas: str | None = None,
    regions: int | Sequence[int] = (),
    study: str | Path | None = None,
    region_table: Paths = (),
    sites: Sequence[str] = (),
    min_sites: int = MIN_SITES,
    overwrite: bool = False,
    folder: str | Path = FOLDER,
    quiet: bool = False,
) -> Path:
    """Propose a study in ``out``, write the app with which ``flwr run`` conducts it, and return the app's path.

    The options are those of ``run``. The file ``study`` gives every other setting.
    """
    app, home, paths = Path(directory), CoordinatorFolder.open(folder), RunFolder(Path(out))
    if not (app / f"{_MODULE}.py").exists():
        require_vacant(app, "APP")
    if paths.path.resolve().is_relative_to(app.resolve()):
        raise BrainibError(f"Flower sends the app's folder to every stock SuperNode. Give an --out outside {app}.")
    configuration = configure(Path(study) if study else None, {"data": {"preset": preset}, "model": {"name": None}})
    wanted, keep_seed = (
        complete_study(configuration, positive, negative, atlas, regions, region_table),
        "seed" in configuration.recipe,
    )
    proposal = proposal_for(wanted, paths, home, sites, min_sites, keep_seed=keep_seed, overwrite=overwrite)
    with claimed(home, paths, proposal, region_table, overwrite=overwrite):
        (app / "nodes").mkdir(parents=True, exist_ok=True)
        write_atomically(app / f"{_MODULE}.py", _SHIM)
        write_atomically(app / "pyproject.toml", _project(home, paths))
        write_atomically(
            app / "flower.env", "".join(f"export {name}={value}\n" for name, value in FLOWER_SWITCHES.items())
        )
        commands = [f". {shlex.quote(str((app / 'flower.env').absolute()))}"]
        for card in proposal.roster:
            write_atomically(key := app / "nodes" / f"{safe_file_name(card.name)}.pub", card.node_openssh())
            commands.append(shlex.join(["flwr", "supernode", "register", str(key), "CONNECTION", "--name", card.name]))
    commands.append(shlex.join(["flwr", "run", str(app), "CONNECTION", "--stream"]))
    Display(quiet).say(
        "\n  ".join(
            [f"Wrote the app of study {proposal_id(proposal.text())}. Register each site once, then run it:", *commands]
        )
        + "\nLet the network reach only /v1/fleet/ of the SuperLink: its other routes run code for any caller."
    )
    return app


def _project(home: CoordinatorFolder, paths: RunFolder) -> str:
    config = {"coordinator": str(home.path.resolve()), "out": str(paths.path.resolve()), "without": "", "timeout": 0}
    components = {"serverapp": f"{_MODULE}:server", "clientapp": f"{_MODULE}:client"}
    # No dependencies, so that Flower has nothing to install.
    project = {"name": "brainib-study", "version": SOFTWARE, "description": "A brainib-fed study", "license": "MIT"}
    app = {"publisher": "brainib", "components": components, "config": config}
    return tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
