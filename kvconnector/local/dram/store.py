"""The DRAM tier. A write reserves, copies and publishes; a read copies, verifies and looks at the index again."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kvconnector.base import defaults
from kvconnector.base.pages import PAGE
from kvconnector.eviction import policy
from kvconnector.local.blocks import Blocks, Clock, Entry, Sink, Source
from kvconnector.local.dram import allocation, leases, ranking, space
from kvconnector.local.dram.arena import Arena
from kvconnector.local.dram.owners import Owner
from kvconnector.local.dram.ranking import Ranker, Use, drained, remember
from kvconnector.local.folder import open_private
from kvconnector.local.index import tables
from kvconnector.local.index.database import Damaged, Database, Transaction
from kvconnector.telemetry.logs import logger, printable


@dataclass(frozen=True)
class Written:
    places: Sequence[int]
    met_dirty: bool


class Dram:
    """One DRAM store. Reads take no lock: what they learn waits for the next write transaction."""

    @staticmethod
    def create(store: Path) -> None:
        os.close(open_private(store / "arena", os.O_CREAT | os.O_WRONLY))
        Database.create(
            store / "index.db", tables.SCHEMA + space.SCHEMA + allocation.SCHEMA + ranking.SCHEMA + leases.SCHEMA
        )

    def __init__(
        self, store: Path, size: int | None, remaining: Clock, *, disk: int, eviction: str = "default"
    ) -> None:
        """`disk` marks the blocks that wait for this process's disk folder, so that they go to no other. 0 is none."""
        self.store, self._disk = store, disk
        self.database = Database(store / "index.db", remaining)
        with self.database.reading(remaining) as txn:
            stored = tables.counter(txn, "capacity")
        self._capacity = size or stored or defaults.default_dram_size(store)
        self._unsettled = self._capacity != stored
        self._arena = Arena(store / "arena", self._capacity)
        self._owner: Owner | None = None
        self._uses: deque[Use] = deque(maxlen=1024)
        self._condemned: set[Entry] = set()  # hidden from `find` until their removal is committed
        self._abandoned: deque[int] = deque()  # slots reserved for a write that failed
        self._withdrawn: deque[int] = deque()  # pins to release
        self._ranker = Ranker(store, eviction)
        self._cramped = False  # the file system filled up before the capacity did

    def intact(self) -> bool:
        return self.database.intact() and self._arena.intact()

    def find(self, blocks: Blocks, places: Sequence[int], remaining: Clock) -> dict[int, Entry]:
        """Return the entries of `places`, less those known to be damaged or beyond the end of a cut file."""
        with self.database.reading(remaining) as txn:
            found = tables.find(txn, blocks, places)
        last, condemned = self._arena.size - blocks.slot, self._condemned.copy()
        return {place: entry for place, entry in found.items() if entry.position <= last and entry not in condemned}

    def read(
        self, blocks: Blocks, entries: dict[int, Entry], sink: Sink, remaining: Clock
    ) -> tuple[list[int], list[int]]:
        """Return the places that `sink` verified, and the corrupt ones. The rest were evicted meanwhile."""
        verified = set(self._arena.read(blocks, entries, sink))
        with self.database.reading(remaining) as txn:
            unchanged = tables.still_there(txn, list(entries.values()))
        kept = [place for place, entry in entries.items() if entry.position in unchanged]
        corrupt = [place for place in kept if place not in verified]
        self.condemn([entries[place] for place in corrupt])
        return [place for place in kept if place in verified], corrupt

    def write(
        self, use: Use, places: Sequence[int], source: Source, remaining: Clock, *, dirty: bool, evict: allocation.Evict
    ) -> Written:
        """Store as many leading `places` as there is room for."""
        blocks = use.blocks
        with self._writing(remaining) as (txn, owner):
            room = self._room(txn)
            ranked = self._ranker.rank(txn, use, room)
            insists = use.verb == "prefetch"
            ceilings = (
                [policy.ANY_RANK] * len(places) if insists else ranked.ranking.ceilings(places, use.written, room)
            )
            search = allocation.Search(
                txn, self._arena, blocks.slot, ceilings, ranked.tick, evict, self._disk, use.floor
            )
            positions = dict(zip(places, sorted(search.run()), strict=False))
            if not insists:
                ranking.advance(txn, ranked.ranking.after_evicting(search.floor))
            if any(not 0 <= position <= self._arena.size - blocks.slot for position in positions.values()):
                raise Damaged("the index offers space beyond the arena")
            space.reserve(txn, list(positions.values()), blocks.slot, owner.id)
        use.floor, use.written = search.floor, use.written + len(positions)
        if search.out_of_room and not self._cramped:
            self._cramped = True
            logger.warning(
                "the file system of %s is full, so the DRAM tier stays at %d MiB: enlarge it (with Docker, "
                "--shm-size), or set KVC_DRAM_DIR to a larger tmpfs",
                printable(self.store.parent),
                self._arena.size >> 20,
            )
        if not positions:
            return Written([], search.met_dirty)
        published = None
        try:
            crcs = self._arena.write(blocks, positions, source)
            published = self._publish(blocks, ranked, positions, crcs, dirty, owner.id, remaining)
        finally:
            if published is None:
                self._abandoned.extend(positions.values())
        return Written(published, search.met_dirty)

    def touch(self, use: Use) -> None:
        """Note a use, for the next write transaction."""
        use.ended = leases.now()
        if use.verb == "load" or not self._ranker.has_ranked(use):
            remember(self._uses, use)

    def room_to_pin(self, held: Sequence[Entry], remaining: Clock) -> leases.Room:
        """Return the room for a request of which `held` is here already, and may be pinned by others."""
        with self._writing(remaining) as (txn, _):
            whole = self._room(txn) // policy.PREFETCH_SHARE
            return leases.Room(whole, max(0, whole - leases.pinned_bytes(txn, besides=held)))

    def pin(self, pin: leases.Pin, entries: Sequence[Entry], remaining: Clock) -> None:
        with self._writing(remaining) as (txn, owner):
            leases.add(txn, pin, owner, entries)

    def unpin(self, pin: leases.Pin) -> None:
        """Note a pin for the next write transaction to release."""
        self._withdrawn.append(pin.id)

    def condemn(self, entries: Sequence[Entry]) -> None:
        """Note blocks for the next write transaction to remove."""
        self._condemned.update(entries)

    def settle(self, remaining: Clock) -> None:
        """Write what has been put off, if anything has."""
        if self._uses or self._condemned or self._abandoned or self._withdrawn or self._unsettled:
            with self._writing(remaining):
                pass

    def dirty_blocks(self, most_bytes: int, remaining: Clock) -> tuple[Blocks, dict[int, Entry]] | None:
        """Return blocks of one scope that are not on disk yet, the next to be evicted first."""
        query = "SELECT * FROM blocks WHERE dirty AND dirty = :disk ORDER BY rank LIMIT :count"
        with self.database.reading(remaining) as txn:
            txn.run("BEGIN")  # one snapshot, or a scope that `clear` has just pruned would pass for damage
            if not (first := tables.describe(txn, query, disk=self._disk, count=1)):
                return None
            return tables.describe(txn, query, disk=self._disk, count=max(1, min(1024, most_bytes // first[0].slot)))

    def count_dirty(self, remaining: Clock) -> int:
        with self.database.reading(remaining) as txn:
            return int(txn.run("SELECT count(*) FROM blocks WHERE dirty AND dirty = :disk", disk=self._disk))

    def make_dirty(self, blocks: Blocks, places: Sequence[int], remaining: Clock) -> None:
        """Have those of `places` that are stored here written to the disk."""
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
        ranked: ranking.Ranked,
        positions: dict[int, int],
        crcs: list[int],
        dirty: bool,
        writer: int,
        remaining: Clock,
    ) -> list[int]:
        with self.database.writing(remaining) as txn:
            mine = space.unreserve(txn, writer, list(positions.values()))
            rivals = tables.find(txn, blocks, list(positions))  # another writer was quicker
            generation = tables.next_tick(txn)
            entries = {
                place: Entry(position, crc, generation)
                for (place, position), crc in zip(positions.items(), crcs, strict=True)
                if position in mine and place not in rivals
            }
            ranks = ranked.ranking.ranks(list(entries))
            tables.insert(txn, blocks, entries, ranks, used=ranked.tick, dirty=self._disk * dirty)
            space.free(txn, [(positions[place], blocks.slot) for place in rivals if positions[place] in mine])
        return [place for place in positions if place in entries or place in rivals]

    @contextmanager
    def _writing(self, remaining: Clock) -> Iterator[tuple[Transaction, Owner]]:
        """Open the write transaction, and catch up on everything that was waiting for one."""
        abandoned: list[int] = []
        try:
            with self.database.writing(remaining) as txn:
                owner = self._owner if self._owner and self._owner.is_alive(self._owner.id) else Owner(self.store)
                self._owner = owner
                if self._unsettled:
                    tables.set_counter(txn, "capacity", self._capacity)
                condemned, abandoned = list(self._condemned.copy()), drained(self._abandoned)
                self._reclaim(txn, owner, condemned, abandoned)
                self._fit(txn)
                waiting = drained(self._uses)
                for use in waiting:
                    self._ranker.rank(txn, use, self._room(txn))
                loaded = [(use.name, use.ended) for use in waiting if use.verb == "load"]
                leases.release_over(txn, owner, drained(self._withdrawn), loaded)
                yield txn, owner
            self._unsettled, abandoned = False, []
            self._condemned.difference_update(condemned)
        finally:
            self._abandoned.extend(abandoned)

    def _room(self, txn: Transaction) -> int:
        """Return the bytes that the arena can hold."""
        return max(PAGE, tables.counter(txn, "end" if self._cramped else "capacity"))

    def _reclaim(self, txn: Transaction, owner: Owner, condemned: list[Entry], abandoned: list[int]) -> None:
        freed = tables.still_there(txn, condemned) if condemned else {}
        tables.delete(txn, list(freed))
        if abandoned:
            freed |= space.unreserve(txn, owner.id, abandoned)
        for (other,) in txn.numbers("owner", "SELECT DISTINCT owner FROM reservations"):
            if other != owner.id and not owner.is_alive(other):
                freed |= space.unreserve(txn, other)
        space.free(txn, freed.items())

    def _fit(self, txn: Transaction) -> None:
        """Give up the end of the arena when the capacity was lowered, or when somebody cut the file."""
        end, size = tables.counter(txn, "end"), self._arena.size
        limit = min(end, size, tables.counter(txn, "capacity")) // PAGE * PAGE
        if limit < end:
            query = f"{space.overlapping('blocks')} ORDER BY position DESC LIMIT 65536"
            beyond = txn.numbers("position, slot", query, start=limit, end=end)
            tables.delete(txn, [position for position, _ in beyond])
            space.free(txn, beyond)
            # Space that a live writer has reserved stays until that writer is done, and so does what is left above.
            busy = txn.run("SELECT max(position + slot) FROM reservations") or 0
            last = txn.run("SELECT position + slot FROM blocks ORDER BY position DESC LIMIT 1") or 0
            end = tables.set_counter(txn, "end", min(end, max(limit, busy, last)))
            space.cut(txn, end)
        if size > end:
            self._arena.cut(end)
        elif size < end:
            self._arena.grow(size, end - size)
