"""The apps that stock Flower loads, through the shim that ``brainib coordinator flower-app`` writes.

Each imports its side only when it is called, since a stock SuperNode loads this module again for every message.
"""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from brainib_core.errors import BrainibError

server, client = ServerApp(), ClientApp()


@server.main()
def _conduct(grid: Grid, context: Context) -> None:
    from brainib.coordinator.running import resume

    config = context.run_config
    without = [name for name in str(config["without"]).split(",") if name.strip()]
    timeout = float(config["timeout"]) or None
    try:
        resume(str(config["out"]), without=without, timeout=timeout, grid=grid, folder=str(config["coordinator"]))
    except BrainibError as problem:  # Flower prints a traceback for any failure, and this one has no depth.
        raise BrainibError(str(problem)) from None


@client.query()
def _answer(message: Message, context: Context) -> Message:
    from brainib_client.agent.supernode import answer_for_public_data

    return answer_for_public_data(message, context)
