"""Stores blocks on disk in a log of segment files. The oldest segment is deleted to make room."""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kvconnector.base import defaults
from kvconnector.local.blocks import Blocks, Clock, Entry
from kvconnector.local.folder import open_private
from kvconnector.local.index import tables
from kvconnector.local.index.database import Damaged, Database, Transaction
from kvconnector.local.staging import Staged

_SCHEMA = "CREATE TABLE segments (id INTEGER PRIMARY KEY, size INTEGER NOT NULL);"
_SPAN = 1 << 36  # a block's position is its segment's id times this, plus its offset in the file
_MOST_SEGMENTS = 4096
_HEADROOM = 8 << 20
_INDEX_GROWTH = 512 << 10  # the least that is set aside for the index to grow in one transaction
_SEGMENT = re.compile(r"segment-([0-9]{8,})")


class Disk:
    """An open disk store. Appends happen inside the index's write transaction, so one process appends at a time.

    `store` is its folder. If `size` is None, the store keeps the capacity that it has, or gets the default. Methods
    raise `Damaged` if the store must be replaced, and another `OSError` for any other failure.
    """

    @staticmethod
    def create(store: Path) -> None:
        Database.create(store / "index.db", tables.SCHEMA + _SCHEMA)

    def __init__(self, store: Path, size: int | None, remaining: Clock) -> None:
        self.store = store
        self.database = Database(store / "index.db", remaining)
        with self.database.reading(remaining) as txn:
            stored = tables.counter(txn, "capacity")
        self.capacity = size or stored or defaults.default_disk_size(store)
        self._capacity_unrecorded = self.capacity != stored
        self._to_remove: set[Entry] = set()

    def intact(self) -> bool:
        return self.database.intact()

    def find(self, blocks: Blocks, places: Sequence[int], remaining: Clock) -> dict[int, Entry]:
        """Return the entries of `places`, except those scheduled for removal or in a truncated or missing file."""
        with self.database.reading(remaining) as txn:
            return self._find(txn, blocks, places)

    def far_from_eviction(self, blocks: Blocks, places: Sequence[int], remaining: Clock) -> set[int]:
        """Return those of `places` that are stored in the newest three quarters of the log.

        Blocks in use that are not among them are appended again, so the log evicts roughly in LRU order.
        """
        with self.database.reading(remaining) as txn:
            return self._far_from_eviction(txn, blocks, places)

    def read(self, entries: dict[int, Entry], staged: Staged, uncached: set[int] | None = None) -> list[int]:
        """Read `entries` into `staged` without verifying them, and return the places that were read completely.

        Segments that are not in the page cache are added to `uncached`, so that later reads can skip that test.
        """
        whole, uncached = [], set() if uncached is None else uncached
        for segment in {entry.position // _SPAN for entry in entries.values()}:
            offsets = {place: at % _SPAN for place, (at, _, _) in entries.items() if at // _SPAN == segment}
            try:
                with suppress(FileNotFoundError), self._opened(segment, os.O_RDONLY) as descriptor:
                    if segment not in uncached and not _seems_cached(descriptor, min(offsets.values())):
                        uncached.add(segment)
                    direct = segment in uncached
                    whole += _read_directly(descriptor, offsets, staged) if direct else staged.read(descriptor, offsets)
            except OSError as error:
                if error.errno == errno.EIO:  # a bad sector: the next save must store these blocks elsewhere
                    self.schedule_removal([entries[place] for place in offsets])
                raise
        return sorted(whole)

    def append(
        self,
        blocks: Blocks,
        crcs: dict[int, int],
        staged: Staged,
        remaining: Clock,
        *,
        evict: bool = True,
        removals: int | None = None,
    ) -> list[int]:
        """Store the blocks of `staged` whose checksums `crcs` gives, as many as fit. Returns the places now stored.

        Without `evict`, nothing is added unless all of it fits in free space. `removals` is an earlier result of the
        method of that name: if there has been a removal since, nothing is stored.
        """
        with self._writing(remaining) as (txn, segments):
            if removals not in (None, tables.counter(txn, "removals")):
                return []
            stored = self._far_from_eviction(txn, blocks, list(crcs))
            waiting = [place for place in crcs if place not in stored]
            if not evict and sum(segments.values()) + len(waiting) * blocks.slot > self._budget():
                waiting = []
            generation = tables.next_tick(txn)
            while waiting and (room := self._make_room(txn, segments, blocks.slot, len(waiting))):
                segment, start = max(segments.items())
                offsets = {place: start + at * blocks.slot for at, place in enumerate(waiting[:room])}
                with self._opened(segment, os.O_WRONLY | os.O_CREAT) as descriptor:
                    staged.write(descriptor, offsets)
                self._resize(txn, segments, segment, start + room * blocks.slot)
                tables.delete(txn, [old.position for old in tables.find(txn, blocks, list(offsets)).values()])
                entries = {place: Entry(segment * _SPAN + at, crcs[place], generation) for place, at in offsets.items()}
                tables.insert(txn, blocks, entries, [0] * room)
                waiting = waiting[room:]
            return list(self._find(txn, blocks, list(crcs)))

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

    def schedule_removal(self, entries: Sequence[Entry]) -> None:
        """Hide `entries` from this process at once, and remove them in the next write transaction."""
        self._to_remove.update(entries)

    def commit_deferred(self, remaining: Clock) -> None:
        """Commit the scheduled removals and a changed capacity, if there are any."""
        if self._to_remove or self._capacity_unrecorded:
            with self._writing(remaining):
                pass

    def _find(self, txn: Transaction, blocks: Blocks, places: Sequence[int]) -> dict[int, Entry]:
        found, to_remove = tables.find(txn, blocks, places), self._to_remove.copy()
        segments = {entry.position // _SPAN for entry in found.values()}
        ends = {segment: segment * _SPAN + self._file_size(segment) for segment in segments}
        return {
            place: entry
            for place, entry in found.items()
            if entry.position + blocks.slot <= ends[entry.position // _SPAN] and entry not in to_remove
        }

    def _far_from_eviction(self, txn: Transaction, blocks: Blocks, places: Sequence[int]) -> set[int]:
        budget = self._budget()
        newest = txn.run("SELECT max(id) FROM segments") or 0
        oldest_safe = newest - max(1, budget // max(self._segment_bytes(budget), blocks.slot) * 3 // 4)
        found = self._find(txn, blocks, places)
        return {place for place, entry in found.items() if entry.position // _SPAN >= oldest_safe}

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
            self._path(oldest).unlink(missing_ok=True)
            txn.run("DELETE FROM blocks WHERE position < :end", end=(oldest + 1) * _SPAN)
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
            to_remove = list(self._to_remove.copy())
            tables.delete(txn, list(tables.still_there(txn, to_remove)) if to_remove else [])
            segments = txn.mapping("id, size", "SELECT * FROM segments")
            newest = tables.counter(txn, "end")
            if newest >= (1 << 62) // _SPAN or max(segments, default=0) != newest:
                raise Damaged("the index has lost track of the segments")
            if not all(segment > 0 and 0 <= size < _SPAN for segment, size in segments.items()):
                raise Damaged("the index holds an impossible segment")
            self._repair_tail(txn, segments, newest)
            self._evict(txn, segments, self._budget())
            yield txn, segments
        self._capacity_unrecorded = False
        self._to_remove.difference_update(to_remove)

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


def _read_directly(descriptor: int, offsets: dict[int, int], staged: Staged) -> list[int]:
    """Read with O_DIRECT, which bypasses the page cache and so saves a copy and its memory."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        return staged.read(descriptor, offsets)
    except OSError:  # O_DIRECT fails on some file systems, and at the unaligned end of a truncated file
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        return staged.read(descriptor, offsets)
