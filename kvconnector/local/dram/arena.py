"""Reads and writes the arena: the memory-mapped file that holds the DRAM tier's blocks."""

import ctypes
import mmap
import os
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from kvconnector.base.pages import PAGE
from kvconnector.base.private_folder import open_private
from kvconnector.local import staging, wiping
from kvconnector.local.blocks import Blocks, Sink, Source
from kvconnector.local.entries import Entries, counted_up, spans
from kvconnector.local.index.database import Damaged
from kvconnector.memory import kernel
from kvconnector.memory.areas import Area
from kvconnector.memory.kernel import Int64s, Mask

HUGE_PAGE = 2 << 20
_MADV_POPULATE_READ, _MADV_COLLAPSE, _MAP_FIXED = 22, 25, 0x10
_COLLAPSED_AT_ONCE = 8 * HUGE_PAGE
_SLOW_COLLAPSE_SECONDS = 0.1  # the kernel had to compact memory for it
_PAUSE_SECONDS = 60.0

# Python's mmap cannot map beyond the end of a file, and mapping the file again each time that it grows would lose the
# page tables. So libc is called directly.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    if (mapped := _libc.mmap(address, size, protection, flags, descriptor, 0)) == -1:
        raise OSError(ctypes.get_errno(), f"the DRAM arena cannot be mapped: {os.strerror(ctypes.get_errno())}")
    return int(mapped)


class _Mapping:
    """A shared mapping of the arena. It is unmapped when no copy uses it and no GPU has it registered."""

    def __init__(self, descriptor: int, size: int, file_size: Callable[[], int]) -> None:
        self.size = -(-size // HUGE_PAGE) * HUGE_PAGE
        # Huge pages can be mapped only at a multiple of their size, so the file is mapped inside a larger area.
        start = _map(None, self.size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        self.base = start + -start % HUGE_PAGE
        area = Area(self.base, size // PAGE * PAGE, file_size)  # where the file stops growing
        weakref.finalize(self, area.retire).atexit = False
        weakref.finalize(area, _libc.munmap, start, self.size + HUGE_PAGE).atexit = False
        _map(self.base, self.size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor)
        _libc.madvise(self.base, self.size, mmap.MADV_DONTDUMP)  # KV in a core dump would reveal prompts
        self._populated = np.zeros(self.size // HUGE_PAGE, dtype=np.bool_)

    def addresses(self, positions: Int64s, slot: int) -> Int64s:
        """Return the address of each slot. Its pages are mapped in bulk first, which is far cheaper than faults."""
        firsts, lasts = positions // HUGE_PAGE, (positions + (slot - 1)) // HUGE_PAGE
        if slot > HUGE_PAGE or not (self._populated[firsts] & self._populated[lasts]).all():
            chunks = np.unique(counted_up(firsts, lasts - firsts + 1))
            for first, end in spans(chunks[~self._populated[chunks]]):
                _libc.madvise(self.base + first * HUGE_PAGE, (end - first) * HUGE_PAGE, _MADV_POPULATE_READ)
            self._populated[chunks] = True
        return self.base + positions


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
        self._small_pages_until = 0.0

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
        """Allocate `size` bytes at `start`, which is the file's end, in huge pages where the kernel gives them.

        They are allocated several times faster than small pages, and copied faster too. A tmpfs is seldom mounted to
        use them, but from Linux 6.1 on `MADV_COLLAPSE` makes one of any range that has at least one small page.
        """
        end = (start + size) // HUGE_PAGE * HUGE_PAGE
        for first in range(start + -start % HUGE_PAGE, end, _COLLAPSED_AT_ONCE):
            length = min(_COLLAPSED_AT_ONCE, end - first)
            for page_end in range(first + HUGE_PAGE, first + length + 1, HUGE_PAGE):
                os.posix_fallocate(self._descriptor, page_end - PAGE, PAGE)
            if (began := time.monotonic()) >= self._small_pages_until:
                mapping = self._covering(first + length)
                has_failed = _libc.madvise(mapping.base + first, length, _MADV_COLLAPSE)
                if has_failed or time.monotonic() - began > _SLOW_COLLAPSE_SECONDS:
                    self._small_pages_until = began + _PAUSE_SECONDS
        os.posix_fallocate(self._descriptor, start, size)

    def cut(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def punch(self, extents: Iterable[Sequence[int]]) -> None:
        """Destroy the bytes of each `(position, size)`, and give their memory back."""
        wiping.punch(self._descriptor, extents)

    def zero(self, extents: Iterable[Sequence[int]]) -> None:
        """Destroy the bytes of each `(position, size)`. The pages stay, and so does their registration with a GPU."""
        wiping.zero(self._descriptor, extents)

    def allocate(self, position: int, size: int) -> None:
        """Take memory again for what `punch` gave back."""
        os.posix_fallocate(self._descriptor, position, size)

    def bytes_at(self, position: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, position)

    def put_bytes(self, position: int, content: bytes) -> None:
        while content:
            written = os.pwrite(self._descriptor, content, position)
            position, content = position + written, content[written:]

    def read(self, blocks: Blocks, entries: Entries, sink: Sink) -> Mask:
        """Pass the blocks at `entries` to `sink`, and say which it verified."""
        if kernel.best().guarded:
            mapping = self._covering(int(entries.positions.max()) + blocks.slot)
            return np.array(sink(entries.places, mapping.addresses(entries.positions, blocks.slot), entries.crcs))
        verdicts = []
        for batch in blocks.batches(entries, staging.BATCH_BYTES):
            with staging.staged(blocks, batch.places) as staged:
                verdicts.append(good := staged.read(self._descriptor, batch.places, batch.positions))
                if whole := batch[good]:
                    good[good.nonzero()] = sink(whole.places, staged.addresses(whole.places), whole.crcs)
        return np.concatenate(verdicts)

    def write(self, blocks: Blocks, places: Int64s, positions: Int64s, source: Source) -> Int64s:
        """Copy each place's block from `source` to its slot in `positions`, and return the checksums."""
        if kernel.best().guarded:
            mapping = self._covering(int(positions.max()) + blocks.slot)
            return np.array(source(places, mapping.addresses(positions, blocks.slot)), dtype=np.int64)
        crcs = []
        for batch, slots in zip(
            *(blocks.batches(each, staging.BATCH_BYTES) for each in (places, positions)), strict=True
        ):
            with staging.staged(blocks, batch) as staged:
                crcs.append(np.array(source(batch, staged.addresses(batch)), dtype=np.int64))
                staged.write(self._descriptor, batch, slots)
        return np.concatenate(crcs)

    def _covering(self, end: int) -> _Mapping:
        mapping = self._mapping
        if mapping is None or mapping.size < end:
            # The configured capacity may be far more than the machine has, so map only what the file could grow to.
            ample = min(self._capacity, self.size + self.room()) if mapping is None else 2 * end
            file_size = partial(_size_of, weakref.ref(self))
            mapping = self._mapping = _Mapping(self._descriptor, max(end, min(ample, 1 << 42)), file_size)
        return mapping


def _size_of(reference: Callable[[], Arena | None]) -> int:
    return arena.size if (arena := reference()) else 0
