"""Pins: references that keep a save's blocks from being reused until every worker is done with them."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SOON = 0.2  # seconds


class Pins:
    """The blocks held for each save. They outlast preemption, a window that moves on, and the request itself."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._held: dict[int, tuple[float, list[Any]]] = {}  # since when, and which
        self._counts: Counter[int] = Counter()

    def hold(self, job: int, blocks: list[Any]) -> None:
        self._pool.touch(blocks)
        self._held[job] = time.monotonic(), blocks
        self._counts.update(block.block_id for block in blocks)

    def release(self, job: int) -> None:
        _, blocks = self._held.pop(job)
        self._pool.free_blocks(reversed(blocks))  # tail first, the order in which vLLM's own prefix cache evicts
        for block in blocks:
            self._counts[block.block_id] -= 1
            if not self._counts[block.block_id]:
                del self._counts[block.block_id]

    def will_free_soon(self) -> bool:
        """Say whether a recent save alone holds some block. Waiting for an older one would tie vLLM to a slow store."""
        since = time.monotonic() - _SOON
        recent = itertools.takewhile(lambda held: held[0] > since, reversed(self._held.values()))
        return any(block.ref_cnt == self._counts[block.block_id] for _, blocks in recent for block in blocks)

    def crowd_the_pool(self) -> bool:
        """Say whether half the pool would be free but for saves, so that more would tie the engine to a slow store."""
        half = self._pool.num_gpu_blocks // 2
        return len(self._counts) > half and bool(sum(self._held_alone()) > half)

    def _held_alone(self) -> Iterator[bool]:
        return (self._pool.blocks[block].ref_cnt == count for block, count in self._counts.items())

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Let go for a moment, in which nothing may be allocated."""
        blocks = [block for _, blocks in self._held.values() for block in blocks]
        self._pool.free_blocks(reversed(blocks))
        try:
            yield
        finally:
            self._pool.touch(blocks)
