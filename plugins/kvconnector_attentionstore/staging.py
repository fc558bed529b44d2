"""Lends the buffers that records pass through, so that a driver never sees the engine's memory."""

import ctypes
import mmap
import struct
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from kvconnector.backend import Request

_BUFFER_BYTES = 32 << 20
_MOST_RECORDS = 2048
_ALIGNMENT = 128  # so that each half of a record starts on a cache line
_TRAILER = struct.Struct("<32sI")
_KEPT_INTACT = 4
_LONGEST_QUARANTINE = 1024
_MAP_NORESERVE = 0x4000  # without it, quarantined mappings count as committed memory, and can make a fork fail

# Shared by the process and never unmapped: the SDK's threads may outlive any backend.
_quarantine: deque[mmap.mmap] = deque()
_lock = threading.Lock()


def record_bytes(block_bytes: int) -> int:
    """Return the size of what is stored for a block: its bytes, its whole key, its checksum, and padding."""
    return -(-(block_bytes + _TRAILER.size) // _ALIGNMENT) * _ALIGNMENT


def capacity(block_bytes: int) -> int:
    """Return how many records one buffer holds."""
    return max(1, min(_MOST_RECORDS, _BUFFER_BYTES // record_bytes(block_bytes)))


@dataclass(eq=False)
class Buffer:
    """Holds consecutive records. A driver sets `suspect` while the SDK may still read or write them."""

    memory: mmap.mmap
    block_bytes: int
    suspect: bool = False

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    @property
    def stride(self) -> int:
        return record_bytes(self.block_bytes)

    def fill(self, request: Request, places: Sequence[int]) -> None:
        """Make the first records from the engine's blocks."""
        size, stride = self.block_bytes, self.stride
        checksums = request.gather(places, self._addresses(len(places)))
        for slot, (place, checksum) in enumerate(zip(places, checksums, strict=True)):
            # The padding is cleared, as another namespace's KV may have been there.
            trailer = _TRAILER.pack(request.keys[place], checksum).ljust(stride - size, b"\0")
            self.memory[slot * stride + size : (slot + 1) * stride] = trailer

    def deliver(self, request: Request, places: Sequence[int]) -> list[bool]:
        """Copy the first records to the engine's blocks, and say which were intact and the right ones."""
        if not places:
            return []
        size, stride = self.block_bytes, self.stride
        keys, checksums = zip(
            *(_TRAILER.unpack_from(self.memory, slot * stride + size) for slot in range(len(places))), strict=True
        )
        intact = request.scatter(places, self._addresses(len(places)), checksums)
        # The SDK finds a block by a hash of its own, which may be far shorter than a key.
        return [good and key == request.keys[place] for place, key, good in zip(places, keys, intact, strict=True)]

    def _addresses(self, count: int) -> range:
        return range(self.address, self.address + count * self.stride, self.stride)


class Staging:
    """Lends one buffer to each running call, so the core's limit on threads also limits this memory."""

    def __init__(self) -> None:
        self._idle: list[mmap.mmap] = []

    @contextmanager
    def buffer(self, block_bytes: int) -> Iterator[Buffer]:
        buffer = Buffer(self._take(max(_BUFFER_BYTES, record_bytes(block_bytes))), block_bytes)
        try:
            yield buffer
        finally:
            with _lock:
                if buffer.suspect:
                    self._retire(buffer.memory)
                else:
                    self._idle.append(buffer.memory)

    def close(self) -> None:
        with _lock:
            self._idle.clear()

    def _take(self, size: int) -> mmap.mmap:
        with _lock:
            for at in reversed(range(len(self._idle))):
                if len(self._idle[at]) >= size:
                    return self._idle.pop(at)
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        memory.madvise(mmap.MADV_DONTDUMP)  # a core dump would give away prompts
        return memory

    def _retire(self, memory: mmap.mmap) -> None:
        """Quarantine a buffer that the SDK may still use: release its pages later, but keep its addresses mapped."""
        _quarantine.append(memory)
        if len(_quarantine) > _KEPT_INTACT:
            with suppress(OSError):  # locked pages cannot be released
                _quarantine[-_KEPT_INTACT - 1].madvise(mmap.MADV_DONTNEED)
        if len(_quarantine) > _LONGEST_QUARANTINE:
            self._idle.append(_quarantine.popleft())
