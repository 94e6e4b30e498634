"""The images, units, alert rules and dashboard name only what the product has."""

import json
import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

import brainib.coordinator
from brainib.cli import app
from brainib_client.agent import resident
from brainib_client.agent.metrics import SiteMetrics
from brainib_client.folder import SiteFolder
from brainib_server import folder as coordinator_folder
from brainib_server.folder import CoordinatorFolder
from brainib_server.link.metrics import LinkMetrics

ROOT = Path(__file__).parents[1]
SUFFIXES = {"counter": ["_total"], "summary": ["_sum", "_count"], "histogram": ["_bucket", "_sum", "_count"]}


def read(pattern):
    paths = sorted(ROOT.glob(pattern))
    assert paths
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def find(pattern, files):
    found = re.findall(pattern, read(files), re.MULTILINE)
    assert found
    return found


def parse(words):
    """Parse a command line without running it."""
    program, *words = words
    assert Path(program).name == "brainib"
    command = get_command(app)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    command.make_context("brainib", words)


@pytest.fixture(scope="module")
def metrics(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coordinator")
    brainib.coordinator.init("127.0.0.1:8443", folder=folder, quiet=True)
    return {
        family.name + suffix
        for source in (LinkMetrics(CoordinatorFolder(folder)), SiteMetrics(SiteFolder(folder)))
        for family in source.registry.collect()
        for suffix in SUFFIXES.get(family.type, [""])
    }


@pytest.mark.parametrize("files", ["deploy/prometheus/*.yml", "deploy/grafana/*.json"])
def test_every_metric_exists(files, metrics):
    assert set(find(r"\bbrainib_\w+", files)) <= metrics


def test_every_alert_has_a_unit_test_and_a_line_in_the_manual():
    alerts = set(find(r"alert: (\w+)", "deploy/prometheus/alerts.yml"))
    assert set(find(r"alertname: (\w+)", "deploy/prometheus/alerts.test.yml")) == alerts
    assert set(find(r"`(Brainib\w+)`", "docs/operations.md")) == alerts


def test_the_units_and_the_alerts_give_real_commands():
    for line in find(r"^ExecStart=(.+)", "deploy/systemd/*.service") + find(
        r"^ExecStart=(.+)", "deploy/systemd/*.conf"
    ):
        parse(shlex.split(line))
    for line in find(r"`(brainib .+?)`", "deploy/prometheus/alerts.yml"):
        parse(shlex.split(line))


def test_the_images_run_real_commands():
    entry = []
    for instruction, words in find(r"^(ENTRYPOINT|CMD|HEALTHCHECK) .*?(\[.+\])$", "docker/Dockerfile"):
        if instruction == "ENTRYPOINT":
            entry = json.loads(words)
        else:
            parse((entry if instruction == "CMD" else []) + json.loads(words))
    for words in find(r"command: \[(.+)\]", "deploy/compose/coordinator.yaml"):
        parse(["brainib", "coordinator", *words.split(", ")])


def test_the_ports_are_the_defaults():
    for pattern, files, name in (
        (r'"health", "127.0.0.1:(\d+)"', "docker/Dockerfile", "HEALTH_PORT"),
        (r"127.0.0.1:(\d+)", "deploy/prometheus/prometheus.yml", "METRICS_PORT"),
    ):
        assert find(pattern, files) == [str(getattr(role, name)) for role in (coordinator_folder, resident)]


def test_a_site_publishes_no_port():
    assert not re.search(r"^\s*(ports|network_mode):", read("deploy/compose/site*.yaml"), re.MULTILINE)


def test_the_build_context_admits_every_file_of_the_packages():
    first, *exceptions = find(r"^[^#\n].*", ".dockerignore")
    admitted = {path for line in exceptions for path in ROOT.glob(line.removeprefix("!"))}
    packages = [ROOT / name for name in ("brainib", "brainib_core", "client", "server")]
    suffixes = (".py", ".toml", ".csv", ".html", ".css", ".js")
    needed = {path for package in packages for path in package.rglob("*") if path.suffix in suffixes}
    assert first == "*"
    assert not needed - admitted, "Add these to .dockerignore."
    assert all(path.is_file() for path in admitted)
