"""Finds slots for new blocks in the DRAM arena.

It uses free space first, then grows the arena, and then evicts the blocks with the lowest eviction ranks.
"""

import enum
import errno
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from kvconnector.base import cgroups
from kvconnector.base.pages import PAGE
from kvconnector.local.blocks import SECTION_BLOCKS
from kvconnector.local.dram import space
from kvconnector.local.dram.arena import HUGE_PAGE, Arena
from kvconnector.local.entries import counted_up
from kvconnector.local.index import runs, tables
from kvconnector.local.index.database import Damaged, Transaction
from kvconnector.local.index.run import Run, unpack_positions
from kvconnector.local.index.shares import Protects, Shares
from kvconnector.memory.kernel import Int64s

_HEADROOM = 12 << 20  # left free on the file system, for the index and for other programs
_MOST_CANDIDATES = 1024  # runs in one query
_CANDIDATES = (
    f"SELECT * FROM runs WHERE {tables.EVICTABLE} AND rank >= :floor AND used < :tick "
    "{whose} ORDER BY rank, used LIMIT :most"
)


class Evict(enum.Enum):
    """Which older blocks a write may evict."""

    NONE = enum.auto()
    CLEAN = enum.auto()  # evict in order, and stop at the first block that is not on the disk yet
    ANY = enum.auto()


@dataclass
class SlotSearch:
    """One search for slots of `slot` bytes, inside a write transaction.

    It never evicts a leased or pinned block, or one that was accessed at or after `tick`. Once the next block in order
    of rank is within another tenant's share, it goes on with the blocks of the tenants that are above theirs.
    """

    txn: Transaction
    arena: Arena
    slot: int
    ceilings: Int64s  # for each wanted slot, the highest eviction rank that may be evicted for it
    tick: int
    evict: Evict
    disk: int  # this process's disk folder id; a block that is dirty for another folder counts as clean
    floor: int  # no evictable block has a lower rank, so a long save scans past its own blocks only once
    shares: Shares | None = None
    blocked_by_dirty: bool = False  # the search stopped at a block that is not on the disk yet
    out_of_room: bool = False  # the file system filled up before the capacity was reached

    def __post_init__(self) -> None:
        self.found: list[int] = []
        """The positions of the slots found so far."""
        self.evicted: list[Run] = []
        self._candidates = 4 + 2 * len(self.ceilings) // SECTION_BLOCKS
        self._allowed = len(self.ceilings)  # by the quotas and the shares
        self._met_a_share = False

    @property
    def lacking(self) -> int:
        return len(self.ceilings) - len(self.found)

    def run(self) -> None:
        """Add to `found` as many of the slots that it lacks as can be had."""
        self._allowed = len(self.ceilings)
        if self.shares:
            self.shares.protects = Protects.SALTS
        if self.shares and self.shares.writer.has_quota and self.evict is not Evict.NONE:
            self._keep_within_quotas(self.shares)
        self._take_free_space()
        while self._needed and self.grow(self._needed * self.slot):
            self._take_free_space()
        if self.evict is Evict.NONE or self.slot > tables.counter(self.txn, "end"):
            return
        # Evicting scattered small blocks may never free one large slot. Once twice the wanted bytes have been evicted
        # that way, the neighbours of the lowest-ranked block are evicted with it.
        waste_allowance = 2 * self._needed * self.slot
        for donor in self._donors():
            while self._needed and len(victims := self._victims(donor, len(self.found))):
                if waste_allowance <= 0 and len(neighbours := self._victims_around(int(victims[0]))):
                    victims, self.floor = neighbours, 0
                evicted = self._remove(victims)
                alike = b"".join(run.positions for run in evicted if run.slot == self.slot)
                self.found += unpack_positions(alike).tolist()
                if others := [run for run in evicted if run.slot != self.slot]:
                    waste_allowance -= sum(run.length * run.slot for run in others)
                    space.free_runs(self.txn, others)
                    self._take_free_space()
                if self.lacking < 0:
                    raise Damaged("the index gives one serial number to two blocks")

    def grow(self, wanted: int) -> bool:
        """Add about `wanted` bytes of free space to the arena, and say whether any were added."""
        end, released = tables.counter(self.txn, "end"), tables.counter(self.txn, "released")
        wanted = wanted + -(end + wanted) % HUGE_PAGE
        allowed = min(wanted, released or tables.counter(self.txn, "capacity") - end) // PAGE * PAGE
        if allowed <= 0:
            return False
        room = min(self.arena.room(), cgroups.spare_bytes())  # past a cgroup's limit, the kernel kills the engine
        size = min(allowed, (room - _HEADROOM - end // 64) // PAGE * PAGE)
        self.out_of_room = size < allowed
        if size <= 0:
            return False
        extents = space.take_first(self.txn, "released", 0, size) if released else [(end, size)]
        try:
            for extent in extents:
                (self.arena.allocate if released else self.arena.grow)(*extent)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG):
                raise
            if released:
                space.release(self.txn, extents)
            else:
                self.arena.cut(end)
            self.out_of_room = True
            return False
        if not released:
            tables.set_counter(self.txn, "end", end + size)
        space.free(self.txn, extents)
        return True

    @property
    def _needed(self) -> int:
        return max(0, self._allowed - len(self.found))

    def _take_free_space(self) -> None:
        self.found += space.take(self.txn, self.slot, self._needed) if self._needed else []

    def _keep_within_quotas(self, shares: Shares) -> None:
        """Evict the blocks that must go for the wanted ones to fit the writer's quotas, or else want fewer."""
        self._allowed = min(self._allowed, shares.writer.most_bytes(shares.capacity) // self.slot)
        for room, payers in shares.quotas(has_reservations=True):
            while room < self._allowed * self.slot and not self.blocked_by_dirty and (payer := next(payers, None)):
                while room < self._allowed * self.slot and len(victims := self._victims(payer, room // self.slot)):
                    space.free_runs(self.txn, evicted := self._remove(victims))
                    room += sum(run.length * run.slot for run in evicted)
            self._allowed = min(self._allowed, max(0, room // self.slot))

    def _donors(self) -> Iterator[int | None]:
        """Yield the tenants to evict from, for as long as slots are needed. None stands for all, in order of rank."""
        yield None
        if self._met_a_share and (shares := self.shares):
            for shares.protects in Protects:
                if shares.protects is not Protects.SALTS:
                    self._allowed = min(self._allowed, -(-shares.owed_bytes() // self.slot))
                yield from takewhile(lambda _: self._needed and not self.blocked_by_dirty, shares.donors())
                if self.found or self.blocked_by_dirty:
                    return

    def _remove(self, victims: Int64s) -> list[Run]:
        if not (evicted := runs.remove(self.txn, victims)):
            raise Damaged("the index cannot find the blocks that it ranks")
        self.evicted += evicted
        if self.shares:
            self.shares.note_lost(evicted)
        return evicted

    def _victims(self, tenant: int | None, first_slot: int) -> Int64s:
        """Return the serial numbers of the lowest-ranked blocks, up to enough for the slots from `first_slot` on."""
        most, self._candidates = self._candidates, min(4 * self._candidates, _MOST_CANDIDATES)
        limits = {"floor": self.floor if tenant is None else 0, "tick": self.tick, "tenant": tenant, "most": most}
        if tenant is not None:
            tables.add_index(self.txn, "runs_by_tenant", f"(tenant, rank, used) WHERE {tables.EVICTABLE}")
        query = _CANDIDATES.format(whose="" if tenant is None else "AND tenant = :tenant")
        if not (rows := self.txn.numbers("rank, used, serial, count, step, slot, dirty, tenant", query, **limits)):
            return np.empty(0, dtype=np.int64)
        if not all(0 < count <= SECTION_BLOCKS and 0 < slot < 1 << 32 for _, _, _, count, _, slot, _, _ in rows):
            raise Damaged("the index holds an impossible run")
        lowest, _, _, counts, *_ = table = np.array(rows).T
        ranks, (lowest, used, serials, counts, steps, slots, dirty, tenants) = (
            counted_up(lowest, counts),
            table.repeat(counts, 1),
        )
        serials += np.where(steps > 0, ranks - lowest, counts - 1 - ranks + lowest)
        order = np.lexsort((used, ranks))
        if len(rows) == most:  # a run that the query left out may come before some blocks of these
            order = order[ranks[order] <= rows[-1][0]]
        # Each block is evicted for the slot that the bytes before it leave unfilled.
        for_slot = first_slot + (slots[order].cumsum() - slots[order]) // self.slot
        order = order[for_slot < self._allowed]
        if self.shares and (others := {row[-1] for row in rows} - {self.shares.writer.id}):
            order = self._within_spare(self.shares, others, order, tenants, slots)
        too_high = ranks[order] > self.ceilings.take(for_slot[: len(order)], mode="clip")
        unwritten = (dirty[order] == self.disk) & (self.disk != 0 and self.evict is Evict.CLEAN)
        if len(stops := (too_high | unwritten).nonzero()[0]):
            self.blocked_by_dirty, order = not too_high[stops[0]], order[: stops[0]]
        if len(order) and tenant is None:
            self.floor = int(ranks[order[-1]])
        victims: Int64s = serials[order]
        return victims

    def _within_spare(self, shares: Shares, others: set[int], order: Int64s, tenants: Int64s, slots: Int64s) -> Int64s:
        """Return `order` up to the first block that would take one of the `others` below its share."""
        for other in others:
            is_its = tenants[order] == other
            if len(stops := (is_its & ((slots[order] * is_its).cumsum() > shares.spare(other))).nonzero()[0]):
                self._met_a_share, order = True, order[: stops[0]]
        return order

    def _victims_around(self, serial: int) -> Int64s:
        """Return the blocks that overlap a slot at the block `serial`, or none if any of them may not be evicted."""
        nothing = np.empty(0, dtype=np.int64)
        for run in runs.select(self.txn, runs.OVERLAPPING, spans=[(serial, serial + 1)])[:1]:
            position = int(unpack_positions(run.positions)[serial - run.serial])
            start = min(position, tables.counter(self.txn, "end") - self.slot)
            if run.slot >= self.slot or space.is_reserved(self.txn, start, start + self.slot):
                break
            victims, ceiling = [nothing], self.ceilings[len(self.found)]
            for other, blocks in space.overlapping(self.txn, start, start + self.slot):
                highest = other.rank + (blocks[-1] if other.step > 0 else other.length - 1 - blocks[0])
                is_unwritten = self.evict is Evict.CLEAN and other.dirty == self.disk != 0
                if other.leases or other.holds or other.used >= self.tick or highest > ceiling or is_unwritten:
                    return nothing
                if other.pinned or (self.shares and self.shares.spare(other.tenant) < len(blocks) * other.slot):
                    return nothing
                victims.append(other.serial + blocks)
            return np.concatenate(victims)
        return nothing
