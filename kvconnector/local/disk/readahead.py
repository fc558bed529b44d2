"""Reads blocks from the disk on other threads, a few batches ahead of the one being verified."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial

from kvconnector.base.threads import ThreadPool
from kvconnector.local import staging
from kvconnector.local.blocks import Blocks
from kvconnector.local.disk.store import Disk
from kvconnector.local.entries import Entries
from kvconnector.local.staging import Staged

_AHEAD = 5
_READERS = 4

_Fetched = tuple[ExitStack, Staged, Entries]


def batches(disk: Disk, blocks: Blocks, entries: Entries) -> Iterator[tuple[Staged, Entries]]:
    """Read `entries` from `disk`, and yield each batch's buffer with the entries that were read completely.

    The bytes are not verified. A buffer is valid only until the next batch is asked for.
    """
    uncached: set[int] = set()

    def fetch(batch: Entries) -> _Fetched:
        loan = ExitStack()
        # The slots are in file order, so that a chain that was written last block first still takes a single read.
        staged = loan.enter_context(staging.staged(blocks, batch.places[batch.positions.argsort()]))
        return loan, staged, batch[disk.read(batch, staged, uncached)]

    waiting = deque(blocks.batches(entries, staging.BATCH_BYTES))
    ahead = _AHEAD if blocks.slot <= staging.BATCH_BYTES and len(waiting) > 1 else 0
    running: deque[Future[_Fetched]] = deque()
    # Each thread starts its next batch at once, so the disk stays busy while the caller verifies a batch.
    with closing(ThreadPool("disk", _READERS, ahead + 1)) as readers:
        while waiting or running:
            while ahead and waiting and len(running) <= ahead:
                running.append(readers.call(partial(fetch, waiting.popleft())))
            loan, staged, whole = running.popleft().result() if running else fetch(waiting.popleft())
            with loan:
                yield staged, whole
