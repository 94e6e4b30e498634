"""Leave-one-site-out logistic regression on ABIDE from the raw files: federated, beside a pooled script.

The pooled script is what one would write with numpy and scikit-learn if the data could be pooled. It fits the
same 18 models to scikit-learn's default tolerance, which is looser than the product's. Each runs as a fresh
process, so start-up counts.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from devices import add_device


def pooled(scans: Path, table: Path) -> None:
    import numpy as np
    import pandas as pd
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    paths = sorted(scans.iterdir())
    rows = pd.read_csv(table).set_index("FILE_ID").loc[[path.name.split("_rois")[0] for path in paths]]
    sites, y = rows.SITE_ID.str.replace(r"_[12]$", "", regex=True).to_numpy(), rows.DX_GROUP.to_numpy() == 1
    with np.errstate(all="ignore"):
        matrices = (np.corrcoef(np.loadtxt(path).T) for path in paths)
        x = np.stack([np.arctanh(matrix[np.triu_indices(len(matrix), 1)]) for matrix in matrices])
        for site in set(sites):
            x[sites == site] = np.nan_to_num(StandardScaler().fit_transform(x[sites == site]))
    for site in (None, *set(sites)):
        LogisticRegression(alpha=x.shape[1] / 2).fit(x[sites != site], y[sites != site]).predict_proba(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("participants", type=Path)
    parser.add_argument("--pooled-only", action="store_true", help=argparse.SUPPRESS)
    add_device(parser)
    options = parser.parse_args()
    if options.pooled_only:
        return pooled(options.scans, options.participants)
    files = ["--scans", options.scans, "--participants", options.participants]
    seconds = []
    with tempfile.TemporaryDirectory() as out:
        federated = [
            "-m",
            "brainib",
            "simulate",
            "--preset",
            "abide",
            "--model",
            "linear",
            "--no-explain",
            "--quiet",
            "--device",
            options.device,
            "--out",
            out,
        ]
        for name, arguments in (
            ("pooled scikit-learn", [__file__, options.scans, options.participants, "--pooled-only"]),
            ("federated", federated + files),
        ):
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True)
            seconds.append(time.perf_counter() - start)
            print(f"{name}: {seconds[-1]:.1f} s")
    print(f"ratio={seconds[0] / seconds[1]:.2f}")


if __name__ == "__main__":
    main()
