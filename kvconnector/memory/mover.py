"""Copies blocks to or from an engine's cache, on the host or a GPU, respecting the gate and the engine's lock."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

from kvconnector.memory import engine_lock
from kvconnector.memory.cache import PagedCache
from kvconnector.memory.gate import DeadlineExceeded, Gate
from kvconnector.memory.host import Batch, HostCopy
from kvconnector.memory.kernel import Int64s, Mask
from kvconnector.settings import Settings
from kvconnector.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from kvconnector.memory.gpu.device import Event, Runtime
    from kvconnector.memory.gpu.paths import Gpu

_POLL_SECONDS = 0.0002
_NO_LOCK = nullcontext()


class Mover:
    """Chooses the host or the GPU path for each copy. All calls of one connector share it.

    Without `settings` it has one thread and ignores the engine's lock, which suits the core's own blocks.
    """

    def __init__(self, settings: Settings | None = None, metrics: Metrics | None = None) -> None:
        self._settings, self._metrics = settings or Settings.model_construct(threads=1), metrics
        self._host = HostCopy(self._settings.threads)
        self._gpus: dict[Runtime, Gpu] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def warm_up(self, cache: PagedCache) -> None:
        """If `cache` is on a GPU, wait until a copy path has been proved for it, or all have failed."""
        if device := cache._device:
            self._gpu(device.runtime).warm_up(device)

    def move(self, gate: Gate, cache: PagedCache, ready: Event | None, blocks: Int64s, batch: Batch) -> Mask:
        """Copy between `blocks` and the batch once the GPU event `ready` has passed, and return which blocks succeeded.

        A load zeroes a block that failed its checksum. Raises `DeadlineExceeded` if the gate shuts first.
        """
        if not (device := cache._device):
            copy = partial(self._host.run, gate, cache._regions, cache.layout.block_bytes, blocks, batch)
            return self._inside(gate, cache, copy)
        device.runtime.select()
        with gate.waiting():
            # This comes before entering the gate, so that shutting the gate never waits for a model step.
            while ready and not ready.query():
                gate.check()
                time.sleep(_POLL_SECONDS)
            gate.check()
            return self._gpu(device.runtime).move(gate, device, blocks, batch, partial(self._inside, gate, cache))

    def close(self) -> None:
        """Let the copy threads end, and give back pinned and device memory."""
        self._host.close()
        with self._lock:
            self._is_closed, gpus, self._gpus = True, self._gpus, {}
        for gpu in gpus.values():
            gpu.close()

    def _inside(self, gate: Gate, cache: PagedCache, copy: Callable[[], Mask]) -> Mask:
        lock_file = self._settings.lock_file
        with gate, engine_lock.held(lock_file, gate) if lock_file else _NO_LOCK:
            cache._check_in_place()
            good = copy()
            cache._check_in_place()
            return good

    def _gpu(self, runtime: Runtime) -> Gpu:
        from kvconnector.memory.gpu.paths import Gpu

        with self._lock:
            if self._is_closed:
                raise DeadlineExceeded("the connector is closed")
            if runtime not in self._gpus:
                self._gpus[runtime] = Gpu(runtime, self._host, self._settings, self._metrics or Metrics())
            return self._gpus[runtime]
