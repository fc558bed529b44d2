"""Works out the cut: the longest prefix at which every cache group on every shard can resume.

A group without a window needs all blocks before the cut. A group with a window needs only the last few.
"""

import itertools
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kvconnector.backend.group_job import HOLE, GroupJob
from kvconnector.backend.result import Reason, Transfer
from kvconnector.keys.layout import Layout
from kvconnector.keys.prefix import Prefix
from kvconnector.memory.cache import PagedCache
from kvconnector.memory.kernel import Int64s, Mask

_IDS_AT_ONCE = 8192


def alignment(layouts: Iterable[Layout], prefix: Prefix) -> int:
    """Return the distance between possible cuts, in blocks of `prefix`. A cut must end a block in every group."""
    if not isinstance(prefix, Prefix):
        raise ValueError(f"prefix must be a Prefix, such as from Prefix.from_tokens, not {type(prefix).__name__}")
    span = math.lcm(*(layout.block_size for layout in layouts))
    for layout in layouts:
        if layout.block_size % prefix.block_size or prefix._first_block * prefix.block_size % layout.block_size:
            raise ValueError(
                f"the prefix's blocks of {prefix.block_size} tokens do not add up to "
                f"the cache's blocks of {layout.block_size}"
            )
    return span // prefix.block_size


def block_table(block_ids: Any, cache: PagedCache, first: int, end: int) -> Int64s:
    """Check the ids at places `first` to `end` of a request's block table, and return the table as an array."""
    if not isinstance(block_ids, list | tuple | range | array) and getattr(block_ids, "ndim", 0) != 1:
        raise ValueError(
            f"block_ids must be a flat sequence of block ids, such as a list, not {type(block_ids).__name__}"
        )
    table = np.full(end, HOLE, dtype=np.int64)
    if first >= end:
        return table
    if len(block_ids) < end:
        raise ValueError(f"block_ids has {len(block_ids)} entries for {end} blocks; it starts at block 0")
    for at in range(first, end, _IDS_AT_ONCE):
        used = block_ids[at : min(end, at + _IDS_AT_ONCE)]
        listed = used.tolist() if hasattr(used, "tolist") else used
        for block in listed:
            if block is None and cache.layout.window is None:
                raise ValueError("block_ids has a None, but only a group with a window may have holes")
            if block is not None and not (_is_integer(block) and 0 <= block < cache.num_blocks):
                raise ValueError(f"block id {block!r} is not an integer from 0 to {cache.num_blocks - 1}")
        table[at : at + len(listed)] = [HOLE if block is None else block for block in listed]
    ids = np.sort(table[first:])
    if (repeated := (ids[1:] == ids[:-1]) & (ids[1:] != HOLE)).any():
        raise ValueError(f"block id {ids[repeated.argmax()]} is repeated in block_ids")
    return table


def _is_integer(value: object) -> bool:
    return type(value) is int or isinstance(value, np.integer)


def restorable(jobs: Sequence[GroupJob], start: int, end: int, step: int) -> int:
    """Return the last cut up to `end` at which every job has the blocks it needs, given the blocks before `start`."""
    for job in jobs:
        if job.window_blocks is None and (missing := ~job.done()[start // job.ratio :]).any():
            end = min(end, start + int(missing.argmax()) * job.ratio)
    windowed = [job for job in jobs if job.window_blocks]
    if not windowed:
        return start + (end - start) // step * step
    cuts = np.arange(start + step, end + 1, step, dtype=np.int32)
    for job in windowed:
        missing_before = np.cumsum(np.append(False, ~job.done()), dtype=np.int32)
        ends = cuts // job.ratio
        begins = np.maximum(start // job.ratio, ends - min(job.window_blocks or end, end))
        cuts = cuts[missing_before[ends] == missing_before[begins]]
    return int(cuts[-1]) if len(cuts) else start


def needed_at(job: GroupJob, cut: int) -> Mask:
    """Return a mask of the wanted blocks that an engine needs in order to resume at `cut`."""
    places, end = np.arange(len(job.wanted)), cut // job.ratio
    return job.wanted & (places < end) & (places >= end - (job.window_blocks or end))


def stored(jobs: Sequence[GroupJob], start: int, end: int, step: int) -> int:
    """Return where the leading run of saved blocks ends. A block that a window group has dropped does not end it."""
    for job in jobs:
        if (pending := job.pending()).any():
            end = min(end, int(pending.argmax()) * job.ratio)
    return max(start, end // step * step)


def first_failure(jobs: Sequence[GroupJob], cut: int, otherwise: Reason) -> Reason:
    """Return why a call stopped at `cut`: the reason of the first block after it that failed."""
    failures = []
    for job in jobs:
        pending = np.flatnonzero(job.pending()[cut // job.ratio :]) + cut // job.ratio
        if len(pending):
            reason = job.fault(int(pending[0])) or otherwise
            failures.append(((int(pending[0]) + 1) * job.ratio, reason == "miss", reason))
    return min(failures)[2] if failures else otherwise


def transfer(jobs: Sequence[GroupJob], start: int, cut: int, reason: Reason | None) -> Transfer:
    """Return the `Transfer` for blocks `start` to `cut`. Each counts in the tiers of the first group that moved it."""
    names = list(dict.fromkeys(name for job in jobs for name in job.tiers))
    codes = np.zeros(cut - start, dtype=np.min_scalar_type(1 << len(names)))  # a bit for each tier
    for job in sorted(jobs, key=lambda job: job.window_blocks is not None):
        unnamed = codes == 0
        for name, mask in job.tiers.items():
            codes[unnamed & np.repeat(mask, job.ratio)[start:cut]] |= 1 << names.index(name)
    firsts = np.flatnonzero(np.diff(codes, prepend=codes[:1] + 1)).tolist()
    runs: list[tuple[tuple[str, ...], int]] = []
    for first, end in reversed(list(itertools.pairwise([*firsts, len(codes)]))):
        tiers = tuple(name for bit, name in enumerate(names) if int(codes[first]) >> bit & 1)
        # Blocks that no group needs were skipped thanks to the ones after them.
        runs.append((tiers or (runs[-1][0] if runs else ()), end - first))
    return Transfer._of(reversed(runs), jobs[0].prefix.block_size, reason)
