"""Finds the network interface that a rank should use, and counts the bytes that it has sent."""

import os
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress

import psutil

from sparkhf.errors import quote_names

# This is where the 8 bytes of tcpi_bytes_acked start in Linux's struct tcp_info.
BYTES_ACKED_OFFSET = 120


def find_local_address(peer: str) -> tuple[str, str]:
    """Returns the name of the interface, and the IPv4 address, by which this node reaches the host `peer`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
        # Connecting a UDP socket sends nothing. It only looks up the route.
        udp_socket.connect((peer, 1))
        address = udp_socket.getsockname()[0]
    interface = next(
        name for name, entries in psutil.net_if_addrs().items() if any(entry.address == address for entry in entries)
    )
    return interface, address


def why_interfaces_unusable(interfaces: Sequence[str]) -> str | None:
    """Returns why this node cannot use the named interfaces, or None if each of them has an IPv4 address here."""
    available = [
        name
        for name, entries in psutil.net_if_addrs().items()
        if any(entry.family == socket.AF_INET for entry in entries)
    ]
    missing = set(interfaces).difference(available)
    if not missing:
        return None
    name = next(iter(missing))
    return f'{socket.gethostname()} has no interface "{name}" with an IPv4 address. It has {quote_names(available)}.'


def bytes_sent() -> int | None:
    """Returns the kernel's count of the bytes sent over this process's open TCP connections, or None if it has none."""
    if sys.platform != "linux":
        return None
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        # A descriptor may have been closed since the listing, or may be a socket that is not TCP.
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                total += _read_bytes_acked(int(descriptor))
    return total or None


def _read_bytes_acked(descriptor: int) -> int:
    """Returns how many bytes the peer of a TCP socket has acknowledged, or 0 if the kernel's tcp_info lacks that."""
    with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as duplicate:
        tcp_info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_ACKED_OFFSET + 8)
    (bytes_acked,) = struct.unpack("Q", tcp_info[BYTES_ACKED_OFFSET:].ljust(8, b"\0"))
    return bytes_acked
