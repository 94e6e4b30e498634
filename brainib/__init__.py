"""Federated training of interpretable graph networks on fMRI. The functions mirror the commands."""

import importlib
from typing import TYPE_CHECKING

from brainib_core.errors import BrainibError

if TYPE_CHECKING:
    from brainib.demonstration import demo
    from brainib.fetching import fetch_abide
    from brainib.results import Results
    from brainib.simulation import simulate
    from brainib.synthetic import SyntheticCohort
    from brainib_client.store import Store
    from brainib_core.model_file import load_model

__all__ = [
    "BrainibError",
    "Results",
    "Store",
    "SyntheticCohort",
    "demo",
    "fetch_abide",
    "load_model",
    "simulate",
]

# Loaded on first use, so that `brainib --help` does not wait for PyTorch.
_HOMES = {
    "Results": "brainib.results",
    "Store": "brainib_client.store",
    "SyntheticCohort": "brainib.synthetic",
    "demo": "brainib.demonstration",
    "fetch_abide": "brainib.fetching",
    "load_model": "brainib_core.model_file",
    "simulate": "brainib.simulation",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
