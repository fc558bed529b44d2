"""Provides the bounded private buffers that blocks pass through on their way to and from files."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from kvconnector.base.pages import map_private
from kvconnector.local.blocks import Blocks
from kvconnector.local.entries import stretches
from kvconnector.memory import kernel
from kvconnector.memory.kernel import Checksums, Int64s, Mask

BATCH_BYTES = 8 << 20
_BUFFER_BYTES = BATCH_BYTES + (2 << 20)  # so that most batches fit once they are encrypted too
_KEPT = 6  # the most spare buffers that are kept for reuse
_spare: list[mmap.mmap] = []


class Staged:
    """A buffer with a slot for each of `places`, in that order. `gather` is a `Source`, and `scatter` is a `Sink`."""

    def __init__(self, memory: mmap.mmap, blocks: Blocks, places: Int64s) -> None:
        self._bytes = np.frombuffer(memory, dtype=np.uint8)
        self._blocks = blocks
        self._order = places.argsort()
        self._places = places[self._order]
        self._base = int(self._bytes.ctypes.data)

    def addresses(self, places: Int64s) -> Int64s:
        return self._base + self._slots(places) * self._blocks.slot

    def views(self, places: Int64s) -> list[memoryview]:
        starts = (self._slots(places) * self._blocks.slot).tolist()
        return [self._bytes[start : start + self._blocks.size].data for start in starts]

    def read(self, descriptor: int, places: Int64s, offsets: Int64s) -> Mask:
        """Fill each of `places` from the matching offset of the file, and say which were read completely."""
        whole = np.zeros(len(places), dtype=np.bool_)
        for chosen, offset, view in self._extents(places, offsets):
            done = 0
            while done < len(view) and (count := os.preadv(descriptor, [view[done:]], offset + done)):
                done += count
            whole[chosen[: done // self._blocks.slot]] = True
        return whole

    def write(self, descriptor: int, places: Int64s, offsets: Int64s) -> None:
        """Write the whole slot of each of `places` to the matching offset of the file."""
        size, slot = self._blocks.size, self._blocks.slot
        if size < slot:  # or an earlier block's bytes would be written
            self._bytes[: len(self._places) * slot].reshape(-1, slot)[self._slots(places), size:] = 0
        for _, offset, view in self._extents(places, offsets):
            done = 0
            while done < len(view):
                done += os.pwrite(descriptor, view[done:], offset + done)

    def gather(self, places: Int64s, addresses: Int64s) -> Int64s:
        """Copy the blocks at `places` to `addresses`, and return the checksums of the bytes that were copied.

        Nothing is verified here: the caller must use or compare the expected checksums. Raises `OSError` if the
        destination is a mapped file that was truncated.
        """
        crcs, faults = self._move(False, places, addresses)
        if faults.any():
            raise OSError("a mapped file was cut while a block was being written to it")
        return crcs.astype(np.int64)

    def scatter(self, places: Int64s, addresses: Int64s, checksums: Int64s) -> Mask:
        """Copy blocks from `addresses` into the slots of `places`, and say which of them matched `checksums`."""
        crcs, faults = self._move(True, places, addresses)
        matched: Mask = (crcs == checksums) & ~faults
        return matched

    def _slots(self, places: Int64s) -> Int64s:
        return self._order[self._places.searchsorted(places)]

    def _move(self, scatter: bool, places: Int64s, addresses: Int64s) -> tuple[Checksums, Mask]:
        region = np.array([[self._base, self._blocks.slot, self._blocks.size]], dtype=np.int64)
        crcs = kernel.seeds(self._blocks.keys_at(places))
        return crcs, kernel.best().move(scatter, region, self._slots(places), np.array(addresses), crcs)

    def _extents(self, places: Int64s, offsets: Int64s) -> Iterator[tuple[Int64s, int, memoryview]]:
        """Group the places that are adjacent both in this buffer and in the file, so each group is one system call."""
        slot, order = self._blocks.slot, self._slots(places).argsort()
        slots, offsets = self._slots(places[order]), offsets[order]
        for first, end in stretches((np.diff(slots) == 1) & (np.diff(offsets) == slot)) if len(places) else ():
            start = int(slots[first]) * slot
            yield order[first:end], int(offsets[first]), self._bytes[start : start + (end - first) * slot].data


@contextmanager
def staged(blocks: Blocks, places: Int64s) -> Iterator[Staged]:
    """Lend a buffer for `places`, which should take about `BATCH_BYTES` at most, or be a single block."""
    size = max(_BUFFER_BYTES, len(places) * blocks.slot)
    try:
        memory = _spare.pop() if size == _BUFFER_BYTES else map_private(size)
    except IndexError:
        memory = map_private(size)
    yield Staged(memory, blocks, places)
    if size == _BUFFER_BYTES and len(_spare) < _KEPT:
        _spare.append(memory)
