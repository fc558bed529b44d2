"""Copies blocks to or from an engine's cache, on the host or a GPU, respecting the gate and the engine's lock."""

from __future__ import annotations

import threading
import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from kvconnector.memory import engine_lock
from kvconnector.memory.cache import PagedCache
from kvconnector.memory.gate import Gate
from kvconnector.memory.host import Batch, HostCopy
from kvconnector.memory.kernel import Int64s, Mask

if TYPE_CHECKING:
    from kvconnector.memory.gpu.device import Event, Runtime
    from kvconnector.memory.gpu.pipeline import Pipeline

_POLL_SECONDS = 0.0002
_NO_LOCK = nullcontext()


class Mover:
    """Chooses the host or the GPU path for each copy. All calls of one connector share it."""

    def __init__(self, threads: int, lock_file: Path | None) -> None:
        self._host = HostCopy(threads)
        self._lock_file = lock_file
        self._pipelines: dict[tuple[Runtime, bool], Pipeline] = {}
        self._lock = threading.Lock()

    def move(self, gate: Gate, cache: PagedCache, ready: Event | None, blocks: Int64s, batch: Batch) -> Mask:
        """Copy between `blocks` and the batch once the GPU event `ready` has passed, and return which blocks succeeded.

        A load zeroes a block that failed its checksum. Raises `DeadlineExceeded` if the gate shuts first.
        """
        # Wait before entering the gate, so that shutting the gate never waits for a model step.
        while ready and not ready.query():
            gate.held_up = True
            gate.check()
            time.sleep(_POLL_SECONDS)
        device = cache._device
        turn = self._pipeline(device.runtime, batch.expected is not None).turn(gate) if device else _NO_LOCK
        with turn as pipeline, gate, engine_lock.held(self._lock_file, gate) if self._lock_file else _NO_LOCK:
            cache._check_in_place()
            if device and pipeline:
                good = pipeline.run(gate, device, blocks, batch)
            else:
                good = self._host.run(gate, cache._regions, cache.layout.block_bytes, blocks, batch)
            cache._check_in_place()
            return good

    def close(self) -> None:
        """Let the copy threads end, and give back pinned and device memory."""
        self._host.close()
        self._pipelines.clear()

    def _pipeline(self, runtime: Runtime, loading: bool) -> Pipeline:
        from kvconnector.memory.gpu.pipeline import Pipeline

        with self._lock:
            if (runtime, loading) not in self._pipelines:
                self._pipelines[runtime, loading] = Pipeline(runtime, self._host)
            return self._pipelines[runtime, loading]
