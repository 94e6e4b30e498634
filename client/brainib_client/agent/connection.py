"""Dialling the SuperLink's Fleet API. Flower's private names are used here alone on this side.

Flower's own client fetches app bundles, follows redirects and reads replies of any size. This one does none of it.
"""

import base64
import contextlib
import secrets
import ssl
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any, Self

import httpx
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.task_identity import TaskIdentity
from google.protobuf.message import DecodeError

from brainib_client.keys import SiteKeys
from brainib_core.errors import BrainibError
from brainib_core.protocol import fleet
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.fleet import Reason, Route
from brainib_core.protocol.identity import Kit
from brainib_core.protocol.requests import MAX_MESSAGE_BYTES

_DECLARED_HEARTBEAT_SECONDS = 30  # Flower counts a node as lost after twice this.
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
        trust = ssl.create_default_context(cadata=kit.authority)  # The kit's CA, and none of the system's.
        trust.minimum_version, trust.keylog_filename = ssl.TLSVersion.TLSv1_3, None  # type: ignore[assignment]
        # Institutions' own CAs often lack extensions that the strict profile demands. The chain is verified without it.
        trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
        timeout = httpx.Timeout(60, connect=10)
        try:
            self._http = httpx.Client(base_url=f"https://{kit.address}", verify=trust, proxy=proxy, timeout=timeout)
        except ValueError, ImportError, httpx.InvalidURL:
            raise BrainibError("The proxy setting is unusable. Give network.proxy as http://HOST:PORT.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._http.close()

    def activate(self) -> int:
        """Sign on, and return the node's ID."""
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
        body = self._call(Route.PULL, fleet_pb2.PullMessagesRequest(node=self._node), 2 * fleet.LONG_POLL_SECONDS)
        try:
            messages = fleet_pb2.PullMessagesResponse.FromString(body).messages_list
            return message_from_proto(messages[0]) if messages else None
        except DecodeError, ValueError, TypeError, KeyError, AttributeError:
            raise Refusal(Code.MALFORMED_REQUEST) from None

    def send(self, reply: Message) -> None:
        """Send a reply with its content inline."""
        proto = message_to_proto(reply)
        proto.metadata.message_id = secrets.token_hex(32)
        tree = ObjectTree(object_id=proto.metadata.message_id)
        self._call(
            Route.PUSH,
            fleet_pb2.PushMessagesRequest(node=self._node, messages_list=[proto], message_object_trees=[tree]),
        )

    def _call(self, route: Route, request: Any, timeout: float = 60) -> bytes:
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
                self._check(reply)
                body = b"".join(reply.iter_raw())
        except httpx.HTTPError as error:
            raise self._explain(error) from None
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
