"""Lends the buffers that blocks pass through, so that a store's client never sees the engine's memory."""

import ctypes
import mmap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from kvconnector.backend.request import Status
from kvconnector.keyvalue.objects import TRAILER_BYTES

# Few large batches mean fewer calls to the store, but copying and transfer overlap only if there are several batches.
_SMALL_BATCH, _FEWEST_BATCHES = 8 << 20, 3
BATCH_OBJECTS = 256
_ALIGNMENT = 64
_SPARE_BYTES = BATCH_OBJECTS * 2 * _ALIGNMENT  # for trailers and padding, so that blocks of round sizes fill a batch

Move = Callable[[Sequence[str], Sequence[memoryview], float], Iterable[Status]]


@dataclass(eq=False)
class Buffer:
    """The memory for one batch."""

    memory: mmap.mmap
    exposed: bool = False  # the store's client is using it, or had it in a failed call that may still be running


@dataclass(frozen=True)
class Batch:
    """Some of a request's blocks, with each object's position in one buffer and, once known, its status."""

    places: Sequence[int]
    buffer: Buffer
    values: Sequence[memoryview]
    addresses: Sequence[int]
    statuses: list[Status] = field(default_factory=list)

    def transfer(self, method: Move, names: Sequence[str], seconds: float) -> None:
        """Call a backend's `get` or `put`, and collect its statuses. If it raises, the buffer is never used again."""
        self.buffer.exposed = True
        for status in method(names, self.values, seconds):
            if not isinstance(status, Status) or len(self.statuses) == len(names):
                raise ValueError("`get` and `put` must give one Status for each name")
            self.statuses.append(status)
        if len(self.statuses) < len(names):
            raise ValueError(f"the store gave {len(self.statuses)} statuses for {len(names)} names")
        self.buffer.exposed = False

    def having(self, status: Status) -> list[int]:
        """Return the places that got `status`."""
        return [place for place, given in zip(self.places, self.statuses, strict=False) if given is status]


class Staging:
    """Lends up to `buffers` buffers of `batch_bytes`. With larger blocks it lends fewer, but enough for one call."""

    def __init__(
        self,
        buffers: int,
        batch_bytes: int,
        allocate: Callable[[int], mmap.mmap],
        quarantine: Callable[[mmap.mmap], None],
    ) -> None:
        self._batch_bytes, self._allocate, self._quarantine = batch_bytes, allocate, quarantine
        self._changed = threading.Condition()
        self._idle: list[Buffer] = []
        self._size = batch_bytes + _SPARE_BYTES  # only grows, so that groups of different block sizes share buffers
        self._budget, self._lent = buffers * self._size, 0

    @contextmanager
    def batches(self, block_bytes: int, places: Sequence[int], seconds: float) -> Iterator[Iterator[Batch]]:
        """Split `places` into batches, waiting up to `seconds` for memory.

        The batches alternate between two buffers, so finish with each before taking the one after the next.
        """
        size = block_bytes + TRAILER_BYTES
        stride = -(-size // _ALIGNMENT) * _ALIGNMENT
        batch_bytes = min(self._batch_bytes, max(_SMALL_BATCH, len(places) * size // _FEWEST_BATCHES))
        step = max(1, min(BATCH_OBJECTS, batch_bytes // block_bytes))

        def split(buffers: Sequence[Buffer]) -> Iterator[Batch]:
            for number, first in enumerate(range(0, len(places), step)):
                buffer, some = buffers[number % 2], places[first : first + step]
                view, base = memoryview(buffer.memory), ctypes.addressof(ctypes.c_char.from_buffer(buffer.memory))
                offsets = range(0, len(some) * stride, stride)
                yield Batch(some, buffer, [view[at : at + size] for at in offsets], [base + at for at in offsets])

        with self._lend(seconds, 1 if len(places) <= step else 2, stride) as buffers:
            yield split(buffers)

    def close(self) -> None:
        """Release the buffers that are not in use."""
        with self._changed:
            self._idle.clear()

    @contextmanager
    def _lend(self, seconds: float, count: int, least: int) -> Iterator[list[Buffer]]:
        with self._changed:
            self._size = max(self._size, least)
            size = self._size
            if not self._changed.wait_for(lambda: not self._lent or self._lent + count * size <= self._budget, seconds):
                raise TimeoutError("all staging memory was in use")
            self._lent += count * size
            outgrown = [buffer for buffer in self._idle if len(buffer.memory) < size]
            fitting = [buffer for buffer in self._idle if len(buffer.memory) >= size]
            buffers, self._idle = fitting[-count:], fitting[:-count]
        try:
            for buffer in outgrown:
                self._quarantine(buffer.memory)  # a client may have it registered
            while len(buffers) < count:
                buffers.append(Buffer(self._allocate(size)))
            yield buffers
        finally:
            spoiled = [buffer for buffer in buffers if buffer.exposed]
            with self._changed:
                self._idle += [buffer for buffer in buffers if not buffer.exposed]
                self._lent -= count * size
                self._changed.notify_all()
            for buffer in spoiled:
                self._quarantine(buffer.memory)
