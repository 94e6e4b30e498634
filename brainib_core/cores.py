"""The machine's cores."""

import os


def core_count() -> int:
    """Return the number of cores that this process may use."""
    return os.process_cpu_count() or 1
