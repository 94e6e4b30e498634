"""All that the network can reach: five Fleet routes, for enrolled sites.

Flower serves its unauthenticated Control API on the same port as the Fleet, and reads a whole body before it
asks who sent it. So callers are checked here first, and Flower's application has no socket of its own.
"""

import asyncio
import base64
import contextlib
from collections import defaultdict
from datetime import UTC, datetime

import httpx
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from brainib_core.documents import read_stored
from brainib_core.protocol import fleet
from brainib_core.protocol.fleet import Reason, Route
from brainib_core.protocol.identity import Card
from brainib_core.protocol.requests import MAX_MESSAGE_BYTES
from brainib_server.folder import CoordinatorFolder
from brainib_server.link.metrics import LinkMetrics
from brainib_server.link.state import LinkState

_ROUTES = {fleet.PREFIX + route: route for route in Route}
_FORWARDED = ("content-type", fleet.KEY_HEADER, fleet.TIME_HEADER, fleet.SIGNATURE_HEADER)
_SMALL_BYTES = 10_000
_WATCH_SECONDS = 0.004
_ANSWERS = {
    Reason.ROUTE: (404, "Only the Fleet routes of brainib-fed answer here."),
    Reason.NOT_ENROLLED: (403, "This key is not enrolled, or was removed."),
    Reason.CLOCK: (401, "The signed time is too far from the coordinator's clock."),
    Reason.TOO_LARGE: (413, "The message is too large, or does not state its length."),
    Reason.MALFORMED: (400, "The message is malformed."),
}


class _Refused(Exception):
    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Gateway:
    """An ASGI application in front of Flower's."""

    def __init__(self, folder: CoordinatorFolder, state: LinkState, metrics: LinkMetrics) -> None:
        self._folder = folder
        self._state = state
        self._metrics = metrics
        transport = httpx.ASGITransport(state.superlink(), raise_app_exceptions=False)
        self._flower = httpx.AsyncClient(transport=transport, base_url="http://flower")
        self._nodes: dict[bytes, int] = {}
        self._turn = asyncio.Lock()  # SQLite takes one writer, and makes the others sleep.
        self._mail: dict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._handle(Request(scope, receive))
        except _Refused as refusal:
            self._metrics.refusals.labels(refusal.reason).inc()
            status, text = _ANSWERS[refusal.reason]
            response = PlainTextResponse(text, status, {fleet.REASON_HEADER: refusal.reason})
        except ClientDisconnect:
            return
        await response(scope, receive, send)

    async def _handle(self, request: Request) -> Response:
        if request.method != "POST" or not (route := _ROUTES.get(request.scope["path"])):
            raise _Refused(Reason.ROUTE)
        key, node = self._authenticate(request)
        length = request.headers.get("content-length")  # The server has checked it, and holds the body to it.
        if length is None or int(length) > (MAX_MESSAGE_BYTES if route == Route.PUSH else _SMALL_BYTES):
            raise _Refused(Reason.TOO_LARGE)
        self._folder.note_contact(key, connected=route != Route.DEACTIVATE)
        body = await request.body()
        self._metrics.traffic.labels("received").inc(len(body))
        if route == Route.PULL:
            await self._wait_for_mail(node)
        headers = [(name, value) for name, value in request.headers.raw if name.decode() in _FORWARDED]
        async with self._turn:
            if not self._folder.card_file(key).exists():  # Removed while it waited.
                raise _Refused(Reason.NOT_ENROLLED)
            if route == Route.ACTIVATE:
                self._state.sign_off(node)
            elif route == Route.PULL and (lost := self._state.owing().get(node)):
                self._state.redeliver(lost)  # A site asks for work only when it has none in hand.
            elif route == Route.PUSH and not (body := self._envelope(node, body)):
                return Response()  # A reply that nobody waits for any more.
            reply = await self._flower.post(request.scope["path"], content=body, headers=headers)
        if reply.status_code in (400, 401, 415, 422):  # 401: the body names another node than the key's.
            raise _Refused(Reason.MALFORMED)
        content = self._state.with_content(reply.content) if route == Route.PULL and reply.is_success else reply.content
        self._metrics.traffic.labels("sent").inc(len(content))
        return Response(content, reply.status_code, media_type=reply.headers.get("content-type"))

    def _envelope(self, node: int, pushed: bytes) -> bytes:
        try:
            return self._state.without_content(node, pushed) or b""
        except ValueError:
            raise _Refused(Reason.MALFORMED) from None

    def _authenticate(self, request: Request) -> tuple[bytes, int]:
        try:
            key = base64.b64decode(request.headers[fleet.KEY_HEADER])
            card_file, stamp = self._folder.card_file(key), request.headers[fleet.TIME_HEADER]
            if not card_file.exists():
                raise _Refused(Reason.NOT_ENROLLED)
            public = serialization.load_pem_public_key(key)
            assert isinstance(public, ec.EllipticCurvePublicKey)
            signature = base64.b64decode(request.headers[fleet.SIGNATURE_HEADER])
            public.verify(signature, stamp.encode(), ec.ECDSA(hashes.SHA256()))
            age = (datetime.now(UTC) - datetime.fromisoformat(stamp)).total_seconds()
        except KeyError, ValueError, TypeError, InvalidSignature:
            raise _Refused(Reason.NOT_ENROLLED) from None
        if not 0 <= age <= 2 * fleet.CLOCK_TOLERANCE_SECONDS:
            raise _Refused(Reason.CLOCK)
        if key not in self._nodes:
            self._nodes[key] = self._state.node(read_stored(Card, card_file))
        return key, self._nodes[key]

    async def watch(self) -> None:
        """Wake the held polls of the nodes that have a message. It runs for as long as the gateway does."""
        seen = None
        while True:
            if (version := self._state.version()) != seen:
                seen = version
                for node in self._state.owing():
                    self._mail[node].set()
            await asyncio.sleep(_WATCH_SECONDS)

    async def _wait_for_mail(self, node: int) -> None:
        """Hold a poll until there is a message, so that sites need neither sleep nor poll hard."""
        self._mail[node].clear()
        if node not in self._state.owing():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._mail[node].wait(), fleet.LONG_POLL_SECONDS)
