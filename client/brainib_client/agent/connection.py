"""Dialling the SuperLink's Fleet API. Flower's private names are used here alone on this side.

Flower's own client fetches app bundles, follows redirects and reads replies of any size. This one does none of it.
The coordinator's gateway sends content inline. A stock SuperLink keeps it as objects, which travel apart.
"""

import base64
import contextlib
import secrets
import ssl
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any, Self

import httpx
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2, message_pb2
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.task_identity import TaskIdentity
from google.protobuf.message import DecodeError

from brainib_client.keys import SiteKeys
from brainib_core.errors import BrainibError
from brainib_core.protocol import fleet
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.fleet import ObjectRoute, Reason, Route
from brainib_core.protocol.identity import Kit
from brainib_core.protocol.requests import MAX_MESSAGE_BYTES, RECORD

_DECLARED_HEARTBEAT_SECONDS = 30  # Flower counts a node as lost after twice this.
# httpx would hang up after 5 s of computing, and shake hands again for every reply and heartbeat.
_KEEP_ALIVE_SECONDS = 50
_POLL_SECONDS = (0.05, 3.0)  # At a stock SuperLink, which holds no poll: in a study, and when idle.
_EXPIRED, _NOT_YET_VALID, _OTHER_HOST, _OTHER_IP = 10, 9, 62, 64  # OpenSSL's X509_V_ERR_ codes.
_CERTIFICATE_ADVICE = {
    _EXPIRED: "has expired. The coordinator runs `brainib coordinator renew`.",
    _NOT_YET_VALID: "is not valid yet. Check this machine's clock.",
    **dict.fromkeys((_OTHER_HOST, _OTHER_IP), "is for another host. Ask the coordinator for a new kit."),
}
_WRONG_CA = (
    "was not issued by the CA in this site's kit. Ask the coordinator for a new kit, and have any proxy that "
    "inspects TLS let this address through."
)


class LinkDown(BrainibError):
    """The coordinator cannot be reached just now."""


class Untrusted(LinkDown):
    """The certificate or the clock is wrong, which someone must mend."""


class SignOnRefused(LinkDown):
    """A stock SuperLink gives one answer for a key that it does not know and for a node that it counts as online."""


class Connection:
    """One node's calls. ``count`` is told the bytes that are sent and received."""

    def __init__(
        self, kit: Kit, keys: SiteKeys, proxy: str | None, count: Callable[[str, int], object] = lambda *_: None
    ) -> None:
        self.clock_ahead: float | None = None
        self.certificate: dict[str, Any] = {}
        self._address = kit.address
        self._keys = keys
        self._pem = keys.card.node_pem()
        self._count = count
        self._node = Node()
        self._stock = False
        self._asked_at = self._busy_at = time.monotonic()
        trust = ssl.create_default_context(cadata=kit.authority)  # The kit's CA, and none of the system's.
        trust.minimum_version, trust.keylog_filename = ssl.TLSVersion.TLSv1_3, None  # type: ignore[assignment]
        # Institutions' own CAs often lack extensions that the strict profile demands. The chain is verified without it.
        trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
        limits = httpx.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS)
        try:
            self._http = httpx.Client(base_url=f"https://{kit.address}", verify=trust, proxy=proxy, limits=limits)
        except ValueError, ImportError, httpx.InvalidURL:
            raise BrainibError("The proxy setting is unusable. Give network.proxy as http://HOST:PORT.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._http.close()

    def activate(self) -> int:
        """Sign on, and return the node's ID. That makes the coordinator send again what a broken link lost."""
        try:
            return self._activate()
        except SignOnRefused:
            if not self._node.node_id:
                raise
        self.deactivate()
        return self._activate()

    def _activate(self) -> int:
        request = fleet_pb2.ActivateNodeRequest(public_key=self._pem, heartbeat_interval=_DECLARED_HEARTBEAT_SECONDS)
        try:
            node = fleet_pb2.ActivateNodeResponse.FromString(self._call(Route.ACTIVATE, request)).node_id
        except DecodeError, Refusal:
            raise LinkDown(f"What answers at {self._address} is not a coordinator.") from None
        self._node = Node(node_id=node)
        TaskIdentity.node_id, TaskIdentity.task_id = node, 1
        return int(node)

    def deactivate(self) -> None:
        """Sign off."""
        self._call(Route.DEACTIVATE, fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id), timeout=2)

    def heartbeat(self) -> None:
        """Say that the node is alive."""
        request = SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=_DECLARED_HEARTBEAT_SECONDS)
        self._call(Route.HEARTBEAT, request, timeout=2 * fleet.HEARTBEAT_SECONDS)

    def receive(self) -> Message | None:
        """Wait some seconds for a message. Raises ``Refusal`` for one that cannot even be answered."""
        self._asked_at = time.monotonic()
        body = self._call(Route.PULL, fleet_pb2.PullMessagesRequest(node=self._node), 2 * fleet.LONG_POLL_SECONDS)
        try:
            pulled = fleet_pb2.PullMessagesResponse.FromString(body)
            if not pulled.messages_list:
                return None
            message = message_from_proto(pulled.messages_list[0])
            tree = next(iter(pulled.message_object_trees), ObjectTree())
            self._stock = bool(tree.children)
            if self._stock:
                message.content = self._pull_content(message.metadata.run_id, tree)
            return message
        except DecodeError, ValueError, TypeError, KeyError, AttributeError:
            raise Refusal(Code.MALFORMED_REQUEST) from None

    def send(self, reply: Message) -> None:
        """Send a reply in the way that its request came."""
        if self._stock:
            self._push_objects(reply)
        else:
            self._push(reply, ObjectTree(object_id=secrets.token_hex(32)))
        self._busy_at = time.monotonic()

    def _push(self, reply: Message, tree: ObjectTree) -> bytes:
        proto = message_to_proto(reply)
        proto.metadata.message_id = tree.object_id
        request = fleet_pb2.PushMessagesRequest(node=self._node, messages_list=[proto], message_object_trees=[tree])
        return self._call(Route.PUSH, request)

    def rest(self) -> None:
        """Wait before asking again, for longer as idleness goes on. A poll that the gateway held has waited enough."""
        pause = min(max((self._asked_at - self._busy_at) / 10, _POLL_SECONDS[0]), _POLL_SECONDS[1])
        time.sleep(max(0, self._asked_at + pause - time.monotonic()))

    def _pull_content(self, run: int, tree: ObjectTree) -> RecordDict:
        """Fetch a request's one record. Any other content, such as another app's, is left unread and so refused."""
        content, records, self._busy_at = RecordDict(), tree.children[0].children, time.monotonic()
        if len(records) != 1 or records[0].children:
            return content
        with contextlib.suppress(DecodeError, ValueError, TypeError):
            content[RECORD] = ConfigRecord.inflate(self._pull_object(run, records[0].object_id))
        # Confirming deletes the wrappers too, and Flower fails a ServerApp that has yet to upload them.
        for wrapper in (tree.children[0], tree):
            self._pull_object(run, wrapper.object_id)
        done = message_pb2.ConfirmMessageReceivedRequest(node=self._node, run_id=run, message_object_id=tree.object_id)
        self._call(ObjectRoute.CONFIRM, done)
        return content

    def _pull_object(self, run: int, object_id: str) -> bytes:
        request = message_pb2.PullObjectRequest(node=self._node, run_id=run, object_id=object_id)
        while True:
            self._asked_at = time.monotonic()
            pulled = message_pb2.PullObjectResponse.FromString(self._call(ObjectRoute.PULL, request))
            if not pulled.object_found:
                raise LinkDown(f"The SuperLink at {self._address} has lost a request.")
            if pulled.object_available:
                return bytes(pulled.object_content)
            self.rest()  # The ServerApp is still uploading it.

    def _push_objects(self, reply: Message) -> None:
        answer = self._push(remove_content_from_message(reply), get_object_tree(reply))
        try:
            wanted = fleet_pb2.PushMessagesResponse.FromString(answer)
        except DecodeError:
            raise Refusal(Code.MALFORMED_REQUEST) from None
        for name, part in get_all_nested_objects(reply).items():
            if name in wanted.objects_to_push:
                request = message_pb2.PushObjectRequest(node=self._node, object_id=name, object_content=part.deflate())
                request.run_id, request.session_id = reply.metadata.run_id, wanted.session_id
                self._call(ObjectRoute.PUSH, request)

    def _call(self, route: Route | ObjectRoute, request: Any, timeout: float = 60) -> bytes:
        content = request.SerializeToString()
        stamp = (datetime.now(UTC) - timedelta(seconds=fleet.CLOCK_TOLERANCE_SECONDS)).isoformat()
        signature = self._keys.node_key.sign(stamp.encode(), ec.ECDSA(hashes.SHA256()))
        headers = {
            "content-type": "application/protobuf",
            "accept-encoding": "identity",
            "user-agent": "brainib-fed",
            fleet.KEY_HEADER: base64.b64encode(self._pem).decode(),
            fleet.TIME_HEADER: stamp,
            fleet.SIGNATURE_HEADER: base64.b64encode(signature).decode(),
        }
        limits = httpx.Timeout(timeout, connect=min(timeout, 10))
        try:
            with self._http.stream(
                "POST", fleet.PREFIX + route, content=content, headers=headers, timeout=limits
            ) as reply:
                if route == Route.ACTIVATE:
                    self._note_peer(reply)
                    if reply.status_code == httpx.codes.PRECONDITION_FAILED:
                        raise SignOnRefused(
                            f"The SuperLink at {self._address} will not sign this site on. After a kill that lasts "
                            f"for {2 * _DECLARED_HEARTBEAT_SECONDS} s. If it lasts longer, ask the coordinator to "
                            "register this site's key with `flwr supernode register`."
                        )
                self._check(reply)
                body = b"".join(reply.iter_raw())
        except httpx.HTTPError as error:
            raise self._explain(error) from None
        reply.stream = httpx.ByteStream(b"")  # Else a cycle would keep what was sent until a garbage collection.
        self._count("sent", len(content))
        self._count("received", len(body))
        return body

    def _note_peer(self, reply: httpx.Response) -> None:
        self.certificate = reply.extensions["network_stream"].get_extra_info("ssl_object").getpeercert()
        with contextlib.suppress(ValueError, TypeError):
            self.clock_ahead = (datetime.now(UTC) - parsedate_to_datetime(reply.headers.get("date"))).total_seconds()

    def _check(self, reply: httpx.Response) -> None:
        match reply.headers.get(fleet.REASON_HEADER):
            case Reason.NOT_ENROLLED:
                raise BrainibError(
                    f"The coordinator at {self._address} has not enrolled this site, or has removed it. Send it "
                    "card.json, for `brainib coordinator enroll`."
                )
            case Reason.CLOCK:
                raise Untrusted(
                    f"This machine's clock and the coordinator's are more than {fleet.CLOCK_TOLERANCE_SECONDS} s "
                    "apart. Set both by NTP."
                )
        if reply.status_code == httpx.codes.UNAUTHORIZED:  # From a stock SuperLink, which does not say why.
            raise LinkDown(
                f"The SuperLink at {self._address} no longer knows this site's key, or the two clocks are more than "
                f"{fleet.CLOCK_TOLERANCE_SECONDS} s apart."
            )
        if reply.status_code != httpx.codes.OK:  # Also the answer to a reply for a study process that has ended.
            raise LinkDown(f"The coordinator at {self._address} answered with HTTP status {reply.status_code}.")
        # The HTTP parser holds a body to its stated length, unless it comes in chunks.
        if "transfer-encoding" in reply.headers or int(reply.headers.get("content-length", 2**63)) > MAX_MESSAGE_BYTES:
            raise Refusal(Code.TOO_LARGE)

    def _explain(self, error: httpx.HTTPError) -> LinkDown:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            advice = _CERTIFICATE_ADVICE.get(cause.verify_code, _WRONG_CA)
            return Untrusted(f"The certificate of {self._address} {advice}")
        if isinstance(error, httpx.ProxyError):
            return LinkDown(f"The proxy would not connect to {self._address} ({error}). Ask for it to be allowed.")
        return LinkDown(
            f"Cannot reach the coordinator at {self._address} ({type(error).__name__}). Check that it is running, "
            "and the firewall and proxy."
        )
