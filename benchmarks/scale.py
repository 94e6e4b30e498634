"""A synthetic study at the usual size, and with ten times the subjects, 100 sites or 400 regions.

Each is the whole of `brainib.simulate` in a process of its own. The ratio is the largest growth of any stage's
processor time or peak memory. Imports would flatter it, so a tiny study goes first. Short stages would make it noisy,
so the usual size takes the median of several runs.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import brainib
from brainib.display import Display
from brainib_core.protocol.study import Study
from brainib_core.spreadsheets import write_csv
from brainib_server.checkpoint import Checkpoint

STAGES = {"selection": "inner folds", "model": "training", "baseline": "baseline", "halves": "halves"}
MEGABYTES = 1e-6 if sys.platform == "darwin" else 1024e-6  # The unit of ru_maxrss.


class Size(NamedTuple):
    subjects: int
    sites: int
    regions: int


class Cost(NamedTuple):
    """A stage's processor and wall time, and the process's peak memory by its end, mapped files included."""

    cpu: float = 0.0
    wall: float = 0.0
    megabytes: float = 0.0


class Stopwatch(Display):
    """Takes the place of the terminal, and so hears when each stage ends."""

    def __init__(self) -> None:
        super().__init__(quiet=True)
        self.costs: dict[str, Cost] = {}
        self._last = time.process_time(), time.perf_counter()

    def lap(self, stage: str) -> None:
        now, before = (time.process_time(), time.perf_counter()), self.costs.get(stage, Cost())
        cpu, wall = np.subtract(now, self._last).tolist()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MEGABYTES
        self.costs[stage], self._last = Cost(before.cpu + cpu, before.wall + wall, peak), now

    @contextmanager
    def progress(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        yield lambda done: None
        self.lap("reading")

    def cohort(self, *shown: object) -> None:
        self.lap("checking")

    @contextmanager
    def rounds(self, study: Study, *, resuming: bool) -> Iterator[Callable[[str, Checkpoint], None]]:
        between = {"": "loading", **STAGES, "model": "evaluation"}  # What follows each stage's last round.
        last = ""

        def on_round(stage: str, checkpoint: Checkpoint) -> None:
            nonlocal last
            self.lap(STAGES[stage] if stage == last else between[last])
            last = stage

        yield on_round
        self.lap("explaining" if last == "explain" else between[last])


def write_cohort(folder: Path, size: Size) -> None:
    (folder / "scans").mkdir(parents=True)
    cohort, rows = brainib.SyntheticCohort((size.subjects // size.sites,) * size.sites, size.regions), []
    rng = np.random.default_rng(0)
    for number, (site, patient, series) in enumerate(cohort.subjects()):
        np.save(folder / "scans" / f"sub-{number:06d}.npy", series.astype(np.float32))
        covariates = rng.integers(18, 65), rng.choice(["F", "M"])
        rows.append((f"sub-{number:06d}", site, "patient" if patient else "control", *covariates))
    write_csv(folder / "participants.csv", ["participant_id", "site", "diagnosis", "age", "sex"], rows)


def limit_memory(megabytes: int) -> None:
    """Let this process allocate only so much more, on Linux. Mapped files do not count."""
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + megabytes * 10**6,) * 2)


def run(cohort: Path, settings: dict[str, Any]) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory(dir=cohort) as out, patch("brainib.simulation.Display") as display:
        display.return_value = watch = Stopwatch()
        brainib.simulate(cohort / "scans", cohort / "participants.csv", out, layout="time-by-regions", **settings)
        watch.lap("report")
    return watch.costs


def measure(size: Size, runs: int, settings: dict[str, Any], room: int | None) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory() as folder:
        write_cohort(tiny := Path(folder, "tiny"), Size(50, 5, 12))
        run(tiny, settings)
        write_cohort(cohort := Path(folder, "cohort"), size)
        if room:
            limit_memory(room)
        found = [run(cohort, settings) for _ in range(runs)]
    times = {stage: np.median([own[stage][:2] for own in found], axis=0).tolist() for stage in found[0]}
    return {stage: Cost(cpu, wall, found[0][stage].megabytes) for stage, (cpu, wall) in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grow", choices=Size._fields, default="subjects")
    parser.add_argument("--subjects", type=int, default=1_000, help="at the usual size")
    parser.add_argument("--sites", type=int, default=10, help="at the usual size")
    parser.add_argument("--regions", type=int, default=68, help="at the usual size")
    parser.add_argument("--runs", type=int, default=3, help="of the usual size")
    parser.add_argument("--model", default="brainib")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--explain", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="cpu")
    parser.add_argument("--room", type=int, help="fail if a study allocates more megabytes than the tiny one left")
    options = parser.parse_args()
    settings = {name: getattr(options, name) for name in ("model", "rounds", "explain", "device")}
    usual = Size(options.subjects, options.sites, options.regions)
    large = usual._replace(**{options.grow: getattr(Size(10 * usual.subjects, 100, 400), options.grow)})
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        before, after = pool.map(
            partial(measure, settings=settings, room=options.room), (usual, large), (options.runs, 1)
        )
    print(f"Synthetic: {usual}, then {large}.")
    print(f"{'':12}{'CPU s':>8}{'wall s':>8}{'MB':>8}  {'CPU s':>8}{'wall s':>8}{'MB':>8}  {'x CPU':>8}{'x MB':>8}")
    growths = []
    for stage, small in before.items():
        growths += (growth := [after[stage].cpu / small.cpu, after[stage].megabytes / small.megabytes])
        costs = "".join(f"{cost.cpu:8.2f}{cost.wall:8.2f}{cost.megabytes:8.0f}  " for cost in (small, after[stage]))
        print(f"{stage:12}{costs}{growth[0]:8.1f}{growth[1]:8.1f}")
    print(f"ratio={max(growths):.1f}")


if __name__ == "__main__":
    main()
