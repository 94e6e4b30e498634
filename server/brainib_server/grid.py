"""What the simulation's ``Grid`` and the SuperLink's have in common."""

import math
import time
from collections.abc import Iterable

from flwr.app import Context, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run


def identify(message: Message, message_id: str) -> str:
    """Give a message its ID, and return that. Flower has no setter for it; its own grids do the same."""
    message.metadata.__dict__["_message_id"] = message_id
    return message_id


class PollingGrid(Grid):
    """A grid with a run of its own, whose ``pull_messages`` waits a moment for a reply."""

    PATIENCE_SECONDS = 0.2

    def context(self, node_id: int = SUPERLINK_NODE_ID) -> Context:
        """Return the context of the coordinator, or of a node."""
        return Context(run_id=self.run.run_id, node_id=node_id, node_config={}, state=RecordDict(), run_config={})

    def set_run(self, run: Run) -> None:
        raise TypeError("This grid starts its own run.")

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return [node.node_id for node in self.get_nodes()]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        waiting, replies = set(self.push_messages(messages)), []
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while waiting and time.monotonic() < deadline:
            for reply in self.pull_messages(waiting):
                waiting.remove(reply.metadata.reply_to_message_id)
                replies.append(reply)
        return replies
