"""A networked study of 200 rounds with random kills, a full disk at one site and a delay, beside an undisturbed one.

Four synthetic sites run as real processes over TLS. The first is never killed, and the last has its folder on a small
tmpfs, which is filled twice: to the last byte, then so that the audit log fits but no reply does. The ratio is the
greatest growth in any process's resident memory. It exits with 1 unless the results are identical and every check
holds. It needs Linux.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import brainib
from brainib_server.status import read_status
from deployment import outcome
from emulated_link import Setting, WideArea, enter_namespaces

REGIONS, SUBJECTS = 12, (16, 14, 12, 12)
SPARED, CRAMPED = "site-1", "site-4"
VICTIMS = ("site-2", "site-3", CRAMPED, "coordinator", "SuperLink", "study")
COLUMNS, WARM_ROUNDS, PATIENCE_SECONDS = 10, 10, 300


def resident_megabytes(pid: int) -> float | None:
    with suppress(OSError):
        found = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        return found and int(found[1]) / 1e3
    return None


def disk_megabytes(folder: Path) -> float:
    size = 0
    for path in folder.resolve().rglob("*"):
        with suppress(FileNotFoundError):
            size += path.stat().st_size
    return size / 1e6


class Run:
    """One study, watched round by round."""

    def __init__(self, network: WideArea, name: str, settings: Path, rounds: int) -> None:
        self.network, self.name, self.rounds, self.out = network, name, rounds, network.root / name
        self.round = 0
        self.memory: dict[str, dict[int, tuple[int, float]]] = defaultdict(dict)
        self.disk: dict[str, dict[int, float]] = defaultdict(dict)
        self._command = ("run", "--study", settings, "--out", self.out)
        self.study = network.launch(None, *self._command, log=name)

    def pids(self) -> dict[str, int]:
        link = re.findall(r"process (\d+)", self.network.log("coordinator").read_text())[-1]
        services = {name or "coordinator": process.pid for name, process in self.network.services.items()}
        return services | {"SuperLink": int(link), "study": self.study.pid}

    def wait(self, done) -> None:
        """Approve the study where it is offered, and take a sample each round, until ``done``."""
        deadline, network = time.monotonic() + PATIENCE_SECONDS, self.network
        while not done():
            ended = [name for name, process in network.services.items() if process.poll() is not None]
            if ended or self.study.poll() or time.monotonic() > deadline:
                logs = (network.log(name or "coordinator").read_text()[-1500:] for name in (*ended, self.name))
                sys.exit("\n".join([f"The study is stuck after round {self.round}.", *logs]))
            if not self.round:
                network.approve_offers()
            with suppress(FileNotFoundError):
                progress = json.loads(network.coordinator.progress.read_text())
                if progress["out"] == str(self.out) and progress["round"] > self.round:
                    self.round, deadline = progress["round"], time.monotonic() + PATIENCE_SECONDS
                    self._sample()
            time.sleep(0.05)

    def reach(self, round_: int) -> None:
        self.wait(lambda: self.round >= round_ or self.study.poll() == 0)

    def finish(self) -> None:
        self.wait(lambda: self.study.poll() == 0)

    def kill(self, victim: str) -> None:
        """Send SIGKILL, and start the process again as its service manager would."""
        os.kill(self.pids()[victim], 9)
        if victim == "study":
            self.study.wait()
            self.study = self.network.launch(None, *self._command, log=self.name)
        elif victim != "SuperLink":  # The coordinator restarts that itself.
            party = None if victim == "coordinator" else victim
            self.network.services[party].wait()
            self.network.start(party)

    def fill_disk(self, spare_bytes: int, seconds: float) -> list[str]:
        """Fill the cramped site's disk, restart its agent meanwhile, make room again, and return what went wrong."""
        network, problems = self.network, []
        ballast, said = network.sites[CRAMPED].path.with_name("cramped") / "ballast", self._warnings()
        with ballast.open("wb", buffering=0) as file:

            def fill() -> bool:  # What the agent frees is taken too.
                with suppress(OSError):
                    while file.write(bytes(4096)):
                        pass
                file.seek(file.truncate(file.tell() - spare_bytes))
                return "disk is full" in (read_status(network.coordinator).sites[CRAMPED].holding_up or "")

            self.wait(fill)
            stalled, until = self.round + 1, time.monotonic() + seconds  # The count of rounds may lag by one.
            self.kill(CRAMPED)
            self.wait(lambda: time.monotonic() > until and min(self._warnings() - said, 2) == 2)
        if self.round > stalled:
            problems.append("The study went on while the disk was full.")
        if f"Waiting for {CRAMPED}: its disk is full" not in network.log(self.name).read_text():
            problems.append("The coordinator did not say that the disk was full.")
        ballast.unlink()
        return problems

    def show(self) -> float:
        """Print memory and disk use, and return the greatest growth of a process that lived long enough to tell."""
        marks = [self.rounds * column // COLUMNS for column in range(1, COLUMNS + 1)]
        growths = []

        def row(name: str, samples: dict[int, float], digits: int, note: str = "") -> None:
            nearest = (samples[min(samples, key=lambda at: abs(at - mark))] for mark in marks)
            print(f"  {name:<14}{''.join(f'{value:7.{digits}f}' for value in nearest)}  {note}")

        print(f"  {'round':<14}{''.join(f'{mark:7}' for mark in marks)}\n  Resident memory, MB")
        for name, samples in self.memory.items():
            lives = defaultdict(list)
            for pid, megabytes in samples.values():
                lives[pid].append(megabytes)
            warm = [life[WARM_ROUNDS:] for life in lives.values() if len(life) >= 2 * WARM_ROUNDS]
            growths += [median(life[-5:]) / median(life[:5]) for life in warm]
            note = "never killed" if len(lives) == 1 else f"{len(lives)} processes"
            row(name, {at: megabytes for at, (_, megabytes) in samples.items()}, 0, note)
        print("  Disk, MB")
        for name, samples in self.disk.items():
            row(name, samples, 2)
        return max(growths, default=float("nan"))

    def _warnings(self) -> int:
        return self.network.log(CRAMPED).read_text().count("is full")

    def _sample(self) -> None:
        if self.round < self.rounds:  # After the last round, the study's process writes the report.
            for name, pid in self.pids().items():
                if megabytes := resident_megabytes(pid):
                    self.memory[name][self.round] = pid, megabytes
            for name, folder in {"coordinator": self.network.coordinator, **self.network.sites}.items():
                self.disk[name][self.round] = disk_megabytes(folder.path)
            self.disk["run"][self.round] = disk_megabytes(self.out)


def disturb(run: Run, kills: int, seed: int) -> list[str]:
    """Kill at random moments, fill the disk twice, and return what went wrong."""
    chance, problems = random.Random(seed), []
    victims = [VICTIMS[at % len(VICTIMS)] for at in range(kills)]
    events = chance.sample([*victims, 0, 12_288], kills + 2)
    for round_, event in zip(sorted(chance.sample(range(1, run.rounds - 5), len(events))), events, strict=True):
        run.reach(max(round_, run.round + 1))
        time.sleep(chance.uniform(0, 0.4))  # Anywhere in the round.
        if isinstance(event, str):
            run.kill(event)
        else:
            problems += run.fill_disk(event, seconds=10)
    print(f"Killed: {', '.join(f'{name} {count} times' for name, count in Counter(victims).items())}.")
    return problems


def audit_problems(run: Run) -> list[str]:
    """Verify each audit log, and look in it for every round's release, before any replay and with one content."""
    problems, study = [], read_status(run.network.coordinator).study.id
    for name, site in run.network.sites.items():
        entries = [entry for entry in site.audit.entries() if entry.get("study", study) == study]
        sent = defaultdict(list)
        for entry in (entry for entry in entries if entry["event"] in ("release", "replay")):
            sent[entry["type"], entry["round"], entry["chunk"]].append(entry)
        if {round_ for kind, round_, _ in sent if kind == "train"} != set(range(1, run.rounds + 1)):
            problems.append(f"{name}'s log lacks a round.")
        if any(own[0]["event"] != "release" or len({entry["digest"] for entry in own}) > 1 for own in sent.values()):
            problems.append(f"{name} sent a reply without its release in the log, or two for one request.")
        if site.error_log.exists():
            problems.append(f"{name} failed: {site.error_log.read_text()[-1000:]}")
        counts = Counter(entry["event"] for entry in entries)
        print(f"{name}'s audit log verifies: {counts['release']} releases of {len(sent)} replies, ", end="")
        print(f"{counts['replay']} replays.")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--kills", type=int, default=18)
    parser.add_argument("--delay", type=float, default=0.1, help="in seconds, each way")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    enter_namespaces()
    cohort = brainib.SyntheticCohort(sites=SUBJECTS, regions=REGIONS)
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        (scans, table), cramped = cohort.write(root), root / "network" / "sites" / "cramped"
        cramped.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", cramped], check=True)
        (cramped / CRAMPED).mkdir()
        cramped.with_name(CRAMPED).symlink_to(cramped / CRAMPED)
        (settings := root / "study.toml").write_text(f"""
            selection = false
            label = {{ positive = "patient", negative = "control" }}
            views = [{{ name = "view-1", regions = {REGIONS} }}]
            explain.enabled = false
            training.rounds = {options.rounds}
        """)
        try:
            with WideArea(root / "network") as network:
                network.set_up(dict.fromkeys(cohort.site_names, ("--scans", scans, "--participants", table)))
                problems, growths, outcomes = [], [], []
                for name in ("undisturbed", "disturbed"):
                    started, run = time.monotonic(), Run(network, name, settings, options.rounds)
                    if name == "disturbed":
                        network.link.setting = Setting(round_trip=2 * options.delay)
                        problems += disturb(run, options.kills, options.seed)
                    run.finish()
                    print(f"The {name} study: {run.round} rounds in {time.monotonic() - started:.0f} s.")
                    growths.append(run.show())
                    problems += audit_problems(run)
                    outcomes.append(outcome(run.out))
        finally:
            subprocess.run(["umount", "--lazy", cramped], check=True)
    print(f"results and models identical: {outcomes[0] == outcomes[1]}", *problems, sep="\n")
    print(f"ratio={max(growths):.3f}")
    sys.exit(bool(problems) or outcomes[0] != outcomes[1])


if __name__ == "__main__":
    main()
