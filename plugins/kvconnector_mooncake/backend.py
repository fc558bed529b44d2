"""Implements a key-value backend over Mooncake's calls and result codes."""

import mmap
import os
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

from kvconnector import BackendUnavailable, ConfigError
from kvconnector.backend import Request, Status
from kvconnector.keyvalue import KeyValueBackend
from kvconnector.settings import Settings
from kvconnector_mooncake import addresses, admin, child, readiness
from kvconnector_mooncake.client import Client, GivenUp, Watch
from kvconnector_mooncake.process import mooncake_folder
from kvconnector_mooncake.settings import MooncakeSettings, logger
from kvconnector_mooncake.staging import SharedStaging

_DEFAULT_SEGMENT = 1 << 30
_LEAST_TO_JOIN = 4.0
_TO_JOIN_PER_GIB = 2.0  # RDMA pins a segment as it is mounted
_TO_CLEAR = 300.0
_MARKER_BYTES = 4096
_TO_FINISH_FILES = 30.0
_MANY_CORES = 8
_LONG_ROUND_TRIP = 0.001  # seconds
_STALL = 1.5  # seconds without an answer to a get, after which its holders are probed
# Seconds for which a holder that failed is not asked again. Mooncake would hold each get until its next reconnection.
_TO_AVOID_DEAD = 2.0
_TO_AVOID_SILENT = 10.0  # by default the master drops a holder after this long
_ABSENT = (child.MISSING, child.NOT_READY, child.LEASE_EXPIRED, child.NO_REPLICA, child.AVOIDED)
_NO_ROOM = (child.NO_SPACE, child.OVER_QUOTA)
_BAD_FILE = (-1100, -1101, -1102)  # in --root_fs_dir: missing, or cannot be opened or read
_DAMAGED = (child.BAD_PARAMETER, *_BAD_FILE)
_UNREADABLE = {
    child.TRANSFER_FAILED: (
        "holder",
        "a holder of the pool's memory cannot be reached, so its blocks miss: restart it, or check the network "
        "and, if the master has a --root_fs_dir, that this machine has that folder",
    ),
    child.NO_SPACE: (
        "buffer",
        "a block in the master's --root_fs_dir missed for want of a buffer: raise MOONCAKE_LOCAL_BUFFER_SIZE",
    ),
}
_MEANINGS = {
    child.TRANSFER_FAILED: "the transfer failed; the process that holds the memory is down, or uses another protocol",
    child.NOT_READY: "an object is still being written",
    -900: "the master cannot be reached",
    -901: "the master did not answer",
}


class _StillRunning(OSError):
    """A get has given all its statuses, but a transfer from a silent holder may yet write into its buffer."""


class MooncakeBackend(KeyValueBackend):
    """Keeps blocks in a Mooncake Store.

    The memory that this worker gives to the pool is held by a separate process, so it survives a restart of the client.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._options = MooncakeSettings.read(settings)
        mooncake_folder()
        readiness.await_pool(self._options)
        self._lock, self._closed = threading.Lock(), False
        self._holder: Client | None = None
        self._given_bytes = 0
        self._late_giver: threading.Thread | None = None
        self._avoided: dict[str, float] = {}  # holders that failed, and until when
        self._client = self._join(0)
        try:
            self.gets_in_flight, self.puts_in_flight = self._choose_concurrency()
            if not self.lookup_only:
                self._contribute()
        except BaseException:
            self.close()
            raise

    def describe(self) -> str:
        options = self._options
        tenant = [f"tenant {options.tenant_id!r}"] if options.tenant_id else []
        gift = f"{self._given_bytes >> 20} MiB given to the pool"
        return ", ".join([f"master {options.master or f'127.0.0.1:{addresses.MASTER_PORT}'}", *tenant, gift])

    def load(self, request: Request) -> None:
        self._contribute_late(request, 0.0)
        with suppress(_StillRunning):  # it has quarantined the buffer, and the store as a whole is not failing
            super().load(request)

    def save(self, request: Request) -> None:
        self._contribute_late(request, request.remaining / 2)
        super().save(request)

    def exists(self, names: Sequence[str], seconds: float) -> list[bool]:
        return [_checked("lookup", code) == 1 for code in self._client.call("exists", seconds, names=names)]

    def get(self, names: Sequence[str], buffers: Sequence[memoryview], seconds: float) -> Iterator[Status]:
        codes, is_over = self._read(names, buffers, seconds)
        for code in _UNREADABLE.keys() & codes:
            self.count_fault(*_UNREADABLE[code])
        for code in codes:
            if code in _ABSENT or code in _UNREADABLE:
                yield Status.MISS
            elif code in _DAMAGED or _checked("get", code) != len(buffers[0]):
                yield Status.CORRUPT
            else:
                yield Status.OK
        if not is_over:
            raise _StillRunning("a process that holds the pool's memory does not answer")

    def put(self, names: Sequence[str], buffers: Sequence[memoryview], seconds: float) -> Iterator[Status]:
        codes = self._transfer("put", names, buffers, seconds, patience=0.75 * seconds)
        self._check_tenant(codes)
        for code in codes:
            if code not in _NO_ROOM:
                _checked("put", code)
            yield Status.FULL if code else Status.OK

    def delete(self, names: Sequence[str], seconds: float) -> None:
        for code in self._client.call("delete", seconds, names=names, patience=min(seconds / 4, 1.0)):
            if code not in _ABSENT:
                _checked("remove", code)

    def renew_leases(self, groups: Sequence[Sequence[str]], seconds: float) -> None:
        self._client.call("renew", seconds, groups=groups)

    def list_object_sizes(self, prefix: str, seconds: float) -> Iterator[tuple[str, int]]:
        if (address := self._options.metrics_address()) is None:
            raise NotImplementedError(
                f"its blocks are listed by the master's HTTP server, whose host MOONCAKE_MASTER does not give: "
                f"{admin.REMEDY}"
            )
        server = admin.AdminServer(*address, seconds)
        self._check_lists_our_objects(server, seconds)
        yield from server.list_sizes(prefix)

    def clear(self) -> bool:
        code = self._client.call("clear", _TO_CLEAR, prefix=self.name_prefix, patience=_TO_FINISH_FILES)
        if code in _NO_ROOM:
            raise OSError("the files in --root_fs_dir stay, as the pool has no room: start a holder, and clear again")
        _checked("clear", code)
        return True

    def allocate(self, size: int) -> mmap.mmap:
        return SharedStaging.of_size(size)

    def quarantine(self, memory: mmap.mmap) -> None:
        self._client.quarantine(cast(SharedStaging, memory))

    def close(self) -> None:
        with self._lock:
            self._closed, holder = True, self._holder
        self._client.close()
        if holder:
            holder.close()
        super().close()

    def _check_lists_our_objects(self, server: admin.AdminServer, seconds: float) -> None:
        """Store a marker and ask for it. Another master's server would wrongly report that nothing is stored."""
        name = self.name_prefix + secrets.token_hex(8)  # shorter than a block's name, so that it is never counted
        try:
            (status,) = self.put([name], [memoryview(self.allocate(_MARKER_BYTES))], seconds)
            if status is Status.OK and not server.sizes([name]) and self.exists([name], seconds)[0]:
                raise BackendUnavailable(
                    f"the HTTP server at {server.address} belongs to another master, or MOONCAKE_TENANT_ID names a "
                    f"tenant that Mooncake does not list: use the default tenant, and {admin.REMEDY}"
                )
        finally:
            self.delete([name], seconds)

    def _join(self, segment_bytes: int) -> Client:
        seconds = max(self.settings.timeout, _LEAST_TO_JOIN) + _TO_JOIN_PER_GIB * segment_bytes / (1 << 30)
        return Client(self._options, segment_bytes, seconds, self.count_fault)

    def _choose_concurrency(self) -> tuple[int, int]:
        """Return how many gets and puts to keep in flight. Each spins while it waits, which few cores cannot afford.

        With few, a second get pays only on a slow link. A second put always does, as it asks the master three times.
        """
        if len(os.sched_getaffinity(0)) >= _MANY_CORES:
            return 4, 4
        for _ in range(5):
            began = time.monotonic()
            self.exists([self.name_prefix], max(self.settings.timeout, _LEAST_TO_JOIN))
            if time.monotonic() - began < _LONG_ROUND_TRIP:
                return 1, 2
        return 2, 2

    def _contribute(self) -> None:
        if segment_bytes := self._contribution():
            holder = self._join(segment_bytes)
            with self._lock:
                self._holder, self._given_bytes, closed = holder, segment_bytes, self._closed
            if closed:
                holder.close()

    def _contribute_late(self, request: Request, seconds: float) -> None:
        """Give memory to the pool when a connector that was opened for lookups first loads or saves blocks."""

        def give() -> None:
            try:
                self._contribute()
            except (ConfigError, OSError) as error:
                self._late_giver = None  # so that a later call tries again
                self.count_fault("unavailable", f"no memory could be given to the pool: {error}")

        if self.lookup_only and not request.transient:
            with self._lock:
                if not (giver := self._late_giver):
                    giver = self._late_giver = threading.Thread(target=give, name="kvconnector-mooncake", daemon=True)
                    giver.start()
            giver.join(seconds)

    def _contribution(self) -> int:
        """Return the bytes to give to the pool. They are lost at exit, so the default is 0 unless the pool is empty."""
        if (given := self._options.global_segment_size) is not None:
            return given
        seconds, name = max(self.settings.timeout, _LEAST_TO_JOIN), self.name_prefix + secrets.token_hex(32)
        self._check_tenant([code := self._client.call("reserve", seconds, name=name)])
        if code not in _NO_ROOM:  # a tenant's quota is a share of the pool, so in an empty pool it is 0
            return 0
        logger.warning(
            "the Mooncake pool has no memory, so this process gives it 1 GiB, whose blocks go when it ends; "
            "set MOONCAKE_GLOBAL_SEGMENT_SIZE to choose, or run mooncake_client to hold memory for good"
        )
        return _DEFAULT_SEGMENT

    def _check_tenant(self, codes: Sequence[int]) -> None:
        if child.UNKNOWN_TENANT in codes:
            raise ConfigError(
                f"the Mooncake master has no quota for the tenant {self._options.tenant_id or 'default'!r}: "
                "set MOONCAKE_TENANT_ID to a tenant in its quota policy"
            )

    def _read(self, names: Sequence[str], buffers: Sequence[memoryview], seconds: float) -> tuple[list[int], bool]:
        """Return Mooncake's code for each name, and whether all transfers are over.

        One silent holder stalls a whole batch. The batch is then read again without that holder's blocks.
        """
        began = time.monotonic()

        def left() -> float:
            return began + seconds - time.monotonic()

        def read(watch: Watch | None) -> list[int]:
            avoid = [holder for holder, until in self._avoided.items() if time.monotonic() < until]
            return self._transfer("get", names, buffers, left(), watch, avoid=avoid)

        def has_silent_holder() -> bool:
            with suppress(OSError):
                silent = self._client.call("silent_holders", left(), names=names, patience=seconds / 3)
                self._avoid(silent, _TO_AVOID_SILENT)
                return bool(silent)
            return False

        try:
            codes = read(Watch(min(_STALL, seconds / 4), has_silent_holder))
        except GivenUp:
            return read(None), False
        if not (failed := [name for name, code in zip(names, codes, strict=True) if code == child.TRANSFER_FAILED]):
            return codes, True
        is_over = time.monotonic() - began < child.LATEST_REFUSAL
        self._avoid(self._client.call("holders", left(), names=failed).values(), _TO_AVOID_DEAD)
        return codes, is_over

    def _avoid(self, holders: Iterable[str], seconds: float) -> None:
        with self._lock:
            now = time.monotonic()
            current = {holder: until for holder, until in self._avoided.items() if now < until}
            self._avoided = current | {holder: max(now + seconds, current.get(holder, 0.0)) for holder in holders}

    def _transfer(
        self,
        verb: str,
        names: Sequence[str],
        buffers: Sequence[memoryview],
        seconds: float,
        watch: Watch | None = None,
        **more: Any,
    ) -> list[int]:
        staging = cast(SharedStaging, buffers[0].obj)
        where = {"offsets": [staging.offset_of(buffer) for buffer in buffers], "size": len(buffers[0])}
        return list(self._client.call(verb, seconds, staging, watch, names=names, **where, **more))


def _checked(verb: str, code: int) -> int:
    if code < 0:
        raise OSError(f"Mooncake's {verb} gave {code}" + (f": {_MEANINGS[code]}" if code in _MEANINGS else ""))
    return code
