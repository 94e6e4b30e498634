"""The SuperLink's process. The supervisor starts it as ``python -m brainib_server.link FOLDER``."""

import asyncio
import logging
import os
import signal
import socket
import ssl
import sys
import threading

import uvicorn

from brainib_core.addresses import split_address
from brainib_core.errors import BrainibError
from brainib_core.logs import log_to_terminal
from brainib_core.monitoring import serve_metrics
from brainib_server.folder import METRICS_PORT, CoordinatorFolder
from brainib_server.link.gateway import Gateway
from brainib_server.link.metrics import LinkMetrics
from brainib_server.link.state import LinkState
from brainib_server.supervisor import MISCONFIGURED

_MAX_CONNECTIONS = 4_096


def serve(folder: CoordinatorFolder) -> None:
    """Listen, tell the supervisor so, and serve until killed."""
    settings, metrics = folder.settings(), LinkMetrics(folder)
    host, port = split_address(settings.listen_address())
    gateway = Gateway(folder, LinkState(folder.database), metrics)
    config = uvicorn.Config(
        gateway,
        ssl_certfile=folder.server_key,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        limit_concurrency=_MAX_CONNECTIONS,
        timeout_keep_alive=120,
        timeout_graceful_shutdown=0,
    )
    config.load()
    assert config.ssl
    config.ssl.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise BrainibError(
            f"Cannot listen on {settings.listen_address()}: {os.strerror(error.errno or 0)}. Free that port, or "
            f"set listen in {folder.settings_file}."
        ) from None

    async def run() -> None:
        async with asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(gateway.watch())
            await uvicorn.Server(config).serve([listener])
            watcher.cancel()

    with serve_metrics(metrics.registry, settings.monitoring.metrics, METRICS_PORT):
        print("ready", flush=True)
        with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
            runner.run(run())


def _end_with_supervisor() -> None:
    sys.stdin.read()  # The pipe closes however the supervisor ends.
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    try:
        with log_to_terminal():
            serve(CoordinatorFolder.open(sys.argv[1]))
    except BrainibError as problem:
        print(problem, flush=True)
        os._exit(MISCONFIGURED)
