"""Checks the block ids that an engine passes to a load or a save, and turns them into a job's table."""

from array import array
from typing import Any

import numpy as np

from kvconnector.backend import places
from kvconnector.backend.places import Places
from kvconnector.memory.cache import PagedCache
from kvconnector.memory.kernel import Int64s

_HOLE = -1


def is_table(value: object) -> bool:
    return isinstance(value, list | tuple | range | array) or getattr(value, "ndim", 0) == 1


def read(block_ids: Any, cache: PagedCache, first: int, end: int) -> tuple[Int64s, Places]:
    """Check the ids at places `first` to `end` of a request's block table. Returns them, and its holes."""
    if not is_table(block_ids):
        raise ValueError(
            f"block_ids must be a flat sequence of block ids, such as a list, not {type(block_ids).__name__}"
        )
    if first < end and len(block_ids) < end:
        raise ValueError(f"block_ids has {len(block_ids)} entries for {end} blocks; it starts at block 0")
    used, holes = block_ids[first:end], 0
    used = used.tolist() if hasattr(used, "tolist") and not isinstance(used, np.ndarray) else used
    kinds = {used.dtype.type} if isinstance(used, np.ndarray) and used.dtype != object else set(map(type, used))
    if type(None) in kinds:
        if cache.layout.window is None:
            raise ValueError("block_ids has a None, but only a group with a window may have holes")
        given = np.fromiter(used, dtype=object, count=len(used))
        is_hole = np.equal(given, np.array(None))
        used, holes = given[~is_hole].tolist(), places.of_mask(is_hole) << first
    ids = sorted_ids = np.array(used if all(map(_is_integer, kinds - {type(None)})) else [_HOLE])
    if len(ids) > 1:
        sorted_ids = np.sort(ids)
        if (repeated := sorted_ids[1:] == sorted_ids[:-1]).any():
            raise ValueError(f"block id {sorted_ids[repeated.argmax()]} is repeated in block_ids")
    if len(used) and not 0 <= sorted_ids[0] <= sorted_ids[-1] < cache.num_blocks:
        wrong = next(block for block in used if not (_is_integer(type(block)) and 0 <= block < cache.num_blocks))
        wrong = wrong.item() if isinstance(wrong, np.generic) else wrong
        raise ValueError(f"block id {wrong!r} is not an integer from 0 to {cache.num_blocks - 1}")
    if not holes:
        return ids.astype(np.int64, copy=False), 0
    table = np.full(end - first, _HOLE, dtype=np.int64)
    table[~is_hole] = ids
    return table, holes


def _is_integer(kind: type) -> bool:
    return kind is int or issubclass(kind, np.integer)
