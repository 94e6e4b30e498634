"""Real processes, interrupted for real."""

import shutil
import signal
import subprocess
import time

import pytest

import brainib
from brainib_server.checkpoint import load_checkpoint
from brainib_server.run_folder import RunFolder
from helpers import COMMAND, command, outcome, run


def arguments(cohort, out):
    return ["simulate", "--scans", cohort[0], "--participants", cohort[1], "--no-explain", "--out", out]


def pause_after_round(process, out, stage, round_):
    path = RunFolder(out).checkpoint_of(stage)
    while not (path.exists() and load_checkpoint(path).round >= round_):
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(signal.SIGSTOP)


def test_ctrl_c_and_a_kill_lose_nothing(cohort, tmp_path):
    undisturbed, out = run(*cohort, tmp_path / "undisturbed", model="brainib"), tmp_path / "run"
    for stop, stage, round_ in ((signal.SIGINT, "selection", 5), (signal.SIGKILL, "model", 1)):
        with subprocess.Popen(
            COMMAND + arguments(cohort, out),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            # A background job inherits an ignored SIGINT, which a user's terminal would not.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        ) as process:
            pause_after_round(process, out, stage, round_)
            try:
                with pytest.raises(brainib.BrainibError, match="Another run is using"):
                    run(*cohort, out, model="brainib")
            finally:
                process.send_signal(stop)
                process.send_signal(signal.SIGCONT)
            errors = process.communicate(timeout=60)[1]
        assert not (out / "results.json").exists()
        if stop == signal.SIGINT:
            assert (process.returncode, errors) == (130, "Interrupted. Run the same command to resume.\n")
            assert not list(out.glob("sites/*/errors.log"))
        with pytest.raises(brainib.BrainibError, match="unfinished run with different settings"):
            run(*cohort, out, model="brainib", rounds=25)
    assert "Resuming after round" in command(*arguments(cohort, out)).stdout
    assert outcome(out) == outcome(undisturbed.folder)


def test_the_solver_resumes_with_its_history(cohort, clean, tmp_path, monkeypatch):
    from brainib_server import app

    def save_then_stop(path, checkpoint, save=app.save_checkpoint):
        save(path, checkpoint)
        if checkpoint.round in (1, 5, clean.record.rounds):
            raise KeyboardInterrupt

    monkeypatch.setattr(app, "save_checkpoint", save_then_stop)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            run(*cohort, tmp_path, overwrite=True)
    assert outcome(run(*cohort, tmp_path).folder) == outcome(clean.folder)


def test_a_finished_run_is_never_overwritten_silently(cohort, clean, tmp_path):
    out, scans = shutil.copytree(clean.folder, tmp_path / "run"), shutil.copytree(cohort[0], tmp_path / "scans")
    (out / "notes.txt").write_text("mine")
    before = (out / "results.json").read_bytes()
    run(scans, cohort[1], out)
    with pytest.raises(brainib.BrainibError, match=r"finished run with different settings.*--overwrite"):
        run(scans, cohort[1], out, seed=1)
    with (scans / "sub-0001_timeseries.tsv").open("a") as file:
        file.write("\t".join(["1.5"] * 13))
    with pytest.raises(brainib.BrainibError, match="different data"):
        run(scans, cohort[1], out)
    assert (out / "results.json").read_bytes() == before
    assert run(scans, cohort[1], out, overwrite=True, evaluate="none").overall.auc is None
    assert (out / "notes.txt").exists()
    assert not (out / "folds").exists()


def test_an_overwrite_that_fails_loses_nothing(cohort, clean, tmp_path):
    out = shutil.copytree(clean.folder, tmp_path / "run")
    with pytest.raises(brainib.BrainibError, match="No site has"):
        run(*cohort, out, {"graphs": {"min_volumes": 999}}, overwrite=True)
    (aside,) = (out / "replaced").iterdir()
    assert outcome(aside) == outcome(clean.folder)
    run(*cohort, out, overwrite=True)
    assert not (out / "replaced").exists()


def test_files_that_no_run_wrote_are_never_removed(cohort, tmp_path):
    (tmp_path / "sites").mkdir()
    (tmp_path / "sites" / "precious").touch()
    with pytest.raises(brainib.BrainibError, match="no run"):
        run(*cohort, tmp_path, overwrite=True)
    assert (tmp_path / "sites" / "precious").exists()


def test_a_run_that_failed_before_training_does_not_block_its_correction(cohort, tmp_path):
    with pytest.raises(brainib.BrainibError, match="No site has"):
        run(*cohort, tmp_path / "run", {"graphs": {"min_volumes": 999}})
    assert run(*cohort, tmp_path / "run").overall.n == 60


def test_a_damaged_checkpoint_is_named(cohort, clean, tmp_path):
    out = shutil.copytree(clean.folder, tmp_path / "run")
    (out / "results.json").unlink()
    (out / "checkpoints" / "latest.safetensors").write_bytes(b"half")
    with pytest.raises(brainib.BrainibError, match=r"damaged.*Delete it"):
        run(*cohort, out)
