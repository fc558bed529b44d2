"""Cuts a block into fragments, and makes the tables from which the Triton kernel moves and checksums them."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvconnector.memory.gpu import crc
from kvconnector.memory.kernel import Int64s

ROWS = 4  # fragments that one program of the kernel moves
COLUMNS = 64  # units of each fragment that it moves in one step
SLOT_BYTES = 4 << 20  # what one DMA moves
_FRAGMENT_BYTES = 4096  # the most; shorter ones give the GPU more to do at once, and cost more to combine


@dataclass(frozen=True)
class Plan:
    """What the kernel must know of a cache. Everything but the fragments' addresses and strides is about one block."""

    tables: NDArray[np.uint8]
    """For the checksum: `crc.table` for one step, and then the weight of each column."""
    fragments: Int64s
    """Rows of the address in block 0, the stride, the offset in the object, the length in units, and the weight."""
    slices: Int64s
    """The runs of fragments that fit a slot: rows of the first fragment, their number, their offset and their size."""
    steps: int
    """How many steps the longest fragment takes."""


def plan(regions: Int64s, unit: int) -> Plan:
    counts = -(-regions[:, 2] // _FRAGMENT_BYTES)
    addresses, strides, sizes = np.repeat(regions, counts, axis=0).T
    skipped = (np.arange(len(sizes)) - np.repeat(counts.cumsum() - counts, counts)) * _FRAGMENT_BYTES
    sizes = np.minimum(sizes - skipped, _FRAGMENT_BYTES)
    ends = sizes.cumsum()
    offsets = ends - sizes
    fragments = np.stack([addresses + skipped, strides, offsets, sizes // unit, crc.weights(ends[-1] - ends)], axis=1)
    slices, first = [], 0
    while first < len(ends):
        end = int(ends.searchsorted(offsets[first] + SLOT_BYTES, side="right"))
        slices.append((first, end - first, offsets[first], ends[end - 1] - offsets[first]))
        first = end
    return Plan(_tables(unit), fragments, np.array(slices, dtype=np.int64), -(-int(sizes.max()) // (unit * COLUMNS)))


@functools.cache
def _tables(unit: int) -> NDArray[np.uint8]:
    columns = crc.weights(np.arange(COLUMNS, 0, -1) * unit)
    return np.concatenate([crc.table(unit * COLUMNS).ravel(), columns]).view(np.uint8)
