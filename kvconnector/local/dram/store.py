"""Stores blocks in DRAM.

A write reserves slots in one transaction, copies the blocks with no lock held, and publishes them in a second
transaction. A read takes no lock: it copies and verifies the blocks, and then checks in the index that they were not
replaced meanwhile.
"""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kvconnector.backend import printable
from kvconnector.base import defaults
from kvconnector.base.pages import PAGE
from kvconnector.eviction import policy
from kvconnector.local.blocks import Blocks, Clock, Entry, Sink, Source
from kvconnector.local.dram import allocation, leases, ranking, space
from kvconnector.local.dram.arena import Arena
from kvconnector.local.dram.owners import Owner
from kvconnector.local.dram.ranking import Access, RankWriter, Verb, append_bounded, take_all
from kvconnector.local.folder import open_private
from kvconnector.local.index import tables
from kvconnector.local.index.database import Damaged, Database, Transaction
from kvconnector.telemetry.logs import logger


@dataclass(frozen=True)
class Written:
    """The places that a write stored, and whether it stopped at a block that is not on the disk yet."""

    places: Sequence[int]
    blocked_by_dirty: bool


class Dram:
    """An open DRAM store. What reads learn (accesses, corrupt blocks) is deferred to the next write transaction.

    Methods raise `Damaged` if the store must be replaced, and another `OSError` for any other failure.
    """

    @staticmethod
    def create(store: Path) -> None:
        os.close(open_private(store / "arena", os.O_CREAT | os.O_WRONLY))
        Database.create(
            store / "index.db", tables.SCHEMA + space.SCHEMA + allocation.SCHEMA + ranking.SCHEMA + leases.SCHEMA
        )

    def __init__(
        self, store: Path, size: int | None, remaining: Clock, *, disk: int, eviction: str = "default"
    ) -> None:
        """Open the store in the folder `store`. If `size` is None, it keeps its capacity or gets the default.

        `disk` is the `Folder.id` of this process's disk tier, or 0 if it has none. Dirty blocks are tagged with it, so
        that they are written to no other disk folder. `eviction` is a value of KVC_EVICTION.
        """
        self.store, self._disk = store, disk
        self.database = Database(store / "index.db", remaining)
        with self.database.reading(remaining) as txn:
            stored = tables.counter(txn, "capacity")
        self._capacity = size or stored or defaults.default_dram_size(store)
        self._capacity_unrecorded = self._capacity != stored
        self._arena = Arena(store / "arena", self._capacity)
        self._owner: Owner | None = None
        self._accesses: deque[Access] = deque(maxlen=1024)
        self._to_remove: set[Entry] = set()  # hidden from `find` until their removal is committed
        self._abandoned: deque[int] = deque()  # slots reserved for a write that failed
        self._withdrawn: deque[int] = deque()  # ids of the leases to release
        self._rank_writer = RankWriter(store, eviction)
        self._file_system_full = False  # it filled up before the capacity was reached

    def intact(self) -> bool:
        return self.database.intact() and self._arena.intact()

    def find(self, blocks: Blocks, places: Sequence[int], remaining: Clock) -> dict[int, Entry]:
        """Return the entries of `places`, except those scheduled for removal or past the end of a truncated arena."""
        with self.database.reading(remaining) as txn:
            found = tables.find(txn, blocks, places)
        last, to_remove = self._arena.size - blocks.slot, self._to_remove.copy()
        return {place: entry for place, entry in found.items() if entry.position <= last and entry not in to_remove}

    def read(
        self, blocks: Blocks, entries: dict[int, Entry], sink: Sink, remaining: Clock
    ) -> tuple[list[int], list[int]]:
        """Pass the blocks at `entries` to `sink`. Returns the verified places and the corrupt places.

        A place in neither list was evicted during the copy. Corrupt blocks are scheduled for removal.
        """
        verified = set(self._arena.read(blocks, entries, sink))
        with self.database.reading(remaining) as txn:
            unchanged = tables.still_there(txn, list(entries.values()))
        kept = [place for place, entry in entries.items() if entry.position in unchanged]
        corrupt = [place for place in kept if place not in verified]
        self.schedule_removal([entries[place] for place in corrupt])
        return [place for place in kept if place in verified], corrupt

    def write(
        self,
        access: Access,
        places: Sequence[int],
        source: Source,
        remaining: Clock,
        *,
        dirty: bool,
        evict: allocation.Evict,
    ) -> Written:
        """Copy as many leading `places` from `source` as there is room for, and return which were stored.

        `dirty` marks them to be written to the disk. `evict` says which older blocks may be evicted for them.
        """
        blocks = access.blocks
        with self._writing(remaining) as (txn, owner):
            room = self._usable_bytes(txn)
            ranked = self._rank_writer.rank(txn, access, room)
            ceilings = ranked.ranking.ceilings(places, access.written, room)
            search = allocation.SlotSearch(
                txn, self._arena, blocks.slot, ceilings, ranked.tick, evict, self._disk, access.floor
            )
            positions = dict(zip(places, sorted(search.run()), strict=False))
            ranking.advance(txn, ranked.ranking.after_evicting(search.floor))
            if any(not 0 <= position <= self._arena.size - blocks.slot for position in positions.values()):
                raise Damaged("the index offers space beyond the arena")
            space.reserve(txn, list(positions.values()), blocks.slot, owner.id)
        access.floor, access.written = search.floor, access.written + len(positions)
        if search.out_of_room and not self._file_system_full:
            self._file_system_full = True
            logger.warning(
                "the file system of %s is full, so the DRAM tier stays at %d MiB: enlarge it (with Docker, "
                "--shm-size), or set KVC_DRAM_DIR to a larger tmpfs",
                printable(self.store.parent),
                self._arena.size >> 20,
            )
        if not positions:
            return Written([], search.blocked_by_dirty)
        published = None
        try:
            crcs = self._arena.write(blocks, positions, source)
            published = self._publish(blocks, ranked, positions, crcs, dirty, owner.id, remaining)
        finally:
            if published is None:
                self._abandoned.extend(positions.values())
        return Written(published, search.blocked_by_dirty)

    def note_access(self, access: Access) -> None:
        """Queue `access` for the next write transaction, which updates eviction ranks and ends a load's lease."""
        access.ended = leases.now()
        if access.verb is Verb.LOAD or not self._rank_writer.has_ranked(access):
            append_bounded(self._accesses, access)

    def lease_budget(self, held: Sequence[Entry], remaining: Clock) -> leases.Budget:
        """Return the lease budget for a request whose blocks `held` are in DRAM already.

        Those blocks do not count as taken, even if other requests have leased them.
        """
        with self._writing(remaining) as (txn, _):
            total = self._usable_bytes(txn) // policy.PREFETCH_SHARE
            return leases.Budget(total, max(0, total - leases.leased_bytes(txn, besides=held)))

    def add_lease(self, lease: leases.Lease, entries: Sequence[Entry], remaining: Clock) -> None:
        with self._writing(remaining) as (txn, owner):
            leases.add(txn, lease, owner, entries)

    def withdraw_lease(self, lease: leases.Lease) -> None:
        """Queue `lease` for the next write transaction to release. This never blocks."""
        self._withdrawn.append(lease.id)

    def schedule_removal(self, entries: Sequence[Entry]) -> None:
        """Hide `entries` from this process at once, and remove them in the next write transaction."""
        self._to_remove.update(entries)

    def commit_deferred(self, remaining: Clock) -> None:
        """Run a write transaction if any update is waiting for one."""
        if self._accesses or self._to_remove or self._abandoned or self._withdrawn or self._capacity_unrecorded:
            with self._writing(remaining):
                pass

    def dirty_blocks(self, most_bytes: int, remaining: Clock) -> tuple[Blocks, dict[int, Entry]] | None:
        """Return up to `most_bytes` of one scope's dirty blocks, lowest eviction rank first, or None if none are."""
        query = "SELECT * FROM blocks WHERE dirty AND dirty = :disk ORDER BY rank LIMIT :count"
        with self.database.reading(remaining) as txn:
            txn.run("BEGIN")  # one snapshot, or a scope that `clear` has just deleted would look like damage
            if not (first := tables.describe(txn, query, disk=self._disk, count=1)):
                return None
            return tables.describe(txn, query, disk=self._disk, count=max(1, min(1024, most_bytes // first[0].slot)))

    def count_dirty(self, remaining: Clock) -> int:
        with self.database.reading(remaining) as txn:
            return int(txn.run("SELECT count(*) FROM blocks WHERE dirty AND dirty = :disk", disk=self._disk))

    def make_dirty(self, blocks: Blocks, places: Sequence[int], remaining: Clock) -> None:
        """Mark those of `places` that are stored here to be written to the disk."""
        these = f"NOT dirty AND key IN (SELECT {tables.KEY} FROM json_each(:places) AS item)"
        keys = {"places": list(places), "keys": b"".join(blocks.keys_at(places))}
        with self.database.reading(remaining) as txn:
            if not txn.run(f"SELECT 1 FROM blocks WHERE {these} LIMIT 1", **keys):
                return
        with self._writing(remaining) as (txn, _):
            txn.run(f"UPDATE blocks SET dirty = :disk WHERE {these}", disk=self._disk, **keys)

    def make_clean(self, entries: Sequence[Entry], remaining: Clock) -> None:
        with self._writing(remaining) as (txn, _):
            at = list(tables.still_there(txn, entries))
            txn.run("UPDATE blocks SET dirty = 0 WHERE position IN (SELECT value FROM json_each(:at))", at=at)

    def _publish(
        self,
        blocks: Blocks,
        ranked: ranking.RecordedRanking,
        positions: dict[int, int],
        crcs: list[int],
        dirty: bool,
        writer: int,
        remaining: Clock,
    ) -> list[int]:
        with self.database.writing(remaining) as txn:
            mine = space.unreserve(txn, writer, list(positions.values()))
            duplicates = tables.find(txn, blocks, list(positions))  # another writer published these first
            generation = tables.next_tick(txn)
            entries = {
                place: Entry(position, crc, generation)
                for (place, position), crc in zip(positions.items(), crcs, strict=True)
                if position in mine and place not in duplicates
            }
            ranks = ranked.ranking.ranks(list(entries))
            tables.insert(txn, blocks, entries, ranks, used=ranked.tick, dirty=self._disk * dirty)
            space.free(txn, [(positions[place], blocks.slot) for place in duplicates if positions[place] in mine])
        return [place for place in positions if place in entries or place in duplicates]

    @contextmanager
    def _writing(self, remaining: Clock) -> Iterator[tuple[Transaction, Owner]]:
        """Open a write transaction, and apply all the deferred updates at its start."""
        abandoned: list[int] = []
        try:
            with self.database.writing(remaining) as txn:
                owner = self._owner if self._owner and self._owner.is_alive(self._owner.id) else Owner(self.store)
                self._owner = owner
                if self._capacity_unrecorded:
                    tables.set_counter(txn, "capacity", self._capacity)
                to_remove, abandoned = list(self._to_remove.copy()), take_all(self._abandoned)
                self._reclaim(txn, owner, to_remove, abandoned)
                self._fit_arena(txn)
                waiting = take_all(self._accesses)
                for access in waiting:
                    self._rank_writer.rank(txn, access, self._usable_bytes(txn))
                loaded = [(access.request_id, access.ended) for access in waiting if access.verb is Verb.LOAD]
                leases.release_ended(txn, owner, take_all(self._withdrawn), loaded)
                yield txn, owner
            self._capacity_unrecorded, abandoned = False, []
            self._to_remove.difference_update(to_remove)
        finally:
            self._abandoned.extend(abandoned)

    def _usable_bytes(self, txn: Transaction) -> int:
        """Return the bytes that the arena can hold: its capacity, or its present size if the file system is full."""
        return max(PAGE, tables.counter(txn, "end" if self._file_system_full else "capacity"))

    def _reclaim(self, txn: Transaction, owner: Owner, to_remove: list[Entry], abandoned: list[int]) -> None:
        freed = tables.still_there(txn, to_remove) if to_remove else {}
        tables.delete(txn, list(freed))
        if abandoned:
            freed |= space.unreserve(txn, owner.id, abandoned)
        for (other,) in txn.numbers("owner", "SELECT DISTINCT owner FROM reservations"):
            if other != owner.id and not owner.is_alive(other):
                freed |= space.unreserve(txn, other)
        space.free(txn, freed.items())

    def _fit_arena(self, txn: Transaction) -> None:
        """Shrink the arena if the capacity was lowered or the file was truncated, and resize the file to match."""
        end, size = tables.counter(txn, "end"), self._arena.size
        limit = min(end, size, tables.counter(txn, "capacity")) // PAGE * PAGE
        if limit < end:
            query = f"{space.overlapping('blocks')} ORDER BY position DESC LIMIT 65536"
            beyond = txn.numbers("position, slot", query, start=limit, end=end)
            tables.delete(txn, [position for position, _ in beyond])
            space.free(txn, beyond)
            # The arena cannot shrink past a slot that a live writer has reserved, or past the blocks that the query's
            # limit left. A later transaction continues.
            busy = txn.run("SELECT max(position + slot) FROM reservations") or 0
            last = txn.run("SELECT position + slot FROM blocks ORDER BY position DESC LIMIT 1") or 0
            end = tables.set_counter(txn, "end", min(end, max(limit, busy, last)))
            space.cut(txn, end)
        if size > end:
            self._arena.cut(end)
        elif size < end:
            self._arena.grow(size, end - size)
