"""Gathers and scatters a cache's blocks on the GPU, with a few torch indexing calls for each chunk."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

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
        self.runtime = runtime
        self.block_bytes = int(regions[:, 2].sum())
        ordered = sorted(allocations, key=torch.Tensor.data_ptr)
        starts = [allocation.data_ptr() for allocation in ordered]
        self.device = ordered[0].device
        self._bands: list[_Band] = []
        kinds = [(bisect.bisect(starts, address) - 1, size) for address, _, size in regions.tolist()]
        first = column = 0
        for end in range(1, len(kinds) + 1):
            if end == len(kinds) or kinds[end] != kinds[first]:
                self._bands.append(_band(ordered[kinds[first][0]], regions[first:end], num_blocks, column))
                first, column = end, self._bands[-1].columns.stop
        self.index_bytes = 8 * max(len(band.first_rows) for band in self._bands)
        """The scratch memory that each block of a chunk needs for its row numbers."""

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
