"""The coordinator's one primitive: send typed requests, and add up the flat vectors that come back."""

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from brainib_core.errors import BrainibError
from brainib_core.protocol import fixed_point
from brainib_core.protocol.codes import ADVICE, Code
from brainib_core.protocol.requests import MESSAGE_TYPE, RECORD, REPLY_DTYPE, Request, reply_length

_POLL_SECONDS = 0.001  # Grid.send_and_receive would sleep for 3 s between polls.


class Question(NamedTuple):
    """A request with its jobs' weights, one after another."""

    request: Request
    weights: bytes = b""


class Federation:
    """The sites on a Flower ``Grid``, by name."""

    def __init__(self, grid: Grid, fraction_bits: int, state_size: int) -> None:
        self._grid = grid
        self._fraction_bits = fraction_bits
        self._state_size = state_size
        self._nodes = {node.name: node.node_id for node in grid.get_nodes()}
        self.sites = sorted(self._nodes)
        if len(self.sites) > fixed_point.MAX_SITES:
            raise BrainibError(f"A study takes at most {fixed_point.MAX_SITES} sites. Check the site column.")

    def total(self, questions: Mapping[str, Question]) -> NDArray[np.float64]:
        """Return the sum of the sites' replies, adding each as it arrives."""
        replies = self._replies(questions)
        total = next(replies)[1].copy()
        for _, vector in replies:
            total += vector
        return fixed_point.decode(total, self._fraction_bits)

    def each(self, questions: Mapping[str, Question]) -> dict[str, list[float]]:
        """Return every site's own reply, for the requests that are declared per-site."""
        replies = dict(self._replies(questions))
        return {site: fixed_point.decode(replies[site], self._fraction_bits).tolist() for site in questions}

    def _replies(self, questions: Mapping[str, Question]) -> Iterator[tuple[str, NDArray[np.int64]]]:
        messages = [self._message(site, question) for site, question in questions.items()]
        waiting = dict(zip(self._grid.push_messages(messages), questions, strict=True))
        while waiting:
            replies = list(self._grid.pull_messages(list(waiting)))
            for reply in replies:
                site = waiting.pop(reply.metadata.reply_to_message_id)
                yield site, self._vector(site, reply, questions[site].request)
            if not replies:
                time.sleep(_POLL_SECONDS)

    def _message(self, site: str, question: Question) -> Message:
        record = ConfigRecord({"request": question.request.model_dump_json(), "weights": question.weights})
        return Message(RecordDict({RECORD: record}), self._nodes[site], MESSAGE_TYPE)

    def _vector(self, site: str, reply: Message, request: Request) -> NDArray[np.int64]:
        if reply.has_error():
            code = Code(reply.error.code) if reply.error.code in ADVICE else Code.SITE_FAILURE
            raise BrainibError(f"Site {site} answered {code.name}: {ADVICE[code]}")
        vector = reply.content.config_records.get(RECORD, ConfigRecord()).get("vector")
        if not isinstance(vector, bytes) or len(vector) != 8 * reply_length(request, self._state_size):
            raise BrainibError(f"Site {site} sent a malformed reply. Install the same version everywhere.")
        return np.frombuffer(vector, REPLY_DTYPE)
