"""Copies blocks between host memory and a backend's buffers, on several threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from kvconnector.memory import kernel
from kvconnector.memory.gate import Gate
from kvconnector.memory.kernel import Checksums, Int64s, Mask

_STEP_BYTES = 64 << 20  # what one thread copies between two checks of the deadline
_SHARE_BYTES = 1 << 20  # less than this is not worth waking a thread for


@dataclass(frozen=True)
class Batch:
    """The backend's side of a copy: the address of a contiguous buffer for each block, in `objects`.

    A load gives the `expected` checksums, and reads the buffers. A save gives none, and fills them. `crcs` starts with
    each block's initial checksum, and is updated in place.
    """

    objects: Int64s
    crcs: Checksums
    expected: Checksums | None = None

    def __len__(self) -> int:
        return len(self.objects)

    def __getitem__(self, part: slice) -> "Batch":
        return Batch(self.objects[part], self.crcs[part], None if self.expected is None else self.expected[part])


class HostCopy:
    """Runs the copy kernel on a pool of threads that all calls of one connector share."""

    def __init__(self, threads: int) -> None:
        self._kernel = kernel.best()
        self._threads = threads
        self._pool = ThreadPoolExecutor(max(1, threads - 1), thread_name_prefix="kvconnector-copy")

    def run(self, gate: Gate, regions: Int64s, block_bytes: int, blocks: Int64s, batch: Batch) -> Mask:
        """Copy between `blocks` and the batch, and return which succeeded. A load zeroes a block that failed."""
        if len(blocks) * block_bytes < 2 * _SHARE_BYTES:
            good = self._step(regions, blocks, batch)
            gate.check()
            return good
        good = np.zeros(len(batch), dtype=np.bool_)
        threads = max(1, min(self._threads, len(batch), len(batch) * block_bytes // _SHARE_BYTES))
        step = max(1, min(_STEP_BYTES // block_bytes, -(-len(batch) // threads)))
        steps = iter(range(0, len(batch), step))  # whichever thread is free takes the next
        team = Gate(gate.deadline)

        def work() -> None:
            with team:
                while gate.remaining and team.remaining and (first := next(steps, None)) is not None:
                    part = slice(first, first + step)
                    good[part] = self._step(regions, blocks[part], batch[part])

        try:
            with suppress(RuntimeError):  # no thread can start, as at exit: this one does all the work
                for _ in range(threads - 1):
                    self._pool.submit(work)
            work()
        finally:
            team.shut()
        gate.check()
        return good

    def close(self) -> None:
        """Let the threads end."""
        self._pool.shutdown(wait=False)

    def _step(self, regions: Int64s, blocks: Int64s, batch: Batch) -> Mask:
        moved = ~self._kernel.move(batch.expected is not None, regions, blocks, batch.objects, batch.crcs)
        if batch.expected is not None:
            moved &= batch.crcs == batch.expected
            if not moved.all():
                kernel.zero(regions, blocks[~moved])
        return moved
