"""The arithmetic of cache groups: which blocks a call needs, and which length they add up to."""

import math
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np

from kvconnector.cache import PagedCache
from kvconnector.layout import Layout
from kvconnector.part import HOLE, Part
from kvconnector.prefix import Prefix
from kvconnector.result import Reason, Transfer
from kvconnector.transfer.kernel import Int64s, Mask


def alignment(layouts: Iterable[Layout], prefix: Prefix) -> int:
    """Return how many blocks of `prefix` lie between two cuts that end a block in every group."""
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
    if isinstance(block_ids, str | bytes | set | dict) or not isinstance(block_ids, Sized):
        raise ValueError(f"block_ids must be a sequence of block ids, not {type(block_ids).__name__}")
    table = np.full(end, HOLE, dtype=np.int64)
    if first >= end:
        return table
    if len(block_ids) < end:
        raise ValueError(f"block_ids has {len(block_ids)} entries for {end} blocks; it starts at block 0")
    used = block_ids[first:end]  # type: ignore[index]
    listed = used.tolist() if hasattr(used, "tolist") else list(used)
    present = [place for place, block in enumerate(listed, first) if block is not None]
    if len(present) < len(listed) and cache.layout.window is None:
        raise ValueError("block_ids has a None, but only a group with a window may have holes")
    ids = [block for block in listed if block is not None]
    for block in ids:
        if isinstance(block, bool) or not isinstance(block, int | np.integer) or not 0 <= block < cache.num_blocks:
            raise ValueError(f"block id {block!r} is not an integer from 0 to {cache.num_blocks - 1}")
    if len(set(ids)) < len(ids):
        values, counts = np.unique(ids, return_counts=True)
        raise ValueError(f"block id {values[counts.argmax()]} is repeated in block_ids")
    table[present] = ids
    return table


def restorable(parts: Sequence[Part], start: int, end: int, step: int) -> int:
    """Return the furthest cut up to `end` at which every part has what it needs, given the blocks before `start`."""
    cuts = np.arange(start + step, end + 1, step)
    for part in parts:
        missing_before = np.concatenate([[0], np.cumsum(~part.done())])
        ends = cuts // part.ratio
        begins = np.maximum(start // part.ratio, ends - (part.window_blocks or end))
        cuts = cuts[missing_before[ends] == missing_before[begins]]
    return int(cuts[-1]) if len(cuts) else start


def needed_at(part: Part, cut: int) -> Mask:
    """Say which of the wanted places an engine needs in order to go on from `cut`."""
    places, end = np.arange(len(part.wanted)), cut // part.ratio
    return part.wanted & (places < end) & (places >= end - (part.window_blocks or end))


def stored(parts: Sequence[Part], start: int, end: int, step: int) -> int:
    """Return where the run of saved blocks ends. Holes do not end it."""
    for part in parts:
        if (pending := part.pending()).any():
            end = min(end, int(pending.argmax()) * part.ratio)
    return max(start, end // step * step)


def first_failure(parts: Sequence[Part], cut: int, otherwise: Reason) -> Reason:
    """Return why a run stopped at `cut`: the reason of the first block past it that did not make it."""
    failures = []
    for part in parts:
        pending = np.flatnonzero(part.pending()[cut // part.ratio :]) + cut // part.ratio
        if len(pending):
            reason = part.failures.get(int(pending[0]), otherwise)
            failures.append(((int(pending[0]) + 1) * part.ratio, reason == "miss", reason))
    return min(failures)[2] if failures else otherwise


def transfer(parts: Sequence[Part], start: int, cut: int, reason: Reason | None) -> Transfer:
    """Describe the run from `start` to `cut`, each block in the tiers of the first group that moved it."""
    tiers: list[tuple[str, ...]] = [()] * (cut - start)
    for part in sorted(parts, key=lambda part: part.window_blocks is not None):
        if all(tiers):
            break
        held = {name: np.repeat(mask, part.ratio)[start:cut].tolist() for name, mask in list(part.tiers.items())}
        for at in range(len(tiers)):
            tiers[at] = tiers[at] or tuple(name for name, mask in held.items() if mask[at])
    # Blocks that no group needs were skipped thanks to the ones after them.
    for at in reversed(range(len(tiers) - 1)):
        tiers[at] = tiers[at] or tiers[at + 1]
    return Transfer._of(tiers, parts[0].prefix.block_size, reason)
