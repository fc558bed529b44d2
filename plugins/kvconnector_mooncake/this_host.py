"""Chooses the address by which other machines reach this process's Mooncake client."""

import fcntl
import ipaddress
import os
import queue
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvconnector_mooncake import addresses

_TO_RESOLVE = 3.0
_SIOCGIFFLAGS, _SIOCGIFADDR = 0x8913, 0x8915
_UP_AND_RUNNING = 0x41
_PLACEHOLDERS = ("localhost", "0.0.0.0")


class Host(NamedTuple):
    """`name` and `port` identify the client. `published` is what peers dial, or None to let Mooncake choose."""

    name: str
    port: int | None
    published: str | None


def choose(named: str | None, route: str | None, *, is_peer_to_peer: bool, avoid_loopback: bool) -> Host:
    """Return the host for `local_hostname`, which is `named`. `route` is this machine's address towards the master.

    With `P2PHANDSHAKE` peers dial the name. With a metadata server it is a mere name, and Mooncake's own client
    publishes the machine's first address: so do we, unless the name leads to one of the machine's addresses.
    """
    if named:
        name, port = addresses.split(named)
        if is_peer_to_peer and name.lower() in _PLACEHOLDERS and route and not _is_loopback(route):
            name = route
    else:
        name, port = route or socket.gethostname(), None
        if avoid_loopback and _is_loopback(name):
            name = _network_address(ipv6=":" in name) or name
    if is_peer_to_peer or _leads_here(name):
        return Host(name, port, name)
    if _network_address(ipv6=":" in name or "MC_USE_IPV6" in os.environ):
        return Host(name, port, None)
    return Host(name, port, route or name)  # with loopback alone, Mooncake would find no address and fail


def is_named_by(local_hostname: str) -> bool:
    """Return whether `local_hostname` leads to an address of this machine other than loopback."""
    return _leads_here(addresses.split(local_hostname)[0])


def _leads_here(name: str) -> bool:
    answer: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def resolve() -> None:
        try:
            found = socket.getaddrinfo(name, 0, type=socket.SOCK_DGRAM)
        except (OSError, UnicodeError):
            found = []
        answer.put(any(_is_ours(family, str(address[0])) for family, *_, address in found))

    threading.Thread(target=resolve, name="kvconnector-probe", daemon=True).start()  # resolving has no time limit
    with suppress(queue.Empty):
        return answer.get(timeout=_TO_RESOLVE)
    return False


def _is_ours(family: int, address: str) -> bool:
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
        trial.bind((address, 0))
        return not (_is_loopback(address) or ipaddress.ip_address(address).is_unspecified)
    return False


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return False


def _network_address(*, ipv6: bool) -> str | None:
    """Return the address of a running interface other than loopback, by preference the one with the default route."""
    if ipv6:
        found = (int(row[0], 16) for row in _table("if_inet6") if row[3] == "00")  # the scope is global
        return next((str(ipaddress.IPv6Address(number)) for number in found), None)
    by_default = [row[0] for row in _table("route") if row[1] == row[7] == "00000000"]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for interface in (*by_default, *(name for _, name in socket.if_nameindex())):
            request = struct.pack("40s", os.fsencode(interface))
            with suppress(OSError):  # it has no address
                (flags,) = struct.unpack_from("H", fcntl.ioctl(handle, _SIOCGIFFLAGS, request), 16)
                if interface != "lo" and flags & _UP_AND_RUNNING == _UP_AND_RUNNING:
                    return socket.inet_ntoa(fcntl.ioctl(handle, _SIOCGIFADDR, request)[20:24])
    return None


def _table(name: str) -> list[list[str]]:
    with suppress(OSError):
        return [line.split() for line in Path("/proc/thread-self/net", name).read_text().splitlines()]
    return []
