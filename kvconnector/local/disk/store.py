"""Stores blocks on disk in a log of segment files. The oldest segment is deleted to make room."""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from kvconnector.backend.encryption import Key
from kvconnector.base import defaults
from kvconnector.local.blocks import Blocks, Clock
from kvconnector.local.capacity import Wish
from kvconnector.local.disk import encryption
from kvconnector.local.disk.eviction import MOST_SEGMENTS, Eviction
from kvconnector.local.disk.segments import SPAN, Files, Segments
from kvconnector.local.entries import NO_ENTRIES, Entries, among, without
from kvconnector.local.folder import is_current
from kvconnector.local.index import erasures, pins, runs, search, shares, tables, tenants, upgrade
from kvconnector.local.index.database import Database, Transaction
from kvconnector.local.removals import Removals
from kvconnector.local.staging import Staged
from kvconnector.local.tenant import NOBODY, Tenant
from kvconnector.memory.kernel import Int64s, Mask

_T = TypeVar("_T")
_HEADROOM = 8 << 20
_LEAST_DIRECT_WRITE = 1 << 20
_INDEX_GROWTH = 512 << 10  # the least that is set aside for the index to grow in one transaction


class Disk:
    """An open disk store. Appends happen inside the index's write transaction, so one process appends at a time.

    `store` is its folder. If `wish` has no size, the store keeps its capacity, and a new one gets the `inherited` one
    or the default. With `keys`, blocks are stored encrypted. Methods raise `Damaged` if the store must be replaced, and
    another `OSError` for any other failure.
    """

    @staticmethod
    def create(store: Path) -> None:
        Database.create(store / "index.db", tables.SCHEMAS["disk"])

    def __init__(
        self, store: Path, wish: Wish, remaining: Clock, *, inherited: int | None = None, keys: Sequence[Key] = ()
    ) -> None:
        self.store, self.keys, self.files = store, keys, Files(store)
        self.database = Database(store / "index.db", remaining)
        if is_current(store):
            upgrade.convert(self.database, store, remaining)
        with self.database.reading(remaining) as txn:
            stored = tables.counter(txn, "capacity")
        self.earlier_capacity = stored or inherited
        self.capacity = wish.granted(self.earlier_capacity) or defaults.default_disk_size(store)
        self._capacity_unrecorded = self.capacity != stored
        self.to_remove = Removals()
        self.activity, self._tenants = tenants.Activity(), shares.Memory()

    def intact(self) -> bool:
        return self.database.intact()

    def forms(self, blocks: Blocks) -> list[Blocks]:
        """Describe `blocks` in each form in which they may be stored, beginning with the one that is written."""
        return [encryption.under(key, blocks) for key in self.keys] or [blocks]

    def find(self, blocks: Blocks, places: Int64s, remaining: Clock) -> Entries:
        """Return the entries of `places`, unless they have expired, are to be removed, or their file has been cut."""
        found = NO_ENTRIES
        with self.database.reading(remaining) as txn:
            for form in self.forms(blocks):
                if len(rest := without(places, found.places)):
                    more = self._readable(form, search.find(txn, form, rest))
                    found = (both := Entries.joined([found, more]))[both.places.argsort()] if found else more
        return found

    def were_dropped(self, blocks: Blocks, entries: Entries, remaining: Clock) -> Mask:
        """Say which of some blocks that failed their checksums were removed during the read, and so are not corrupt."""
        with self.database.reading(remaining) as txn:
            is_kept = runs.still_there(txn, entries.serials)
        return ~is_kept | [self.files.is_punched(position, blocks.size) for position in entries.positions.tolist()]

    def far_from_eviction(self, blocks: Blocks, places: Int64s, remaining: Clock) -> Int64s:
        """Return those of `places` that are pinned, or stored in the newest three quarters of the log.

        Blocks in use that are not among them are appended again, so the log evicts roughly in LRU order.
        """
        with self.database.reading(remaining) as txn:
            return self._far_from_eviction(txn, form := self.forms(blocks)[0], search.find(txn, form, places))

    def read(self, entries: Entries, staged: Staged, uncached: set[int] | None = None) -> Mask:
        """Read `entries` into `staged` without verifying them, and say which were read completely.

        Segments that are not in the page cache are added to `uncached`, so that later reads can skip that test.
        """
        whole, uncached = np.zeros(len(entries), dtype=np.bool_), set() if uncached is None else uncached
        segments, offsets = np.divmod(entries.positions, SPAN)
        for segment in set(segments.tolist()):
            places, at = entries.places[here := segments == segment], offsets[here]
            try:
                with suppress(FileNotFoundError), self.files.opened(segment, os.O_RDONLY) as descriptor:
                    if segment not in uncached and not _seems_cached(descriptor, int(at.min())):
                        uncached.add(segment)
                    whole[here] = _transfer(staged.read, descriptor, places, at, direct=segment in uncached)
            except OSError as error:
                if error.errno == errno.EIO:  # a bad sector: the next save must store these blocks elsewhere
                    self.to_remove.add(entries.serials[here])
                raise
        return whole

    def append(
        self,
        blocks: Blocks,
        places: Int64s,
        crcs: Int64s,
        born: Int64s,
        staged: Staged,
        remaining: Clock,
        *,
        evict: bool = True,
        removals: int | None = None,
    ) -> Int64s:
        """Store `places` of `staged`, which ascend, as many as fit. Returns those that are now stored.

        Without `evict`, nothing is added unless all of it fits in free space. `removals` is an earlier result of the
        method of that name, given in a write-back: if there has been a removal since, nothing is stored.
        """
        if not self.keys:
            return self._append(blocks, places, crcs, born, staged, remaining, evict, removals)
        stored = self.forms(blocks)[0]
        with encryption.sealed(self.keys[0], stored, places, crcs, staged) as (sealed, outer):
            return self._append(stored, places, outer, born, sealed, remaining, evict, removals)

    def _append(
        self,
        blocks: Blocks,
        places: Int64s,
        crcs: Int64s,
        born: Int64s,
        staged: Staged,
        remaining: Clock,
        evict: bool,
        removals: int | None,
    ) -> Int64s:
        with self.writing(remaining) as (txn, segments):
            if removals not in (None, tables.counter(txn, "removals")) or erasures.refuse(txn, self.store, blocks):
                return places[:0]
            old, slot = search.find(txn, blocks, places), blocks.slot
            waiting = without(places, self._far_from_eviction(txn, blocks, old))
            if not evict and segments.used_bytes + len(waiting) * slot > self._budget():
                return without(places, waiting)
            eviction = Eviction(txn, segments, self._shares(txn, blocks.tenant))
            if has_quota := evict and blocks.tenant.has_quota and len(waiting) > 0:
                runs.remove(txn, old.serials[among(old.places, waiting)])
                waiting = waiting[: eviction.within_quotas(len(waiting) * slot) // slot]
            while len(waiting) and (room := self._make_room(segments, eviction, slot, len(waiting))):
                (segment, start), some, waiting = max(segments.sizes.items()), waiting[:room], waiting[room:]
                offsets = start + slot * np.arange(room)
                # Nobody waits for a write-back, and DRAM has its blocks, so the page cache would only cost a copy.
                direct = removals is not None and room * slot >= _LEAST_DIRECT_WRITE
                with self.files.opened(segment, os.O_WRONLY | os.O_CREAT) as descriptor:
                    _transfer(staged.write, descriptor, some, offsets, direct=direct)
                segments.resize(segment, start + room * slot)
                runs.remove(txn, old.serials[among(old.places, some)])
                at = places.searchsorted(some)
                self._record(txn, blocks, some, segment * SPAN + offsets, crcs[at], born[at])
            if len(waiting) or eviction.has_evicted or old or has_quota:  # it may have evicted some of its own
                return self._readable(blocks, search.find(txn, blocks, places)).places
            return places

    def removals(self, remaining: Clock) -> int:
        """Return how often `count_removal` has been called, by any process."""
        with self.database.reading(remaining) as txn:
            return tables.counter(txn, "removals")

    def count_removal(self, remaining: Clock) -> None:
        """Make `append` refuse the blocks that any process has already read from DRAM to write them here.

        Call this after removing blocks from DRAM and before removing them from the disk, or they could reappear.
        """
        with self.database.writing(remaining) as txn:
            tables.set_counter(txn, "removals", tables.counter(txn, "removals") + 1)

    def first_position(self) -> int:
        """Return the position at which the oldest segment file begins.

        If the index lists a block before it, a writer evicted that block and then failed to commit.
        """
        return min(self.files.listed(), default=0) * SPAN

    def room_for(self, blocks: Blocks, remaining: Clock) -> int:
        """Return how many of `blocks` can be appended before the first of them may be evicted."""
        budget, slot = self._budget(), self.forms(blocks)[0].slot
        with self.database.reading(remaining) as txn:
            protected = self._shares(txn, blocks.tenant).protected_bytes(slot)
        alone, shared = (size - min(self._segment_bytes(budget), size // 2) for size in (budget, budget - protected))
        return min(alone, max(shared, slot), blocks.tenant.most_bytes(self.capacity)) // slot

    def commit_deferred(self, remaining: Clock) -> None:
        """Commit the scheduled removals and a changed capacity, if there are any."""
        if self.to_remove or self.activity or self._capacity_unrecorded:
            with self.writing(remaining):
                pass

    def _record(
        self, txn: Transaction, blocks: Blocks, places: Int64s, positions: Int64s, crcs: Int64s, born: Int64s
    ) -> None:
        """Add runs to the index. Each takes its position as its serial number, so they are in the log's order."""
        formed = runs.form(blocks, places, positions, crcs, born)
        new = [run._replace(serial=int.from_bytes(run.positions[:8], "little")) for run in formed]
        query = "SELECT serial + count - 1 FROM runs WHERE serial >= :start ORDER BY serial DESC LIMIT 1"
        newest = txn.run(query, start=new[0].serial // SPAN * SPAN) if new[0].lead else None
        runs.add(txn, blocks, new, newest if isinstance(newest, int) else None)

    def _readable(self, blocks: Blocks, found: Entries) -> Entries:
        if not (found := blocks.unexpired(found)):
            return found
        segments, offsets = np.divmod(found.positions, SPAN)
        for segment in set(segments.tolist()):
            offsets[segments == segment] -= self.files.size(segment)
        return self.to_remove.hide(found[offsets <= -blocks.slot])

    def _far_from_eviction(self, txn: Transaction, blocks: Blocks, found: Entries) -> Int64s:
        if not (found := self._readable(blocks, found)):
            return found.places
        budget = self._budget()
        ((newest,),) = txn.numbers("newest", "SELECT coalesce(max(id), 0) AS newest FROM segments")
        oldest_safe = newest - max(1, budget // max(self._segment_bytes(budget), blocks.slot) * 3 // 4)
        if (is_far := found.positions // SPAN >= oldest_safe).all():
            return found.places
        return np.union1d(found.places[is_far], pins.only_pinned(txn, found[~is_far]).places)

    def _budget(self) -> int:
        """Return the bytes available for segments: the capacity less the index, but at least half of the capacity."""
        reserved = self.database.disk_bytes() + max(_INDEX_GROWTH, min(self.capacity // 256, 32 << 20))
        return max(self.capacity - reserved, self.capacity // 2)

    def _segment_bytes(self, budget: int) -> int:
        reach = min(budget, shutil.disk_usage(self.store).total or budget)
        return min(max(min(reach // 16, 1 << 30), reach // MOST_SEGMENTS), SPAN // 2)

    def _make_room(self, segments: Segments, eviction: Eviction, slot: int, wanted: int) -> int:
        """Make room in the newest segment for up to `wanted` blocks, and return how many fit."""
        budget, sizes = self._budget(), segments.sizes
        if slot > budget:
            return 0
        fit = max(1, self._segment_bytes(budget) // slot)
        if not sizes or sizes[segments.newest] + slot > fit * slot:
            segments.reconcile_with_files()
            segments.begin()
        count = min(wanted, (fit * slot - sizes[segments.newest]) // slot)
        eviction.down_to(budget - count * slot)
        lacking = count * slot + _HEADROOM - shutil.disk_usage(self.store).free
        if lacking > 0:
            # On a full file system, old segments still make room for new blocks. But the log keeps a few segments and
            # gives up only one at a time, or other programs would take all the space that it frees.
            if len(sizes) < 3 or sizes[min(sizes)] < lacking:
                raise OSError(errno.ENOSPC, f"no space is left in {str(self.store.parent)!r}")
            eviction.down_to(segments.used_bytes - lacking)
        return count

    def _shares(self, txn: Transaction, writer: Tenant) -> shares.Shares:
        return shares.Shares(txn, writer, self.capacity, self._tenants, self._budget())

    @contextmanager
    def writing(self, remaining: Clock) -> Iterator[tuple[Transaction, Segments]]:
        """Open a write transaction, and apply the deferred updates at its start."""
        self.database.keep_log_under(self.capacity // 4)
        with self.database.writing(remaining) as txn:
            if self._capacity_unrecorded:
                tables.set_counter(txn, "capacity", self.capacity)
            self.capacity = tables.counter(txn, "capacity")
            runs.remove(txn, removed := self.to_remove.serials())
            self.activity.write(txn)
            (segments := Segments(txn, self.files)).repair_tail()
            # Otherwise only an append evicts, so a full store stays whole when converting it has enlarged its index.
            if self._capacity_unrecorded:
                Eviction(txn, segments, self._shares(txn, NOBODY)).down_to(self._budget())
            yield txn, segments
        self._capacity_unrecorded = False
        self.to_remove.done(removed)


def _seems_cached(descriptor: int, offset: int) -> bool:
    """Say whether the byte at `offset` is in the page cache. The test itself starts a small read."""
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    if not hasattr(os, "RWF_NOWAIT"):  # a Python built against an old glibc, such as conda's, lacks this flag
        return True
    try:
        os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
    except OSError as error:  # other errors mean that the file system does not support the flag
        return not isinstance(error, BlockingIOError)
    return True


def _transfer(
    move: Callable[[int, Int64s, Int64s], _T], descriptor: int, places: Int64s, offsets: Int64s, *, direct: bool
) -> _T:
    """Read or write with `move`. `direct` asks for O_DIRECT, which saves the page cache's copy and its memory."""
    if direct:
        with suppress(OSError):  # O_DIRECT fails on some file systems, and at the unaligned end of a truncated file
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
            return move(descriptor, places, offsets)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    return move(descriptor, places, offsets)
