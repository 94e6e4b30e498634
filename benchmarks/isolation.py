"""A network namespace that has only loopback, for everything that runs Ray."""

import socket
import subprocess

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"',
    "-",
]


def can_isolate():
    try:
        return not subprocess.run([*ISOLATED, "true"], capture_output=True).returncode
    except FileNotFoundError:
        return False


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]
