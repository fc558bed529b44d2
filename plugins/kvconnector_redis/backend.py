"""Implements the backend's contract on a Valkey or Redis server or cluster."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec

from kvconnector import ConfigError
from kvconnector.backend import Inventory, Request, Status
from kvconnector.keyvalue import KeyValueBackend
from kvconnector.settings import Settings
from kvconnector_redis.inventory import Memory, ValkeyInventory
from kvconnector_redis.parts import LARGEST_VALUE, TRAILER_BYTES
from kvconnector_redis.renewal import Renewals
from kvconnector_redis.settings import ValkeySettings

_FIRST_PROBE, _LATER_PROBE = 64, 4096
_LEAST_TO_CONNECT = 2.0  # seconds, however short KVC_TIMEOUT is


def require_client() -> None:
    """Raise a `ConfigError` unless the client is installed."""
    if not (find_spec("redis") and find_spec("hiredis")):
        raise ConfigError("the valkey backend needs redis and hiredis: run pip install 'kvconnector[valkey]'")


class ValkeyBackend(KeyValueBackend):
    """Keeps each block as a value of the server or cluster at VALKEY_URL, or as several if it is large."""

    write_behind = True
    gets_in_flight = 2

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._url = url = ValkeySettings.read(settings).url
        require_client()
        from kvconnector_redis.objects import Objects
        from kvconnector_redis.servers import Servers

        try:
            # The commands read without a KV cache. Were their reads uses, `stats` would undo the order of eviction.
            self._servers = Servers(url, not self.lookup_only, _after(max(settings.timeout, _LEAST_TO_CONNECT)))
        except (ConnectionError, TimeoutError) as error:
            hint = f"check VALKEY_URL, which says to connect {'with' if url.uses_tls else 'without'} TLS"
            raise type(error)(f"{str(error).rstrip('.')}; {hint}") from None
        self._objects = Objects(self._servers)
        self._renewals = Renewals(self._objects.touch, settings.timeout)

    def describe(self) -> str:
        cluster, tls = "cluster at " if self._servers.is_cluster else "", ", TLS" if self._url.uses_tls else ""
        return f"{cluster}{self._url.address}{tls}"

    def lookup(self, request: Request) -> None:
        # This runs in an engine's scheduler. It asks in larger steps than the base class, and renews nothing.
        may_be_split = request.layout.block_bytes + TRAILER_BYTES > LARGEST_VALUE
        exist = self._objects.exist if may_be_split else self._objects.exist_whole
        keys, prefix, deadline = request.keys, self.name_prefix, _after(request.remaining)
        first, step = 0, _FIRST_PROBE
        while places := request.wanted[first : first + step]:
            found = exist([prefix + keys[place].hex() for place in places], deadline)
            request.report(list(itertools.compress(places, found)), Status.OK)
            if request.layout.window is None and not all(found):
                return
            first, step = first + step, _LATER_PROBE

    def exists(self, names: Sequence[str], seconds: float) -> Iterable[bool]:
        return self._objects.exist(names, _after(seconds))

    def get(self, names: Sequence[str], buffers: Sequence[memoryview], seconds: float) -> Iterable[Status]:
        return self._objects.get(names, buffers, _after(seconds))

    def put(self, names: Sequence[str], buffers: Sequence[memoryview], seconds: float) -> Iterable[Status]:
        return self._objects.put(names, buffers, _after(seconds))

    def delete(self, names: Sequence[str], seconds: float) -> None:
        self._objects.delete(names, _after(seconds))

    def list_object_sizes(self, prefix: str, seconds: float) -> Iterable[tuple[str, int]]:
        return self._objects.sizes(prefix, seconds)

    def renew_leases(self, groups: Sequence[Sequence[str]], seconds: float) -> None:
        self._renewals.renew(list(itertools.chain.from_iterable(groups)), _after(seconds))

    def clear(self) -> bool:
        self._objects.clear(self.name_prefix, self.settings.timeout)
        return True

    @classmethod
    def open_inventories(cls, settings: Settings, open_backend: Callable[[], "ValkeyBackend"]) -> Sequence[Inventory]:
        (blocks,) = super().open_inventories(settings, open_backend)
        return [ValkeyInventory(blocks, lambda: open_backend()._read_memory())]

    def close(self) -> None:
        self._renewals.close()
        self._servers.close()
        super().close()

    def _read_memory(self) -> list[Memory]:
        deadline = _after(self.settings.timeout)
        return [
            Memory.parse(str(address), self._servers.ask(address, ("INFO", "memory"), deadline).decode())
            for address in self._servers.primaries(deadline)
        ]


def _after(seconds: float) -> float:
    return time.monotonic() + seconds
