"""A wide-area link on one Linux machine. It delays and paces IP packets, so TCP behaves as it does on a real one.

The packets pass a TUN device in a private network namespace, from which nothing else can be reached. None is lost.
"""

import fcntl
import heapq
import itertools
import math
import os
import select
import struct
import subprocess
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, Self

from brainib.loopback import Loopback

NEAR, FAR, PORT = "10.0.0.1", "10.0.0.2", 8443
_INSIDE = "BRAINIB_BENCHMARK_NAMESPACE"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def enter_namespaces() -> None:
    """Start this script again with a network and mounts of its own. It needs no privileges but /dev/net/tun."""
    if not os.environ.get(_INSIDE):
        command = ["unshare", "--map-root-user", "--mount", "--net", sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {_INSIDE: "1"})


class Setting(NamedTuple):
    """The round trip in seconds, and the Mbit/s each way of a site's link and of the coordinator's."""

    round_trip: float = 0.0
    site: float = math.inf
    coordinator: float = math.inf


class Link:
    """``setting`` can be changed at any time. ``carried`` counts the bytes of packets to and from the sites."""

    def __init__(self) -> None:
        self.setting = Setting()
        self.carried = {"down": 0, "up": 0}
        self._free_at: dict[tuple[str, bytes], float] = defaultdict(float)
        self._device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(self._device, _TUNSETIFF, struct.pack("16sH", b"wan", _TUN_WITHOUT_HEADER))
        for command in ("link set lo up", f"address add {NEAR}/24 dev wan", "link set wan up txqueuelen 10000"):
            subprocess.run(["ip", *command.split()], check=True)
        threading.Thread(target=self._carry, daemon=True).start()

    def _carry(self) -> None:
        flying, order = [], itertools.count()
        while True:
            wait = max(flying[0][0] - time.monotonic(), 0.001) if flying else None
            select.select([self._device], [], [], wait)
            for packet in self._sent():
                # What is sent to FAR comes back from it. Swapping the addresses leaves the checksums right.
                mirrored = packet[:12] + packet[16:20] + packet[12:16] + packet[20:]
                heapq.heappush(flying, (self._arrival(packet), next(order), mirrored))
            while flying and flying[0][0] <= time.monotonic():
                os.write(self._device, heapq.heappop(flying)[2])

    def _sent(self) -> list[bytes]:
        packets = []
        try:
            while True:
                packets.append(os.read(self._device, 2048))
        except BlockingIOError:
            return [packet for packet in packets if packet[0] == 0x45]  # IPv4 alone.

    def _arrival(self, packet: bytes) -> float:
        """Queue a packet on the coordinator's link and on its site's, for which its connection stands."""
        source, target = packet[20:22], packet[22:24]
        way, site = ("down", target) if int.from_bytes(source) == PORT else ("up", source)
        self.carried[way] += len(packet)
        now, setting = time.monotonic(), self.setting
        for queue, megabits in (((way, b""), setting.coordinator), ((way, site), setting.site)):
            self._free_at[queue] = max(now, self._free_at[queue]) + 8e-6 * len(packet) / megabits
        return max(self._free_at[way, b""], self._free_at[way, site]) + setting.round_trip / 2


class WideArea(Loopback):
    """A deployment whose sites reach the coordinator through ``link``."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.environment |= {"NO_PROXY": "*", "no_proxy": "*"}
        self.link = Link()

    def __enter__(self) -> Self:
        self.call(None, "init", "--address", f"{FAR}:{PORT}", "--listen", f"{NEAR}:{PORT}")
        return self
