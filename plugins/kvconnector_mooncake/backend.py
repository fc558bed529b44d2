"""Implements a key-value backend over Mooncake's calls and result codes."""

import mmap
import secrets
import threading
from collections.abc import Iterator, Sequence
from typing import Any, cast

from kvconnector import BackendUnavailable, ConfigError
from kvconnector.backend import Request, Status
from kvconnector.keyvalue import KeyValueBackend
from kvconnector.settings import Settings
from kvconnector_mooncake import admin, child, readiness
from kvconnector_mooncake.client import Client
from kvconnector_mooncake.process import logger, mooncake_folder
from kvconnector_mooncake.settings import MooncakeSettings
from kvconnector_mooncake.staging import SharedStaging

_DEFAULT_SEGMENT = 1 << 30
_LEAST_TO_JOIN = 4.0
_TO_JOIN_PER_GIB = 2.0  # RDMA pins a segment as it is mounted
_TO_CLEAR = 300.0
_MARKER_BYTES = 4096
_ABSENT = (child.MISSING, child.NOT_READY, child.LEASE_EXPIRED)
_MEANINGS = {
    child.TRANSFER_FAILED: "the transfer failed; the process that holds the memory is down, or uses another protocol",
    -900: "the master cannot be reached",
    -901: "the master did not answer",
}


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
        self._late_giver: threading.Thread | None = None
        self._client = self._join(0)
        try:
            if not self.lookup_only:
                self._contribute()
        except BaseException:
            self.close()
            raise

    def load(self, request: Request) -> None:
        self._contribute_late(request, 0.0)
        super().load(request)

    def save(self, request: Request) -> None:
        self._contribute_late(request, request.remaining / 2)
        super().save(request)

    def exists(self, names: Sequence[str], seconds: float) -> list[bool]:
        return [_checked("lookup", code) == 1 for code in self._client.call("exists", seconds, names=names)]

    def get(self, names: Sequence[str], buffers: Sequence[memoryview], seconds: float) -> Iterator[Status]:
        for code in self._transfer("get", names, buffers, seconds):
            if code in _ABSENT:
                yield Status.MISS
            elif code == child.BAD_PARAMETER or _checked("get", code) != len(buffers[0]):
                yield Status.CORRUPT
            else:
                yield Status.OK

    def put(self, names: Sequence[str], buffers: Sequence[memoryview], seconds: float) -> Iterator[Status]:
        for code in self._transfer("put", names, buffers, seconds, patience=seconds / 4):
            if code != child.NO_SPACE:
                _checked("put", code)
            yield Status.FULL if code else Status.OK

    def delete(self, names: Sequence[str], seconds: float) -> None:
        for code in self._client.call("delete", seconds, names=names):
            if code not in _ABSENT:
                _checked("remove", code)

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
        _checked("clear", self._client.call("clear", _TO_CLEAR, prefix=self.name_prefix))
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

    def _contribute(self) -> None:
        if segment_bytes := self._contribution():
            holder = self._join(segment_bytes)
            with self._lock:
                self._holder, closed = holder, self._closed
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
        if self._client.call("reserve", seconds, name=name) != child.NO_SPACE:
            return 0
        logger.warning(
            "the Mooncake pool has no memory, so this process gives it 1 GiB, whose blocks go when it ends; "
            "set MOONCAKE_GLOBAL_SEGMENT_SIZE to choose, or run mooncake_client to hold memory for good"
        )
        return _DEFAULT_SEGMENT

    def _transfer(
        self, verb: str, names: Sequence[str], buffers: Sequence[memoryview], seconds: float, **more: Any
    ) -> list[int]:
        staging = cast(SharedStaging, buffers[0].obj)
        where = {"offsets": [staging.offset_of(buffer) for buffer in buffers], "size": len(buffers[0])}
        return list(self._client.call(verb, seconds, staging, names=names, **where, **more))


def _checked(verb: str, code: int) -> int:
    if code < 0:
        raise OSError(f"Mooncake's {verb} gave {code}" + (f": {_MEANINGS[code]}" if code in _MEANINGS else ""))
    return code
