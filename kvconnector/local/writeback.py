"""Moves blocks between the tiers: writes dirty blocks from DRAM to the disk, and promotes disk blocks to DRAM.

A dirty block is one that is in DRAM and still has to be written to the disk. One elected process does that for all, on
a background thread. In every process, that thread also commits the index updates that calls have deferred, and
removes expired blocks.
"""

import threading
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from kvconnector.base.threads import start_thread
from kvconnector.local import staging
from kvconnector.local.access import Access, Backlog, Verb
from kvconnector.local.blocks import Blocks, Clock, within
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram.allocation import Evict
from kvconnector.local.dram.store import Dram
from kvconnector.local.entries import Entries, among
from kvconnector.local.expiry import Expiry
from kvconnector.local.recovery import RecoveringStore
from kvconnector.local.staging import Staged
from kvconnector.memory.kernel import Int64s

BRIEF_SECONDS = 0.5
"""Seconds to wait for an index's lock when the work is optional."""

_IDLE_SECONDS = 1.0
_BATCHING_SECONDS = 0.05  # a delay that lets a burst of calls share one transaction
_BACKGROUND_SECONDS = 2.0  # the timeout of one step of background work
_BACKOFF_SECONDS = 2.0  # how long write-back pauses after a failure
_TURN_SECONDS = 1.0  # a process that has the turn and cleans nothing for this long is probably stopped
_POLL_SECONDS = 0.002
_AMPLE_SECONDS = 1.0  # flushes that time out for this long in all, with no success between, mean a failed disk


class Writeback:
    """Owns the background thread. Dirty flags are in the DRAM index, so any process can finish a killed one's work.

    A process that only looks up does not stand for election, since it is usually an engine's scheduler.
    """

    def __init__(
        self, dram: RecoveringStore[Dram], disk: RecoveringStore[Disk], expiry: Expiry, *, stands: bool
    ) -> None:
        self._dram, self._disk, self._expiry, self._stands = dram, disk, expiry, stands
        self._both = dram.enabled and disk.enabled
        self._flushing = threading.Lock()  # without it, two threads would write the same blocks
        self._accesses = Backlog()
        self._saved_bytes = 0  # since the background thread was last woken
        self._turn_is_stuck = False
        self._backoff_until = self._fruitless_seconds = 0.0
        self._left_to_drain: int | None = None
        self._wanted, self._stopped = threading.Event(), threading.Event()
        self._working = threading.Lock()
        start_thread("writeback", self._work)

    def note_access(self, access: Access) -> None:
        """Queue `access` for the background thread, which records it in the indexes. This never waits for a lock."""
        if dram := self._dram.opened:
            dram.note_access(access)
        for store in (dram, self._disk.opened):
            if store:
                store.activity.note(access.blocks.tenant)
        self._stands |= access.verb is Verb.SAVE
        if self._both and access.found and not access.saves_output:  # the calls for its prompt have done that
            self._accesses.add(access, supersedes=True)
        # Waking the thread takes the GIL from the engine, so little work waits for the thread's next round.
        self._saved_bytes += access.written * access.blocks.slot * (self._both and access.verb is Verb.SAVE)
        if (
            self._saved_bytes >= staging.BATCH_BYTES
            or self._accesses.is_half_full
            or (dram and dram.accesses.is_half_full)
        ):
            self._saved_bytes = 0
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

    def promote(self, access: Access, entries: Entries, staged: Staged, remaining: Clock) -> None:
        """Copy the blocks of `entries` from `staged`, into which they were read from the disk, to DRAM.

        If not all of them fit, this sets `access.overflowed`, and promotes no more blocks for that access.
        """

        def source(places: Int64s, addresses: Int64s) -> Int64s:
            staged.gather(places, addresses)
            return entries.crcs[entries.places.searchsorted(places)]  # the stored ones: the bytes may be corrupt

        def write(dram: Dram) -> bool:
            waiting = entries.places
            while True:
                born = entries.born[len(entries) - len(waiting) :]
                written = dram.write(access, waiting, born, source, remaining, dirty=False, evict=Evict.CLEAN)
                waiting = waiting[written.blocks :]
                # Only a prefetch has the time to write dirty blocks to the disk to make room. A load has a caller
                # waiting.
                is_blocked = len(waiting) and written.blocked_by_dirty and access.verb is Verb.PREFETCH
                if not (is_blocked and remaining() and self._flush(within(_BACKGROUND_SECONDS))):
                    return not len(waiting)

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
        remaining = within(seconds)
        if self._left_to_drain is None:
            self.stop(seconds)
            self._write_deferred(within(remaining() / 2))
            counted = self._dram.attempt(lambda dram: dram.dirty.count(within(BRIEF_SECONDS)), within(BRIEF_SECONDS))
            self._left_to_drain = (counted or 0) if self._both else 0
        while self._left_to_drain > 0 and remaining():
            flushed = self._flush(within(seconds))
            self._left_to_drain = self._left_to_drain - flushed if flushed else 0
        return self._left_to_drain > 0

    def stop(self, seconds: float = 0) -> None:
        """Stop the background thread, wait up to `seconds` for its current step, and let another process take over."""
        self._stopped.set()
        self._wanted.set()
        if self._working.acquire(timeout=seconds):
            self._working.release()
        self._resign()

    def _work(self) -> None:
        while not self._stopped.is_set():
            if self._wanted.wait(_IDLE_SECONDS):
                self._stopped.wait(_BATCHING_SECONDS)
            with self._working:
                self._wanted.clear()
                while not self._stopped.is_set():
                    self._write_deferred(lambda: not self._stopped.is_set())
                    has_more = self._expiry.step()
                    if not ((self._is_elected() and self._flush(within(_BACKGROUND_SECONDS))) or has_more):
                        break
        self._resign()

    def _is_elected(self) -> bool:
        if not (self._stands and self.is_keeping_up()):
            self._resign()  # its fault may be its own, such as a limit on the size of its files
            return False
        return bool(self._dram.attempt(lambda dram: dram.dirty.election.acquire(), within(BRIEF_SECONDS)))

    def _resign(self) -> None:
        if dram := self._dram.opened:
            dram.dirty.resign()

    def _write_deferred(self, goes_on: Callable[[], object]) -> None:
        self.commit_deferred(within(BRIEF_SECONDS))
        for access in self._accesses.take_all():
            if goes_on():
                self._rewrite_at_risk(access.blocks, access.end, within(BRIEF_SECONDS))
            else:
                self._accesses.add(access, supersedes=True)

    def _rewrite_at_risk(self, blocks: Blocks, end: int, remaining: Clock) -> None:
        """Mark the first `end` blocks of a chain in use as dirty if the disk lacks them or will soon evict them."""

        def refresh(dram: Dram, places: Int64s) -> None:
            found = dram.find(blocks, places, remaining, to_read=False)
            if found and (clean := dram.dirty.only_clean(found, remaining)):
                safe = self._disk.attempt(
                    lambda disk: disk.far_from_eviction(blocks, clean.places, remaining), remaining
                )
                if safe is not None and len(safe) < len(clean):
                    dram.dirty.make_dirty(clean.serials[~among(clean.places, safe)], remaining)

        # Only as many as fit in half of the disk tier: rewriting a longer chain would evict its own blocks each time.
        fit = (self._disk.attempt(lambda disk: disk.room_for(blocks, remaining), remaining) or 0) // 2
        for places in blocks.batches(np.arange(min(end, fit))):
            self._dram.attempt(partial(refresh, places=places), remaining)

    def _flush(self, remaining: Clock) -> int:
        """Have one batch of dirty blocks written to the disk, and return how many were marked clean."""
        flushed, allowed = None, remaining()
        if self._flushing.acquire(timeout=remaining()):
            try:
                flushed = self._dram.attempt(lambda dram: self._flush_in_turn(dram, remaining), remaining)
            finally:
                self._flushing.release()
        # During a back-off, saves may evict blocks that are not on the disk yet. So a flush that failed only because
        # its caller had a short deadline must not start one.
        self._fruitless_seconds = self._fruitless_seconds + allowed - remaining() if flushed is None else 0.0
        if flushed is None and (self._fruitless_seconds >= _AMPLE_SECONDS or remaining()):
            self._backoff_until = time.monotonic() + _BACKOFF_SECONDS
        return flushed or 0

    def _flush_in_turn(self, dram: Dram, remaining: Clock) -> int | None:
        """Write a batch, or wait for the process that is writing one. None means a failed disk, or no time."""
        patience, before = within(_TURN_SECONDS * (not self._turn_is_stuck)), None
        while not (has_turn := dram.dirty.turn.acquire()) and patience():
            if before is None:
                before = dram.dirty.cleaned(remaining)
            elif cleaned := dram.dirty.cleaned(remaining) - before:
                return cleaned
            if not remaining():
                return None
            time.sleep(_POLL_SECONDS)
        self._turn_is_stuck = not has_turn
        try:
            while dirty := dram.dirty.next_victims(staging.BATCH_BYTES, remaining):
                if (flushed := self._flush_runs(dram, *dirty, remaining)) != 0:
                    return flushed
                if not remaining():
                    return None
            return 0
        finally:
            dram.dirty.turn.release()

    def _flush_runs(self, dram: Dram, blocks: Blocks, entries: Entries, remaining: Clock) -> int | None:
        """Copy `entries` to the disk for as long as there is time, and mark them clean together, so runs stay whole."""
        done, went_through = 0, None
        for batch in blocks.batches(entries, staging.BATCH_BYTES):
            if not (went_through := self.copy_to_disk(dram, blocks, batch, remaining)):
                break
            done += len(batch)
            if not remaining():
                break
        if done:
            dram.dirty.make_clean(entries.serials[:done], within(max(BRIEF_SECONDS, remaining())))
        return None if went_through is None else done

    def copy_to_disk(self, dram: Dram, blocks: Blocks, entries: Entries, remaining: Clock) -> bool | None:
        """Verify blocks in DRAM, and append the good ones to the disk. Returns None if the disk failed.

        Returns False if a removal happened meanwhile. Nothing was written then, and the batch must be chosen again.
        """
        if (removals := self._disk.attempt(lambda disk: disk.removals(remaining), remaining)) is None:
            return None
        readable = dram.readable(blocks, entries)
        with staging.staged(blocks, readable.places) as staged:
            if not (good := readable and readable[dram.read(blocks, readable, staged.scatter, remaining)[0]]):
                return True

            def append(disk: Disk) -> bool:
                stored = disk.append(blocks, good.places, good.crcs, good.born, staged, remaining, removals=removals)
                return bool(len(stored)) or disk.removals(remaining) == removals

            return self._disk.attempt(append, remaining)
