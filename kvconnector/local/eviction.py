"""Finds slots in the DRAM arena: free ones, then new ones, then those of the lowest-ranked blocks."""

import enum
import errno
from dataclasses import dataclass

from kvconnector.local import index, space
from kvconnector.local.arena import Arena
from kvconnector.local.blocks import PAGE
from kvconnector.local.database import Session

SCHEMA = """
CREATE INDEX blocks_by_rank ON blocks (rank);
CREATE INDEX dirty_blocks ON blocks (dirty, rank) WHERE dirty;
"""

_HEADROOM = 8 << 20  # left free on the file system, for the index and for everybody else
_MOST_VICTIMS = 1024  # in one query


class Evict(enum.Enum):
    """Which older blocks a write may evict."""

    NONE = enum.auto()
    CLEAN = enum.auto()  # up to the first that is not on disk yet
    ANY = enum.auto()


@dataclass
class Search:
    """One search for `count` slots, inside a write transaction. It evicts only blocks ranked under `below`."""

    session: Session
    arena: Arena
    slot: int
    count: int
    below: int
    evict: Evict
    disk: int  # a block that waits for another disk cannot be written from here, so it counts as clean
    met_dirty: bool = False  # a block that is not on disk yet stood in the way
    out_of_room: bool = False  # the file system is full before the capacity is

    def run(self) -> list[int]:
        """Return the positions found, which may be too few."""
        found = space.take(self.session, self.slot, self.count)
        if len(found) < self.count and self._grow((self.count - len(found)) * self.slot):
            found += space.take(self.session, self.slot, self.count - len(found))
        if self.evict is Evict.NONE or self.slot > index.counter(self.session, "end"):
            return found
        # Scattered small blocks may never add up to a large hole, so there is a bound on how many go in vain.
        patience = 2 * (self.count - len(found)) * self.slot
        while len(found) < self.count and (victims := self._victims(self.count - len(found))):
            if patience <= 0 and victims[0][1] < self.slot:
                victims = self._neighbourhood(victims[0][0]) or victims
            index.delete(self.session, [position for position, _ in victims])
            found += [position for position, size in victims if size == self.slot]
            if others := [victim for victim in victims if victim[1] != self.slot]:
                patience -= sum(size for _, size in others)
                space.free(self.session, others)
                found += space.take(self.session, self.slot, self.count - len(found))
        return found

    def _grow(self, wanted: int) -> bool:
        end = index.counter(self.session, "end")
        allowed = min(wanted, index.counter(self.session, "capacity") - end) // PAGE * PAGE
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
        index.set_counter(self.session, "end", end + size)
        space.free(self.session, [(end, size)])
        return True

    def _victims(self, slots: int) -> list[tuple[int, int]]:
        """Return the lowest-ranked blocks whose sizes add up to `slots` slots."""
        query = "SELECT * FROM blocks WHERE rank < :below ORDER BY rank LIMIT :most"
        most = min(_MOST_VICTIMS, max(slots, 16))
        victims, lacking = [], slots * self.slot
        for _, position, size, dirty in self.session.numbers(
            "rank, position, slot, dirty", query, below=self.below, most=most
        ):
            if lacking <= 0:
                break
            if dirty == self.disk != 0 and self.evict is Evict.CLEAN:
                self.met_dirty = True
                break
            victims.append((position, size))
            lacking -= size
        return victims

    def _neighbourhood(self, position: int) -> list[tuple[int, int]]:
        """Return the blocks in one slot's span from `position`, or none if any of them must stay."""
        start = min(position, index.counter(self.session, "end") - self.slot)
        span = {"start": start, "end": start + self.slot}
        if self.session.numbers("position", space.overlapping("reservations"), **span):
            return []
        rows = self.session.numbers("position, slot, rank, dirty", space.overlapping("blocks"), **span)
        if any(rank >= self.below for _, _, rank, _ in rows):
            return []
        if self.evict is Evict.CLEAN and any(dirty == self.disk != 0 for *_, dirty in rows):
            return []
        return [(position, size) for position, size, _, _ in rows]
