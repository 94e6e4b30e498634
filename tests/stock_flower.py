"""Flower's own commands, with TLS and node authentication, in place of a network's coordinator."""

import os
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import tomli_w

from brainib.loopback import free_port
from brainib_core import FLOWER_SWITCHES
from flower_baseline import listens, write_key
from network import until


class StockFlower(ExitStack):
    """Every command gets its switches for Flower's calls home from the app's ``flower.env`` alone."""

    def __init__(self, network, app):
        super().__init__()
        self.network, self.app, self.home = network, app, app.with_name("flower")
        self.log = self.home / "log"
        self._environment = {name: value for name, value in network.environment.items() if name not in FLOWER_SWITCHES}
        self._environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        switches = dict(
            line.removeprefix("export ").split("=") for line in (app / "flower.env").read_text().splitlines()
        )
        assert switches == FLOWER_SWITCHES
        self._environment |= switches | {"FLWR_HOME": str(self.home)}

    def __enter__(self):
        network, folder = self.network, self.network.coordinator
        self.home.mkdir()
        connection = {"address": f"127.0.0.1:{network.port}", "root-certificates": str(folder.authority)}
        (self.home / "config.toml").write_text(tomli_w.dumps({"superlink": {"CONNECTION": connection}}))
        with ExitStack() as unless_started:
            unless_started.push(self)
            self.replace(None)
            tls = [
                "--ssl-ca-certfile",
                folder.authority,
                "--ssl-certfile",
                folder.server_key,
                "--ssl-keyfile",
                folder.server_key,
            ]
            until(lambda: not listens(network.port))
            self.superlink = self.start("flower-superlink", "--port", network.port, "--enable-supernode-auth", *tls)
            until(lambda: listens(network.port))
            unless_started.pop_all()
        return self

    def replace(self, party):
        """Stop one of the network's processes for as long as Flower runs."""
        self.network.services[party].terminate()
        self.network.services[party].wait()
        self.callback(self.network.start, party)

    def start(self, *command):
        with self.log.open("ab") as log:
            process = subprocess.Popen(list(map(str, command)), env=self._environment, stdout=log, stderr=log)
        self.enter_context(process)
        self.callback(process.terminate)
        return process

    def call(self, line):
        assert self.start(*shlex.split(line)).wait(120) == 0, self.log.read_text()

    def supernode(self, name):
        """Serve a site by a stock SuperNode, which has a key of its own."""
        self.replace(name)
        key, site = write_key(self.home / name), self.network.sites[name]
        self.call(f"flwr supernode register {key}.pub CONNECTION --name {name}")
        link = [
            "--superlink",
            f"127.0.0.1:{self.network.port}",
            "--root-certificates",
            self.network.coordinator.authority,
        ]
        own = ["--auth-supernode-private-key", key, "--node-config", f'brainib-site="{site.path}"']
        self.start("flower-supernode", *link, *own, "--port", free_port())

    def run(self, **approval):
        """Run the app to its end, approving what the sites are offered, and return the run's log."""
        before, run = self.log.stat().st_size, self.start("flwr", "run", self.app, "CONNECTION", "--stream")
        until(lambda: self.network.approve_offers(**approval) or run.poll() is not None, 900)
        return self.log.read_bytes()[before:].decode()
