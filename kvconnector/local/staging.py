"""Staging: bounded private memory that blocks pass through on their way to and from files."""

import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from kvconnector.base.pages import map_private
from kvconnector.local.blocks import Blocks
from kvconnector.memory import kernel

BATCH_BYTES = 8 << 20
_KEPT = 6
_spare: list[mmap.mmap] = []


class Staged:
    """One slot for each of `places`. It is a source and a sink of blocks, as an engine's cache is."""

    def __init__(self, memory: mmap.mmap, blocks: Blocks, places: Sequence[int]) -> None:
        self._bytes = np.frombuffer(memory, dtype=np.uint8)
        self._blocks = blocks
        self._slots = {place: slot for slot, place in enumerate(places)}
        self._base = int(self._bytes.ctypes.data)

    def addresses(self, places: Sequence[int]) -> list[int]:
        return [self._base + self._slots[place] * self._blocks.slot for place in places]

    def read(self, descriptor: int, offsets: dict[int, int]) -> list[int]:
        """Fill each place from its offset in a file, and return the places that the file held in full."""
        whole = []
        for places, offset, view in self._runs(offsets):
            done = 0
            while done < len(view) and (count := os.preadv(descriptor, [view[done:]], offset + done)):
                done += count
            whole += places[: done // self._blocks.slot]
        return whole

    def write(self, descriptor: int, offsets: dict[int, int]) -> None:
        """Write each place's whole slot to its offset in a file."""
        slot = self._blocks.slot
        for place in offsets if self._blocks.size < slot else ():
            start = self._slots[place] * slot
            self._bytes[start + self._blocks.size : start + slot] = 0  # or another block's bytes would linger there
        for _, offset, view in self._runs(offsets):
            done = 0
            while done < len(view):
                done += os.pwrite(descriptor, view[done:], offset + done)

    def gather(self, places: Sequence[int], addresses: Sequence[int]) -> list[int]:
        """Copy slots out. A checksum is of the bytes copied, so compare it with the one that is expected."""
        crcs, faults = self._move(False, places, addresses)
        if faults.any():
            raise OSError("a mapped file was cut while a block was being written to it")
        return list(crcs.tolist())

    def scatter(self, places: Sequence[int], addresses: Sequence[int], checksums: Sequence[int]) -> list[bool]:
        """Copy blocks into their slots, and say which matched their checksums."""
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
        """Join the places that follow each other both here and in the file."""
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
    """Lend staging for a batch of at most BATCH_BYTES, or for one block."""
    size = max(BATCH_BYTES, len(places) * blocks.slot)
    try:
        memory = _spare.pop() if size == BATCH_BYTES else map_private(size)
    except IndexError:
        memory = map_private(size)
    yield Staged(memory, blocks, places)
    if size == BATCH_BYTES and len(_spare) < _KEPT:
        _spare.append(memory)
