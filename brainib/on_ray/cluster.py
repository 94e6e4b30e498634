"""Starting or joining a Ray cluster, without its calls home. Ray's private names are used here alone."""

import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from brainib_core.addresses import split_address
from brainib_core.errors import BrainibError

_CONNECT_SECONDS = 10
_LONGEST_TEMPORARY_PATH = 24  # Ray's sockets lie 80 characters deeper, and a socket's path has at most 103.


def checked_address(address: str | None) -> str | None:
    """Return an existing cluster's address, or None for a local cluster. Ray would try a wrong one for minutes."""
    if not address or address == "local":
        return None
    if address != "auto":
        try:
            socket.create_connection(split_address(address), _CONNECT_SECONDS).close()
        except ValueError:
            raise BrainibError(
                f"{address} is no address of a Ray head. Give --ray-address HOST:PORT or auto, on one of the "
                "cluster's nodes. Ray Client (ray://) is not supported."
            ) from None
        except OSError as error:
            raise BrainibError(
                f"No Ray cluster answers at {address} ({error}). Start it, or correct --ray-address or RAY_ADDRESS."
            ) from None
    return address


@contextmanager
def cluster(address: str | None, cpus: int) -> Iterator[None]:
    """Join the cluster at ``address``, or start one of ``cpus`` that ends with the block.

    A program that has called ``ray.init`` itself keeps its own connection.
    """
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        settings = {"address": address} if address else stack.enter_context(_local_settings(cpus))
        stack.callback(ray.shutdown)
        try:
            _init(**settings)
        except Exception as error:  # Ray raises plain ones, too.
            problem = f"Cannot join the Ray cluster at {address}" if address else "Ray did not start"
            raise BrainibError(f"{problem} ({error}). See docs/ray.md, or leave out --backend ray.") from error
        yield


@contextmanager
def _local_settings(cpus: int) -> Iterator[dict[str, Any]]:
    """Give a new cluster a home of its own, loopback only, and a token that keeps this machine's other users out."""
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_PATH
    with ExitStack() as stack:
        private = tempfile.TemporaryDirectory(prefix="ray-", dir=None if short else "/tmp", ignore_cleanup_errors=True)
        home = stack.enter_context(private)
        # Ray asks the clouds' metadata addresses where it runs, unless this file is in its home.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        stack.callback(_read_variables_again)
        stack.enter_context(patch.dict(os.environ, variables))
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        _read_variables_again()
        # It would also ask a metadata address about any device that looks like a TPU.
        yield {
            "address": "local",
            "num_cpus": cpus,
            "resources": {"TPU": 0},
            "include_dashboard": False,
            "_temp_dir": home,
        }


def _read_variables_again() -> None:
    AuthenticationTokenLoader.instance().reset_cache()
    Config.initialize("")


def _init(**settings: Any) -> None:
    on_stop = signal.getsignal(signal.SIGTERM)
    try:
        with (
            # Under `uv run`, Ray would upload the working folder, with any scans in it.
            patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
            warnings.catch_warnings(action="ignore"),
        ):
            ray.init(logging_level=logging.CRITICAL, log_to_driver=False, **settings)
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_stop)  # Ray installs its own.
