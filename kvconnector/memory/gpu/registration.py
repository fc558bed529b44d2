"""Registers a backend's memory with the GPU's driver, in the background and within a budget, for direct DMA."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from kvconnector.base.threads import ThreadPool
from kvconnector.memory import areas
from kvconnector.memory.areas import Area
from kvconnector.memory.gpu.driver import PORTABLE, Driver, DriverError, is_exiting
from kvconnector.memory.kernel import Int64s, Mask
from kvconnector.telemetry.logs import logger

# Registering takes about 0.1 s a gigabyte, and may hold up the engine's launches. So it goes in pieces, with pauses.
PIECE_BYTES = 64 << 20
PAUSE_SECONDS = 0.02
LOOK_SECONDS = 1.0  # between two looks at whether an area has grown or been retired


@dataclass
class _Registered:
    """The pieces of one area that are registered. They are consecutive, from the area's start to `end`."""

    end: int
    starts: list[int] = field(default_factory=list)
    users: int = 0
    is_stale: bool = False  # the file has been cut, so the registered pages may no longer be its pages
    is_refused: bool = False


class Registrations:
    """Registers each area that a transfer uses, up to `budget` bytes in all. A piece ends at a multiple of its size."""

    def __init__(self, driver: Driver, budget: int, piece_bytes: int | None = None) -> None:
        self.piece_bytes, self.bytes = piece_bytes or PIECE_BYTES, 0
        self._driver, self._budget = driver, budget
        self._areas: dict[Area, _Registered] = {}
        self._lock = threading.Lock()
        self._changing = threading.Lock()  # held while the driver is called
        self._thread = ThreadPool("register", 1, 1)
        self._next_look = 0.0
        self._is_closed = False

    @contextmanager
    def covering(self, objects: Int64s, size: int) -> Iterator[Mask]:
        """Yield which of `objects`, of `size` bytes each, are registered. They stay so until the block ends."""
        if (area := areas.holding(int(objects[0]))) is None:
            yield np.zeros(len(objects), dtype=np.bool_)
            return
        with self._lock:
            registered = self._areas.setdefault(area, _Registered(area.base))
            registered.users += 1
            end = area.base if registered.is_stale or self._is_closed else registered.end
        try:
            yield (objects >= area.base) & (objects + size <= end)
        finally:
            with self._lock:
                registered.users -= 1
            if (now := time.monotonic()) >= self._next_look:
                self._next_look = now + LOOK_SECONDS
                self._thread.submit(self._tend)

    def distrust(self, address: int) -> None:
        """Stop using the area around `address`, until it has been registered afresh."""
        with self._lock:
            if (area := areas.holding(address)) in self._areas:
                self._areas[area].is_stale = True

    def register_now(self, area: Area) -> None:
        """Register as much of `area` as fits, on this thread. Raises `DriverError`."""
        with self._lock:
            registered = self._areas.setdefault(area, _Registered(area.base))
        while self._add_piece(area, registered):
            pass

    def close(self) -> None:
        """Unregister every area that no transfer is using, on a thread that has selected the device."""
        with self._lock:
            self._is_closed = True
        self._thread.close()
        self._drop_unwanted()

    def _tend(self) -> None:
        with suppress(DriverError):  # the transfers will meet the same error, and report it
            self._driver.select()
        self._drop_unwanted()
        for area, registered in self._areas.copy().items():
            try:
                while not registered.is_refused and self._add_piece(area, registered):
                    time.sleep(PAUSE_SECONDS)
            except DriverError as error:
                registered.is_refused = True
                logger.warning(
                    "the GPU's driver has registered only %d MiB of the DRAM tier (%s), so the rest is copied through "
                    "pinned buffers; check that KVC_DRAM_DIR is on a tmpfs, and the limit on locked memory",
                    (registered.end - area.base) >> 20,
                    error,
                )

    def _add_piece(self, area: Area, registered: _Registered) -> bool:
        with self._changing:
            start = registered.end
            end = min((start // self.piece_bytes + 1) * self.piece_bytes, area.base + area.size)
            fits = start < end <= area.base + area.file_size() and self.bytes + end - start <= self._budget
            if not fits or self._is_unwanted(area, registered):
                return False
            self._driver.call("register", start, end - start, PORTABLE)
            registered.starts.append(start)
            registered.end, self.bytes = end, self.bytes + end - start
            return True

    def _is_unwanted(self, area: Area, registered: _Registered) -> bool:
        return self._is_closed or is_exiting.is_set() or area.is_retired or registered.is_stale

    def _drop_unwanted(self) -> None:
        with self._changing:
            with self._lock:
                unused = [area for area, its in self._areas.items() if self._is_unwanted(area, its) and not its.users]
                dropped = {area: self._areas.pop(area) for area in unused}
            for area, registered in dropped.items():
                for start in registered.starts:
                    with suppress(DriverError):
                        self._driver.call("unregister", start)
                self.bytes -= registered.end - area.base
