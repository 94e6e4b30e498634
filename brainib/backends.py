"""Choosing where a simulation's sites run."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Literal, get_args

from brainib.local_run import Backend, in_process
from brainib_core.errors import BrainibError

BackendName = Literal["local", "ray"]


def choose_backend(name: BackendName, address: str | None, workers: int | None, say: Callable[[str], None]) -> Backend:
    """Return the backend without starting it, so that a wrong choice is refused before any scan is read."""
    if name not in get_args(BackendName):
        raise BrainibError(f"There is no backend {name!r}. Choose local or ray.")
    if name == "local":
        if address:
            raise BrainibError("--ray-address is for Ray. Add --backend ray, or leave the address out.")
        return in_process
    if not find_spec("ray"):
        raise BrainibError(
            "--backend ray needs Ray, which runs on Python 3.14 but not on Windows. In brainib's folder, run: "
            "pip install '.[ray]'"
        )
    from brainib.on_ray.cluster import checked_address
    from brainib.on_ray.grid import on_ray

    return partial(on_ray, address=checked_address(address or os.environ.get("RAY_ADDRESS")), workers=workers, say=say)
