"""The roster's sites on a stock SuperLink, through the ``Grid`` that ``flwr run`` gives a ``ServerApp``.

That grid lists only the nodes that are online, and delivers a message once, even if the link broke on the way.
"""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from brainib_core.protocol.identity import Card
from brainib_server.folder import CoordinatorFolder
from brainib_server.grid import PollingGrid, identify

_POLL_SECONDS = 0.1  # Each poll is a request to the SuperLink.
_ROLL_CALL_SECONDS = 1.0


@dataclass
class _Letter:
    """A message that awaits its reply, with Flower's ID for its latest copy and the sign-on that this was meant for."""

    message: Message
    copy: str = ""
    sign_on: tuple[int, str] | None = None


class StockGrid(PollingGrid):
    """Holds a message until its site is online, and sends it again whenever that site signs on anew."""

    def __init__(self, grid: Grid, folder: CoordinatorFolder, roster: Sequence[Card]) -> None:
        self._grid = grid
        self._folder = folder
        self._roster = dict(enumerate(roster, start=SUPERLINK_NODE_ID + 1))
        self._online: dict[int, NodeInfo] = {}
        self._called_at = -_ROLL_CALL_SECONDS
        self._letters: dict[str, _Letter] = {}
        self._message_ids = map(str, itertools.count(1))

    @property
    def run(self) -> Run:
        return self._grid.run

    def get_nodes(self) -> Iterable[NodeInfo]:
        return [NodeInfo(node_id=number, name=card.name) for number, card in self._roster.items()]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = []
        for message in messages:
            pushed.append(identify(message, next(self._message_ids)))
            self._letters[pushed[-1]] = _Letter(message)
        self._post()
        return pushed

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        self._post()
        copies = {copy: message_id for message_id in message_ids if (copy := self._letters[message_id].copy)}
        replies = []
        for reply in self._grid.pull_messages(list(copies)) if copies else ():
            if message_id := copies.pop(reply.metadata.reply_to_message_id, None):
                asked = self._letters.pop(message_id).message
                replies.append(
                    Message(reply.error, reply_to=asked)
                    if reply.has_error()
                    else Message(reply.content, reply_to=asked)
                )
        if not replies:
            time.sleep(_POLL_SECONDS)
        return replies

    def _post(self) -> None:
        if time.monotonic() - self._called_at > _ROLL_CALL_SECONDS:
            self._call_roll()
        due, copies = [], []
        for letter in self._letters.values():
            message, node = letter.message, self._online.get(letter.message.metadata.dst_node_id)
            if node and (sign_on := (node.node_id, node.last_activated_at)) != letter.sign_on:
                due.append((letter, sign_on))
                copies.append(
                    Message(message.content, node.node_id, message.metadata.message_type, ttl=message.metadata.ttl)
                )
        for (letter, sign_on), copy in zip(due, self._grid.push_messages(copies), strict=True):
            letter.copy, letter.sign_on = copy, sign_on if copy else None  # Flower gives no ID if the node has gone.

    def _call_roll(self) -> None:
        """Find each enrolled site's node: by the key on its card, or else, as for a stock SuperNode, by its name."""
        nodes = list(self._grid.get_nodes())
        by_key, by_name = {node.public_key: node for node in nodes}, {node.name: node for node in nodes}
        self._online, self._called_at = {}, time.monotonic()
        for number, card in self._roster.items():
            key = card.node_pem()
            if (node := by_key.get(key) or by_name.get(card.name)) and self._folder.card_file(key).exists():
                self._online[number] = node
                self._folder.note_contact(key)
