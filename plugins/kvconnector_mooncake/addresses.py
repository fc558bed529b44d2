"""Parses server addresses as Mooncake's users write them, and checks that a server listens there."""

import ipaddress
import queue
import re
import socket
import threading
import time
from contextlib import suppress

from kvconnector import BackendUnavailable
from kvconnector.backend import printable

MASTER_PORT = 50051
METRICS_PORT = 9003
PEER_TO_PEER = "P2PHANDSHAKE"

_PROBE_SECONDS = 3.0
_PORTS = {"etcd": 2379, "redis": 6379, "http": 80, "https": 443}
_ENDPOINT = re.compile(
    r"(?:\[(?P<six>[0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?", re.ASCII
)


def split(text: str) -> tuple[str, int | None]:
    """Split `host`, `host:port`, `[::1]:port` or a bare IPv6 address."""
    with suppress(ValueError):
        return str(ipaddress.IPv6Address(text)), None
    match = _ENDPOINT.fullmatch(text)
    if not match or (match["port"] and not 0 < int(match["port"]) < 1 << 16):
        raise ValueError("use host:port, with brackets round an IPv6 host, as in [::1]:50051")
    return match["six"] or match["name"], int(match["port"]) if match["port"] else None


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def endpoints(address: str) -> list[tuple[str, int]]:
    """Return the servers that `address` lists: none for P2PHANDSHAKE, or for a scheme that we do not know."""
    scheme, _, rest = address.partition("://") if "://" in address else ("etcd", "", address)
    if address == PEER_TO_PEER or scheme not in _PORTS:
        return []
    listed = re.split("[/?]", re.sub(r"\w+://", "", rest.rpartition("@")[2]))[0]
    servers = [split(server.strip()) for server in re.split("[;,]", listed.rstrip(";,"))]
    return [(host, port or _PORTS[scheme]) for host, port in servers]


def probe(address: str, role: str, remedy: str) -> str | None:
    """Connect to `address`, and return this machine's address on that route, or None if it lists no server.

    Raises `BackendUnavailable` within seconds if no server answers, where Mooncake itself would retry for minutes.
    """
    if not (servers := endpoints(address)):
        return None
    outcomes: queue.SimpleQueue[str | Exception] = queue.SimpleQueue()

    def connect(server: tuple[str, int]) -> None:
        try:
            with socket.create_connection(server, _PROBE_SECONDS) as link:
                outcomes.put(link.getsockname()[0])
        except (OSError, UnicodeError) as error:
            outcomes.put(error)

    for server in servers:  # on threads, because resolving a name has no time limit
        threading.Thread(target=connect, args=(server,), name="kvconnector-probe", daemon=True).start()
    deadline, cause = time.monotonic() + _PROBE_SECONDS, "timed out"
    with suppress(queue.Empty):
        for _ in servers:
            if isinstance(outcome := outcomes.get(timeout=max(0.0, deadline - time.monotonic())), str):
                return outcome
            cause = getattr(outcome, "strerror", None) or str(outcome)
    raise BackendUnavailable(printable(f"no Mooncake {role} answers at {address} ({cause}): {remedy}"))
