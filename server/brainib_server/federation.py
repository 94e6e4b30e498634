"""The coordinator's one primitive: send typed requests, and add up the flat vectors that come back."""

import time
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from numpy.typing import NDArray

from brainib_core.errors import BrainibError
from brainib_core.protocol import fixed_point
from brainib_core.protocol.codes import ADVICE, Code
from brainib_core.protocol.layouts import Layouts
from brainib_core.protocol.requests import MESSAGE_TYPE, RECORD, REPLY_DTYPE, Fit, Request, Train, Validate
from brainib_core.protocol.secure_sum import CHECK_WORDS
from brainib_core.protocol.study import Study
from brainib_server.ledger import Ledger
from brainib_server.seal import Seal

_POLL_SECONDS = 0.001  # Grid.send_and_receive would sleep for 3 s between polls.
_RETRY_SECONDS = (0.25, 5.0)
_MESSAGE_SECONDS = 365 * 86_400.0  # Flower drops a message after 12 hours, and a study waits for longer.
_UNDELIVERED = (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE, ErrorCode.NODE_UNAVAILABLE)
_PASSING = (Code.NOT_APPROVED, Code.WITHDRAWN, Code.STOPPED, Code.DISK_FULL)


class Question(NamedTuple):
    """A request with its jobs' weights, one after another."""

    request: Request
    weights: bytes = b""


class Observer:
    """Follows the exchanges. A simulation has nothing to follow."""

    def answered(self, site: str, request: Request) -> None:
        """A site's reply has been accepted."""

    def refused(self, site: str, code: Code) -> None:
        """A site has said no."""

    def waiting(self, sites: Collection[str]) -> None:
        """These sites have yet to answer. Called several times a second."""


class Federation:
    """The sites on a Flower ``Grid``, by name. With a ``seal``, messages are signed and sums arrive masked."""

    def __init__(self, grid: Grid, study: Study, state_size: int, seal: Seal | None, observer: Observer) -> None:
        self._grid = grid
        self._fraction_bits = study.protocol.fraction_bits
        self.layouts = Layouts(study, state_size)
        self.min_sites = seal.min_sites if seal else 1  # A simulation hides no site from its user.
        self.ledger = Ledger(deployed=seal is not None)
        self._seal = seal
        self._observer = observer
        self._nodes = {node.name: node.node_id for node in grid.get_nodes()}
        self.sites = sorted(self._nodes)
        if len(self.sites) > fixed_point.MAX_SITES:
            raise BrainibError(f"A study takes at most {fixed_point.MAX_SITES} sites. Check the site column.")

    def total(self, questions: Mapping[str, Question]) -> NDArray[np.float64]:
        """Return the sum of the sites' replies, adding each as it arrives."""
        checks = CHECK_WORDS if self._seal else 0
        replies = self._replies(questions, checks)
        total = next(replies)[1].copy()
        for _, vector in replies:
            total += vector
        values, zeros = np.split(total, [len(total) - checks])
        if zeros.any():
            raise BrainibError("The sites' masks did not cancel, so the sum is unusable. Start a new run.")
        return fixed_point.decode(values, self._fraction_bits)

    def each(self, questions: Mapping[str, Question]) -> dict[str, list[float]]:
        """Return every site's own reply, for the requests that are declared per-site."""
        replies = dict(self._replies(questions, 0))
        return {site: fixed_point.decode(replies[site], self._fraction_bits).tolist() for site in questions}

    def _replies(self, questions: Mapping[str, Question], checks: int) -> Iterator[tuple[str, NDArray[np.int64]]]:
        """Yield each site's vector, asking again for as long as a site is away or has not approved."""
        shared = {id(question): question for question in questions.values()}  # Sign a round's weights once.
        records = {key: self._record(question) for key, question in shared.items()}
        due, pauses = dict.fromkeys(questions, 0.0), dict.fromkeys(questions, _RETRY_SECONDS[0])
        sent: dict[str, str] = {}
        while due or sent:
            if ready := [site for site, when in due.items() if when <= time.monotonic()]:
                messages = [self._message(site, records[id(questions[site])][0]) for site in ready]
                sent |= zip(self._grid.push_messages(messages), ready, strict=True)
                due = {site: when for site, when in due.items() if site not in ready}
            self._observer.waiting([*due, *sent.values()])
            awaited = list(sent)
            for reply in self._grid.pull_messages(awaited):
                site = sent.pop(reply.metadata.reply_to_message_id)
                if reply.has_error():
                    self._note_error(site, reply.error.code)
                    due[site] = time.monotonic() + pauses[site]
                    pauses[site] = min(2 * pauses[site], _RETRY_SECONDS[1])
                    continue
                request, digest = questions[site].request, records[id(questions[site])][1]
                length = self.layouts.reply_length(request)
                vector = self._vector(site, reply, length + checks, digest)
                # Training is counted from the checkpoint, which has a resumed run's.
                if not isinstance(request, Fit | Train | Validate):
                    self.ledger.add(request, 1, length)
                self._observer.answered(site, request)
                yield site, vector
            if len(sent) == len(awaited):
                time.sleep(_POLL_SECONDS)

    def _record(self, question: Question) -> tuple[ConfigRecord, bytes]:
        text = question.request.model_dump_json()
        record = ConfigRecord({"request": text, "weights": question.weights})
        return record, self._seal.sign(record, text, question.weights) if self._seal else b""

    def _message(self, site: str, record: ConfigRecord) -> Message:
        return Message(RecordDict({RECORD: record}), self._nodes[site], MESSAGE_TYPE, ttl=_MESSAGE_SECONDS)

    def _note_error(self, site: str, number: int) -> None:
        if number in _UNDELIVERED:
            return
        code = Code(number) if number in ADVICE else Code.SITE_FAILURE
        self._observer.refused(site, code)
        if code not in _PASSING:
            raise BrainibError(f"Site {site} answered {code.name}: {ADVICE[code]}")

    def _vector(self, site: str, reply: Message, length: int, digest: bytes) -> NDArray[np.int64]:
        record = reply.content.get(RECORD, ConfigRecord())  # config_records would hold the reply in a reference cycle.
        vector = record.get("vector")
        if not isinstance(vector, bytes) or len(vector) != 8 * length:
            raise BrainibError(f"Site {site} sent a malformed reply. Install the same version everywhere.")
        if self._seal:
            self._seal.verify(site, digest, vector, record.get("signature"))
        return np.frombuffer(vector, REPLY_DTYPE)
