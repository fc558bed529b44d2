"""Moves blocks between the tiers: writes dirty blocks from DRAM to the disk, and promotes disk blocks to DRAM.

A dirty block is one that is in DRAM and still has to be written to the disk. The background thread that writes them
also commits the index updates that calls have deferred.
"""

import threading
import time
from collections import deque
from collections.abc import Sequence

from kvconnector.base.threads import start_thread
from kvconnector.local import staging
from kvconnector.local.blocks import Blocks, Clock, Entry, within
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram.allocation import Evict
from kvconnector.local.dram.ranking import Access, Verb, append_bounded, take_all
from kvconnector.local.dram.store import Dram
from kvconnector.local.recovery import RecoveringStore
from kvconnector.local.staging import Staged

BRIEF_SECONDS = 0.5
"""Seconds to wait for an index's lock when the work is optional."""

_IDLE_SECONDS = 1.0
_BATCHING_SECONDS = 0.05  # a delay that lets a burst of calls share one transaction
_BACKGROUND_SECONDS = 2.0  # the timeout of one step of background work
_BACKOFF_SECONDS = 2.0  # how long write-back pauses after a failure
_AMPLE_SECONDS = 1.0  # a flush that had this long and timed out counts as a failure of the disk


class Writeback:
    """Owns the background thread. Dirty flags are in the DRAM index, so any process can finish a killed one's work."""

    def __init__(self, dram: RecoveringStore[Dram], disk: RecoveringStore[Disk]) -> None:
        self._dram, self._disk = dram, disk
        self._both = dram.enabled and disk.enabled
        self._flushing = threading.Lock()  # without it, two threads would write the same blocks
        self._accesses: deque[Access] = deque(maxlen=1024)
        self._backoff_until = 0.0
        self._left_to_drain: int | None = None
        self._wanted, self._stopped = threading.Event(), threading.Event()
        self._working = threading.Lock()
        start_thread("writeback", self._work)

    def note_access(self, access: Access) -> None:
        """Queue `access` for the background thread, which records it in the indexes. This never waits for a lock."""
        if dram := self._dram.opened:
            dram.note_access(access)
        if self._both:
            append_bounded(self._accesses, access)
        # A load does not wake the thread, because the engine now needs the GIL to compute its first token. The access
        # is recorded in the thread's next round.
        if access.verb is not Verb.LOAD and (self._both or not access.ranked):
            self._wanted.set()

    def wake(self) -> None:
        """Wake the background thread, so that it commits the deferred index updates soon."""
        self._wanted.set()

    def is_keeping_up(self) -> bool:
        """Say whether a save should wait for dirty blocks to be written. False for a while after a disk failure."""
        return self._both and time.monotonic() >= self._backoff_until

    def flush_next_victims(self, remaining: Clock) -> None:
        """Write the dirty blocks that will be evicted next to the disk, using at most half of the time left."""
        self._flush(within(remaining() / 2))

    def promote(self, access: Access, entries: dict[int, Entry], staged: Staged, remaining: Clock) -> None:
        """Copy the blocks of `entries` from `staged`, into which they were read from the disk, to DRAM.

        If not all of them fit, this sets `access.overflowed`, and promotes no more blocks for that access.
        """

        def source(places: Sequence[int], addresses: Sequence[int]) -> list[int]:
            staged.gather(places, addresses)
            return [entries[place].crc for place in places]  # keep the stored checksums: the bytes may be corrupt

        def write(dram: Dram) -> bool:
            waiting = list(entries)
            while True:
                written = dram.write(access, waiting, source, remaining, dirty=False, evict=Evict.CLEAN)
                waiting = waiting[len(written.places) :]
                # Only a prefetch has the time to write dirty blocks to the disk to make room. A load has a caller
                # waiting.
                is_blocked = bool(waiting) and written.blocked_by_dirty and access.verb is Verb.PREFETCH
                if not (is_blocked and remaining() and self._flush(within(_BACKGROUND_SECONDS))):
                    return not waiting

        if entries and not access.overflowed:
            access.overflowed = not self._dram.attempt(write, remaining)

    def commit_deferred(self, remaining: Clock) -> None:
        """Commit the deferred updates of both indexes."""
        self._dram.attempt(lambda dram: dram.commit_deferred(remaining), remaining)
        self._disk.attempt(lambda disk: disk.commit_deferred(remaining), remaining)

    def drain(self, seconds: float) -> bool:
        """Write dirty blocks to the disk for up to `seconds`, and return whether any are left.

        The first call stops the background thread and counts the dirty blocks. No more than that count are waited for,
        because other processes may keep adding some.
        """
        if self._left_to_drain is None:
            self.stop()
            self._write_deferred()
            counted = self._dram.attempt(lambda dram: dram.count_dirty(within(BRIEF_SECONDS)), within(BRIEF_SECONDS))
            self._left_to_drain = (counted or 0) if self._both else 0
        remaining = within(seconds)
        while self._left_to_drain > 0 and remaining():
            flushed = self._flush(within(seconds))
            self._left_to_drain = self._left_to_drain - flushed if flushed else 0
        return self._left_to_drain > 0

    def stop(self) -> None:
        """Stop the background thread, and wait briefly for its current step to end."""
        self._stopped.set()
        self._wanted.set()
        if self._working.acquire(timeout=_BACKGROUND_SECONDS):
            self._working.release()

    def _work(self) -> None:
        while not self._stopped.wait(_BATCHING_SECONDS):
            with self._working:
                self._wanted.clear()
                while not self._stopped.is_set():
                    self._write_deferred()
                    if not (self.is_keeping_up() and self._flush(within(_BACKGROUND_SECONDS))):
                        break
            if not self._stopped.is_set():
                self._wanted.wait(_IDLE_SECONDS)

    def _write_deferred(self) -> None:
        self.commit_deferred(within(BRIEF_SECONDS))
        for access in take_all(self._accesses):
            self._rewrite_at_risk(access.blocks, access.end, within(BRIEF_SECONDS))

    def _rewrite_at_risk(self, blocks: Blocks, end: int, remaining: Clock) -> None:
        """Mark the first `end` blocks of a chain in use as dirty if the disk lacks them or will soon evict them."""

        # Only as many as fit in half of the disk tier: rewriting a longer chain would evict its own blocks each time.
        fit = (self._disk.attempt(Disk.usable_bytes, remaining) or 0) // 2 // blocks.slot

        def refresh(places: Sequence[int]) -> None:
            safe = self._disk.attempt(lambda disk: disk.far_from_eviction(blocks, places, remaining), remaining)
            if safe is not None and (at_risk := sorted(set(places) - safe)):
                self._dram.attempt(lambda dram: dram.make_dirty(blocks, at_risk, remaining), remaining)

        for places in blocks.batches(range(min(end, fit))):
            refresh(places)

    def _flush(self, remaining: Clock) -> int:
        """Write one batch of dirty blocks to the disk, and return how many were marked clean."""
        flushed, had_time = None, remaining() >= _AMPLE_SECONDS
        if self._flushing.acquire(timeout=remaining()):
            try:
                flushed = self._dram.attempt(lambda dram: self._flush_from(dram, remaining), remaining)
            finally:
                self._flushing.release()
        # During a back-off, saves may evict blocks that are not on the disk yet. So a flush that failed only because
        # its caller had a short deadline must not start one.
        if flushed is None and (had_time or remaining()):
            self._backoff_until = time.monotonic() + _BACKOFF_SECONDS
        return flushed or 0

    def _flush_from(self, dram: Dram, remaining: Clock) -> int | None:
        """Do the work of `_flush`, but return None if the disk failed or the time ran out."""
        while dirty := dram.dirty_blocks(staging.BATCH_BYTES, remaining):
            blocks, entries = dirty
            went_through = self._copy_to_disk(dram, blocks, list(entries), remaining)
            if went_through:
                dram.make_clean(list(entries.values()), remaining)
                return len(entries)
            if went_through is None or not remaining():
                return None
        return 0

    def _copy_to_disk(self, dram: Dram, blocks: Blocks, places: Sequence[int], remaining: Clock) -> bool | None:
        """Verify blocks in DRAM, and append the good ones to the disk. Returns None if the disk failed.

        Returns False if a removal happened meanwhile. Nothing was written then, and the batch must be chosen again.
        """
        if (removals := self._disk.attempt(lambda disk: disk.removals(remaining), remaining)) is None:
            return None
        readable = dram.find(blocks, places, remaining)
        with staging.staged(blocks, list(readable)) as staged:
            good = dram.read(blocks, readable, staged.scatter, remaining)[0] if readable else []
            crcs = {place: readable[place].crc for place in good}

            def append(disk: Disk) -> bool:
                stored = disk.append(blocks, crcs, staged, remaining, removals=removals)
                return bool(stored) or disk.removals(remaining) == removals

            return self._disk.attempt(append, remaining)
