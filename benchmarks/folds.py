"""The default model's 17 folds on ABIDE, with their inner folds and the final model, as a fresh process.

The run's own time goes from finding the files to the results. The whole command adds the imports and the report. The
ratio is the target on an H100, 20 s, over the run's own time.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from brainib import Results
from devices import add_device

TARGET_SECONDS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path, help="ABIDE's AAL time series")
    parser.add_argument("participants", type=Path)
    add_device(parser)
    options = parser.parse_args()
    command = [sys.executable, "-m", "brainib", "simulate", "--preset", "abide", "--no-explain", "--quiet"]
    command += ["--scans", options.scans, "--participants", options.participants, "--device", options.device]
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        subprocess.run([*command, "--out", out], check=True)
        whole, results = time.perf_counter() - start, Results(out)
    print(f"{len(results.sites)} folds: AUC {results.overall.auc:.3f}, accuracy {results.overall.accuracy:.3f}")
    print(f"the run: {results.record.seconds:.1f} s; the whole command: {whole:.1f} s")
    print(f"ratio={TARGET_SECONDS / results.record.seconds:.2f}")


if __name__ == "__main__":
    main()
