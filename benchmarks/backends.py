"""A simulation on a local Ray cluster, beside the default backend, on a synthetic cohort.

It enters a network namespace that has only loopback. The ratio is the default's seconds a round over Ray's.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from devices import add_device
from isolation import ISOLATED, is_isolated


def timed(cohort, out, **options):
    """Return the seconds until round 1 has ended, and those of the median later round."""
    import brainib
    from brainib_server import app

    started, ends, save = time.monotonic(), [], app.save_checkpoint

    def saving(path, checkpoint):
        save(path, checkpoint)
        ends.append(time.monotonic())

    with patch.object(app, "save_checkpoint", saving), patch("brainib.simulation.finish"):
        brainib.simulate(*cohort, out, selection=False, explain=False, quiet=True, **options)
    return ends[0] - started, statistics.median(later - earlier for earlier, later in pairwise(ends))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=8)
    parser.add_argument("--subjects", type=int, default=40, help="at each site")
    parser.add_argument("--regions", type=int, default=116)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--model", default="brainib")
    add_device(parser)
    options = parser.parse_args()
    if not is_isolated():
        os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, *sys.argv])
    import brainib

    with tempfile.TemporaryDirectory() as folder:
        root, rounds = Path(folder), {}
        cohort = brainib.SyntheticCohort(sites=(options.subjects,) * options.sites, regions=options.regions).write(root)
        for backend in ("local", "ray"):
            first, rounds[backend] = timed(
                cohort,
                root / backend,
                backend=backend,
                model=options.model,
                rounds=options.rounds,
                device=options.device,
            )
            print(f"{backend}: {first:.1f} s to the end of round 1, then {rounds[backend]:.3f} s a round")
        assert len({(root / backend / "model.safetensors").read_bytes() for backend in rounds}) == 1
    print("The models are the same, bit for bit.")
    print(f"ratio={rounds['local'] / rounds['ray']:.2f}")


if __name__ == "__main__":
    main()
