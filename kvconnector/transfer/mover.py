"""Mover: runs the copy kernel over an engine's cache, on several threads, behind the gate and the engine's lock."""

import errno
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from kvconnector.cache import PagedCache
from kvconnector.transfer import engine_lock, kernel
from kvconnector.transfer.gate import Gate
from kvconnector.transfer.kernel import Checksums, Int64s, Mask

_STEP_BYTES = 32 << 20  # one thread's work between two looks at the deadline
_SHARE_BYTES = 2 << 20  # less than this is not worth waking a thread for


class Mover:
    """Shared by all the calls of one connector."""

    def __init__(self, threads: int, lock_file: Path | None) -> None:
        self._kernel = kernel.best()
        self._threads = threads
        self._lock_file = lock_file
        self._pool = ThreadPoolExecutor(max(1, threads - 1), thread_name_prefix="kvconnector-copy")

    def gather(self, gate: Gate, cache: PagedCache, blocks: Int64s, objects: Int64s, crcs: Checksums) -> None:
        """Copy `blocks` to `objects`, extending `crcs` in place."""
        if not self._move(gate, cache, blocks, objects, crcs, None).all():
            raise OSError(errno.EIO, "a mapped file was cut while a block was being written to it")

    def scatter(
        self, gate: Gate, cache: PagedCache, blocks: Int64s, objects: Int64s, crcs: Checksums, expected: Checksums
    ) -> Mask:
        """Copy `objects` to `blocks` and say which had the expected checksum. The other blocks are zeroed."""
        return self._move(gate, cache, blocks, objects, crcs, expected)

    def close(self) -> None:
        """Let the copy threads end."""
        self._pool.shutdown(wait=False)

    def _move(
        self,
        gate: Gate,
        cache: PagedCache,
        blocks: Int64s,
        objects: Int64s,
        crcs: Checksums,
        expected: Checksums | None,
    ) -> Mask:
        good = np.zeros(len(blocks), dtype=np.bool_)
        block_bytes = cache.layout.block_bytes
        threads = max(1, min(self._threads, len(blocks), len(blocks) * block_bytes // _SHARE_BYTES))
        step = max(1, min(_STEP_BYTES // block_bytes, -(-len(blocks) // threads)))
        steps = iter(range(0, len(blocks), step))  # whichever thread is free takes the next
        team = Gate(gate.deadline)

        def work() -> None:
            with team.passage():
                while gate.remaining and team.remaining and (first := next(steps, None)) is not None:
                    part = slice(first, first + step)
                    moved = ~self._kernel.move(
                        expected is not None, cache._regions, blocks[part], objects[part], crcs[part]
                    )
                    if expected is not None:
                        moved &= crcs[part] == expected[part]
                        kernel.zero(cache._regions, blocks[part][~moved])
                    good[part] = moved

        with gate.passage(), engine_lock.held(self._lock_file, gate):
            try:
                with suppress(RuntimeError):  # no thread can start, as at exit: this one does all the work
                    for _ in range(threads - 1):
                        self._pool.submit(work)
                work()
            finally:
                team.shut()
        gate.check()
        return good
