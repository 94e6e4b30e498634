"""The default model beside ``linear`` on ABIDE's held-out sites, with the paired difference at the confirmation sites.

Finished runs in ``--out`` are not repeated. The ratio is that of the overall AUCs.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

import brainib
from devices import add_device

DEVELOPMENT = ["CALTECH", "KKI", "NYU", "OLIN", "PITT", "SBL", "TRINITY", "UM"]


def weighted(values: np.ndarray, sizes: np.ndarray) -> float:
    """Return the mean over sites, by their sizes."""
    return float(np.average(values, weights=sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("scans", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    add_device(parser)
    options = parser.parse_args()

    def run(model: str, seed: int) -> brainib.Results:
        out = options.out / f"{model}-{seed}"
        settings = {"preset": "abide", "model": model, "seed": seed, "explain": False, "quiet": True}
        results = brainib.simulate(options.scans, options.table, out, device=options.device, **settings)  # type: ignore[arg-type]
        figures = ", ".join(f"{name} {results.overall[name]:.3f}" for name in ("auc", "within_site_auc", "accuracy"))
        print(f"{model}, seed {seed}: {figures}, {results.record.seconds:.0f} s", flush=True)
        return results

    linear, runs = run("linear", 0), [run("brainib", seed) for seed in range(options.seeds)]  # linear is convex.
    for measure in ("auc", "accuracy"):
        print(f"{measure}: {np.mean([own.overall[measure] for own in runs]):.4f}, linear {linear.overall[measure]:.4f}")
        sites = pd.concat([own.sites[measure] for own in runs], axis=1).mean(axis=1).to_frame("brainib")
        sites = sites.assign(linear=linear.sites[measure], n=linear.sites.n)
        for name, own in (("development", sites.loc[DEVELOPMENT]), ("confirmation", sites.drop(DEVELOPMENT))):
            paired = own.brainib - own.linear, own.n
            low, high = bootstrap(paired, weighted, paired=True, method="percentile", rng=0).confidence_interval
            print(
                f"  {name} sites: {weighted(own.brainib, own.n):.3f}, linear {weighted(own.linear, own.n):.3f}; "
                f"difference {weighted(*paired):+.3f} (95% CI over sites {low:+.3f} to {high:+.3f})"
            )
    print(f"ratio={np.mean([own.overall.auc for own in runs]) / linear.overall.auc:.3f}")


if __name__ == "__main__":
    main()
