"""Stores blocks in DRAM.

A write reserves slots in one transaction, copies the blocks with no lock held, and publishes them in a second
transaction. A read takes no lock: it copies and verifies the blocks, and then checks in the index that they were not
replaced meanwhile.
"""

import os
import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvconnector.backend import printable
from kvconnector.base import cgroups, defaults
from kvconnector.base.pages import PAGE
from kvconnector.base.private_folder import open_private
from kvconnector.eviction import policy
from kvconnector.local.access import Access, Backlog, RecordedRanking, Tails, Verb
from kvconnector.local.blocks import NEEDS_KEY, SECTION_BLOCKS, Blocks, Clock, Sink, Source
from kvconnector.local.capacity import Wish
from kvconnector.local.dram import leases, ranking, space
from kvconnector.local.dram.ages import EvictionAges
from kvconnector.local.dram.allocation import Evict, SlotSearch
from kvconnector.local.dram.arena import Arena
from kvconnector.local.dram.dirty import DirtyBlocks
from kvconnector.local.dram.owners import Owner
from kvconnector.local.entries import NO_ENTRIES, Entries, Span, Tail, among, spans
from kvconnector.local.folder import is_current
from kvconnector.local.index import erasures, runs, search, shares, tables, tenants, upgrade
from kvconnector.local.index.database import Damaged, Database, Transaction
from kvconnector.local.index.run import unpack_positions
from kvconnector.local.placement import ENLARGE
from kvconnector.local.removals import Removals
from kvconnector.memory.kernel import Int64s, Mask
from kvconnector.telemetry.logs import logger

_MOST_CUT = 16384  # runs that one transaction drops to shrink the arena
_PREALLOCATED_AT_ONCE = 16 << 20  # engines' saves wait for each step


class Written(NamedTuple):
    """How many leading places a write stored, and whether it stopped at a block that is not on the disk yet."""

    blocks: int
    blocked_by_dirty: bool


class _Reserved(NamedTuple):
    number: int
    owner: int
    positions: Int64s
    ranked: RecordedRanking


class Dram:
    """An open DRAM store. What reads learn (accesses, corrupt blocks) is deferred to the next write transaction.

    Methods raise `Damaged` if the store must be replaced, and another `OSError` for any other failure.
    """

    @staticmethod
    def create(store: Path) -> None:
        os.close(open_private(store / "arena", os.O_CREAT | os.O_WRONLY))
        Database.create(store / "index.db", tables.SCHEMAS["dram"])

    def __init__(
        self,
        store: Path,
        wish: Wish,
        remaining: Clock,
        *,
        disk: int,
        eviction: str = "default",
        inherited: int | None = None,
    ) -> None:
        """Open the store in the folder `store`. If `wish` has no size, it keeps its capacity.

        A new store then gets the `inherited` capacity, or the default. `disk` is the `Folder.id` of this process's disk
        tier, or 0 if it has none. `eviction` is a value of KVC_EVICTION.
        """
        self.store, self._disk = store, disk
        self.database = Database(store / "index.db", remaining)
        if is_current(store):
            upgrade.convert(self.database, store, remaining)
        with self.database.reading(remaining) as txn:
            stored = tables.counter(txn, "capacity")
        self.earlier_capacity = stored or inherited
        self.capacity = wish.granted(self.earlier_capacity) or defaults.default_dram_size(store)
        self._capacity_unrecorded = self.capacity != stored
        self.arena = Arena(store / "arena", self.capacity)
        self.dirty = DirtyBlocks(store, self.database, disk)
        self.to_remove = Removals()
        self.accesses = Backlog()
        self._outputs = Backlog()  # saves of generated blocks that borrowed a ranking
        self._tails = Tails()
        self._evicted = EvictionAges()
        self.activity, self._tenants = tenants.Activity(), shares.Memory()
        self._owner: Owner | None = None
        self._abandoned: deque[int] = deque()  # the reservations of writes that failed
        self._withdrawn: deque[int] = deque()  # ids of the leases to release
        self._rank_writer = ranking.RankWriter(store, eviction)
        self._file_system_full = False  # it, or the cgroup's memory, ran out before the capacity was reached

    def intact(self) -> bool:
        return self.database.intact() and self.arena.intact()

    def find(self, blocks: Blocks, places: Int64s, remaining: Clock, *, to_read: bool = True) -> Entries:
        with self.database.reading(remaining) as txn:
            return self.readable(blocks, search.find(txn, blocks, places, to_read=to_read))

    def already_saved(self, access: Access, places: Int64s, remaining: Clock) -> Entries:
        """Return the entries of those of a save's `places` that need not be written."""
        access.tail = access.tail or self._tails.take(access)
        with self.database.reading(remaining) as txn:
            if search.are_new(txn, access.blocks, places, access.tail):
                return NO_ENTRIES
            return self.readable(access.blocks, search.find(txn, access.blocks, places))

    def stored(self, blocks: Blocks, wanted: Sequence[int], remaining: Clock) -> list[Span]:
        """Return the spans of `wanted` that `find` would give. Without a window, it may stop after a gap."""
        if isinstance(wanted, range) and not self.to_remove:
            with self.database.reading(remaining) as txn:
                found, highest = search.stored(txn, blocks, wanted)
            if not found or highest + blocks.slot <= self.arena.size:
                return found
        return spans(self.find(blocks, np.array(wanted), remaining).places)

    def readable(self, blocks: Blocks, found: Entries) -> Entries:
        """Return `found` less what is not usable, is to be removed, or lies past the end of a truncated arena."""
        if found and found.positions.max() > (last := self.arena.size - blocks.slot):
            found = found[found.positions <= last]
        return self.to_remove.hide(blocks.usable_in_dram(found))

    def read(self, blocks: Blocks, entries: Entries, sink: Sink, remaining: Clock) -> tuple[Mask, Mask]:
        """Pass the blocks at `entries` to `sink`, and say which were verified and which are corrupt.

        A block that is neither was evicted during the copy. Corrupt blocks are scheduled for removal.
        """
        verified = self.arena.read(blocks, entries, sink)
        with self.database.reading(remaining) as txn:
            kept = runs.still_there(txn, entries.serials)
        self.to_remove.add(entries.serials[corrupt := kept & ~verified])
        if blocks.tenant.max_age and corrupt.any():  # expiry overwrites a block before it commits the removal
            starts = (self.arena.bytes_at(at, min(blocks.size, 64)) for at in entries.positions[corrupt].tolist())
            corrupt[corrupt.nonzero()] = list(map(any, starts))
        return kept & verified, corrupt

    def write(
        self,
        access: Access,
        places: Int64s,
        born: Int64s,
        source: Source,
        remaining: Clock,
        *,
        dirty: bool,
        evict: Evict,
    ) -> Written:
        """Copy as many leading `places` from `source` as there is room for, and return how many were stored.

        `born` has the time at which each was computed. `dirty` marks them to be written to the disk. `evict` says which
        older blocks may be evicted for them.
        """
        reserved, blocked_by_dirty = self._reserve(access, places, evict, remaining)
        if not len(places := places[: len(reserved.positions)]):
            return Written(0, blocked_by_dirty)
        try:
            crcs = self.arena.write(access.blocks, places, reserved.positions, source)
            is_stored = self._publish(access, places, reserved, crcs, born[: len(places)], dirty, remaining)
        except BaseException:
            self._abandoned.append(reserved.number)
            raise
        if not is_stored and remaining():  # the erasure that spoiled the slots may be of other blocks
            return self.write(access, places, born, source, remaining, dirty=dirty, evict=evict)
        return Written(len(places) * is_stored, blocked_by_dirty)

    def hold(self, access: Access, remaining: Clock) -> None:
        """Keep the stored blocks of an awaited save until they are loaded."""
        with self.writing(remaining) as (txn, _):
            self._hold(txn, access)

    def note_access(self, access: Access) -> None:
        """Queue `access` for the next write transaction, which updates eviction ranks and ends a load's lease."""
        access.ended = leases.now()
        if access.verb is Verb.SAVE:
            self._tails.keep(access)
        if access.verb is Verb.LOAD or not self._rank_writer.has_ranked(access):
            is_output = access.saves_output and access.written > 0
            (self._outputs if is_output else self.accesses).add(access, supersedes=is_output)

    def lease_budget(self, held: Entries, slot: int, remaining: Clock, *, exact: bool) -> leases.Budget:
        """Return the lease budget for a request whose blocks `held`, of `slot` bytes each, are in DRAM already.

        Those blocks do not count as taken, even if other requests have leased them. Leases that have ended may still
        count, unless this is to be `exact`.
        """
        if exact:
            with self.writing(remaining):
                pass
        with self.database.reading(remaining) as txn:
            total = self._usable_bytes(txn) // policy.PREFETCH_SHARE
            return leases.Budget(total, max(0, total - leases.leased_bytes(txn, held.serials, slot)))

    def add_lease(self, lease: leases.Lease, entries: Entries, remaining: Clock) -> None:
        with self.writing(remaining) as (txn, owner):
            leases.add(txn, lease, owner.id, entries.serials)

    def withdraw_lease(self, lease: leases.Lease) -> None:
        """Queue `lease` for the next write transaction to release. This never blocks."""
        self._withdrawn.append(lease.id)

    def commit_deferred(self, remaining: Clock) -> None:
        """Run a write transaction if any update is waiting for one."""
        queues = self.accesses, self._outputs, self.to_remove, self._abandoned, self._withdrawn, self._evicted
        if any(queues) or self.activity or self._capacity_unrecorded:
            with self.writing(remaining) as (txn, _):
                self._evicted.write(txn)

    def preallocate(self, size: int, remaining: Clock) -> bool | str:
        """Take one step toward an arena of `size` bytes. Returns False once it is there, or why there is no room."""
        with self.database.reading(remaining) as txn:
            size = tables.counter(txn, "capacity") if tables.counter(txn, "resized") else size
            if (
                min(tables.counter(txn, "end"), self.arena.size) - tables.counter(txn, "released")
                >= size // PAGE * PAGE
            ):
                return False
        with self.writing(remaining) as (txn, _):
            # An engine that opened a new store at the same moment may have recorded its default size last.
            if not tables.counter(txn, "resized"):
                tables.set_counter(txn, "capacity", max(size, tables.counter(txn, "capacity")))
            size = min(size, tables.counter(txn, "capacity"))
            wanted = min(_PREALLOCATED_AT_ONCE, size - tables.counter(txn, "end") + tables.counter(txn, "released"))
            slots = SlotSearch(txn, self.arena, PAGE, np.empty(0, np.int64), 0, Evict.NONE, self._disk, 0)
            if wanted <= 0 or slots.grow(wanted):
                return True
        return f"the dram tier stays at {self.arena.size >> 20} MiB, as {self._lack_of_room()}"

    def wipe(self, txn: Transaction, serials: Int64s) -> None:
        """Remove blocks, and overwrite their bytes."""
        for run in (removed := runs.remove(txn, serials)):
            self.arena.zero(space.extents_of(unpack_positions(run.positions), run.slot))
        space.free_runs(txn, removed)

    def _reserve(self, access: Access, places: Int64s, evict: Evict, remaining: Clock) -> tuple[_Reserved, bool]:
        """Reserve slots for leading `places`. Also says whether a block that is not on the disk yet stopped that."""
        borrowed, slot = None if access.ranked else self._rank_writer.borrow(access), access.blocks.slot
        with self.writing(remaining, outputs_wait=bool(borrowed)) as (txn, owner):
            room = self._usable_bytes(txn)
            ranked = borrowed or self._rank_writer.rank(txn, access, room)
            if erasures.refuse(txn, self.store, access.blocks):
                return _Reserved(0, owner.id, places[:0], ranked), False
            fair = shares.Shares(txn, tenant := access.blocks.tenant, room, self._tenants)
            room = tenant.most_bytes(room) if tenant.has_quota else room
            ceilings = ranked.ranking.ceilings(places, access.written, room)
            slots = SlotSearch(txn, self.arena, slot, ceilings, ranked.tick, evict, self._disk, access.floor, fair)
            slots.run()
            if borrowed and slots.lacking and not slots.blocked_by_dirty:  # it spared all that was used after its tick
                ranked = self._rank_writer.rank(txn, access, fair.capacity)
                slots.tick, slots.floor = ranked.tick, 0
                slots.run()
            could_fit = access.blocks.windowed or access.end * slot <= room
            while access.hold_seconds and could_fit and slots.lacking and not slots.blocked_by_dirty:
                if not leases.break_oldest_hold(txn, besides=access.hold_id):
                    break
                slots.floor = 0
                slots.run()
            space.zero_limited(txn, self.arena, slots.evicted, slots.found, slot)
            if slots.floor:
                now = ranking.current_time(txn) if ranked is borrowed else ranked.ranking.now
                ranking.advance(txn, replace(ranked.ranking, now=now).after_evicting(slots.floor))
            if slots.found and not 0 <= min(slots.found) <= max(slots.found) <= self.arena.size - slot:
                raise Damaged("the index offers space beyond the arena")
            reserved = _Reserved(tables.next_tick(txn), owner.id, np.array(sorted(slots.found), np.int64), ranked)
            if slots.found:
                space.reserve(txn, reserved.number, owner.id, reserved.positions, slot, tenant)
            if ranked is borrowed:
                self._rank_writer.lend(access, ranked)
            self._hold(txn, access)
        self._evicted.add(slots.evicted)
        access.floor, access.written = slots.floor, access.written + len(slots.found)
        if slots.out_of_room and not self._file_system_full:
            self._file_system_full = True
            logger.warning("the dram tier stays at %d MiB, as %s", self.arena.size >> 20, self._lack_of_room())
        return reserved, slots.blocked_by_dirty

    def _lack_of_room(self) -> str:
        if cgroups.spare_bytes() < self.arena.room():
            return "more would come close to this container's memory limit: raise the limit, or lower KVC_DRAM_SIZE"
        return f"the file system of {printable(self.store.parent)} is full: {ENLARGE}, or lower KVC_DRAM_SIZE"

    def _publish(
        self,
        access: Access,
        places: Int64s,
        reserved: _Reserved,
        crcs: Int64s,
        born: Int64s,
        dirty: bool,
        remaining: Clock,
    ) -> bool:
        blocks, positions, ranked, tail = access.blocks, reserved.positions, reserved.ranked, access.tail
        with self.database.writing(remaining) as txn:
            is_refused = erasures.refuse(txn, self.store, blocks)
            if is_refused or reserved.number <= tables.counter(txn, "spoiled"):
                space.cancel(txn, self.arena, reserved.owner, [reserved.number], is_spoiled=True)
            if not space.redeem(txn, reserved.number, reserved.owner):
                return False
            # Another writer may have published some of these first.
            if not search.are_new(txn, blocks, places, tail) and (duplicates := search.find(txn, blocks, places)):
                is_new = ~among(places, (live := blocks.usable_in_dram(duplicates)).places)
                if len(live) < len(duplicates):
                    self.wipe(txn, duplicates.serials[~among(duplicates.places, live.places)])
                space.free_slots(txn, positions[~is_new], blocks.slot)
                places, positions, crcs, born = places[is_new], positions[is_new], crcs[is_new], born[is_new]
            if len(places):
                ranks, first = ranked.ranking.ranks(places), reserved.number * upgrade.SERIALS_PER_TICK
                disk, born = self._disk * dirty, born & ~NEEDS_KEY if blocks.lacks_key else born | NEEDS_KEY
                formed = runs.form(blocks, places, positions, crcs, born, ranks, used=ranked.tick, dirty=disk)
                new = [run._replace(serial=first + at * SECTION_BLOCKS) for at, run in enumerate(formed)]
                tail = Tail(int(places[-1]), runs.add(txn, blocks, new, tail.serial if tail else None))
            self._hold(txn, access)
        access.tail = tail
        return True

    def _hold(self, txn: Transaction, access: Access) -> None:
        """If the save is awaited, hold what is stored of its chain, in place of the hold of its earlier chunks."""
        if not access.hold_seconds:
            return
        first = access.blocks.depths[0]
        if access.hold_id is None:
            access.hold_id = leases.hold_reaching(txn, access.request_id, first + access.start) or secrets.randbits(62)
        if not first:  # a chain that starts in the middle cannot find its earlier chunks again
            leases.release(txn, [access.hold_id])
        until = leases.now() + int(1000 * access.hold_seconds)
        stored = search.find(txn, access.blocks, np.arange(access.end), to_read=False)
        leases.add(
            txn,
            leases.Lease(access.hold_id, access.request_id, until, first + access.end),
            leases.NO_OWNER,
            stored.serials,
        )

    @contextmanager
    def writing(self, remaining: Clock, *, outputs_wait: bool = False) -> Iterator[tuple[Transaction, Owner]]:
        """Open a write transaction, and apply the deferred updates at its start."""
        with self.database.writing(remaining) as txn:
            owner = self._owner = self._owner if self._owner and self._owner.lock.exists() else Owner(self.store)
            if self._capacity_unrecorded:
                tables.set_counter(txn, "capacity", self.capacity)
                tables.set_counter(txn, "resized", 0)
            self._evicted.keep_time(txn)
            self.activity.write(txn)
            removed, abandoned, withdrawn = self.to_remove.serials(), list(self._abandoned), list(self._withdrawn)
            self._reclaim(txn, owner, removed, abandoned)
            self._fit_arena(txn)
            waiting = [*(() if outputs_wait else self._outputs.take_all()), *self.accesses.take_all()]
            for access in sorted(waiting, key=lambda access: access.ended):
                self._rank_writer.rank(txn, access, self._usable_bytes(txn))
            loaded = [
                leases.Loaded(access.request_id, access.ended, access.blocks.depths[0] + access.end)
                for access in waiting
                if access.verb is Verb.LOAD
            ]
            leases.release_ended(txn, owner, withdrawn, loaded)
            yield txn, owner
        self._capacity_unrecorded = False
        self.to_remove.done(removed)
        for queue, applied in ((self._abandoned, abandoned), (self._withdrawn, withdrawn)):
            for number in applied:
                with suppress(ValueError):  # another thread's transaction has applied it too
                    queue.remove(number)

    def _usable_bytes(self, txn: Transaction) -> int:
        """Return the bytes that the arena can hold: its capacity, or its present size if the file system is full."""
        return max(PAGE, tables.counter(txn, "end" if self._file_system_full else "capacity"))

    def _reclaim(self, txn: Transaction, owner: Owner, removed: Int64s, abandoned: list[int]) -> None:
        if len(removed):
            space.free_runs(txn, gone := runs.remove(txn, removed))
            space.zero_limited(txn, self.arena, gone)
        if abandoned:
            space.cancel(txn, self.arena, owner.id, abandoned)
        for (other,) in txn.numbers("owner", "SELECT DISTINCT owner FROM reservations"):
            if other != owner.id and not owner.is_alive(other):
                space.cancel(txn, self.arena, other)

    def _fit_arena(self, txn: Transaction) -> None:
        """Shrink the arena if the capacity was lowered or the file was truncated, and resize the file to match."""
        end, size = tables.counter(txn, "end"), self.arena.size
        limit = min(end, size, tables.counter(txn, "capacity")) // PAGE * PAGE
        if limit < end:
            if beyond := [run.serial + inside for run, inside in space.overlapping(txn, limit, end, _MOST_CUT)]:
                space.free_runs(txn, runs.remove(txn, np.concatenate(beyond)))
            # The arena cannot shrink past a slot that a live writer has reserved, or past the blocks that the query's
            # limit left. A later transaction continues.
            end = tables.set_counter(txn, "end", min(end, max(limit, space.end_of_use(txn))))
            space.cut(txn, end)
        if size > end:
            self.arena.cut(end)
        elif size < end:
            self.arena.grow(size, end - size)
