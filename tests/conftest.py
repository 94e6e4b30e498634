import json
import os
from pathlib import Path

import pytest
from hypothesis import settings

import brainib
from brainib.grid import LocalGrid
from brainib_client.site import Site
from brainib_core.protocol.requests import RECORD
from helpers import command
from hospitals import Hospitals
from network import Network

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SLOW_FIXTURES = ("demo", "network")
FIRST_GROUPS = (
    *SLOW_FIXTURES,
    "test_images",
    "test_ray",
    "test_abide",
    "test_explanations",
    "test_mgin",
    "test_federation",
    "test_folds",
)


def pytest_collection_modifyitems(items):
    """Keep the tests of a slow fixture, or else of a file, on one worker, so that nothing is set up twice.

    The longest groups start first, so that neither worker idles at the end.
    """

    def group(item):
        return next((name for name in SLOW_FIXTURES if name in item.fixturenames), item.path.stem)

    def rank(item):
        # Refusals come after the studies, which search all that the network has ever carried.
        return (*FIRST_GROUPS, group(item)).index(group(item)), item.path.stem == "test_network_refusals"

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
    items.sort(key=rank)


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("BRAINIB_TEST_DATA")):
        pytest.skip("needs real data: set BRAINIB_TEST_DATA (see docs/development.md)")
    return Path(folder)


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """The scans folder and table of a small synthetic cohort. Tests must not change it."""
    generated = brainib.SyntheticCohort(sites=(24, 20, 16), regions=13, effect=0.6)
    return generated.write(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="session")
def clean(cohort, tmp_path_factory):
    """The linear model's run on that cohort."""
    return brainib.simulate(*cohort, tmp_path_factory.mktemp("clean"), model="linear", explain=False, quiet=True)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The finished ``brainib demo`` process, and its folder. Tests must not change it."""
    folder = tmp_path_factory.mktemp("demo") / "run"
    return command("demo", "--out", folder), folder


@pytest.fixture
def traffic(monkeypatch):
    """Every (site, request, reply) that crosses a simulation's grid. A request has its ``weights`` too."""
    seen, asked = [], {}
    push, pull = LocalGrid.push_messages, LocalGrid.pull_messages

    def pushing(grid, messages):
        names, ids = {node.node_id: node.name for node in grid.get_nodes()}, push(grid, messages)
        for message_id, message in zip(ids, messages, strict=True):
            record = message.content[RECORD]
            request = json.loads(record["request"]) | {"weights": record["weights"]}
            asked[message_id] = names[message.metadata.dst_node_id], request
        return ids

    def pulling(grid, ids):
        replies = pull(grid, ids)
        seen.extend((*asked[reply.metadata.reply_to_message_id], reply) for reply in replies)
        return replies

    monkeypatch.setattr(LocalGrid, "push_messages", pushing)
    monkeypatch.setattr(LocalGrid, "pull_messages", pulling)
    return seen


@pytest.fixture
def sites(monkeypatch):
    """The run's ``Site`` objects, for the true value of each unknown."""
    made, make = {}, Site.__init__

    def making(site, name, *arguments):
        make(site, name, *arguments)
        made[name] = site

    monkeypatch.setattr(Site, "__init__", making)
    return made


@pytest.fixture
def hospitals(tmp_path):
    return Hospitals(tmp_path)


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("network")) as deployment:
        yield deployment.ready()
