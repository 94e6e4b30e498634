"""The seconds of a round over emulated wide-area links, and the model that they give.

    seconds = compute + k x round trip + w x megabits / min(a site's Mbit/s, the coordinator's Mbit/s / sites)

Three synthetic sites run a real study with messages the size of the default study's on ABIDE. Its model is linear,
so that computing takes little of a round. The ratio is the worst of measured over predicted seconds, or its inverse, on
the links that were left out of the fit. It needs Linux.
"""

import argparse
import itertools
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import brainib
from brainib.configuration import configure
from brainib.coordinator.proposing import complete_study
from brainib_core.models.registry import state_size
from brainib_core.protocol.jobs import job_bytes, planned_jobs
from brainib_server.run_folder import RunFolder
from emulated_link import FAR, Setting, WideArea, enter_namespaces

SITES, ABIDE_SITES = 3, 17
FITTED = [
    Setting(0.01, 100),
    Setting(0.01, 20),
    Setting(0.05, 100),
    Setting(0.05, 10),
    Setting(0.1, 50),
    Setting(0.2, 100),
    Setting(0.2, 20),
]
CHECKED = [Setting(0.03, 30), Setting(0.15, 40), Setting(0.08, 100, coordinator=45)]
TYPICAL = [(0.01, 1000), (0.03, 100), (0.03, 20), (0.1, 100), (0.2, 10)]


def default_bytes() -> dict[str, tuple[int, int]]:
    """Return the bytes to and from each of ABIDE's sites in a round of the default study, for each stage."""
    flags = {"data": {"preset": "abide"}, "model": {"name": None}}
    study, sites = complete_study(configure(None, flags), None, None, "aal116", ()), list(map(str, range(ABIDE_SITES)))
    size = state_size(study.model, study.regions, study.extras)
    jobs = {stage: len(planned_jobs(study, stage, sites, 3)) for stage in ("selection", "model")}
    return {stage: (count * 4 * size, count * job_bytes(size)) for stage, count in jobs.items()}


def terms(setting: Setting, sites: int, size: int) -> list[float]:
    return [1, setting.round_trip, 8e-6 * size / min(setting.site, setting.coordinator / sites)]


def measure(network: WideArea, out: Path, settings: list[Setting], sweeps: int) -> dict[Setting, float]:
    """Return the shortest of some rounds on each link: other work on the machine can only lengthen one."""
    checkpoint = RunFolder(out).checkpoint

    def end_of_round() -> float:
        before, deadline = checkpoint.exists() and checkpoint.stat().st_mtime, time.monotonic() + 300
        while not checkpoint.exists() or (stamp := checkpoint.stat().st_mtime) == before:
            assert time.monotonic() < deadline, network.log("study").read_text()
            if not before:
                network.approve_offers()
            time.sleep(0.02)
        return stamp

    end_of_round()
    seconds = dict.fromkeys(settings, np.inf)
    for setting in settings * sweeps:  # In turns, so that a change in the machine's load is not taken for a link's.
        network.link.setting = setting
        ends = [end_of_round() for _ in range(3)]  # TCP takes the first round to forget the link before.
        seconds[setting] = min(seconds[setting], *np.diff(ends))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=2, help="of all the links, with two timed rounds on each")
    options = parser.parse_args()
    enter_namespaces()
    default = default_bytes()
    regions = next(n for n in itertools.count(2) if 4 * n * (n - 1) // 2 >= default["model"][0])
    cohort = brainib.SyntheticCohort(sites=(10,) * SITES, regions=regions)
    with tempfile.TemporaryDirectory() as temporary, WideArea(Path(temporary, "network")) as network:
        # Linux's usual congestion control, whichever this machine has.
        subprocess.run(["ip", "route", "add", f"{FAR}/32", "dev", "wan", "congctl", "cubic"], check=True)
        (scans, table), out = cohort.write(Path(temporary)), Path(temporary, "run")
        network.set_up(dict.fromkeys(cohort.site_names, ("--scans", scans, "--participants", table)))
        (study := Path(temporary, "study.toml")).write_text("training = { strategy = 'fedadam', rounds = 1000 }")
        classes = ["--positive", "patient", "--negative", "control", "--regions", regions]
        plain = ["--model", "linear", "--evaluate", "none", "--no-explain", "--study", study]
        network.launch(None, "run", *classes, *plain, "--out", out, log="study")
        seconds = measure(network, out, FITTED + CHECKED, options.sweeps)
        trained = [entry for entry in network.sites["site-1"].audit.entries() if entry.get("type") == "train"]
        sizes = [[entry["bytes"] for entry in trained if entry["event"] == event] for event in ("request", "release")]
        size, framing = sizes[0][0] + sizes[1][0], sum(network.link.carried.values()) / SITES / sum(map(sum, sizes))
    design = np.array([terms(setting, SITES, size) for setting in FITTED])
    measured = np.array([seconds[setting] for setting in FITTED])
    fit = np.linalg.lstsq(design / measured[:, None], np.ones(len(FITTED)))[0]  # The least relative error.
    print(
        f"a site, each round: {sizes[0][0] / 1e6:.2f} MB in, {sizes[1][0] / 1e6:.2f} MB out; packets: x {framing:.3f}"
    )
    print("compute = {:.2f} s, k = {:.1f}, w = {:.2f}".format(*fit))
    errors = {}
    for setting, own in seconds.items():
        errors[setting] = own / (predicted := fit @ terms(setting, SITES, size))
        link = f"{1e3 * setting.round_trip:3.0f} ms, {setting.site:3.0f} Mbit/s, coordinator {setting.coordinator:3.0f}"
        print(f"{link}: {own:5.2f} s, predicted {predicted:5.2f} s{' (not fitted)' * (setting in CHECKED)}")
    for stage, (down, up) in default.items():
        print(f"ABIDE's default study, {stage}: {down / 1e6:.2f} MB to each site, {up / 1e6:.2f} MB from it")
    print("the link's seconds in a round of the model, with the coordinator at 10,000, 1,000 and 100 Mbit/s:")
    for round_trip, site in TYPICAL:
        links = (Setting(round_trip, site, coordinator) for coordinator in (10_000, 1_000, 100))
        added = (fit[1:] @ terms(link, ABIDE_SITES, sum(default["model"]))[1:] for link in links)
        print(f"{1e3 * round_trip:3.0f} ms, {site:4} Mbit/s:", *(f"{own:5.1f}" for own in added))
    print(f"ratio={max(max(errors[setting], 1 / errors[setting]) for setting in CHECKED):.2f}")


if __name__ == "__main__":
    main()
