"""What runs inside one of Flower's actors: it opens its sites once, and keeps them for the whole study."""

from collections.abc import Mapping
from importlib.metadata import version

import torch
from flwr.clientapp import ClientApp
from threadpoolctl import threadpool_limits

from brainib.grid import enter_run
from brainib.local_run import client_apps
from brainib_client.cohort import Cohort
from brainib_client.engine import Engine
from brainib_client.gate import Roll
from brainib_client.store import Store
from brainib_core.errors import BrainibError
from brainib_core.protocol.study import Study
from brainib_core.training.hardware import Hardware, choose_hardware

_apps: dict[str, ClientApp] = {}


def arithmetic(actor: object = None) -> str:
    """Describe what decides the last bits of a result on this machine."""
    processor = f"{torch.backends.cpu.get_cpu_capability()} ({choose_hardware('cpu')})"
    return f"torch {version('torch')} and numpy {version('numpy')} on {processor}"


def host(actor: object, study: Study, cohorts: Mapping[str, Cohort], hardware: Hardware, roll: Roll) -> None:
    """Load the sites' graphs from the run's folder."""
    for store in (cohort.store for cohort in cohorts.values()):
        if not (store.path.is_dir() and Store(store.path).manifest == store.manifest):
            raise BrainibError(
                f"A Ray node does not see this run's {store.path}. Put --out on a file system that every node mounts "
                "at the same path."
            )
    enter_run()
    threadpool_limits(1, "blas")  # As in steady_pool.
    _apps.update(client_apps(study, cohorts, Engine(study, hardware), roll))


def app_of(site: str) -> ClientApp:
    """Return a loaded site's app. Flower asks for it with every message."""
    return _apps[site]
