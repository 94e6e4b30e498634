"""The agent's loop: stay connected, and hand each message to the installed ``ClientApp``."""

import contextlib
import threading
import time
from collections.abc import Callable

from flwr.app import Context, Error, Message, RecordDict

from brainib_client.agent.connection import Connection, LinkDown, Untrusted
from brainib_client.agent.custodian import Custodian
from brainib_client.agent.metrics import SiteMetrics
from brainib_client.app import create_client_app
from brainib_client.folder import SiteFolder
from brainib_core.errors import BrainibError
from brainib_core.files import exclusive
from brainib_core.logs import log
from brainib_core.monitoring import serve_health, serve_metrics
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.fleet import HEARTBEAT_SECONDS
from brainib_core.protocol.requests import MESSAGE_TYPE
from brainib_core.training.hardware import Hardware

METRICS_PORT, HEALTH_PORT = 9472, 9473
_RETRY_SECONDS = (0.2, 5.0)


def run_agent(folder: SiteFolder, hardware: Hardware) -> None:
    """Serve until interrupted. A site that is not enrolled, or cannot trust the coordinator at first, stops."""
    settings, kit, metrics = folder.settings(), folder.kit(), SiteMetrics(folder)

    def count(direction: str, size: int) -> None:
        metrics.traffic.labels(direction).inc(size)

    with (
        exclusive(folder.agent_lock, f"The site in {folder.path} is already running."),
        serve_metrics(metrics.registry, settings.monitoring.metrics, METRICS_PORT),
        serve_health(settings.monitoring.health, HEALTH_PORT) as report,
        Connection(kit, folder.keys, settings.network.proxy, count) as connection,
        contextlib.closing(Custodian(folder, hardware, metrics)) as custodian,
    ):

        def on_connected(connected: bool) -> None:
            report(connected)
            metrics.connected.set(connected)

        log.info("Site %s is dialling %s.", folder.keys.name, kit.address)
        _Agent(folder, connection, custodian, on_connected).run()


class _Agent:
    def __init__(
        self, folder: SiteFolder, connection: Connection, custodian: Custodian, on_connected: Callable[[bool], None]
    ) -> None:
        self._connection = connection
        self._custodian = custodian
        self._on_connected = on_connected
        self._app = create_client_app(custodian.answer, folder.error_log)
        self._node: int | None = None
        self._ever_connected = False
        self._stopping = threading.Event()

    def run(self) -> None:
        threading.Thread(target=self._beat, name="brainib-heartbeat", daemon=True).start()
        pause, said = _RETRY_SECONDS[0], ""
        try:
            while True:
                try:
                    self._serve_one()
                    pause, said = _RETRY_SECONDS[0], ""
                    continue
                except Refusal as refusal:
                    self._custodian.turn_away(refusal)
                except LinkDown as problem:
                    if isinstance(problem, Untrusted) and not self._ever_connected:
                        raise
                    if str(problem) != said:
                        log.warning("%s Trying again.", said := str(problem))
                    self._node = None
                    self._on_connected(False)
                time.sleep(pause)
                pause = min(2 * pause, _RETRY_SECONDS[1])
        finally:
            self._stopping.set()
            if self._node is not None:
                with contextlib.suppress(BrainibError, Refusal):
                    self._connection.deactivate()

    def _serve_one(self) -> None:
        self._custodian.tidy()
        if self._node is None:
            self._node, self._ever_connected = self._connection.activate(), True
            self._on_connected(True)
            log.info("Connected.")
        if message := self._connection.receive():
            self._connection.send(self._reply(message, self._node))
        else:
            self._connection.rest()

    def _reply(self, message: Message, node: int) -> Message:
        if message.metadata.message_type == MESSAGE_TYPE and message.has_content():
            return self._app(message, Context(message.metadata.run_id, node, {}, RecordDict(), {}))
        self._custodian.turn_away(Refusal(Code.MALFORMED_REQUEST))
        return Message(Error(int(Code.MALFORMED_REQUEST), Code.MALFORMED_REQUEST.name), reply_to=message)

    def _beat(self) -> None:
        while not self._stopping.wait(HEARTBEAT_SECONDS):
            if self._node is not None:
                with contextlib.suppress(BrainibError, Refusal):  # The main loop meets the same trouble, and says so.
                    self._connection.heartbeat()
