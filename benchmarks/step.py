"""One training step of the paper's model: the product's dense path beside PyTorch Geometric.

A step is both branches, the information term, the backward pass and Adam, on 32 synthetic graphs of 116
regions. Both run on one thread, as a job does in a study, and they take turns so that load hits both alike.
"""

import argparse
import statistics
import time

import numpy as np
import torch

from brainib.synthetic import SyntheticCohort
from brainib_core.connectome.connectivity import fisher_z
from brainib_core.models.registry import build_model
from brainib_core.models.settings import PaperSettings
from brainib_core.training.flat import FlatModel
from brainib_core.training.hardware import choose_hardware
from brainib_core.training.local import Subjects, batch_gradient, local_optimizer
from devices import add_device
from message_passing import MessagePassingBrainIB, as_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=32)
    parser.add_argument("--regions", type=int, default=116)
    parser.add_argument("--repeats", type=int, default=15)
    add_device(parser)
    options = parser.parse_args()
    hardware, settings = choose_hardware(options.device), PaperSettings()
    device = hardware.device
    torch.set_num_threads(1)

    cohort = list(SyntheticCohort(sites=(options.graphs,), regions=options.regions).subjects())
    edges = np.stack([fisher_z(series) for _, _, series in cohort])
    labels = torch.tensor([patient for _, patient, _ in cohort], dtype=torch.float32, device=device)
    dense = build_model(settings, [options.regions]).to(device)
    view = tuple(tensor.to(device) for tensor in dense.prepare(edges, edges, options.regions, 0.2))

    baseline, batch = MessagePassingBrainIB(settings, options.regions).to(device), as_batch(*view)
    baseline.load_dense(dense)
    baseline_adam = torch.optim.Adam(baseline.parameters(), 1e-3, weight_decay=settings.weight_decay)

    def baseline_step() -> None:
        baseline_adam.zero_grad()
        logits, information = baseline(batch)
        error = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
        (error + settings.beta * information).backward()
        baseline_adam.step()

    flat, noise = FlatModel(dense), torch.Generator(device).manual_seed(0)
    adam = local_optimizer(flat, 1e-3)

    def dense_step() -> None:
        batch_gradient(flat, Subjects([view], labels), flat.decay(len(labels)), noise, bf16=hardware.bf16)
        adam.step()

    synchronize = torch.get_device_module(device).synchronize
    steps = {"message passing (float32)": baseline_step, f"dense ({hardware})": dense_step}
    seconds = {name: [] for name in steps}
    for _ in range(options.repeats):
        for name, step in steps.items():
            step()  # Untimed: in training a step follows its own kind, not the other's use of the cache.
            synchronize()
            start = time.perf_counter()
            step()
            synchronize()
            seconds[name].append(time.perf_counter() - start)
    slow, fast = medians = [statistics.median(times) for times in seconds.values()]
    for name, median in zip(steps, medians, strict=True):
        print(f"{name}: {median * 1000:.1f} ms")
    print(f"ratio={slow / fast:.2f}")


if __name__ == "__main__":
    main()
