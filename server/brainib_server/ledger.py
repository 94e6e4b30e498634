"""``released.json``: how much left the sites, by kind of request."""

from typing import Literal

from pydantic import BaseModel

from brainib_core.protocol.requests import Request, topic


class Released(BaseModel):
    """The replies to one kind of request, from all sites together. Replies that were sent again count once."""

    replies: int = 0
    bytes: int = 0


class Ledger(BaseModel):
    """``deployed`` is false for a simulation, whose replies have no masks."""

    version: Literal[1] = 1
    deployed: bool
    topics: dict[str, Released] = {}

    def add(self, request: Request, replies: int, length: int) -> None:
        """Count replies of ``length`` values each."""
        entry = self.topics.setdefault(topic(request), Released())
        entry.replies += replies
        entry.bytes += replies * length * 8
