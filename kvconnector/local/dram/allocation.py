"""Finds slots for new blocks in the DRAM arena.

It uses free space first, then grows the arena, and then evicts the blocks with the lowest eviction ranks.
"""

import enum
import errno
from collections.abc import Sequence
from dataclasses import dataclass

from kvconnector.base.pages import PAGE
from kvconnector.local.dram import space
from kvconnector.local.dram.arena import Arena
from kvconnector.local.index import tables
from kvconnector.local.index.database import Transaction

SCHEMA = """
CREATE INDEX blocks_by_rank ON blocks (rank, used) WHERE pins = 0;
CREATE INDEX dirty_blocks ON blocks (dirty, rank) WHERE dirty;
"""

_HEADROOM = 12 << 20  # left free on the file system, for the index and for other programs
_MOST_VICTIMS = 1024  # in one query


class Evict(enum.Enum):
    """Which older blocks a write may evict."""

    NONE = enum.auto()
    CLEAN = enum.auto()  # evict in order, and stop at the first block that is not on the disk yet
    ANY = enum.auto()


@dataclass
class SlotSearch:
    """One search for slots of `slot` bytes, inside a write transaction.

    It never evicts a leased block, or one that was accessed at or after `tick`.
    """

    txn: Transaction
    arena: Arena
    slot: int
    ceilings: Sequence[int]  # for each wanted slot, the highest eviction rank that may be evicted for it
    tick: int
    evict: Evict
    disk: int  # this process's disk folder id; a block that is dirty for another folder counts as clean
    floor: int  # no evictable block has a lower rank, so a long save scans past its own blocks only once
    blocked_by_dirty: bool = False  # the search stopped at a block that is not on the disk yet
    out_of_room: bool = False  # the file system filled up before the capacity was reached

    @property
    def count(self) -> int:
        return len(self.ceilings)

    def run(self) -> list[int]:
        """Return the positions of the slots. There may be fewer than were wanted."""
        found = space.take(self.txn, self.slot, self.count)
        if len(found) < self.count and self._grow((self.count - len(found)) * self.slot):
            found += space.take(self.txn, self.slot, self.count - len(found))
        if self.evict is Evict.NONE or self.slot > tables.counter(self.txn, "end"):
            return found
        # Evicting scattered small blocks may never free one large slot. Once twice the wanted bytes have been evicted
        # that way, the neighbours of the lowest-ranked block are evicted with it.
        waste_allowance = 2 * (self.count - len(found)) * self.slot
        while len(found) < self.count and (victims := self._victims(len(found))):
            if waste_allowance <= 0 and victims[0][1] < self.slot:
                victims = self._victims_around(victims[0][0], self.ceilings[len(found)]) or victims
                self.floor = 0
            tables.delete(self.txn, [position for position, _ in victims])
            found += [position for position, size in victims if size == self.slot]
            if others := [victim for victim in victims if victim[1] != self.slot]:
                waste_allowance -= sum(size for _, size in others)
                space.free(self.txn, others)
                found += space.take(self.txn, self.slot, self.count - len(found))
        return found

    def _grow(self, wanted: int) -> bool:
        end = tables.counter(self.txn, "end")
        allowed = min(wanted, tables.counter(self.txn, "capacity") - end) // PAGE * PAGE
        if allowed <= 0:
            return False
        size = min(allowed, (self.arena.room() - _HEADROOM - end // 64) // PAGE * PAGE)
        self.out_of_room = size < allowed
        if size <= 0:
            return False
        try:
            self.arena.grow(end, size)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG):
                raise
            self.out_of_room = True
            return False
        tables.set_counter(self.txn, "end", end + size)
        space.free(self.txn, [(end, size)])
        return True

    def _victims(self, have: int) -> list[tuple[int, int]]:
        """Return the position and size of the lowest-ranked blocks, enough for the slots still wanted after `have`."""
        query = (
            "SELECT * FROM blocks WHERE pins = 0 AND rank >= :floor AND used < :tick ORDER BY rank, used LIMIT :most"
        )
        most = min(_MOST_VICTIMS, max(self.count - have, 16))
        victims, gained = [], have * self.slot
        for rank, _, position, size, dirty in self.txn.numbers(
            "rank, used, position, slot, dirty", query, floor=self.floor, tick=self.tick, most=most
        ):
            if gained >= self.count * self.slot or rank > self.ceilings[gained // self.slot]:
                break
            if dirty == self.disk != 0 and self.evict is Evict.CLEAN:
                self.blocked_by_dirty = True
                break
            victims.append((position, size))
            gained, self.floor = gained + size, rank
        return victims

    def _victims_around(self, position: int, ceiling: int) -> list[tuple[int, int]]:
        """Return the blocks that overlap a slot at `position`, or an empty list if any of them may not be evicted."""
        start = min(position, tables.counter(self.txn, "end") - self.slot)
        span = {"start": start, "end": start + self.slot}
        if self.txn.numbers("position", space.overlapping("reservations"), **span):
            return []
        columns = "position, slot, pins > 0 OR used >= :tick OR rank > :ceiling, dirty"
        rows = self.txn.numbers(columns, space.overlapping("blocks"), tick=self.tick, ceiling=ceiling, **span)
        if any(stays for _, _, stays, _ in rows):
            return []
        if self.evict is Evict.CLEAN and any(dirty == self.disk != 0 for *_, dirty in rows):
            return []
        return [(position, size) for position, size, _, _ in rows]
