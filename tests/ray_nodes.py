"""The part of test_ray.py that runs inside the namespace: ``python ray_nodes.py SCANS TABLE OUT``.

The command is interrupted on a cluster of two nodes, and the Python API resumes it on a local one.
"""

import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest

import brainib
from brainib import cli
from brainib_server import app
from isolation import is_isolated

assert is_isolated()
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import psutil  # noqa: E402
import ray  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402

from brainib.on_ray import worker  # noqa: E402
from brainib.on_ray.grid import RayGrid  # noqa: E402

scans, table, out = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits an ignored one.


def on_two_nodes(address):
    answered, pull = [], RayGrid.pull_messages

    def whereabouts(actor):
        return ray.get_runtime_context().get_node_id(), {site: id(app) for site, app in worker._apps.items()}

    def pulling(grid, ids):
        actors = {own.actor for own in grid._workers.values()}
        for reply in (replies := pull(grid, ids)):
            assert reply.has_content()
            answered.append(grid._names[reply.metadata.src_node_id])
            if len(answered) in (3, 20):
                seen.append(dict(ray.get([actor.__ray_call__.remote(whereabouts) for actor in actors])))
            if len(answered) == 20:  # In the middle of a round.
                os.kill(os.getpid(), signal.SIGINT)
        return replies

    seen = []
    options = ["--scans", scans, "--participants", table, "--out", out, "--rounds", "4", "--quiet", "--backend", "ray"]
    with (
        patch.object(RayGrid, "pull_messages", pulling),
        patch.object(sys, "argv", ["brainib", "simulate", *options, "--ray-address", address]),
        pytest.raises(SystemExit, match="130"),
    ):
        cli.main()
    assert seen[0] == seen[1], "a site was loaded again"
    assert sorted(map(sorted, seen[0].values())) == [["site-1"], ["site-2", "site-3"]]
    assert set(answered) == {"site-1", "site-2", "site-3"}


def on_a_local_cluster():
    rounds, save = [], app.save_checkpoint

    def saving(path, checkpoint):
        if not rounds:
            children = psutil.Process().children()
            (prober,) = (child for child in children if "--modules-to-load=UsageStatsHead" in child.cmdline())
            variables = prober.environ()
            assert Path(variables["HOME"], "ray_bootstrap_config.yaml").is_file()
            assert (variables["RAY_USAGE_STATS_ENABLED"], variables["RAY_AUTH_MODE"]) == ("0", "token")
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        rounds.append(checkpoint.round)
        save(path, checkpoint)

    before = dict(os.environ)
    with patch.object(app, "save_checkpoint", saving), patch("brainib.simulation.finish"):
        brainib.simulate(scans, table, out, rounds=4, backend="ray", workers=1, quiet=True)
    assert rounds[0] > 1, "it did not resume"
    assert os.environ["HOME"] == before["HOME"]
    assert not ray.is_initialized()


with tempfile.TemporaryDirectory(dir="/tmp") as home:
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    node = {"num_cpus": 1, "resources": {"TPU": 0}, "include_dashboard": False}
    os.environ["RAY_TMPDIR"] = home
    with patch.dict(os.environ, HOME=home):
        cluster = Cluster(initialize_head=True, head_node_args=node)
        cluster.add_node(**node)
    try:
        on_two_nodes(cluster.address)
    finally:
        cluster.shutdown()
del os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], os.environ["RAY_TMPDIR"]
on_a_local_cluster()
