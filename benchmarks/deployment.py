"""ABIDE with a real process for each of its 17 sites, beside the simulation and a bare Flower exchange.

A round's overhead is its time over the network less its time in simulation. The ratio is a bare exchange of the same
bytes between resident Flower nodes, over that overhead. The study has no inner folds, so that every round
carries the same jobs. Memory is read from /proc, so this needs Linux.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import flower_baseline
from brainib import Results
from brainib.loopback import Loopback
from devices import add_device
from round_clock import timed_rounds


def peak_megabytes(process: subprocess.Popen) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1e3


def outcome(run: Path) -> tuple[dict, list[bytes]]:
    models = [path.read_bytes() for path in (run / "model.safetensors", *sorted(run.glob("folds/*")))]
    return json.loads((run / "results.json").read_text()) | {"seconds": 0}, models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("participants", type=Path)
    parser.add_argument("--rounds", type=int, default=40)
    add_device(parser)
    options = parser.parse_args()
    files = ["--preset", "abide", "--scans", options.scans, "--participants", options.participants]
    with tempfile.TemporaryDirectory() as temporary:
        simulated, deployed = Path(temporary, "simulated"), Path(temporary, "deployed")
        (study := Path(temporary, "study.toml")).write_text(f"selection = false\ntraining.rounds = {options.rounds}")
        simulate = [sys.executable, "-m", "brainib", "simulate", "--study", study, "--no-explain", "--quiet", *files]
        with timed_rounds(simulated) as alone:
            subprocess.run([*simulate, "--device", options.device, "--out", simulated], check=True)
        start = time.perf_counter()
        with Loopback(Path(temporary, "network")) as deployment, timed_rounds(deployed) as together:
            deployment.set_up(dict.fromkeys(Results(simulated).sites.index, files), options.device)
            deployment.run_study("--study", simulated / "study.toml", "--out", deployed)
            total = time.perf_counter() - start
            memory = [peak_megabytes(deployment.services[site]) for site in deployment.sites]
        entries = [entry for site in deployment.sites.values() for entry in site.audit.entries()]
        overall, same = Results(deployed).overall, outcome(simulated) == outcome(deployed)
    sent, sites = {}, len(memory)
    for event in ("request", "release"):
        sent[event] = sum(entry["bytes"] for entry in entries if entry["event"] == event)
    request, reply = (size // (sites * options.rounds) for size in sent.values())
    print(f"{sites} sites, {options.rounds} rounds: AUC {overall.auc:.3f}, accuracy {overall.accuracy:.3f}")
    print(f"results and model identical to the simulation's: {same}")
    print(f"{total:.0f} s from the first init to the results, {sum(together):.0f} s of it in rounds 2 and later")
    print(f"a site, each round: {request / 1e6:.2f} MB in and {reply / 1e6:.2f} MB out")
    print(f"all sites, all rounds: {sum(sent.values()) / 1e9:.2f} GB")
    print(f"a site's peak memory: {min(memory):.0f} to {max(memory):.0f} MB")
    overhead = mean(together) - mean(alone)
    print(f"a round: {mean(together):.2f} s deployed, {mean(alone):.2f} s simulated, so {overhead:.2f} s of overhead")
    bare = mean(flower_baseline.round_seconds(sites, request, reply, 10, resident=True))
    print(f"a bare Flower exchange: {bare:.2f} s")
    print(f"ratio={bare / overhead:.2f}")


if __name__ == "__main__":
    main()
