"""One copy path on one device, with the buffers that it uses in each direction."""

from __future__ import annotations

import enum
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kvconnector.memory.gate import DeadlineExceeded, Gate
from kvconnector.memory.gpu.device import DeviceMemory, Runtime
from kvconnector.memory.gpu.pipeline import Pipeline
from kvconnector.memory.gpu.registration import Registrations
from kvconnector.memory.gpu.ring import Ring
from kvconnector.memory.host import Batch, HostCopy
from kvconnector.memory.kernel import Int64s, Mask
from kvconnector.settings import Settings


class CopyPath(enum.Enum):
    """The ways to copy between a GPU and the host, from the fastest to the simplest."""

    DIRECT = "direct"
    RING = "ring"
    TORCH = "torch"
    OFF = "off"


class Route:
    """Copies by one path. Loads and saves have buffers of their own, so that no load waits behind a save."""

    def __init__(self, path: CopyPath, runtime: Runtime, host: HostCopy, settings: Settings) -> None:
        self.path, self.runtime, self._host, self._settings = path, runtime, host, settings
        self.registrations: Registrations | None = None
        self._copiers: dict[bool, Ring | Pipeline] = {}
        self._turns = {False: threading.Lock(), True: threading.Lock()}
        self._preparing = threading.Lock()

    @property
    def direct_blocks(self) -> int:
        return sum(copier.direct_blocks for copier in self._copiers.values() if isinstance(copier, Ring))

    def prepare(self, unit: int) -> None:
        """Allocate and compile whatever a cache with this `unit` needs."""
        runtime, settings = self.runtime, self._settings
        with self._preparing:
            for loading in (False, True):
                if loading not in self._copiers:
                    self._copiers[loading] = (
                        Pipeline(runtime, self._host)
                        if self.path is CopyPath.TORCH
                        else Ring(runtime, settings.threads, loading)
                    )
                if isinstance(copier := self._copiers[loading], Ring):
                    copier.prepare(unit)
            if self.path is CopyPath.DIRECT and not self.registrations:
                self.registrations = Registrations(runtime.driver(), settings.gpu_registered_size)

    def lay_out(self, memory: DeviceMemory) -> None:
        """Make the tables that this path needs of a cache, unless that has been done."""
        _ = memory.index_bytes if self.path is CopyPath.TORCH else memory.plan

    @contextmanager
    def turn(self, gate: Gate, loading: bool) -> Iterator[None]:
        """Wait for exclusive use of one direction. Raises `DeadlineExceeded` if the gate's deadline passes first."""
        if not self._turns[loading].acquire(timeout=gate.remaining):
            raise DeadlineExceeded("the deadline passed while other transfers had the device")
        try:
            yield
        finally:
            self._turns[loading].release()

    def run(
        self, gate: Gate, memory: DeviceMemory, blocks: Int64s, batch: Batch, registrations: Registrations | None = None
    ) -> Mask:
        """Copy between `blocks` and the batch, inside `turn`, and return which blocks succeeded."""
        copier = self._copiers[batch.expected is not None]
        if isinstance(copier, Ring):
            return copier.run(gate, memory, blocks, batch, registrations or self.registrations)
        return copier.run(gate, memory, blocks, batch)

    def close(self) -> None:
        """Wait for the transfers that are running, and give all memory back. The caller lets no other begin."""
        self.runtime.select()
        with self._preparing, self._turns[False], self._turns[True]:
            while self._copiers:
                if isinstance(copier := self._copiers.popitem()[1], Ring):
                    copier.close()
            if self.registrations:
                self.registrations.close()
