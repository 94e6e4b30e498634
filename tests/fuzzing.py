"""Feeding each reader damaged input while the kernel holds this process to caps on memory and CPU time.

``python tests/fuzzing.py FOLDER [TARGET ...]`` prints each failure, and keeps its input in the new FOLDER.
"""

import argparse
import faulthandler
import gc
import logging
import math
import os
import resource
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from brainib_client.exclusions import Unusable
from brainib_core.errors import BrainibError
from brainib_core.protocol.codes import Refusal

MEMORY_BYTES = 2 * 2**30
CPU_SECONDS = 20
CLEAR = (BrainibError, Unusable, Refusal)
_LONGEST_MESSAGE = 20_000


class Target(NamedTuple):
    """``read`` takes the path of an input called ``file``. It must accept each of ``valid``.

    ``mutate`` damages one of those. ``hostile`` yields inputs that chance would not find.
    """

    file: str
    read: Callable[[Path], object]
    valid: Sequence[bytes]
    mutate: Callable[..., bytes]
    hostile: Callable[[], Sequence[bytes]] = tuple


def inputs(target):
    # Hypothesis seeds the generator. Its own integers favour small values, and would miss most of a file.
    mutated = st.builds(target.mutate, st.randoms(use_true_random=True), st.sampled_from(target.valid))
    continued = st.builds(
        lambda valid, at, rest: valid[:at] + rest, st.sampled_from(target.valid), st.integers(0, 600), st.binary()
    )
    return st.sampled_from([mutated] * 8 + [continued, st.binary(max_size=600)]).flatmap(lambda strategy: strategy)


def cap_memory(size=MEMORY_BYTES):
    """Allow this much beyond what is loaded."""
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + size,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def outcome(read, path, seconds=CPU_SECONDS):
    """Return "read" or "refused". Anything else raises, or ends the process."""
    hard = resource.getrlimit(resource.RLIMIT_CPU)[1]
    resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(time.process_time()) + seconds, hard))
    signal.alarm(30 * seconds)  # For a wait that takes no CPU time.
    try:
        read(path)
    except CLEAR as error:
        assert 0 < len(str(error)) < _LONGEST_MESSAGE, "the message is no clear one"  # noqa: PT017
        assert not isinstance(error.__cause__, MemoryError), "it was the kernel that kept the cap"  # noqa: PT017
        return "refused"
    return "read"


def holds(name, target, folder, examples, number):
    """Say whether every input gave a result or a clear error. After a crash, its input is the one left in place."""
    path, counts, failures, started = folder / name / target.file, Counter(), set(), time.process_time()
    path.parent.mkdir(exist_ok=True)

    def attempt(data):
        path.unlink(missing_ok=True)  # The last input may still be mapped.
        path.write_bytes(data)
        try:
            counts[outcome(target.read, path)] += 1
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((frame for frame in reversed(frames) if "/brainib" in frame.filename), frames[-1])
            if (place := f"{type(error).__name__} at {frame.filename}:{frame.lineno}") not in failures:
                failures.add(place)
                (kept := path.with_name(f"failure-{len(failures)}-{path.name}")).write_bytes(data)
                print(f"FAILED on {kept}: {place}: {str(error)[:200]!r}", flush=True)

    print(f"{name}: ", end="", flush=True)
    for data in target.valid:
        attempt(data)
    assert counts["read"] == len(target.valid), "a valid input was not read"
    for data in target.hostile():
        attempt(data)
    profile = settings(
        max_examples=examples, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    seed(number)(profile(given(inputs(target))(attempt)))()
    print(f"{counts['read']} read, {counts['refused']} refused, {time.process_time() - started:.1f} s", flush=True)
    return not failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--examples", type=int, default=2_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.update(
        OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1"
    )  # Each thread reserves memory, and CPU time adds up.
    faulthandler.enable()
    faulthandler.register(signal.SIGXCPU, chain=True)
    gc.set_threshold(50_000)
    logging.disable()
    warnings.simplefilter("ignore")

    import fuzz_files
    import fuzz_messages
    from hospitals import Hospitals

    (root := options.folder.resolve() / "valid").mkdir(parents=True)
    hospitals = Hospitals(root)
    targets = fuzz_files.targets(hospitals) | fuzz_messages.targets(hospitals)
    gc.freeze()
    cap_memory()
    chosen = options.targets or targets
    return sum(not holds(name, targets[name], root.parent, options.examples, options.seed) for name in chosen)


if __name__ == "__main__":
    sys.exit(main())
