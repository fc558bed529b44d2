"""Describes a cache in GPU memory, and gathers and scatters its blocks with torch indexing."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from kvconnector.base.lazy import cached_property
from kvconnector.memory.gpu import fragments
from kvconnector.memory.gpu.driver import Binary, Driver
from kvconnector.memory.kernel import Int64s

_WIDEST = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Stream(Protocol):
    def submit(self, work: Callable[[], None]) -> Event:
        """Queue the tensor operations in `work`, and return an event that passes when they are done."""


class Runtime(Protocol):
    """The device operations that the copy path needs. CUDA implements them, and so does the tests' simulated device."""

    @property
    def device(self) -> torch.device: ...

    def select(self) -> None:
        """Prepare one of our own threads for using the device. `stream` and `pinned` need this first."""

    def driver(self) -> Driver: ...

    def compile(self, unit: int, scatters: bool) -> Binary:
        """Compile the kernel that moves `unit` bytes at a time."""

    def aside(self) -> AbstractContextManager[object]:
        """Return a context in which this thread's torch calls do not wait for the engine's stream."""

    def stream(self) -> Stream: ...

    def mark(self) -> Event:
        """Return an event that passes once the work now queued on the caller's current stream is done."""

    def pinned(self, size: int) -> torch.Tensor: ...


@dataclass(frozen=True)
class _Band:
    """Consecutive regions of one allocation, seen as rows of equal length so that one kernel moves them all."""

    rows: torch.Tensor
    columns: slice  # its bytes within a block's object
    first_rows: torch.Tensor  # the rows of block 0
    steps: torch.Tensor  # for each of those, the rows from one block to the next

    def index(self, blocks: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(self.first_rows, blocks[:, None], self.steps).view(-1)


class DeviceMemory:
    """A cache in device memory. Its regions lie in `allocations`, which are flat uint8 tensors that do not overlap."""

    def __init__(self, runtime: Runtime, allocations: Sequence[torch.Tensor], regions: Int64s, num_blocks: int) -> None:
        self.runtime, self.device = runtime, runtime.device
        self._allocations, self._regions, self._num_blocks = allocations, regions, num_blocks
        self.block_bytes = int(regions[:, 2].sum())
        self.unit = 1 if (regions % 4).any() else 4
        """The bytes that the Triton kernel can move at a time."""

    @cached_property
    def plan(self) -> fragments.Plan:
        return fragments.plan(self._regions, self.unit)

    @cached_property
    def index_bytes(self) -> int:
        """The scratch memory that torch indexing needs for the row numbers of each block of a chunk."""
        return 8 * max(len(band.first_rows) for band in self._bands)

    @cached_property
    def _bands(self) -> list[_Band]:
        ordered, regions = sorted(self._allocations, key=torch.Tensor.data_ptr), self._regions
        starts = [allocation.data_ptr() for allocation in ordered]
        kinds = [(bisect.bisect(starts, address) - 1, size) for address, _, size in regions.tolist()]
        bands: list[_Band] = []
        first = column = 0
        for end in range(1, len(kinds) + 1):
            if end == len(kinds) or kinds[end] != kinds[first]:
                with self.runtime.aside():
                    bands.append(_band(ordered[kinds[first][0]], regions[first:end], self._num_blocks, column))
                first, column = end, bands[-1].columns.stop
        return bands

    def gather(self, blocks: torch.Tensor, objects: torch.Tensor) -> None:
        """Fill `objects`, a uint8 tensor with a row for each of `blocks`. Both are on the device."""
        for band in self._bands:
            picked = band.rows.index_select(0, band.index(blocks))
            objects[:, band.columns] = picked.view(torch.uint8).view(len(blocks), -1)

    def scatter(self, blocks: torch.Tensor, objects: torch.Tensor) -> None:
        """Do the reverse of `gather`."""
        for band in self._bands:
            part = objects if len(self._bands) == 1 else objects[:, band.columns].reshape(-1).clone()
            band.rows.index_copy_(
                0, band.index(blocks), part.view(-1).view(band.rows.dtype).view(-1, band.rows.shape[1])
            )


def _band(allocation: torch.Tensor, regions: Int64s, num_blocks: int, column: int) -> _Band:
    start, size = int(regions[:, 0].min()), int(regions[0, 2])
    offsets, strides = regions[:, 0] - start, regions[:, 1] * (num_blocks > 1)
    row = math.gcd(size, *offsets.tolist(), *strides.tolist())
    skipped = start - allocation.data_ptr()
    extent = int((offsets + strides * (num_blocks - 1)).max()) + size
    width = math.gcd(8, row, start, skipped)
    rows = allocation[skipped : skipped + extent].view(_WIDEST[width]).view(-1, row // width)
    first_rows = np.add.outer(offsets // row, np.arange(size // row)).ravel()
    steps = np.repeat(strides // row, size // row)
    on_device = (torch.from_numpy(array).to(allocation.device) for array in (first_rows, steps))
    return _Band(rows, slice(column, column + size * len(regions)), *on_device)


def storages(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the allocations behind `tensors`, each once."""
    found = {}
    for tensor in sorted(tensors, key=lambda tensor: tensor.untyped_storage().nbytes()):
        storage = tensor.untyped_storage()
        found[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
    return list(found.values())


def extents(regions: Int64s, num_blocks: int) -> list[tuple[int, int]]:
    """Return the start and size of each stretch of memory that `regions` interleave in."""
    merged: list[list[int]] = []
    for address, stride, size in sorted(regions.tolist()):
        end = address + stride * (num_blocks - 1) + size
        if merged and address < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([address, end])
    return [(start, end - start) for start, end in merged]
