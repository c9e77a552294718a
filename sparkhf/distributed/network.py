"""A rank's sockets: which interface they use, and how much went through them."""

import os
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress

import psutil

from sparkhf.errors import quote_names

# Of tcpi_bytes_acked in Linux's struct tcp_info.
BYTES_ACKED_AT = 120


def own_address(peer: str) -> tuple[str, str]:
    """The interface and address by which this node reaches `peer`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 1))  # only looks the route up
        address = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, entries in interfaces if any(e.address == address for e in entries)), address


def why_not_usable(interfaces: Sequence[str]) -> str | None:
    own = [name for name, entries in psutil.net_if_addrs().items() if any(e.family == socket.AF_INET for e in entries)]
    for name in set(interfaces).difference(own):
        return f'{socket.gethostname()} has no interface "{name}" with an IPv4 address. It has {quote_names(own)}.'
    return None


def bytes_sent() -> int | None:
    """Over this process's open TCP connections, as the kernel counted them; None where it does not tell."""
    if sys.platform != "linux":
        return None
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_ACKED_AT + 8)
                total += struct.unpack("Q", info[BYTES_ACKED_AT:].ljust(8, b"\0"))[0]
    return total or None
