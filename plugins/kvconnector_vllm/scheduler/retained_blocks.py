"""Keeps the blocks of a save allocated in vLLM's block pool until every worker has finished reading them."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SOON = 0.2  # seconds


class RetainedBlocks:
    """Holds a reference to each block of each save in flight.

    The blocks thus stay allocated when their request is preempted or ends, and when a sliding window moves past them.
    """

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._held: dict[int, tuple[float, list[Any]]] = {}  # by job: the time, and the blocks
        self._total = 0
        self._counted: Counter[int] | None = None

    def retain(self, job: int, blocks: list[Any]) -> None:
        self._pool.touch(blocks)
        self._held[job] = time.monotonic(), blocks
        self._total += len(blocks)
        if self._counted is not None:
            self._counted.update(block.block_id for block in blocks)

    def release(self, job: int) -> None:
        _, blocks = self._held.pop(job)
        self._pool.free_blocks(reversed(blocks))  # tail first, the order in which vLLM's own prefix cache evicts
        self._total -= len(blocks)
        if not self._held:
            self._counted = None
        elif (counts := self._counted) is not None:
            for block in blocks:
                counts[block.block_id] -= 1
                if not counts[block.block_id]:
                    del counts[block.block_id]

    @property
    def _counts(self) -> Counter[int]:
        """How many saves hold each block. This is kept only from when the pool runs short until no save is left."""
        if self._counted is None:
            self._counted = Counter(block.block_id for _, blocks in self._held.values() for block in blocks)
        return self._counted

    def will_free_soon(self) -> bool:
        """Return whether some block is kept only by a recent save, so that vLLM should wait and not preempt.

        Older saves do not count, since waiting for them would let a slow store stall the engine.
        """
        since = time.monotonic() - _SOON
        recent = itertools.takewhile(lambda held: held[0] > since, reversed(self._held.values()))
        return any(block.ref_cnt == self._counts[block.block_id] for _, blocks in recent for block in blocks)

    def take_half_the_pool(self) -> bool:
        """Return whether saves alone keep over half of the pool allocated. More would let a slow store stall vLLM."""
        half = self._pool.num_gpu_blocks // 2
        return self._total > half and len(self._counts) > half and bool(sum(self._held_alone()) > half)

    def _held_alone(self) -> Iterator[bool]:
        return (self._pool.blocks[block].ref_cnt == count for block, count in self._counts.items())

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Drop the references for the duration of the `with` block, in which vLLM must not allocate any block."""
        blocks = [block for _, blocks in self._held.values() for block in blocks]
        self._pool.free_blocks(reversed(blocks))
        try:
            yield
        finally:
            self._pool.touch(blocks)
