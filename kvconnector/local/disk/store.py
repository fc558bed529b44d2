"""Stores blocks on disk in a log of segment files. The oldest segment is deleted to make room."""

import errno
import fcntl
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from kvconnector.base import defaults
from kvconnector.base.private_folder import open_private
from kvconnector.local.blocks import Blocks, Clock
from kvconnector.local.capacity import Wish
from kvconnector.local.entries import Entries, among, without
from kvconnector.local.folder import is_current
from kvconnector.local.index import evictions, runs, search, tables, upgrade
from kvconnector.local.index.database import Damaged, Database, Transaction
from kvconnector.local.removals import Removals
from kvconnector.local.staging import Staged
from kvconnector.memory.kernel import Int64s, Mask

_SPAN = 1 << 36  # a block's position is its segment's id times this, plus its offset in the file
_MOST_SEGMENTS = 4096
_T = TypeVar("_T")
_HEADROOM = 8 << 20
_LEAST_DIRECT_WRITE = 1 << 20
_INDEX_GROWTH = 512 << 10  # the least that is set aside for the index to grow in one transaction
_SEGMENT = re.compile(r"segment-([0-9]{8,})")


class Disk:
    """An open disk store. Appends happen inside the index's write transaction, so one process appends at a time.

    `store` is its folder. If `wish` has no size, the store keeps its capacity, and a new one gets the `inherited` one
    or the default. Methods raise `Damaged` if the store must be replaced, and another `OSError` for any other failure.
    """

    @staticmethod
    def create(store: Path) -> None:
        Database.create(store / "index.db", tables.SCHEMAS["disk"])

    def __init__(self, store: Path, wish: Wish, remaining: Clock, *, inherited: int | None = None) -> None:
        self.store = store
        self.database = Database(store / "index.db", remaining)
        if is_current(store):
            upgrade.convert(self.database, store, remaining)
        with self.database.reading(remaining) as txn:
            stored = tables.counter(txn, "capacity")
        self.earlier_capacity = stored or inherited
        self.capacity = wish.granted(self.earlier_capacity) or defaults.default_disk_size(store)
        self._capacity_unrecorded = self.capacity != stored
        self.to_remove = Removals()

    def intact(self) -> bool:
        return self.database.intact()

    def find(self, blocks: Blocks, places: Int64s, remaining: Clock) -> Entries:
        """Return the entries of `places`, except those scheduled for removal or in a truncated or missing file."""
        with self.database.reading(remaining) as txn:
            return self._readable(blocks, search.find(txn, blocks, places))

    def far_from_eviction(self, blocks: Blocks, places: Int64s, remaining: Clock) -> Int64s:
        """Return those of `places` that are stored in the newest three quarters of the log.

        Blocks in use that are not among them are appended again, so the log evicts roughly in LRU order.
        """
        with self.database.reading(remaining) as txn:
            return self._far_from_eviction(txn, blocks, search.find(txn, blocks, places))

    def read(self, entries: Entries, staged: Staged, uncached: set[int] | None = None) -> Mask:
        """Read `entries` into `staged` without verifying them, and say which were read completely.

        Segments that are not in the page cache are added to `uncached`, so that later reads can skip that test.
        """
        whole, uncached = np.zeros(len(entries), dtype=np.bool_), set() if uncached is None else uncached
        segments, offsets = np.divmod(entries.positions, _SPAN)
        for segment in set(segments.tolist()):
            places, at = entries.places[here := segments == segment], offsets[here]
            try:
                with suppress(FileNotFoundError), self._opened(segment, os.O_RDONLY) as descriptor:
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
        with self._writing(remaining) as (txn, segments):
            if removals not in (None, tables.counter(txn, "removals")):
                return places[:0]
            old, slot = search.find(txn, blocks, places), blocks.slot
            waiting = without(places, self._far_from_eviction(txn, blocks, old))
            if not evict and sum(segments.values()) + len(waiting) * slot > self._budget():
                return without(places, waiting)
            first_segment = None
            while len(waiting) and (room := self._make_room(txn, segments, slot, len(waiting))):
                (segment, start), some, waiting = max(segments.items()), waiting[:room], waiting[room:]
                offsets, first_segment = start + slot * np.arange(room), first_segment or segment
                # Nobody waits for a write-back, and DRAM has its blocks, so the page cache would only cost a copy.
                direct = removals is not None and room * slot >= _LEAST_DIRECT_WRITE
                with self._opened(segment, os.O_WRONLY | os.O_CREAT) as descriptor:
                    _transfer(staged.write, descriptor, some, offsets, direct=direct)
                self._resize(txn, segments, segment, start + room * slot)
                runs.remove(txn, old.serials[among(old.places, some)])
                self._record(txn, blocks, some, segment * _SPAN + offsets, crcs[places.searchsorted(some)])
            if len(waiting) or first_segment not in (None, *segments) or old:  # it may have evicted some of its own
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
        return min(self._files(), default=0) * _SPAN

    def usable_bytes(self) -> int:
        """Return how many bytes can be appended before the first of them may be evicted."""
        budget = self._budget()
        return budget - self._segment_bytes(budget)

    def commit_deferred(self, remaining: Clock) -> None:
        """Commit the scheduled removals and a changed capacity, if there are any."""
        if self.to_remove or self._capacity_unrecorded:
            with self._writing(remaining):
                pass

    def _record(self, txn: Transaction, blocks: Blocks, places: Int64s, positions: Int64s, crcs: Int64s) -> None:
        """Add runs to the index. Each takes its position as its serial number, so they are in the log's order."""
        formed = runs.form(blocks, places, positions, crcs)
        new = [run._replace(serial=int.from_bytes(run.positions[:8], "little")) for run in formed]
        query = "SELECT serial + count - 1 FROM runs WHERE serial >= :start ORDER BY serial DESC LIMIT 1"
        newest = txn.run(query, start=new[0].serial // _SPAN * _SPAN) if new[0].lead else None
        runs.add(txn, blocks, new, newest if isinstance(newest, int) else None)

    def _readable(self, blocks: Blocks, found: Entries) -> Entries:
        if not found:
            return found
        segments, offsets = np.divmod(found.positions, _SPAN)
        for segment in set(segments.tolist()):
            offsets[segments == segment] -= self._file_size(segment)
        return self.to_remove.hide(found[offsets <= -blocks.slot])

    def _far_from_eviction(self, txn: Transaction, blocks: Blocks, found: Entries) -> Int64s:
        if not (found := self._readable(blocks, found)):
            return found.places
        budget = self._budget()
        ((newest,),) = txn.numbers("newest", "SELECT coalesce(max(id), 0) AS newest FROM segments")
        oldest_safe = newest - max(1, budget // max(self._segment_bytes(budget), blocks.slot) * 3 // 4)
        return found.places[found.positions // _SPAN >= oldest_safe]

    def _budget(self) -> int:
        """Return the bytes available for segments: the capacity less the index, but at least half of the capacity."""
        reserved = self.database.disk_bytes() + max(_INDEX_GROWTH, min(self.capacity // 256, 32 << 20))
        return max(self.capacity - reserved, self.capacity // 2)

    def _segment_bytes(self, budget: int) -> int:
        reach = min(budget, shutil.disk_usage(self.store).total or budget)
        return min(max(min(reach // 16, 1 << 30), reach // _MOST_SEGMENTS), _SPAN // 2)

    def _make_room(self, txn: Transaction, segments: dict[int, int], slot: int, wanted: int) -> int:
        """Make room in the newest segment for up to `wanted` blocks, and return how many fit."""
        budget = self._budget()
        if slot > budget:
            return 0
        fit = max(1, self._segment_bytes(budget) // slot)
        if not segments or segments[max(segments)] + slot > fit * slot:
            self._reconcile_with_files(txn, segments)
            self._begin_segment(txn, segments)
        count = min(wanted, (fit * slot - segments[max(segments)]) // slot)
        self._evict(txn, segments, budget - count * slot)
        lacking = count * slot + _HEADROOM - shutil.disk_usage(self.store).free
        if lacking > 0:
            # On a full file system, old segments still make room for new blocks. But the log keeps a few segments and
            # gives up only one at a time, or other programs would take all the space that it frees.
            if len(segments) < 3 or segments[min(segments)] < lacking:
                raise OSError(errno.ENOSPC, f"no space is left in {str(self.store.parent)!r}")
            self._evict(txn, segments, sum(segments.values()) - lacking)
        return count

    def _evict(self, txn: Transaction, segments: dict[int, int], most_bytes: int) -> None:
        while sum(segments.values()) > most_bytes or len(segments) > 2 * _MOST_SEGMENTS:
            oldest = min(segments)
            evictions.count_segment(txn, (oldest + 1) * _SPAN, self._seconds_since_written(oldest))
            self._path(oldest).unlink(missing_ok=True)
            runs.remove_before(txn, (oldest + 1) * _SPAN)
            txn.run("DELETE FROM segments WHERE id = :id", id=oldest)
            del segments[oldest]
            if not segments:
                self._begin_segment(txn, segments)

    @contextmanager
    def _writing(self, remaining: Clock) -> Iterator[tuple[Transaction, dict[int, int]]]:
        self.database.keep_log_under(self.capacity // 4)
        with self.database.writing(remaining) as txn:
            if self._capacity_unrecorded:
                tables.set_counter(txn, "capacity", self.capacity)
            self.capacity = tables.counter(txn, "capacity")
            runs.remove(txn, removed := self.to_remove.serials())
            segments = txn.mapping("id, size", "SELECT * FROM segments")
            newest = tables.counter(txn, "end")
            if newest >= (1 << 62) // _SPAN or max(segments, default=0) != newest:
                raise Damaged("the index has lost track of the segments")
            if not all(segment > 0 and 0 <= size < _SPAN for segment, size in segments.items()):
                raise Damaged("the index holds an impossible segment")
            self._repair_tail(txn, segments, newest)
            # Otherwise only an append evicts, so a full store stays whole when converting it has enlarged its index.
            if self._capacity_unrecorded:
                self._evict(txn, segments, self._budget())
            yield txn, segments
        self._capacity_unrecorded = False
        self.to_remove.done(removed)

    def _repair_tail(self, txn: Transaction, segments: dict[int, int], newest: int) -> None:
        """Delete what a killed append left behind. If the newest segment was truncated, begin a new one."""
        unrecorded = newest + 1
        while self._path(unrecorded).exists():
            unrecorded += 1
        for segment in range(unrecorded - 1, newest, -1):
            self._path(segment).unlink(missing_ok=True)
        size, recorded = self._file_size(newest), segments.get(newest, 0)
        if size > recorded:
            os.truncate(self._path(newest), recorded)
        elif size < recorded:
            self._begin_segment(txn, segments)

    def _reconcile_with_files(self, txn: Transaction, segments: dict[int, int]) -> None:
        """Delete the segment files that the index does not list, and correct the sizes that it has too small.

        This keeps the store within its capacity after the index was damaged or lost its last transactions.
        """
        for segment in self._files():
            if segment not in segments:
                self._path(segment).unlink(missing_ok=True)
            elif (size := self._file_size(segment)) > segments[segment]:
                self._resize(txn, segments, segment, size)

    def _begin_segment(self, txn: Transaction, segments: dict[int, int]) -> None:
        self._resize(txn, segments, tables.set_counter(txn, "end", tables.counter(txn, "end") + 1), 0)

    def _resize(self, txn: Transaction, segments: dict[int, int], segment: int, size: int) -> None:
        txn.run("INSERT OR REPLACE INTO segments VALUES (:id, :size)", id=segment, size=size)
        segments[segment] = size

    def _files(self) -> list[int]:
        return [int(match[1]) for name in os.listdir(self.store) if (match := _SEGMENT.fullmatch(name))]

    def _path(self, segment: int) -> Path:
        return self.store / f"segment-{segment:08d}"

    def _file_size(self, segment: int) -> int:
        try:
            return self._path(segment).stat().st_size
        except FileNotFoundError:
            return 0

    def _seconds_since_written(self, segment: int) -> int | None:
        try:
            return int(time.time() - self._path(segment).stat().st_mtime)
        except FileNotFoundError:
            return None

    @contextmanager
    def _opened(self, segment: int, flags: int) -> Iterator[int]:
        descriptor = open_private(self._path(segment), flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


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
