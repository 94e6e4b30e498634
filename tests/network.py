"""A coordinator and four sites as real processes. Everything passes a tap, and the last site also a proxy."""

import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import brainib
from brainib.loopback import Loopback, free_port
from brainib_core.models.registry import state_size
from brainib_server.federation import Federation, Observer
from brainib_server.link.grid import LinkGrid
from brainib_server.link.state import LinkState
from brainib_server.seal import Seal
from brainib_server.status import read_status
from hospitals import REGIONS, enrolled_site
from relays import Proxy, Tap

STUDY = {"positive": "patient", "negative": "control", "regions": REGIONS}


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.06)  # A status checks every card's signatures, on a core that the network needs.
    return outcome


class _Strict(Observer):
    def refused(self, site, code):
        if code.name == "NOT_APPROVED":  # A study would wait.
            raise brainib.BrainibError(code.name)


class Network(Loopback):
    def __init__(self, root):
        super().__init__(root / "CANARYFOLDER")
        scans, self.table = brainib.SyntheticCohort(sites=(16, 14, 12, 12), regions=REGIONS).write(self.root)
        self.scans = self.root / "CANARYSCANS"
        self.scans.mkdir()
        for path in scans.iterdir():
            shutil.move(path, self.scans / path.name.replace("sub-", "sub-CANARY"))
        self.table.write_text(self.table.read_text().replace("sub-", "CANARY"))
        self.port, self._servers = free_port(), ExitStack()
        self.tap = self._servers.enter_context(Tap(self.coordinator, self.port))
        self.proxy = self._servers.enter_context(Proxy(self.tap.port))
        address, self.home = f"127.0.0.1:{self.tap.port}", {"folder": self.coordinator.path, "quiet": True}
        brainib.coordinator.init(address, listen=f"127.0.0.1:{self.port}", **self.home)
        for number in range(1, 5):
            name, proxy = f"site-{number}", f"http://127.0.0.1:{self.proxy.port}" if number == 4 else None
            files = {"scans": self.scans, "participants": self.table, "proxy": proxy}
            self.sites[name] = enrolled_site(name, self.root / name, self.coordinator.path, **files)

    def __enter__(self):
        for party in (None, *self.sites):
            self.start(party)
        return self

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._servers.close()

    def status(self):
        return read_status(self.coordinator)

    def ready(self):
        until(lambda: all(self.status().sites[name].connected for name in self.sites))
        return self

    def said(self, party, pattern):
        """Return the latest match in a process's output."""
        return until(lambda: re.findall(pattern, self.log(party).read_text()))[-1]

    @contextmanager
    def running(self, command, *arguments, **options):
        """Run a coordinator's command in a thread, and yield its future."""
        for site in self.sites.values():
            shutil.rmtree(site.offers, ignore_errors=True)
        with ThreadPoolExecutor(1) as pool:
            yield pool.submit(command, *arguments, **{"timeout": 120} | self.home | options)

    def finish(self, future, **options):
        until(lambda: self.approve_offers(**options) or future.done())
        return future.result()

    def run(self, out, **options):
        with self.running(brainib.coordinator.run, out, **STUDY | options) as future:
            return self.finish(future)

    def ask(self, proposal, question, key=None, site="site-1"):
        """Send one request, as a study's process would."""
        state, study = LinkState(self.coordinator.database), proposal.study
        seal, size = (
            Seal(proposal, key or self.coordinator.signing_key()),
            state_size(study.model, study.regions, study.extras),
        )
        try:
            federation = Federation(LinkGrid(state, self.coordinator.cards().values()), study, size, seal, _Strict())
            return next(federation._replies({site: question}, 1))[1]
        finally:
            state.end_run()
