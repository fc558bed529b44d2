"""Defines a run: consecutive blocks of one chain that share a row of the index.

A chain's blocks are nearly always stored, used and evicted together, so the index works on runs. A run is split where
its blocks come to differ. It never crosses the end of a section, so a request that has a block's section can find it.
"""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import numpy as np

from kvconnector.local.blocks import NEEDS_KEY, SECTION_BLOCKS
from kvconnector.local.index.database import Damaged
from kvconnector.memory.kernel import Int64s

KEY_BYTES = 32
POSITION, CRC = np.dtype("<i8"), np.dtype("<u4")
NUMBERS = 14  # the fields before `parent`
_LARGEST = (1 << 63) - 2 * SECTION_BLOCKS  # so that counting along a run stays within 64 bits


class Run(NamedTuple):
    """A row of the table `runs`. Block n has the serial number `serial + n` and the depth `depth + n`."""

    serial: int
    length: int  # in blocks; the column `count`
    slot: int
    scope: int
    step: int  # what each block adds to the eviction rank of the one before: 1 or -1
    depth: int
    rank: int  # the lowest eviction rank of its blocks
    used: int  # the tick of the last access
    leases: int  # how many queued requests protect it from eviction
    holds: int  # the same for decode instances that have yet to load it
    dirty: int  # the id of the disk folder that it must be written to, or 0
    tenant: int
    born: int  # when its oldest block was computed, by `clock.now`
    pinned: int
    parent: bytes  # the key before the first block, or empty
    positions: bytes
    crcs: bytes
    keys: bytes  # from the start of its section, so they end with its own

    @classmethod
    def from_row(cls, row: list[Any]) -> Run:
        """Return the run for a row of `COLUMNS`. Raises `Damaged` if it is invalid."""
        run = cls._make([*row[:NUMBERS], *map(bytes.fromhex, row[NUMBERS:-1])])
        unsigned = (run.serial, run.slot, *row[5:11], run.born)
        if not (
            set(map(type, row[:NUMBERS])) == {int}
            and 0 <= min(unsigned) <= max(unsigned) < _LARGEST
            and 0 < run.slot < 1 << 32
            and run.seal == row[-1]
            and run.step in (1, -1)
            and 0 < run.length <= len(run.keys) // KEY_BYTES <= SECTION_BLOCKS
            and len(run.keys) % KEY_BYTES == len(run.parent) % KEY_BYTES == 0
            and (len(run.positions), len(run.crcs)) == (run.length * POSITION.itemsize, run.length * CRC.itemsize)
        ):
            raise Damaged("the index holds an impossible run")
        return run

    @property
    def end(self) -> int:
        """The serial number after its last block's."""
        return self.serial + self.length

    @property
    def lead(self) -> int:
        """How many of `keys` come before its own."""
        return len(self.keys) // KEY_BYTES - self.length

    @property
    def seal(self) -> int:
        """A checksum of its positions. A wrong one would be freed and used again, and overwrite other blocks."""
        return zlib.crc32(self.positions)

    def key(self, block: int) -> bytes:
        start = (self.lead + block) * KEY_BYTES
        return self.keys[start : start + KEY_BYTES]

    def part(self, first: int, end: int) -> Run:
        """Return the blocks from the serial number `first` up to `end` as a run."""
        first, end = first - self.serial, end - self.serial
        if end - first == self.length:
            return self
        return self._replace(
            serial=self.serial + first,
            length=end - first,
            depth=self.depth + first,
            rank=self.rank + (first if self.step > 0 else self.length - end),
            parent=self.key(first - 1) if first else self.parent,
            positions=self.positions[first * POSITION.itemsize : end * POSITION.itemsize],
            crcs=self.crcs[first * CRC.itemsize : end * CRC.itemsize],
            keys=self.keys[: (self.lead + end) * KEY_BYTES],
        )

    def extended(self, later: Run, leeway: int) -> Run | None:
        """Return one run with the blocks of both, or None unless `later` continues this one in every respect.

        Its blocks may have been computed up to `leeway` after this run's, and then count as that much older.
        """
        lower, higher = (self, later) if self.step > 0 else (later, self)
        if (
            later.keys[: later.lead * KEY_BYTES] != self.keys
            or (self.leases, self.holds, self.dirty, self.used) != (0, 0, later.dirty, later.used)
            or (self.pinned, self.tenant) != (0, later.tenant)
            or (self.born ^ later.born) & NEEDS_KEY
            or not 0 <= later.born - self.born <= leeway
            or higher.rank not in (lower.rank + lower.length, 0)  # the disk ranks nothing
        ):
            return None
        positions, crcs, length = self.positions + later.positions, self.crcs + later.crcs, self.length + later.length
        return self._replace(length=length, rank=lower.rank, positions=positions, crcs=crcs, keys=later.keys)


COLUMNS = (
    "serial, count, slot, scope, step, depth, rank, used, leases, holds, dirty, tenant, born, pinned, "
    "hex(parent), hex(positions), hex(crcs), hex(keys), seal"
)


def unpack_positions(packed: bytes) -> Int64s:
    """Return the positions in a blob. Raises `Damaged` if it holds anything else."""
    positions = np.frombuffer(packed, POSITION, len(packed) // POSITION.itemsize)
    if len(packed) % POSITION.itemsize or (packed and int(np.bitwise_or.reduce(positions)) >> 62):
        raise Damaged("the index holds an impossible position")
    return positions
