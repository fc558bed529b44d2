"""Finds a request's blocks in the two tiers, and reads them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvconnector.backend import Request, Status
from kvconnector.local.access import Access
from kvconnector.local.blocks import Blocks, Clock, clock_of, within
from kvconnector.local.disk import readahead
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram.store import Dram
from kvconnector.local.entries import Entries, leading, without
from kvconnector.local.recovery import RecoveringStore, raise_if_all_down
from kvconnector.local.writeback import BRIEF_SECONDS, Writeback
from kvconnector.memory.kernel import Int64s, Mask

_READ_BYTES = 512 << 20  # the most that is loaded from DRAM before progress is reported


@dataclass
class Load:
    """One load's progress. The masks have an element for each place."""

    request: Request
    access: Access
    located: bool = False  # some block was found
    loaded: Mask = field(init=False)
    corrupt: Mask = field(init=False)  # in either tier

    def __post_init__(self) -> None:
        self.loaded, self.corrupt = np.zeros((2, self.access.end), dtype=np.bool_)

    def note_found(self, places: Int64s) -> None:
        if len(places):
            self.access.found, self.located = max(self.access.found, int(places[-1]) + 1), True


class Reader:
    """Reads from DRAM and from the disk. Blocks that it reads from the disk are promoted: copied to DRAM."""

    def __init__(self, dram: RecoveringStore[Dram], disk: RecoveringStore[Disk], writeback: Writeback) -> None:
        self._dram, self._disk, self._writeback = dram, disk, writeback

    def in_dram(self, blocks: Blocks, places: Int64s, remaining: Clock) -> Iterator[Entries]:
        """Yield the entries in DRAM for each batch of `places`, up to the first gap unless the group has a window."""
        for batch in blocks.batches(places):
            found = self._dram.find(blocks, batch, remaining)
            if len(found) < len(batch) and not blocks.windowed:
                yield found[: leading(batch, found.places)]
                return
            yield found

    def locate(
        self, blocks: Blocks, places: Int64s, remaining: Clock, *, on_disk_too: bool = True
    ) -> Iterator[tuple[Entries, Entries]]:
        """Yield, for each batch of `places`, the entries in DRAM and the disk's entries for the rest.

        It stops at the first block that neither tier has, unless the cache group has a window. Raises `OSError` if
        every tier is down.
        """
        for batch in blocks.batches(places):
            in_dram = self._dram.find(blocks, batch, remaining)
            rest = without(batch, in_dram.places)
            on_disk = self._disk.find(blocks, rest if on_disk_too else rest[:0], remaining)
            raise_if_all_down(self._dram, self._disk)
            if len(on_disk) < len(rest) and not blocks.windowed:
                gap = rest[count := leading(rest, on_disk.places)]
                yield in_dram[: in_dram.places.searchsorted(gap)], on_disk[:count]
                return
            yield in_dram, on_disk

    def read_dram(self, load: Load, entries: Entries) -> None:
        """Load the blocks at `entries` into the engine, and report them."""
        request, blocks, remaining = load.request, load.access.blocks, clock_of(load.request)
        load.note_found(entries.places)
        for some in blocks.batches(entries, _READ_BYTES):
            read = partial(Dram.read, blocks=blocks, entries=some, sink=request.scatter, remaining=remaining)
            if verdicts := self._dram.attempt(read, remaining):
                load.loaded[some.places], load.corrupt[some.places] = verdicts
                request._note_born(good := some.places[verdicts[0]], some.born[verdicts[0]])
                request.report(good, Status.OK, "dram")

    def read_disk(self, load: Load, places: Int64s) -> None:
        """Load `places` from the disk into the engine, report them, and promote them if that can be done at once."""
        request, blocks, remaining = load.request, load.access.blocks, clock_of(load.request)

        def read(disk: Disk) -> None:
            entries = disk.find(blocks, places[~load.loaded[places]], remaining)
            load.note_found(entries.places)
            for staged, whole, forged in readahead.batches(disk, blocks, entries):
                good = np.array(
                    request.scatter(whole.places, staged.addresses(whole.places), whole.crcs), dtype=np.bool_
                )
                if bad := Entries.joined([whole[~good], forged]):
                    load.corrupt[bad.places[~disk.were_dropped(blocks, bad, remaining)]] = True
                    disk.to_remove.add(bad.serials)
                load.loaded[whole.places[good]] = True
                request._note_born(whole.places[good], whole.born[good])
                request.report(whole.places[good], Status.OK, "disk")
                if not request.transient:
                    briefly = within(min(BRIEF_SECONDS, remaining() / 10))
                    self._writeback.promote(load.access, whole[good], staged, briefly)

        if len(places):
            self._disk.attempt(read, remaining)

    def promote(self, access: Access, places: Int64s, remaining: Clock) -> None:
        """Copy `places` from the disk to DRAM, for as long as there is room and time."""
        blocks = access.blocks

        def read(disk: Disk) -> None:
            for staged, whole, _ in readahead.batches(disk, blocks, disk.find(blocks, places, remaining)):
                if access.overflowed or not remaining():
                    return
                self._writeback.promote(access, whole, staged, remaining)

        self._disk.attempt(read, remaining)
