"""Provides the bounded private buffers that blocks pass through on their way to and from files."""

import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from kvconnector.base.pages import map_private
from kvconnector.local.blocks import Blocks
from kvconnector.memory import kernel

BATCH_BYTES = 8 << 20
_KEPT = 6  # the most spare buffers that are kept for reuse
_spare: list[mmap.mmap] = []


class Staged:
    """A buffer with one slot for each of `places`. `gather` is a `Source` of blocks, and `scatter` is a `Sink`."""

    def __init__(self, memory: mmap.mmap, blocks: Blocks, places: Sequence[int]) -> None:
        self._bytes = np.frombuffer(memory, dtype=np.uint8)
        self._blocks = blocks
        self._slots = {place: slot for slot, place in enumerate(places)}
        self._base = int(self._bytes.ctypes.data)

    def addresses(self, places: Sequence[int]) -> list[int]:
        return [self._base + self._slots[place] * self._blocks.slot for place in places]

    def read(self, descriptor: int, offsets: dict[int, int]) -> list[int]:
        """Fill each place in `offsets` from that offset of the file. Returns the places that were read completely."""
        whole = []
        for places, offset, view in self._runs(offsets):
            done = 0
            while done < len(view) and (count := os.preadv(descriptor, [view[done:]], offset + done)):
                done += count
            whole += places[: done // self._blocks.slot]
        return whole

    def write(self, descriptor: int, offsets: dict[int, int]) -> None:
        """Write the whole slot of each place in `offsets` to that offset of the file."""
        slot = self._blocks.slot
        for place in offsets if self._blocks.size < slot else ():
            start = self._slots[place] * slot
            self._bytes[start + self._blocks.size : start + slot] = 0  # or an earlier block's bytes would be written
        for _, offset, view in self._runs(offsets):
            done = 0
            while done < len(view):
                done += os.pwrite(descriptor, view[done:], offset + done)

    def gather(self, places: Sequence[int], addresses: Sequence[int]) -> list[int]:
        """Copy the blocks at `places` to `addresses`, and return the checksums of the bytes that were copied.

        Nothing is verified here: the caller must use or compare the expected checksums. Raises `OSError` if the
        destination is a mapped file that was truncated.
        """
        crcs, faults = self._move(False, places, addresses)
        if faults.any():
            raise OSError("a mapped file was cut while a block was being written to it")
        return list(crcs.tolist())

    def scatter(self, places: Sequence[int], addresses: Sequence[int], checksums: Sequence[int]) -> list[bool]:
        """Copy blocks from `addresses` into the slots of `places`, and say which of them matched `checksums`."""
        crcs, faults = self._move(True, places, addresses)
        return list(((crcs == np.array(checksums, dtype=np.uint32)) & ~faults).tolist())

    def _move(
        self, scatter: bool, places: Sequence[int], addresses: Sequence[int]
    ) -> tuple[kernel.Checksums, kernel.Mask]:
        region = np.array([[self._base, self._blocks.slot, self._blocks.size]], dtype=np.int64)
        slots = np.array([self._slots[place] for place in places], dtype=np.int64)
        crcs = kernel.seeds(self._blocks.keys_at(places))
        return crcs, kernel.best().move(scatter, region, slots, np.array(addresses, dtype=np.int64), crcs)

    def _runs(self, offsets: dict[int, int]) -> Iterator[tuple[list[int], int, memoryview]]:
        """Group the places that are adjacent both in this buffer and in the file, so each group is one system call."""
        slot = self._blocks.slot
        runs: list[list[int]] = []
        for place in sorted(offsets, key=self._slots.__getitem__):
            last = runs[-1][-1] if runs else None
            if last is None or (self._slots[place], offsets[place]) != (self._slots[last] + 1, offsets[last] + slot):
                runs.append([])
            runs[-1].append(place)
        for run in runs:
            start = self._slots[run[0]] * slot
            yield run, offsets[run[0]], self._bytes[start : start + len(run) * slot].data


@contextmanager
def staged(blocks: Blocks, places: Sequence[int]) -> Iterator[Staged]:
    """Lend a buffer for `places`, which must take at most `BATCH_BYTES` or be a single block."""
    size = max(BATCH_BYTES, len(places) * blocks.slot)
    try:
        memory = _spare.pop() if size == BATCH_BYTES else map_private(size)
    except IndexError:
        memory = map_private(size)
    yield Staged(memory, blocks, places)
    if size == BATCH_BYTES and len(_spare) < _KEPT:
        _spare.append(memory)
