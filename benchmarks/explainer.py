"""The batched GNNExplainer against PyTorch Geometric's, with each model's default losses, on one thread."""

import argparse
import time

import numpy as np
import torch

from brainib.synthetic_tasks import SyntheticTasks
from brainib_core.connectome.connectivity import fisher_z, standardize
from brainib_core.explain.gnnexplainer import learn_masks, subjects_at_once
from brainib_core.models.registry import build_model
from brainib_core.models.settings import SETTINGS
from brainib_core.protocol.study import TABLE_6, GNNExplainer
from brainib_core.training.hardware import choose_hardware
from brainib_core.training.local import Subjects
from devices import add_device
from mgin_message_passing import MessagePassingMGIN, as_graph, explain


def timed(action, *arguments):
    start = time.perf_counter()
    result = action(*arguments)
    result[0][0].sum().item()  # Waits for a GPU.
    return result, time.perf_counter() - start


def measure(name, options):
    device, regions, settings = (
        choose_hardware(options.device).device,
        options.regions,
        GNNExplainer(epochs=options.epochs, **TABLE_6 if name == "mgin-paper" else {}),
    )
    size = subjects_at_once([regions] * 2, device)
    people = list(SyntheticTasks(subjects=max(size, 8), regions=regions, subnetwork=regions // 5).people())
    model = build_model(SETTINGS[name](), [regions] * 2)
    model.initialize(torch.Generator().manual_seed(0))
    views = []
    for task in range(2):
        edges = np.stack([fisher_z(scans[task]) for *_, scans in people])
        view = model.prepare(standardize(edges) if name == "mgin" else edges, edges, regions, 0.2)
        views.append(tuple(part[:size].to(device) for part in view))
    batch = Subjects(views, torch.tensor([float(male) for male, *_ in people[:size]], device=device))
    model, graph, warm_up = model.to(device), as_graph(views, 0), GNNExplainer(epochs=2)

    learn_masks(model, batch, warm_up)
    ours, seconds = timed(learn_masks, model, batch, settings)
    print(f"{name}, two tasks of {regions} regions, {options.epochs} epochs, synthetic subjects, random weights")
    print(f"  batched: {size / seconds:.3g} subjects a second")
    ratios = []
    baselines = [("PyTorch Geometric", False), ("the same, projecting before it passes messages", True)]
    for title, project_first in baselines[: 1 + (name == "mgin")]:  # The paper's projection narrows nothing.
        oracle = MessagePassingMGIN(model, project_first)
        explain(oracle, graph, batch.labels[0], warm_up)
        (features, _), own = timed(explain, oracle, graph, batch.labels[0], settings)
        agree = ((torch.cat([view.nodes[0] for view in ours]) - features).abs() < 0.01).float().mean()
        ratios.append(own * size / seconds)
        print(
            f"  {title}: {1 / own:.3g} a second, {ratios[-1]:.1f} times slower; {agree:.2%} of the feature mask agrees"
        )
    return ratios[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--regions", type=int, default=264)
    parser.add_argument("--epochs", type=int, default=20, help="Every epoch costs the same, so 150 are not needed.")
    add_device(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"ratio={min(measure(name, options) for name in ('mgin', 'mgin-paper')):.1f}")


if __name__ == "__main__":
    main()
