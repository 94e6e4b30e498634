"""An epoch of ``brainib-paper`` on ABIDE: every subject once, in shuffled batches of 32, each with a step of Adam.

It is timed as the paper has it, on one cohort, with and without CUDA graphs; and as a study's round, in which each
site has its own batches and the coordinator averages and saves the weights. The ratio is the target on an H100, 0.09 s,
over the first of these.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch

import brainib
from brainib_core.models.registry import build_model
from brainib_core.models.settings import PaperSettings
from brainib_core.training.flat import FlatModel
from brainib_core.training.hardware import Hardware, choose_hardware
from brainib_core.training.local import LocalWork, Subjects, contribution
from devices import add_device
from round_clock import timed_rounds

TARGET_SECONDS, REGIONS = 0.09, 116


def pooled(stores: list[brainib.Store], hardware: Hardware) -> tuple[FlatModel, Subjects]:
    edges = np.concatenate([store.connectivity() for store in stores])
    labels = [subject.covariates["DX_GROUP"] == "1" for store in stores for subject in store.manifest.subjects]
    model = build_model(PaperSettings(), [REGIONS]).to(hardware.device)
    view = tuple(part.to(hardware.device) for part in model.prepare(edges, edges, REGIONS, 0.2))
    return FlatModel(model), Subjects([view], torch.tensor(labels, dtype=torch.float32, device=hardware.device))


def epochs(flat: FlatModel, subjects: Subjects, hardware: Hardware, count: int) -> float:
    work, seconds, losses = LocalWork(1, 32, 5, 1e-3, 0, hardware.bf16), [], []
    noise = torch.Generator(hardware.device).manual_seed(0)
    for _ in range(count):
        start = time.perf_counter()
        losses.append(contribution(flat, subjects, flat.decay(len(subjects)), work, noise)[0].item())
        seconds.append(time.perf_counter() - start)
    print(
        f"{len(subjects)} subjects together, {len(flat.replays)} CUDA graphs: {median(seconds[1:]):.3f} s an epoch "
        f"(the first {seconds[0]:.2f} s); cross-entropy from {losses[0]:.2f} to {losses[-1]:.2f}"
    )
    return median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path, help="ABIDE's AAL time series")
    parser.add_argument("participants", type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    add_device(parser)
    options = parser.parse_args()
    hardware, count = choose_hardware(options.device), max(options.epochs, 2)
    settings = {"preset": "abide", "model": "brainib-paper", "evaluate": "none", "explain": False, "quiet": True}
    with tempfile.TemporaryDirectory() as temporary:
        with timed_rounds(out := Path(temporary)) as seconds:
            results = brainib.simulate(
                options.scans, options.participants, out, rounds=count, device=options.device, **settings
            )
        flat, subjects = pooled([brainib.Store(out / "sites" / site) for site in results.sites.index], hardware)
    print(f"{hardware}\na round at {len(results.sites)} sites: {median(seconds):.3f} s")
    epoch = epochs(flat, subjects, hardware, count)
    if flat.replays.enabled:
        flat.replays.stop()
        epochs(flat, subjects, hardware, min(count, 4))
    print(f"ratio={TARGET_SECONDS / epoch:.2f}")


if __name__ == "__main__":
    main()
