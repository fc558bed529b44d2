"""Tests a copy path before any request depends on it, by a round trip on scratch memory."""

import mmap
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from kvconnector.base.pages import whole_pages
from kvconnector.memory import kernel
from kvconnector.memory.areas import Area
from kvconnector.memory.gate import Gate
from kvconnector.memory.gpu import fragments
from kvconnector.memory.gpu.device import DeviceMemory
from kvconnector.memory.gpu.registration import Registrations
from kvconnector.memory.gpu.route import CopyPath, Route
from kvconnector.memory.host import Batch
from kvconnector.memory.kernel import Checksums, Int64s, Mask

_GAP_UNITS = 3  # between two regions, and no transfer may touch them


class WrongResult(RuntimeError):
    """A copy path gave another result than torch indexing and the host's checksum do."""


def run(route: Route, unit: int, seconds: float) -> None:
    """Prepare `route` for caches with this `unit`, and try it. Raises `WrongResult`, or whatever the path raises."""
    route.runtime.select()
    route.prepare(unit)
    gate, slot = Gate(time.monotonic() + seconds), fragments.SLOT_BYTES
    # Blocks that share a chunk, in more chunks than a lane has slots; and then blocks that each take two chunks.
    for sizes, count in (([slot // 4, 4 * 65, 4], 7), ([4 * 5, slot], 2)):
        sizes = [size + unit for size in sizes]
        with route.runtime.aside(), _scratch(route, count * sum(sizes)) as (host, registrations):
            _round_trip(route, gate, unit, sizes, host.reshape(count, -1), registrations)


@contextmanager
def _scratch(route: Route, size: int) -> Iterator[tuple[NDArray[np.uint8], Registrations | None]]:
    """Yield host memory of the arena's kind, which is shared memory. For the direct path it is registered."""
    mapped = whole_pages(size)
    host = np.frombuffer(mmap.mmap(-1, mapped, flags=mmap.MAP_SHARED), dtype=np.uint8)[:size]
    if route.path is not CopyPath.DIRECT:
        yield host, None
        return
    with closing(Registrations(route.runtime.driver(), mapped, whole_pages(fragments.SLOT_BYTES))) as registrations:
        registrations.register_now(Area(host.ctypes.data, mapped, lambda: mapped))
        yield host, registrations


def _round_trip(
    route: Route, gate: Gate, unit: int, sizes: list[int], host: NDArray[np.uint8], registrations: Registrations | None
) -> None:
    """Save half of a scratch cache to `host`, damage one block there, and load them all into the other half."""
    count, random = len(host), np.random.default_rng(0)
    starts = np.cumsum([0, *(size + _GAP_UNITS * unit for size in sizes)]).tolist()
    before = torch.from_numpy(random.integers(256, size=(2 * count, starts.pop()), dtype=np.uint8))
    cache = before.to(route.runtime.device, copy=True)
    regions = np.array([(cache.data_ptr() + at, cache.stride(0), size) for at, size in zip(starts, sizes, strict=True)])
    memory = DeviceMemory(route.runtime, [cache.view(-1)], regions, len(cache))
    columns = torch.cat([torch.arange(at, at + size) for at, size in zip(starts, sizes, strict=True)])
    sources, targets = random.permutation(2 * count).reshape(2, -1)
    keys = [bytes([number]) for number in range(count)]
    objects, direct_before = host.ctypes.data + np.arange(count) * memory.block_bytes, route.direct_blocks

    def move(blocks: Int64s, expected: Checksums | None) -> tuple[Mask, Checksums]:
        batch = Batch(objects, kernel.seeds(keys), expected)
        with route.turn(gate, expected is not None):
            return route.run(gate, memory, blocks, batch, registrations), batch.crcs

    good, crcs = move(sources, None)
    wanted = before[torch.from_numpy(sources)][:, columns]
    _require(good.all() and np.array_equal(host, wanted.numpy()), "a save gave other bytes than torch indexing")
    on_host = [kernel.checksum(key, block.data) for key, block in zip(keys, host, strict=True)]
    _require(crcs.tolist() == on_host, "a save gave other checksums than the host")

    host[0, -1] ^= 1
    wanted[0] = 0
    before[torch.from_numpy(targets)[:, None], columns] = wanted
    good, _ = move(targets, crcs)
    _require(not good[0] and good[1:].all(), "a load did not tell the damaged block from the intact ones")
    _require(torch.equal(cache.cpu(), before), "a load gave other bytes than torch indexing")
    went_direct = route.direct_blocks - direct_before >= 2 * count - 1
    _require(went_direct or not registrations, "DMA to or from registered memory gave other bytes than a host copy")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise WrongResult(problem)
