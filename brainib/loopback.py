"""A deployment on one machine: real processes and TLS on loopback, through the commands that the docs give."""

import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import brainib.site
from brainib_client.consent.approvals import Approvals
from brainib_client.folder import SiteFolder
from brainib_core.cores import core_count
from brainib_core.errors import BrainibError
from brainib_core.files import safe_file_name
from brainib_server.folder import CoordinatorFolder

Process = subprocess.Popen[bytes]
COORDINATOR = "coordinator"
_POLL_SECONDS = 0.05


def free_port() -> int:
    """Return a loopback port that nobody listens on just now."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Loopback:
    """A coordinator and its sites under ``root``. ``say`` is told each command, and ``logs/`` has their output."""

    def __init__(self, root: Path, say: Callable[[str], None] = lambda line: None) -> None:
        self.root = root
        self.coordinator = CoordinatorFolder(root / COORDINATOR)
        self.sites: dict[str, SiteFolder] = {}
        self.services: dict[str | None, Process] = {}
        self.environment = os.environ | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        self._say = say
        self._processes: list[Process] = []
        (root / "logs").mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def set_up(self, sites: Mapping[str, Sequence[object]], device: str = "auto") -> None:
        """Make, enroll and prepare each site, with its options for ``site init``, and start every process."""
        if not self.coordinator.settings_file.exists():
            self.call(None, "init", "--address", f"127.0.0.1:{free_port()}")
        self.start(None)
        self.sites |= {name: SiteFolder(self.root / "sites" / safe_file_name(name)) for name in sites}

        def set_up_site(name: str) -> None:
            site = self.sites[name]
            if not site.keys_file.exists():
                self.call(name, "init", "--name", name, *sites[name])
            self.call(None, "enroll", site.card_file)
            self.call(name, "join", self.coordinator.kit_file(name))
            self.call(name, "prepare")
            self.start(name, "--device", device)

        with ThreadPoolExecutor(core_count()) as pool:
            list(pool.map(set_up_site, sites))

    def run_study(self, *options: object) -> None:
        """Run a study, approving it at each site when it arrives there."""
        study = self.launch(None, "run", *options, log="study")
        with ThreadPoolExecutor(core_count()) as pool:
            while study.poll() is None:
                offers = [(name, offer) for name, site in self.sites.items() for offer in Approvals(site).offers()]
                list(pool.map(lambda offer: self.call(offer[0], "approve", offer[1], "--yes"), offers))
                for party, process in self.services.items():
                    if process.poll() is not None:
                        raise self._failure(party or COORDINATOR)
                time.sleep(_POLL_SECONDS)
        if study.returncode:
            raise self._failure("study")

    def approve_offers(self, **options: Any) -> None:
        """Approve every offer at every site, in this process."""
        for folder in self.sites.values():
            for offer in Approvals(folder).offers():
                brainib.site.approve(offer, yes=True, folder=folder.path, quiet=True, **options)

    def start(self, site: str | None, *options: object) -> None:
        """Start a site's agent, or for None the coordinator."""
        self.services[site] = self.launch(site, "start", *options, log=site or COORDINATOR)

    def call(self, site: str | None, *arguments: object) -> None:
        """Run a command of a site, or for None of the coordinator, to its end."""
        log = f"{site or COORDINATOR}-commands"
        if self.launch(site, *arguments, log=log).wait():
            raise self._failure(log)

    def launch(self, site: str | None, *arguments: object, log: str) -> Process:
        """Start a command, which is stopped on exit at the latest."""
        role, folder = ("site", self.sites[site]) if site else (COORDINATOR, self.coordinator)
        words = [role, *map(str, arguments), "--folder", str(folder.path)]
        self._say(f"$ brainib {shlex.join(words)}")
        with self.log(log).open("ab") as output:
            command = [sys.executable, "-P", "-m", "brainib", *words]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=self.environment
            )
        self._processes.append(process)
        return process

    def log(self, name: str) -> Path:
        """Return the file that holds a process's output."""
        return self.root / "logs" / f"{safe_file_name(name)}.log"

    def _failure(self, log: str) -> BrainibError:
        last = self.log(log).read_text(encoding="utf-8", errors="replace").rpartition("Error: ")[2].strip()
        return BrainibError(f"{last[-1000:]}\nThe whole output is in {self.log(log)}.")
