"""The Ray backend, on real Ray nodes in a network namespace that has only loopback."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import brainib
from helpers import outcome, run
from isolation import ISOLATED, can_isolate


@pytest.mark.skipif(not find_spec("ray"), reason="needs the extra ray")
def test_two_nodes_then_a_local_cluster_give_the_default_backends_bits(cohort, tmp_path):
    if not can_isolate():
        pytest.skip("needs a network namespace: `unshare --map-root-user --net` and `ip`")
    (home := tmp_path / "home").mkdir()
    paths = os.pathsep.join(filter(None, sys.path))
    script = subprocess.run(
        [*ISOLATED, sys.executable, Path(__file__).with_name("ray_nodes.py"), *cohort, "run"],
        env=os.environ | {"HOME": str(home), "PYTHONPATH": paths},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert script.returncode == 0, script.stderr
    assert script.stderr.endswith("Interrupted. Run the same command to resume.\n")
    assert not list(home.glob("*ray*"))
    default = run(*cohort, tmp_path / "default", model="brainib", rounds=4, explain=True).folder
    assert outcome(tmp_path / "run") == outcome(default)
    for name in ("explanations/sums.safetensors", "census.json"):
        assert (tmp_path / "run" / name).read_bytes() == (default / name).read_bytes()


def test_a_backend_that_cannot_work_is_refused_before_anything_is_written(cohort, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    for options, message in (
        ({"backend": "ray"}, r"pip install '\.\[ray\]'"),
        ({"backend": "dask"}, "local or ray"),
        ({"ray_address": "auto"}, "Add --backend ray"),
    ):
        with pytest.raises(brainib.BrainibError, match=message):
            run(*cohort, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
