"""Lends the buffers that records pass through, so that a driver never sees the engine's memory."""

import ctypes
import mmap
import struct
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kvconnector.backend import Request

_BUFFER_BYTES = 32 << 20
_MOST_RECORDS = 2048
_ALIGNMENT = 128  # so that each half of a record starts on a cache line
_TRAILER = struct.Struct("<32sI")
_QUARANTINED = 12
_BUFFERS = _QUARANTINED + 16  # the core has 10 threads that move blocks, and a few for its own records
_MAP_NORESERVE = 0x4000  # without it, untouched pages count as committed memory, and can make a fork fail


def record_bytes(block_bytes: int) -> int:
    """Return the size of what is stored for a block: its bytes, its whole key, its checksum, and padding."""
    return -(-(block_bytes + _TRAILER.size) // _ALIGNMENT) * _ALIGNMENT


def capacity(block_bytes: int) -> int:
    """Return how many records one buffer holds."""
    return max(1, min(_MOST_RECORDS, _BUFFER_BYTES // record_bytes(block_bytes)))


@dataclass(eq=False)
class Buffer:
    """Holds consecutive records of `memory`, from record `first` on.

    A driver sets `suspect` while the SDK may still read or write them.
    """

    memory: mmap.mmap
    first: int
    block_bytes: int
    suspect: bool = False

    @property
    def base(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    @property
    def address(self) -> int:
        return self.base + self.first * self.stride

    @property
    def stride(self) -> int:
        return record_bytes(self.block_bytes)

    def fill(self, request: Request, places: Sequence[int]) -> None:
        """Make the first records from the engine's blocks."""
        size, stride = self.block_bytes, self.stride
        checksums = request.gather(places, self._addresses(len(places)))
        for slot, (place, checksum) in enumerate(zip(places, checksums, strict=True), self.first):
            # The padding is cleared, as another namespace's KV may have been there.
            trailer = _TRAILER.pack(request.keys[place], checksum).ljust(stride - size, b"\0")
            self.memory[slot * stride + size : (slot + 1) * stride] = trailer

    def deliver(self, request: Request, places: Sequence[int]) -> list[bool]:
        """Copy the first records to the engine's blocks, and say which were intact and the right ones."""
        if not places:
            return []
        size, stride, slots = self.block_bytes, self.stride, range(self.first, self.first + len(places))
        keys, checksums = zip(*(_TRAILER.unpack_from(self.memory, slot * stride + size) for slot in slots), strict=True)
        intact = request.scatter(places, self._addresses(len(places)), checksums)
        # The SDK finds a block by a hash of its own, which may be far shorter than a key.
        return [good and key == request.keys[place] for place, key, good in zip(places, keys, intact, strict=True)]

    def _addresses(self, count: int) -> range:
        return range(self.address, self.address + count * self.stride, self.stride)


class _Arena:
    """One mapping that is divided into the buffers for records of one size. Pages are used only once touched."""

    def __init__(self, block_bytes: int) -> None:
        records = capacity(block_bytes)
        self.memory = mmap.mmap(-1, _BUFFERS * records * record_bytes(block_bytes), mmap.MAP_PRIVATE | _MAP_NORESERVE)
        self.memory.madvise(mmap.MADV_DONTDUMP)  # a core dump would give away prompts
        self.idle = [number * records for number in reversed(range(_BUFFERS))]  # each buffer's first record
        self.quarantine: deque[int] = deque()


class Staging:
    """Lends one buffer to each running call.

    The SDK registers the addresses that it is given. So all buffers for one size of record have one base address,
    and their pages are neither moved nor released before `close`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._arenas: dict[int, _Arena] = {}

    @contextmanager
    def buffer(self, block_bytes: int) -> Iterator[Buffer]:
        """Lend a buffer for blocks of `block_bytes`. Raises `OSError` if all are in use."""
        with self._lock:
            if (size := record_bytes(block_bytes)) not in self._arenas:
                self._arenas[size] = _Arena(block_bytes)
            if not (arena := self._arenas[size]).idle:
                raise OSError("every staging buffer is held by a call that has not returned")
            buffer = Buffer(arena.memory, arena.idle.pop(), block_bytes)
        try:
            yield buffer
        finally:
            with self._lock:
                if buffer.suspect:
                    _never_unmapped.add(arena)
                    arena.quarantine.append(buffer.first)
                else:
                    arena.idle.append(buffer.first)
                if len(arena.quarantine) > _QUARANTINED:
                    arena.idle.append(arena.quarantine.popleft())

    def close(self) -> None:
        with self._lock:
            self._arenas.clear()


# The SDK's threads may outlive any backend.
_never_unmapped: set[_Arena] = set()
