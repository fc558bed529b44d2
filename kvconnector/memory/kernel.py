"""Chooses the routine that copies and checksums blocks: the C kernel, or a slower fallback in Python."""

import ctypes
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from kvconnector.telemetry.logs import logger

Int64s = NDArray[np.int64]
Checksums = NDArray[np.uint32]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Kernel:
    """`move(scatter, regions, blocks, objects, crcs)` copies between each block and the object at an address.

    It extends `crcs` in place and returns which blocks hit a bus error. Only a `guarded` kernel survives one, so
    no other may be given a mapped file. All arrays are contiguous.
    """

    name: str
    guarded: bool
    move: Callable[[bool, Int64s, Int64s, Int64s, Checksums], Mask]


def seeds(keys: Iterable[bytes]) -> Checksums:
    """Return each block's initial checksum. It comes from the key, so that intact bytes under another key fail."""
    return np.fromiter(map(google_crc32c.value, keys), dtype=np.uint32)


def checksum(key: bytes, block: bytes | memoryview) -> int:
    """Return the checksum that `Request.gather` gives for a block's bytes under its stored key."""
    return int(google_crc32c.extend(google_crc32c.value(key), np.frombuffer(block, dtype=np.uint8)))


def bytes_at(address: int, size: int) -> NDArray[np.uint8]:
    """View raw memory, which the caller keeps alive."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), dtype=np.uint8)


def zero(regions: Int64s, blocks: Int64s) -> None:
    """Clear whole blocks."""
    for block in blocks.tolist():
        for address, stride, size in regions:
            ctypes.memset(int(address + block * stride), 0, int(size))


def _move_portably(scatter: bool, regions: Int64s, blocks: Int64s, objects: Int64s, crcs: Checksums) -> Mask:
    block_bytes = int(regions[:, 2].sum())
    for at, (block, start) in enumerate(zip(blocks.tolist(), objects.tolist(), strict=True)):
        cursor = start
        for piece, size in zip(map(int, regions[:, 0] + block * regions[:, 1]), map(int, regions[:, 2]), strict=True):
            ctypes.memmove(piece if scatter else cursor, cursor if scatter else piece, size)
            cursor += size
        crcs[at] = google_crc32c.extend(int(crcs[at]), bytes_at(start, block_bytes))
    return np.zeros(len(blocks), dtype=np.bool_)


PORTABLE = Kernel("portable", False, _move_portably)


def native_kernels() -> list[Kernel]:
    """Return each method of the C kernel that this CPU can run, fastest first: none where it was not compiled."""
    try:
        from kvconnector.memory import _kernel
    except ImportError:
        return []

    def move(method: int, scatter: bool, regions: Int64s, blocks: Int64s, objects: Int64s, crcs: Checksums) -> Mask:
        faults = np.zeros(len(blocks), dtype=np.bool_)
        table, ids, targets, sums, flags = (array.ctypes.data for array in (regions, blocks, objects, crcs, faults))
        _kernel.move(method, scatter, table, len(regions), ids, targets, sums, flags, len(blocks))
        return faults

    return [Kernel(name, True, functools.partial(move, method)) for method, name in enumerate(_kernel.methods())]


@functools.cache
def best() -> Kernel:
    """Return the fastest kernel, saying once when that is the portable one."""
    if kernels := native_kernels():
        return kernels[0]
    logger.warning(
        "kvconnector was installed without its C kernel and uses the slower portable fallback; "
        "install a C compiler and the Python headers, then reinstall it"
    )
    return PORTABLE
