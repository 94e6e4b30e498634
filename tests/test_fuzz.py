"""Any file or message gives a result or a clear error, within the caps of fuzzing.py."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")


def python(*arguments, cwd):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=variables, capture_output=True, text=True)


def test_every_reader_and_decoder_gives_a_result_or_a_clear_error(tmp_path):
    campaign = python(Path(__file__).with_name("fuzzing.py"), "inputs", "--examples", "30", cwd=tmp_path)
    assert campaign.returncode == 0, campaign.stdout + campaign.stderr
    assert len(re.findall(r"[1-9]\d* read, [1-9]\d* refused", campaign.stdout)) >= 35


def test_the_caps_are_real(tmp_path):
    script = """
from fuzzing import cap_memory, outcome
cap_memory(10**8)
try:
    outcome(bytearray, 2 * 10**8)
except MemoryError:
    outcome(sum, range(10**15), seconds=1)
"""
    assert python("-c", script, cwd=tmp_path).returncode == -signal.SIGXCPU
