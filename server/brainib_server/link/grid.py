"""A Flower ``Grid`` over the SuperLink's state."""

import time
from collections.abc import Iterable, Sequence

from flwr.app import Message
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.run import Run

from brainib_core.protocol.identity import Card
from brainib_server.grid import PollingGrid
from brainib_server.link.state import LinkState

_POLL_SECONDS = 0.002


class LinkGrid(PollingGrid):
    """The roster's nodes, whether they are connected or not: a study waits for its sites."""

    def __init__(self, state: LinkState, roster: Sequence[Card]) -> None:
        self._state = state
        self._nodes = [NodeInfo(node_id=state.node(card), name=card.name) for card in roster]
        state.current_run()

    @property
    def run(self) -> Run:
        return self._state.current_run()

    def get_nodes(self) -> Iterable[NodeInfo]:
        return self._nodes

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return [self._state.send(message) for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        self._state.current_run()
        waiting, deadline = set(message_ids), time.monotonic() + self.PATIENCE_SECONDS
        while not (settled := self._state.settled(waiting)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return map(self._state.collect, settled)  # Each waits in its file until the one before has been added.
