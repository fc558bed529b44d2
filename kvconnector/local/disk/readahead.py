"""Reads blocks from the disk on other threads, a few batches ahead of the one being verified."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial

from kvconnector.base.threads import ThreadPool
from kvconnector.local import staging
from kvconnector.local.blocks import Blocks
from kvconnector.local.disk import encryption
from kvconnector.local.disk.store import Disk
from kvconnector.local.entries import Entries
from kvconnector.local.staging import Staged

_AHEAD = 5
_READERS = 4

_Fetched = tuple[ExitStack, Staged, Entries, Entries]


def batches(disk: Disk, blocks: Blocks, entries: Entries) -> Iterator[tuple[Staged, Entries, Entries]]:
    """Read `entries` from `disk`, and yield each batch's buffer, the entries in it, and those that did not decrypt.

    Their checksums are not verified. A buffer is valid only until the next batch is asked for.
    """
    uncached: set[int] = set()

    def fetch(batch: Entries) -> _Fetched:
        loan = ExitStack()
        # The slots are in file order, so that a chain that was written last block first still takes a single read.
        staged = loan.enter_context(staging.staged(blocks, in_order := batch.places[batch.positions.argsort()]))
        if not disk.keys:
            return loan, staged, batch[disk.read(batch, staged, uncached)], batch[:0]
        with staging.staged(disk.forms(blocks)[0], in_order) as read:
            whole, good = encryption.decrypt(disk.keys, blocks, batch[disk.read(batch, read, uncached)], read, staged)
        return loan, staged, whole[good], whole[~good]

    waiting = deque(blocks.batches(entries, staging.BATCH_BYTES))
    ahead = _AHEAD if blocks.slot <= staging.BATCH_BYTES and len(waiting) > 1 else 0
    running: deque[Future[_Fetched]] = deque()
    # Each thread starts its next batch at once, so the disk stays busy while the caller verifies a batch.
    with closing(ThreadPool("disk", _READERS, ahead + 1)) as readers:
        while waiting or running:
            while ahead and waiting and len(running) <= ahead:
                running.append(readers.call(partial(fetch, waiting.popleft())))
            loan, staged, whole, forged = running.popleft().result() if running else fetch(waiting.popleft())
            with loan:
                yield staged, whole, forged
