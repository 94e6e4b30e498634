"""A synthetic multi-site cohort with site effects and a planted subnetwork, written as ordinary files."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from brainib_core.spreadsheets import write_csv

Signal = Literal["linear", "nonlinear", "interaction", "roaming", "edges", "none"]

_NETWORKS = 4
_PLANTED_REGIONS = 6
_PLANTED_EDGES = 20
_DECOY_AMPLITUDE = 1.2
_BRAIN_CENTRE, _BRAIN_RADII = (0, -18, 14), (52, 70, 46)  # In MNI millimetres.


@dataclass(frozen=True)
class SyntheticCohort:
    """How to generate a cohort.

    Parameters
    ----------
    sites
        The number of subjects at each site.
    regions
        The number of regions, at least 6, 10 for ``"edges"``, or 12 for ``"interaction"``.
    signal
        ``"linear"``: the two halves of the planted subnetwork are more strongly coupled in patients.
        ``"nonlinear"``: they are coupled in patients, positively in half and negatively in the rest, so
        no edge's mean differs between the classes. ``"interaction"``: two such subnetworks are coupled in everyone,
        with the same random sign in patients and opposite signs in controls, so no single edge differs at all.
        ``"roaming"``: six regions, drawn anew for each subject, share a signal in patients, each with a random sign.
        ``"edges"``: of 20 scattered edges, half are stronger in patients and half in controls, beside 20 that are
        very strong in everyone. ``"none"``: the label means nothing.
    effect
        The amplitude of the signal that couples them, relative to a region's own noise.
    seed
        The same seed gives the same files.
    prevalence
        The share of patients at each site. By default it is a half.
    """

    sites: tuple[int, ...] = (70, 60, 60, 50)
    regions: int = 40
    signal: Signal = "linear"
    effect: float = 0.45
    seed: int = 0
    prevalence: tuple[float, ...] = ()

    @property
    def planted(self) -> NDArray[np.intp]:
        """The subnetwork's regions, counted from 0."""
        return np.random.default_rng(self.seed).permutation(self.regions)[
            : _PLANTED_REGIONS * (1 + (self.signal == "interaction"))
        ]

    @property
    def planted_edges(self) -> list[tuple[int, int]]:
        """The pairs of regions that carry the signal, counted from 0."""
        if self.signal == "edges":
            return self._scattered()[:_PLANTED_EDGES]
        if self.signal in ("none", "roaming"):
            return []
        pairs = (pair for halves in self._halves() for pair in itertools.product(*halves))
        return sorted((int(min(pair)), int(max(pair))) for pair in pairs)

    @property
    def decoy_edges(self) -> list[tuple[int, int]]:
        """The pairs that are strong and irrelevant."""
        return self._scattered()[_PLANTED_EDGES:] if self.signal == "edges" else []

    @property
    def site_names(self) -> list[str]:
        """The sites' names in the table."""
        return [f"site-{number}" for number in range(1, len(self.sites) + 1)]

    def subjects(self) -> Iterator[tuple[str, bool, NDArray[np.float64]]]:
        """Yield each subject's site, whether they are a patient, and their time x regions series."""
        network, scattered = self._networks(), self._scattered() if self.signal == "edges" else []
        for index, size in enumerate(self.sites):
            rng = np.random.default_rng([self.seed, index])
            # Site effects: the scan's length, a global signal, and an artefact with its own spatial pattern.
            volumes, global_level = int(rng.integers(120, 200)), rng.uniform(0.2, 0.7)
            artefact = rng.normal(0, 0.3, self.regions)
            patients = round(size * self.prevalence[index]) if self.prevalence else size // 2
            for patient in (rng.permutation(size) < patients).tolist():
                series = rng.normal(size=(volumes, self.regions))
                series += (rng.normal(size=(volumes, _NETWORKS)) * rng.uniform(0.6, 1, _NETWORKS))[:, network]
                series += rng.normal(size=(volumes, 2)) @ [np.full(self.regions, global_level), artefact]
                if scattered:
                    self._couple_edges(series, scattered, patient, rng)
                elif self.signal == "interaction":
                    self._couple_pairs(series, patient, rng)
                elif self.signal == "roaming":
                    self._couple_anywhere(series, patient, rng)
                else:
                    self._couple_halves(series, patient, rng)
                yield self.site_names[index], patient, series

    def write(self, folder: Path) -> tuple[Path, Path]:
        """Write ``scans/``, ``participants.csv``, ``regions.csv`` and ``planted_edges.csv``; return the first two.

        The ages, sexes, motion and coordinates are made up, and unrelated to the scans.
        """
        scans, participants = folder / "scans", folder / "participants.csv"
        scans.mkdir(parents=True, exist_ok=True)
        header = "\t".join(f"region_{number}" for number in range(1, self.regions + 1))
        rows, rng = [], np.random.default_rng([self.seed, len(self.sites)])
        for number, (site, patient, series) in enumerate(self.subjects(), start=1):
            subject = f"sub-{number:04d}"
            np.savetxt(scans / f"{subject}_timeseries.tsv", series, "%.4f", "\t", header=header, comments="")
            covariates = int(rng.integers(18, 65)), "FM"[rng.integers(2)], round(rng.gamma(4, 0.03), 3)
            rows.append((subject, site, "patient" if patient else "control", *covariates))
        write_csv(participants, ["participant_id", "site", "diagnosis", "age", "sex", "mean_fd"], rows)
        write_csv(folder / "planted_edges.csv", ["region_a", "region_b"], np.add(self.planted_edges, 1).tolist())
        directions = rng.normal(size=(self.regions, 3))
        places = directions / np.linalg.norm(directions, axis=1, keepdims=True) * _BRAIN_RADII + _BRAIN_CENTRE
        regions = zip(
            header.split("\t"), self._networks(), places[places[:, 1].argsort()].round().tolist(), strict=True
        )
        table = ((name, f"network {network + 1}", *place) for name, network, place in regions)
        write_csv(folder / "regions.csv", ["name", "network", "x", "y", "z"], table)
        return scans, participants

    def _networks(self) -> NDArray[np.intp]:
        return np.arange(self.regions) * _NETWORKS // self.regions

    def _scattered(self) -> list[tuple[int, int]]:
        pairs = list(itertools.combinations(range(self.regions), 2))
        return [pairs[at] for at in np.random.default_rng(self.seed).choice(len(pairs), 2 * _PLANTED_EDGES, False)]

    def _halves(self) -> NDArray[np.intp]:
        return self.planted.reshape(-1, 2, _PLANTED_REGIONS // 2)

    def _couple_pairs(self, series: NDArray[np.float64], patient: bool, rng: np.random.Generator) -> None:
        sign = rng.choice([-1, 1])
        for (first, second), own in zip(self._halves(), (sign, sign if patient else -sign), strict=True):
            shared = self.effect * rng.normal(size=(len(series), 1))
            series[:, first] += shared
            series[:, second] += own * shared

    def _couple_anywhere(self, series: NDArray[np.float64], patient: bool, rng: np.random.Generator) -> None:
        signals = self.effect * rng.normal(size=(len(series), 1 if patient else _PLANTED_REGIONS))
        series[:, rng.permutation(self.regions)[:_PLANTED_REGIONS]] += signals * rng.choice([-1, 1], _PLANTED_REGIONS)

    def _couple_halves(self, series: NDArray[np.float64], patient: bool, rng: np.random.Generator) -> None:
        """Everyone's halves get equally strong signals; only how they relate differs."""
        ((first, second),) = self._halves()
        shared, other = self.effect * rng.normal(size=(2, len(series), 1))
        sign = rng.choice([-1, 1]) if self.signal == "nonlinear" else 1
        series[:, first] += shared
        series[:, second] += sign * shared if patient and self.signal != "none" else other

    def _couple_edges(
        self, series: NDArray[np.float64], edges: list[tuple[int, int]], patient: bool, rng: np.random.Generator
    ) -> None:
        for at, (first, second) in enumerate(edges):
            decoy = at >= _PLANTED_EDGES
            shared, other = (_DECOY_AMPLITUDE if decoy else self.effect) * rng.normal(size=(2, len(series)))
            series[:, first] += shared
            series[:, second] += shared if decoy or patient == at % 2 else other
