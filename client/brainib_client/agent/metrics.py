"""A site's Prometheus metrics. They say nothing about subjects."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from brainib_client.agent.replies import Place
from brainib_client.folder import SiteFolder
from brainib_core.protocol.codes import Code

_PREFIX = "brainib_site_"
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1_000)


class SiteMetrics:
    """The agent's counters."""

    def __init__(self, folder: SiteFolder) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.connected = Gauge(f"{_PREFIX}connected", "Whether the coordinator answers.", registry=registry)
        self.traffic = Counter(f"{_PREFIX}bytes", "Bytes of messages.", ["direction"], registry=registry)
        self.refusals = Counter(f"{_PREFIX}refusals", "Requests refused.", ["code"], registry=registry)
        self.seconds = Histogram(
            f"{_PREFIX}answer_seconds", "Computing and masking a reply.", ["type"], buckets=_SECONDS, registry=registry
        )
        self._round = Gauge(f"{_PREFIX}round", "The last round answered.", registry=registry)
        self._releases = Counter(f"{_PREFIX}releases", "Replies released.", ["type"], registry=registry)
        self._replays = Counter(f"{_PREFIX}replays", "Stored replies sent again.", registry=registry)
        offers = Gauge(f"{_PREFIX}offers", "Studies that await a decision.", registry=registry)
        offers.set_function(lambda: len(list(folder.offers.glob("[0-9a-f]*.json"))))
        for code in Code:  # A series that starts at 1 shows no increase.
            self.refusals.labels(code.name)

    def released(self, place: Place, replayed: bool) -> None:
        """Count a reply."""
        (self._replays if replayed else self._releases.labels(place.kind)).inc()
        if place.kind == "train":
            self._round.set(place.round)
