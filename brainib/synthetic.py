"""A synthetic multi-site cohort with site effects and a planted subnetwork, written as ordinary files."""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Signal = Literal["linear", "nonlinear", "none"]

_NETWORKS = 4
_PLANTED_REGIONS = 6


@dataclass(frozen=True)
class SyntheticCohort:
    """How to generate a cohort.

    Parameters
    ----------
    sites
        The number of subjects at each site.
    regions
        The number of regions, at least 6.
    signal
        ``"linear"``: the two halves of the planted subnetwork are more strongly coupled in patients.
        ``"nonlinear"``: they are coupled in patients, positively in half and negatively in the rest, so
        no edge's mean differs between the classes. ``"none"``: the label means nothing.
    effect
        The amplitude of the signal that couples them, relative to a region's own noise.
    seed
        The same seed gives the same files.
    """

    sites: tuple[int, ...] = (70, 60, 60, 50)
    regions: int = 40
    signal: Signal = "linear"
    effect: float = 0.45
    seed: int = 0

    @property
    def planted(self) -> NDArray[np.intp]:
        """The subnetwork's regions, counted from 0."""
        return np.random.default_rng(self.seed).permutation(self.regions)[:_PLANTED_REGIONS]

    @property
    def site_names(self) -> list[str]:
        """The sites' names in the table."""
        return [f"site-{number}" for number in range(1, len(self.sites) + 1)]

    def subjects(self) -> Iterator[tuple[str, bool, NDArray[np.float64]]]:
        """Yield each subject's site, whether they are a patient, and their time x regions series."""
        network = np.arange(self.regions) * _NETWORKS // self.regions
        halves = np.array_split(self.planted, 2)
        for index, size in enumerate(self.sites):
            rng = np.random.default_rng([self.seed, index])
            # Site effects: the scan's length, a global signal, and an artefact with its own spatial pattern.
            volumes, global_level = int(rng.integers(120, 200)), rng.uniform(0.2, 0.7)
            artefact = rng.normal(0, 0.3, self.regions)
            for patient in rng.permutation(size) < size // 2:
                series = rng.normal(size=(volumes, self.regions))
                series += (rng.normal(size=(volumes, _NETWORKS)) * rng.uniform(0.6, 1, _NETWORKS))[:, network]
                series += rng.normal(size=(volumes, 2)) @ [np.full(self.regions, global_level), artefact]
                # Everyone's halves get equally strong signals; only how they relate differs.
                shared, other = self.effect * rng.normal(size=(2, volumes, 1))
                sign = rng.choice([-1, 1]) if self.signal == "nonlinear" else 1
                series[:, halves[0]] += shared
                series[:, halves[1]] += sign * shared if patient and self.signal != "none" else other
                yield self.site_names[index], bool(patient), series

    def write(self, folder: Path) -> tuple[Path, Path]:
        """Write ``scans/``, ``participants.csv`` and ``planted_edges.csv``; return the first two paths."""
        scans, participants = folder / "scans", folder / "participants.csv"
        scans.mkdir(parents=True, exist_ok=True)
        header = "\t".join(f"region_{number}" for number in range(1, self.regions + 1))
        rows = [("participant_id", "site", "diagnosis")]
        for number, (site, patient, series) in enumerate(self.subjects(), start=1):
            subject = f"sub-{number:04d}"
            np.savetxt(scans / f"{subject}_timeseries.tsv", series, "%.4f", "\t", header=header, comments="")
            rows.append((subject, site, "patient" if patient else "control"))
        pairs = itertools.product(*np.array_split(self.planted + 1, 2)) if self.signal != "none" else ()
        edges = [("region_a", "region_b"), *sorted(sorted(pair) for pair in pairs)]
        for path, table in ((participants, rows), (folder / "planted_edges.csv", edges)):
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows(table)
        return scans, participants
