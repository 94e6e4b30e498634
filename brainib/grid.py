"""A Flower ``Grid`` that delivers messages to ``ClientApp``s in this process."""

import itertools
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Self

from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from brainib_server.grid import PollingGrid, identify

_RUN_ID = 1


def enter_run() -> None:
    """Let this process create the messages of a simulation."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = _RUN_ID, 1, SUPERLINK_NODE_ID


class SimulatedGrid(PollingGrid):
    """One node for each named site, with no SuperLink."""

    def __init__(self, sites: Iterable[str]) -> None:
        enter_run()
        self._run = Run.create_empty(_RUN_ID)
        self._names = dict(enumerate(sites, start=SUPERLINK_NODE_ID + 1))
        self._message_ids = map(str, itertools.count(1))

    @property
    def run(self) -> Run:
        return self._run

    def get_nodes(self) -> Iterable[NodeInfo]:
        return [NodeInfo(node_id=node, name=name) for node, name in self._names.items()]

    def _identify(self, message: Message) -> str:
        return identify(message, next(self._message_ids))


class LocalGrid(SimulatedGrid):
    """Flower's simulation without Ray's start-up and serialisation.

    ``parallel`` sites are at work at once. Their threads only hand jobs to the sites' engine, so with more
    of them than it has workers the cores stay busy while one site finishes. Only the first few of the awaited
    messages are delivered, so that replies cannot pile up.
    """

    def __init__(self, apps: Mapping[str, ClientApp], parallel: int) -> None:
        super().__init__(apps)
        self._nodes = {node: (apps[name], self.context(node)) for node, name in self._names.items()}
        self._pool = ThreadPoolExecutor(parallel, "brainib-site")
        self._ahead = 2 * parallel
        self._queued: dict[str, Message] = {}
        self._pending: dict[str, Future[Message]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = {self._identify(message): message for message in messages}
        self._queued |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        waiting = {self._started(message_id): message_id for message_id in itertools.islice(message_ids, self._ahead)}
        ready, _ = wait(waiting, timeout=self.PATIENCE_SECONDS, return_when=FIRST_COMPLETED)
        return [self._pending.pop(waiting[future]).result() for future in ready]

    def _started(self, message_id: str) -> Future[Message]:
        if (message := self._queued.pop(message_id, None)) is not None:
            app, context = self._nodes[message.metadata.dst_node_id]
            self._pending[message_id] = self._pool.submit(app, message, context)
        return self._pending[message_id]
