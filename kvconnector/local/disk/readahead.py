"""Reads blocks from the disk on other threads, a few batches ahead of the one being verified."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial

from kvconnector.base.threads import ThreadPool
from kvconnector.local import staging
from kvconnector.local.blocks import Blocks, Entry
from kvconnector.local.disk.store import Disk
from kvconnector.local.staging import Staged

_AHEAD = 5
_READERS = 4

_Fetched = tuple[ExitStack, Staged, dict[int, Entry]]


def batches(disk: Disk, blocks: Blocks, entries: dict[int, Entry]) -> Iterator[tuple[Staged, dict[int, Entry]]]:
    """Yield staging with the entries that were read into it in full, unverified. It is valid until the next."""
    uncached: set[int] = set()

    def fetch(places: Sequence[int]) -> _Fetched:
        loan = ExitStack()
        # Slots in the order of the file make one read of a chain that was written tail first.
        staged = loan.enter_context(staging.staged(blocks, sorted(places, key=entries.__getitem__)))
        whole = disk.read({place: entries[place] for place in places}, staged, uncached)
        return loan, staged, {place: entries[place] for place in whole}

    waiting = deque(blocks.batches(sorted(entries), staging.BATCH_BYTES))
    ahead = _AHEAD if blocks.slot <= staging.BATCH_BYTES and len(waiting) > 1 else 0
    running: deque[Future[_Fetched]] = deque()
    # A reader goes straight on to its next batch, so the disk is never left waiting for the one being verified.
    with closing(ThreadPool("disk", _READERS, ahead + 1)) as readers:
        while waiting or running:
            while ahead and waiting and len(running) <= ahead:
                running.append(readers.call(partial(fetch, waiting.popleft())))
            loan, staged, whole = running.popleft().result() if running else fetch(waiting.popleft())
            with loan:
                yield staged, whole
