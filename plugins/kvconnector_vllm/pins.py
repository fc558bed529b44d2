"""Pins: references that keep a save's blocks from being reused until every worker is done with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Pins:
    """The blocks held for each save. They outlast preemption, a window that moves on, and the request itself."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._held: dict[int, list[Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._held)

    def hold(self, job: int, blocks: list[Any]) -> None:
        self._pool.touch(blocks)
        self._held[job] = blocks

    def release(self, job: int) -> None:
        # Tail first, which is the order in which vLLM's own prefix cache evicts.
        self._pool.free_blocks(reversed(self._held.pop(job)))

    def keep_any_from_reuse(self) -> bool:
        """Say whether some block would be free but for a save."""
        counts = Counter(block.block_id for blocks in self._held.values() for block in blocks)
        return any(self._pool.blocks[block].ref_cnt == count for block, count in counts.items())

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Let go for a moment, in which nothing may be allocated."""
        blocks = [block for blocks in self._held.values() for block in blocks]
        self._pool.free_blocks(reversed(blocks))
        try:
            yield
        finally:
            self._pool.touch(blocks)
