"""Finds slots in the DRAM arena: free ones, then new ones, then those of the lowest-ranked blocks."""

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

_HEADROOM = 12 << 20  # left free on the file system, for the index, the history and for everybody else
_MOST_VICTIMS = 1024  # in one query


class Evict(enum.Enum):
    """Which older blocks a write may evict."""

    NONE = enum.auto()
    CLEAN = enum.auto()  # up to the first that is not on disk yet
    ANY = enum.auto()


@dataclass
class SlotSearch:
    """One search for slots, inside a write transaction. It spares pinned blocks, and those used since `tick`."""

    txn: Transaction
    arena: Arena
    slot: int
    ceilings: Sequence[int]  # for each slot that is wanted, the highest rank that may make way
    tick: int
    evict: Evict
    disk: int  # a block that waits for another disk cannot be written from here, so it counts as clean
    floor: int  # every block that may go is ranked at least this, so a long save passes over its own chain only once
    blocked_by_dirty: bool = False  # a block that is not on disk yet stood in the way
    out_of_room: bool = False  # the file system is full before the capacity is

    @property
    def count(self) -> int:
        return len(self.ceilings)

    def run(self) -> list[int]:
        """Return the positions found, which may be too few."""
        found = space.take(self.txn, self.slot, self.count)
        if len(found) < self.count and self._grow((self.count - len(found)) * self.slot):
            found += space.take(self.txn, self.slot, self.count - len(found))
        if self.evict is Evict.NONE or self.slot > tables.counter(self.txn, "end"):
            return found
        # Scattered small blocks may never add up to a large hole, so there is a bound on how many go in vain.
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
        """Return the lowest-ranked blocks whose sizes add up to the slots that are still wanted."""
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
        """Return the blocks in one slot's span from `position`, or none if any of them must stay."""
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
