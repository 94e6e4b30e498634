"""ABIDE's held-out AUC under differential privacy, and what the membership check then finds.

Each draw has its own secret, and so its own holdout and noise. The figures are from the exact counts, which in a real
study nobody sees; the last column is how often the study's own noisy interval covered them. The ratio is that of the
AUCs at epsilon 3 with shared noise and without noise.
"""

import argparse
import tempfile
from collections.abc import Mapping
from pathlib import Path
from unittest.mock import patch

import numpy as np

import brainib
from brainib.grid import LocalGrid
from brainib_client.app import create_client_app
from brainib_client.cohort import Cohort, LabelCodes, select_cohort
from brainib_client.engine import Engine
from brainib_client.gate import Roll
from brainib_client.private.site import PrivateSite
from brainib_core.evaluation.counts import histogram_tally
from brainib_core.evaluation.membership import margins
from brainib_core.privacy import accounting
from brainib_core.protocol.requests import Evaluate
from brainib_core.protocol.study import Study
from brainib_core.training.flat import FlatModel
from brainib_core.training.hardware import Hardware, choose_hardware
from brainib_server.app import create_server_app
from brainib_server.checkpoint import load_checkpoint
from brainib_server.results import read_results
from brainib_server.run_folder import RunFolder
from devices import add_device


def one_draw(study: Study, cohorts: Mapping[str, Cohort], hardware: Hardware, draw: int) -> list[float]:
    """Run the study, and return the exact AUC, the attack's, and whether the stated interval covers the first."""
    with tempfile.TemporaryDirectory() as out, Engine(study, hardware) as engine:
        roll, folder = Roll(sorted(cohorts)), RunFolder(Path(out))
        sites = [
            PrivateSite(name, own, study, engine, roll, f"{draw} {name}".encode()) for name, own in cohorts.items()
        ]
        apps = {site.name: create_client_app(site.answer, Path(out, "log")) for site in sites}
        with LocalGrid(apps, hardware.workers + 1) as grid:
            create_server_app(study, folder, lambda *_: None, print, 0.0)(grid, grid.context())
        job, model = load_checkpoint(folder.checkpoint).jobs[0].job, brainib.load_model(folder.model())[0]
        weights = FlatModel(model).state.numpy()[None]
        counts = sum(site.sums(Evaluate(study="", jobs=(job,)), weights) for site in sites)
        members, others = np.reshape(counts, (2, 2, -1))
        limits, auc = read_results(folder.results).overall.confidence_intervals.get("auc"), histogram_tally(others).auc
    attack = histogram_tally(margins(np.array([others, members]))).auc
    return [auc, attack, limits[0] <= auc <= limits[1] if limits else np.nan]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="A finished simulation of ABIDE, whose stores are read.")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--model", default="linear")
    add_device(parser)
    options = parser.parse_args()
    results, hardware = brainib.Results(options.run), choose_hardware(options.device, "float32")
    codes, base = (
        LabelCodes("DX_GROUP", frozenset("1"), frozenset("2")),
        brainib.load_model(options.run / "model.safetensors")[1],
    )
    cohorts = {
        site: select_cohort(brainib.Store(options.run / "sites" / site), codes, {}) for site in results.sites.index
    }

    def measure(title: str, **privacy: object) -> float:
        given = {"label": base.label, "views": base.views, "model": {"name": options.model}, "privacy": privacy}
        study = Study.model_validate(given | {"explain": {"enabled": False}})
        auc, attack, covered = np.array([one_draw(study, cohorts, hardware, at) for at in range(options.draws)]).T
        print(
            f"{title}: AUC {auc.mean():.3f} (SD {auc.std(ddof=1):.3f}), attack {attack.mean():.3f}; stated in "
            f"{np.isfinite(covered).sum()} of {len(auc)} draws, and covered in {np.nansum(covered):.0f}",
            flush=True,
        )
        return float(auc.mean())

    with patch.object(accounting, "_calibrated", return_value=accounting.Noise(*[1e-9] * 5)):
        exact = measure("without noise", epsilon=1)
    found = {
        (noise, epsilon): measure(f"epsilon {epsilon}, {noise} noise", epsilon=epsilon, noise=noise)
        for noise in ("shared", "own")
        for epsilon in (8, 3, 1)
    }
    print(f"ratio={found['shared', 3] / exact:.3f}")


if __name__ == "__main__":
    main()
