"""The coordinator's Prometheus metrics. They say nothing about subjects."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector

from brainib_core.protocol.codes import Code
from brainib_core.protocol.fleet import Reason
from brainib_server.folder import CoordinatorFolder
from brainib_server.status import Progress, read_status

_PREFIX = "brainib_coordinator_"


class LinkMetrics(Collector):
    """The gateway's counters, and the status at the moment of each scrape."""

    def __init__(self, folder: CoordinatorFolder) -> None:
        self._folder = folder
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.traffic = Counter(f"{_PREFIX}bytes", "Bytes of messages.", ["direction"], registry=self.registry)
        self.refusals = Counter(f"{_PREFIX}refusals", "Callers turned away.", ["reason"], registry=self.registry)
        for reason in Reason:  # A series that starts at 1 shows no increase.
            self.refusals.labels(reason)

    def collect(self) -> Iterator[Metric]:
        status = read_status(self._folder)
        study = status.study or Progress(out="", id="", rounds=0)
        for name, text, value in (
            ("certificate_expiry_timestamp_seconds", "When it expires.", status.certificate_expires.timestamp()),
            ("sites_enrolled", "Enrolled sites.", sum(site.enrolled for site in status.sites.values())),
            ("study_running", "Whether a study's process is alive.", status.running),
            ("study_unfinished", "Whether the last study has yet to finish.", bool(study.id) and not study.finished),
            ("study_round", "The last whole round, of the inner folds or of the model.", study.round),
            ("study_rounds", "The most rounds that each of those will take.", study.rounds),
            ("study_selecting", "Whether the rounds are the inner folds'.", study.selecting),
        ):
            yield GaugeMetricFamily(_PREFIX + name, text, value)
        for name, text in (
            ("connected", "Whether the site is in contact."),
            ("approved", "Whether the site has approved the study."),
            ("waiting_seconds", "How long the study has been waiting for the site."),
        ):
            family = GaugeMetricFamily(f"{_PREFIX}site_{name}", text, labels=["site"])
            for site, state in status.sites.items():
                family.add_metric([site], float(getattr(state, name) or 0))
            yield family
        yield SummaryMetricFamily(f"{_PREFIX}round_seconds", "Whole rounds.", study.rounds_timed, study.seconds_timed)
        refusals = CounterMetricFamily(f"{_PREFIX}site_refusals", "Sites' refusals in this study.", labels=["code"])
        for code in Code:
            refusals.add_metric([code.name], study.refusals.get(code.name, 0))
        yield refusals
