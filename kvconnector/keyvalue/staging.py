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
_SMALL_CONCURRENT_BATCH, _BATCHES_FOR_EACH_SLOT = 4 << 20, 4
BATCH_OBJECTS = 256
_ALIGNMENT = 64
_SPARE_BYTES = BATCH_OBJECTS * 8 * _ALIGNMENT  # for trailers and padding, so that blocks of round sizes fill a batch

Move = Callable[[Sequence[str], Sequence[memoryview], float], Iterable[Status]]


@dataclass(eq=False)
class Buffer:
    """The memory for one batch, or for several that are in flight together."""

    memory: mmap.mmap
    # The batches, by address, that the store's client is using, or had in a failed call that may still be running.
    exposed: set[int] = field(default_factory=set)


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
        self.buffer.exposed.add(self.addresses[0])
        for status in method(names, self.values, seconds):
            if not isinstance(status, Status) or len(self.statuses) == len(names):
                raise ValueError("`get` and `put` must give one Status for each name")
            self.statuses.append(status)
        if len(self.statuses) < len(names):
            raise ValueError(f"the store gave {len(self.statuses)} statuses for {len(names)} names")
        self.buffer.exposed.remove(self.addresses[0])

    def having(self, status: Status) -> list[int]:
        """Return the places that got `status`."""
        return [place for place, given in zip(self.places, self.statuses, strict=False) if given is status]


@dataclass(frozen=True)
class Batches:
    """A call's batches. They take turns in `slots` pieces of memory, so at most that many may be unfinished."""

    count: int
    slots: int
    remaining: Iterator[Batch]

    def __iter__(self) -> Iterator[Batch]:
        return self.remaining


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
    def batches(self, block_bytes: int, places: Sequence[int], seconds: float, in_flight: int = 1) -> Iterator[Batches]:
        """Split `places` into batches, waiting up to `seconds` for memory.

        A call gets two buffers, however many batches are to be `in_flight`. More of them are therefore smaller.
        """
        size = block_bytes + TRAILER_BYTES
        stride = -(-size // _ALIGNMENT) * _ALIGNMENT
        if in_flight == 1:
            wanted_slots, batch_bytes = 1, max(_SMALL_BATCH, len(places) * size // _FEWEST_BATCHES)
        else:
            wanted_slots = -(-in_flight // 2)
            batch_bytes = max(_SMALL_CONCURRENT_BATCH, len(places) * size // (in_flight * _BATCHES_FOR_EACH_SLOT))
        step = max(1, min(BATCH_OBJECTS, min(batch_bytes, self._batch_bytes // wanted_slots) // block_bytes))
        slots_a_buffer = max(1, min(wanted_slots, (self._batch_bytes + _SPARE_BYTES) // (step * stride)))
        slots = min(2 * slots_a_buffer, max(2, in_flight))

        def split(buffers: Sequence[Buffer]) -> Iterator[Batch]:
            for number, first in enumerate(range(0, len(places), step)):
                which, slot = divmod(number % slots, slots_a_buffer)
                buffer, some = buffers[which], places[first : first + step]
                view, base = memoryview(buffer.memory), ctypes.addressof(ctypes.c_char.from_buffer(buffer.memory))
                offsets = range(slot * step * stride, (slot * step + len(some)) * stride, stride)
                yield Batch(some, buffer, [view[at : at + size] for at in offsets], [base + at for at in offsets])

        count = -(-len(places) // step)
        with self._lend(seconds, 1 if count <= slots_a_buffer else 2, stride) as buffers:
            yield Batches(count, slots, split(buffers))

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
