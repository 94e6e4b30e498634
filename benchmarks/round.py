"""A deployed round at three sites, over TLS with 1.5 MB of weights, beside stock SuperNodes.

The product runs a real study: the brainib model, the secure sum, signatures, durable replies, the audit log and a
checkpoint. It has no inner folds, so that one model travels and no round is cut off. Its synthetic atlas is sized to
give 1.5 MB, and its fixed-point replies are twice that. The stock nodes compute nothing, and send 1.5 MB back.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from statistics import mean

import flower_baseline
from brainib import SyntheticCohort
from brainib.loopback import Loopback
from brainib_core.models.registry import state_size
from brainib_core.models.settings import BrainIBSettings
from devices import add_device
from round_clock import timed_rounds

SITES, SUBJECTS, BYTES = 3, 10, 1_500_000


def product_seconds(rounds: int, device: str) -> list[float]:
    regions = next(n for n in itertools.count(100, 5) if 4 * state_size(BrainIBSettings(), [n]) >= BYTES)
    cohort = SyntheticCohort(sites=(SUBJECTS,) * SITES, regions=regions)
    with tempfile.TemporaryDirectory() as temporary, Loopback(Path(temporary) / "network") as deployment:
        (scans, table), out = cohort.write(Path(temporary)), Path(temporary) / "run"
        deployment.set_up(dict.fromkeys(cohort.site_names, ("--scans", scans, "--participants", table)), device)
        study = ["--positive", "patient", "--negative", "control", "--regions", regions, "--evaluate", "none"]
        (settings := Path(temporary) / "study.toml").write_text("selection = false")
        with timed_rounds(out) as seconds:
            deployment.run_study(*study, "--study", settings, "--rounds", rounds + 1, "--no-explain", "--out", out)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of stock Flower; the product runs six times as many")
    add_device(parser)
    options = parser.parse_args()
    product = product_seconds(6 * options.rounds, options.device)
    stock = flower_baseline.round_seconds(SITES, BYTES, BYTES, options.rounds, resident=False)
    for name, seconds in (("stock SuperNodes", stock), ("brainib-fed", product)):
        print(
            f"{name}: {mean(seconds):.3f} s a round ({min(seconds):.3f} to {max(seconds):.3f}, {len(seconds)} rounds)"
        )
    print(f"ratio={mean(stock) / mean(product):.1f}")


if __name__ == "__main__":
    main()
