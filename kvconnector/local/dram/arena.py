"""Reads and writes the arena: the memory-mapped file that holds the DRAM tier's blocks."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

from kvconnector.local import staging
from kvconnector.local.blocks import Blocks, Entry, Sink, Source
from kvconnector.local.folder import open_private
from kvconnector.local.index.database import Damaged
from kvconnector.memory import kernel

_CHUNK = 2 << 20
_MADV_POPULATE_READ = 22

# Python's mmap cannot map beyond the end of a file, and mapping the file again each time that it grows would lose the
# page tables. So libc is called directly.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Mapping:
    """A shared mapping of the arena. It is unmapped when the last copy that uses it drops its reference."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.size = -(-size // _CHUNK) * _CHUNK
        self.base: int = _libc.mmap(None, self.size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if self.base == -1:
            raise OSError(ctypes.get_errno(), f"the DRAM arena cannot be mapped: {os.strerror(ctypes.get_errno())}")
        weakref.finalize(self, _libc.munmap, self.base, self.size).atexit = False
        _libc.madvise(self.base, self.size, mmap.MADV_DONTDUMP)  # KV in a core dump would reveal prompts
        self._populated = bytearray(self.size // _CHUNK)

    def addresses(self, positions: Sequence[int], slot: int) -> list[int]:
        """Return the address of each slot. Its pages are mapped in bulk first, which is far cheaper than faults."""
        runs: list[list[int]] = []
        for position in sorted(positions):
            first, end = position // _CHUNK, (position + slot - 1) // _CHUNK + 1
            if self._populated.find(0, first, end) >= 0:
                if runs and runs[-1][1] >= first:
                    runs[-1][1] = end
                else:
                    runs.append([first, end])
        for first, end in runs:
            _libc.madvise(self.base + first * _CHUNK, (end - first) * _CHUNK, _MADV_POPULATE_READ)
            self._populated[first:end] = b"\1" * (end - first)
        return [self.base + position for position in positions]


class Arena:
    """The open arena file. `capacity` decides only how much address space is mapped at first.

    Every byte is allocated before it is used, so a full tmpfs causes an error in `grow` and not a SIGBUS later. The
    portable copy kernel cannot survive a SIGBUS, so with it the file is read and written through staging buffers.
    """

    def __init__(self, path: Path, capacity: int) -> None:
        try:
            self._descriptor = open_private(path, os.O_RDWR)
        except FileNotFoundError:
            raise Damaged("the arena is gone") from None
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._capacity = capacity
        self._mapping: _Mapping | None = None

    def intact(self) -> bool:
        return os.fstat(self._descriptor).st_nlink > 0

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def room(self) -> int:
        """Return the free bytes of the file system."""
        stats = os.fstatvfs(self._descriptor)
        return stats.f_bavail * stats.f_frsize if stats.f_blocks else 1 << 60  # a tmpfs may have no limit

    def grow(self, start: int, size: int) -> None:
        os.posix_fallocate(self._descriptor, start, size)

    def cut(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def read(self, blocks: Blocks, entries: dict[int, Entry], sink: Sink) -> list[int]:
        """Pass the blocks at `entries` to `sink`, and return the places that it verified."""
        good = []
        if kernel.best().guarded:
            positions = [entry.position for entry in entries.values()]
            mapping = self._covering(positions, blocks.slot)
            crcs = [entry.crc for entry in entries.values()]
            verdicts = sink(list(entries), mapping.addresses(positions, blocks.slot), crcs)
            return [place for place, verified in zip(entries, verdicts, strict=True) if verified]
        for batch in blocks.batches(list(entries), staging.BATCH_BYTES):
            with staging.staged(blocks, batch) as staged:
                whole = staged.read(self._descriptor, {place: entries[place].position for place in batch})
                verdicts = sink(whole, staged.addresses(whole), [entries[place].crc for place in whole])
                good += [place for place, verified in zip(whole, verdicts, strict=True) if verified]
        return good

    def write(self, blocks: Blocks, positions: dict[int, int], source: Source) -> list[int]:
        """Copy each place's block from `source` to its slot in `positions`, and return the checksums."""
        if kernel.best().guarded:
            mapping = self._covering(list(positions.values()), blocks.slot)
            return source(list(positions), mapping.addresses(list(positions.values()), blocks.slot))
        crcs = []
        for batch in blocks.batches(list(positions), staging.BATCH_BYTES):
            with staging.staged(blocks, batch) as staged:
                crcs += source(batch, staged.addresses(batch))
                staged.write(self._descriptor, {place: positions[place] for place in batch})
        return crcs

    def _covering(self, positions: Sequence[int], slot: int) -> _Mapping:
        end, mapping = max(positions) + slot, self._mapping
        if mapping is None or mapping.size < end:
            # The configured capacity may be far more than the machine has, so map only what the file could grow to.
            ample = min(self._capacity, self.size + self.room()) if mapping is None else 2 * end
            mapping = self._mapping = _Mapping(self._descriptor, max(end, min(ample, 1 << 42)))
        return mapping
