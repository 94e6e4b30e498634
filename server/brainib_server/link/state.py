"""The SuperLink's SQLite state. Flower's private names and tables are used here alone on this side.

The SuperLink and the study process share this file, so there is no Control or Runtime API to protect.
On the network a message carries its content inline: one request each way, where Flower's object transfer takes nine.
"""

import contextlib
import logging
import math
import secrets
import sqlite3
import time
from pathlib import Path

from filelock import FileLock
from flwr.app import Message, RecordDict
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID, Status
from flwr.common.serde import message_from_proto, recorddict_from_proto, recorddict_to_proto
from flwr.proto import fleet_pb2, recorddict_pb2
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable.inflatable_object import is_valid_sha256_hash
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.config_loader import get_federation_manager, get_objectstore_linkstate_factories
from google.protobuf.message import DecodeError
from starlette.types import ASGIApp

from brainib_core.protocol.identity import Card
from brainib_server.grid import identify
from brainib_server.link.spool import Spool

_TASK_HEARTBEAT_SECONDS = 5


class LinkState:
    """Nodes, the current Flower run, and the messages in transit."""

    def __init__(self, database: Path) -> None:
        logging.getLogger("flwr").setLevel(logging.CRITICAL)  # It logs every message, and errors handled here.
        path = database.resolve()
        self._factory = get_objectstore_linkstate_factories(str(path), get_federation_manager())[1]
        with FileLock(path.with_name(".database.lock")):  # The first to come creates the tables.
            self._state = self._factory.state()
        # Flower's own look at a mailbox takes several queries and a write, which is too slow to poll.
        self._peek = sqlite3.connect(path, isolation_level=None, timeout=60)
        self._peek.execute("PRAGMA foreign_keys = ON")
        self._spool = Spool(path.with_name("spool"))
        self._run: Run | None = None
        self._beat = 0.0

    def superlink(self) -> ASGIApp:
        """Return Flower's SuperLink application on this state, with node authentication on."""
        from flwr.superlink.main import create_app  # Slow to load, and the study process does not need it.

        app = create_app()
        app.state.linkstate_factory, app.state.enable_supernode_auth = self._factory, True
        return app

    def node(self, card: Card) -> int:
        """Return a site's node ID, registering it at first sight."""
        pem = card.node_pem()
        if self._state.get_node_id_by_public_key(pem) is None:
            with contextlib.suppress(ValueError):  # The other process was faster.
                self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, pem, 0, name=card.name)
        node = self._state.get_node_id_by_public_key(pem)
        assert node is not None
        return node

    def sign_off(self, node: int) -> None:
        """Let a node connect again at once. Flower would make a killed one wait for its heartbeat to lapse."""
        self._state.deactivate_node(node)

    def version(self) -> int:
        """Return a number that changes whenever the state does."""
        return int(self._peek.execute("PRAGMA data_version").fetchone()[0])

    def owing(self) -> dict[int, str | None]:
        """Return the nodes that owe a reply, each with the ID of its message if that has been delivered."""
        rows = self._peek.execute(
            "SELECT dst_node_id, message_id, delivered_at FROM message_ins "
            "WHERE message_id NOT IN (SELECT reply_to_message_id FROM message_res)"
        )
        return {node % 2**64: message if delivered else None for node, message, delivered in rows}

    def redeliver(self, message_id: str) -> None:
        """Offer a message again. Flower delivers each once, even if the link broke on the way."""
        self._peek.execute("UPDATE message_ins SET delivered_at = '' WHERE message_id = ?", (message_id,))

    def with_content(self, pulled: bytes) -> bytes:
        """Complete the message, if any, in Flower's answer to a pull."""
        response = fleet_pb2.PullMessagesResponse.FromString(pulled)
        try:
            for message in response.messages_list:
                self._spool.fill(message.metadata.message_id, message.content, reply=False)
        except FileNotFoundError:  # Its run has just ended.
            return b""
        return bytes(response.SerializeToString())

    def without_content(self, node: int, pushed: bytes) -> bytes | None:
        """File a pushed reply's content and return the rest, or None if the node owes no such reply.

        Raises ``ValueError`` for anything but one message.
        """
        try:
            request = fleet_pb2.PushMessagesRequest.FromString(pushed)
        except DecodeError as error:
            raise ValueError from error
        (message,), (tree,) = request.messages_list, request.message_object_trees
        if tree != ObjectTree(object_id=message.metadata.message_id) or not is_valid_sha256_hash(tree.object_id):
            raise ValueError("its content is not inline")
        if not math.isfinite(message.metadata.created_at + message.metadata.ttl):  # SQLite would store NULL.
            raise ValueError("its times are no numbers")
        try:
            message_from_proto(message)  # The study process must not be the first to find that it cannot be decoded.
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError from error
        if (owed := self.owing().get(node)) != message.metadata.reply_to_message_id or not owed:
            return None
        runs = self._peek.execute("SELECT run_id FROM message_ins WHERE message_id = ?", (owed,)).fetchall()
        if any(run % 2**64 != message.metadata.run_id for (run,) in runs):
            raise ValueError("it names another run")
        self._spool.put(owed, message.content, reply=True)
        if message.HasField("content"):
            message.content.Clear()
        return bytes(request.SerializeToString())

    def current_run(self) -> Run:
        """Keep this process's Flower run alive, or start one in place of all earlier ones."""
        if self._run and time.monotonic() - self._beat < _TASK_HEARTBEAT_SECONDS:
            return self._run
        self._beat = time.monotonic()
        # Flower opens a session for each message's objects, and closes it only when they arrive. Here none do.
        self._peek.execute("DELETE FROM object_push_sessions WHERE expires_at < datetime('now')")
        if self._run and self._state.acknowledge_task_heartbeat(self._run.primary_task_id or 0):
            return self._run
        for earlier in self._state.get_run_info():
            if earlier.status.status != Status.FINISHED:
                self._state.stop_run(earlier.run_id)
            self._state.cleanup_run(earlier.run_id)
        self._spool.drop()
        run_id = self._state.create_run(None, None, None, {}, NOOP_FEDERATION_ID, None, None, TaskType.SERVER_APP)
        (self._run,) = self._state.get_run_info(run_ids=[run_id])
        task = self._run.primary_task_id or 0
        self._state.claim_task(task)
        self._state.activate_task(task)
        TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = run_id, task, SUPERLINK_NODE_ID
        return self._run

    def end_run(self) -> None:
        """Withdraw this process's messages."""
        if self._run:
            # An interrupt can leave Flower's transaction open. The next run then withdraws them.
            with contextlib.suppress(Exception):
                self._state.stop_run(self._run.run_id)
        self._peek.close()

    def send(self, message: Message) -> str:
        """Queue a message, and return its ID. Flower drops one for a node that has never connected."""
        message_id = identify(message, secrets.token_hex(32))
        self._spool.put(message_id, recorddict_to_proto(message.content), reply=False)
        message.content = RecordDict()
        session = self._state.start_session(message.metadata.run_id)
        self._state.store_message_and_object_tree(message, ObjectTree(object_id=message_id), session)
        return message_id

    def settled(self, message_ids: set[str]) -> set[str]:
        """Return those of the messages that have been answered or dropped."""
        rows = self._peek.execute(
            "SELECT message_id FROM message_ins WHERE message_id NOT IN (SELECT reply_to_message_id FROM message_res)"
        )
        return message_ids - {message for (message,) in rows}

    def collect(self, message_id: str) -> Message:
        """Take the reply to a settled message, or Flower's error, out of the state."""
        (reply,) = self._state.get_message_res({message_id}, self.current_run().run_id)
        self._state.delete_messages({message_id})
        for placeholder in (message_id, reply.metadata.message_id):
            self._state.object_store.delete(placeholder)
        if reply.has_content():
            self._spool.fill(message_id, content := recorddict_pb2.RecordDict(), reply=True)
            reply.content = recorddict_from_proto(content)
        self._spool.drop(message_id)
        return reply
