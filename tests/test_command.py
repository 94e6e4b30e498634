"""The command, as a user runs it."""

import functools
import http.server
import json
import shutil
import subprocess
import sys
import threading

import pytest
from typer.testing import CliRunner

import brainib
from brainib.cli import app

FIGURES = {"n", "accuracy", "balanced_accuracy", "sensitivity", "specificity", "f1", "auc"}


def test_demo(demo):
    done, out = demo
    assert (done.returncode, done.stderr) == (0, "")
    assert all(word in done.stdout for word in ("synthetic", "Majority", "Within-site AUC", "site-4"))
    results = json.loads((out / "results.json").read_text())
    assert set(results["overall"]) >= FIGURES | {"within_site_auc", "site_mean_accuracy", "confidence_intervals"}
    assert [set(site) >= FIGURES for site in results["sites"].values()] == [True] * 4
    assert results["overall"]["auc"] > 0.9
    assert results["seconds"] > 0


def test_help_loads_nothing_heavy_and_calls_home_are_off():
    script = (
        "import os, sys, brainib.cli\n"
        "assert not {'torch', 'numpy', 'pandas', 'flwr'} & set(sys.modules)\n"
        "assert os.environ['FLWR_TELEMETRY_ENABLED'] == '0'"
    )
    assert subprocess.run([sys.executable, "-c", script], env={"FLWR_TELEMETRY_ENABLED": "1"}).returncode == 0


def test_an_interrupt_that_a_library_turns_into_its_own_error_is_still_an_interrupt():
    script = (
        "import signal, pydantic, brainib.cli\n"
        "class Stopped(pydantic.BaseModel):\n"
        "    x: int = pydantic.Field(0, exclude_if=lambda _: signal.raise_signal(signal.SIGTERM))\n"
        "brainib.report = lambda **_: Stopped().model_dump_json()\n"
        "brainib.cli.main()"
    )
    done = subprocess.run([sys.executable, "-c", script, "report", "run"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "Interrupted. Run the same command to resume.\n")


@pytest.mark.parametrize(
    ("options", "study", "messages"),
    [
        (["--model", "cnn"], "", ["'cnn' is not one of"]),
        (["--preset", "nope"], "", ["Choose abide"]),
        (["--atlas", "aal116"], "", ["13 regions", "116"]),
        (["--scans", "nowhere"], "", ["no folder at nowhere"]),
        (["--workers", "0"], "", ["1 or more"]),
        (["--rounds", "0"], "sed = 1\n[model]\ndropout = 2", ["training.rounds", "sed: there is no", "model.dropout"]),
        ([], "[training]\nstrategy = 'lbfgs'", ["linear models only"]),
        ([], "[training]\nstrategy = 'fedprox'\nlocal_epochs = 0", ["fedprox needs"]),
        ([], "training = 3\ndata = 4\nmodel = 5", ["training:", "data:", "model:"]),
        ([], "seed = ", ["not valid TOML"]),
        ([], '[data]\r\natlas = "C:\\Users\\aal.nii"', ["Windows path"]),
        ([], "[denoising]\nlow_pass = 0,08", ["decimal point"]),
        (["--denoise", "best", "--repetition-time", "2000"], "", ["no recipe 'best'", "data.repetition_time"]),
        ([], "version = 3", ["version"]),
        (["--model", "linear"], "model = 'brainib'", ["Drop one"]),
    ],
)
def test_mistakes_are_reported_together_without_a_traceback(cohort, tmp_path, options, study, messages):
    (tmp_path / "study.toml").write_text(study)
    files = ["--scans", cohort[0], "--participants", cohort[1], "--study", tmp_path / "study.toml"]
    done = CliRunner().invoke(app, list(map(str, ["simulate", *files, "--out", tmp_path / "run", *options])))
    assert isinstance(done.exception, SystemExit)
    assert done.exit_code == 1
    assert [message for message in messages if message not in done.stderr] == []
    assert not (tmp_path / "run").exists()


def test_fetch_from_a_mirror_gives_what_simulate_takes(real_data, tmp_path, monkeypatch):
    table, mirror = "Phenotypic_V1_0b_preprocessed1.csv", tmp_path / "mirror"
    (mirror / "Outputs").mkdir(parents=True)
    (mirror / "Outputs" / "cpac").symlink_to(real_data / "abide" / "cpac")
    lines = (real_data / "abide" / table).read_text().splitlines(keepends=True)
    (mirror / table).write_text("".join(lines[:1] + [line for line in lines if ",CMU," in line or ",OHSU," in line]))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=mirror)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        files = brainib.fetch_abide(tmp_path / "data", url=url, quiet=True)
        shutil.rmtree(mirror)
        with pytest.raises(brainib.BrainibError, match="download failed"):
            brainib.fetch_abide(tmp_path / "other", url=url, quiet=True)
        server.shutdown()
    results = brainib.simulate(*files, tmp_path / "run", preset="abide", model="linear", explain=False, quiet=True)
    assert results.sites.n.to_dict() == {"CMU": 11, "OHSU": 25}
