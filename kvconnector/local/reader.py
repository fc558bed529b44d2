"""Finds a request's blocks in the two tiers, and reads them."""

from collections.abc import Iterator, Sequence
from functools import partial

from kvconnector.backend import Request, Status
from kvconnector.local.blocks import Blocks, Entry, Sink, clock_of, within
from kvconnector.local.disk import readahead
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram.ranking import Access
from kvconnector.local.dram.store import Dram
from kvconnector.local.recovery import RecoveringStore, raise_if_all_down
from kvconnector.local.writeback import BRIEF_SECONDS, Writeback

_READ_BYTES = 256 << 20  # the most that is loaded from DRAM before progress is reported


class Reader:
    """Reads from DRAM and from the disk. Blocks that it reads from the disk are promoted: copied to DRAM."""

    def __init__(self, dram: RecoveringStore[Dram], disk: RecoveringStore[Disk], writeback: Writeback) -> None:
        self._dram, self._disk, self._writeback = dram, disk, writeback

    def locate(self, request: Request, blocks: Blocks) -> Iterator[tuple[dict[int, Entry], dict[int, Entry]]]:
        """Yield, for each batch of `request.wanted`, the entries in DRAM and the disk's entries for the rest.

        It stops at the first block that neither tier has, unless the cache group has a window. Raises `OSError` if
        every tier is down.
        """
        remaining = clock_of(request)
        for batch in blocks.batches(request.wanted):
            in_dram = self._dram.find(blocks, batch, remaining)
            on_disk = self._disk.find(blocks, [place for place in batch if place not in in_dram], remaining)
            raise_if_all_down(self._dram, self._disk)
            gap = next((place for place in batch if place not in in_dram and place not in on_disk), None)
            if gap is not None and not blocks.windowed:
                yield {at: in_dram[at] for at in in_dram if at < gap}, {at: on_disk[at] for at in on_disk if at < gap}
                return
            yield in_dram, on_disk

    def read_dram(self, request: Request, blocks: Blocks, entries: dict[int, Entry]) -> tuple[list[int], list[int]]:
        """Load the blocks at `entries` into the engine, and report them. Returns the loaded and the corrupt places."""
        remaining = clock_of(request)
        loaded: list[int] = []
        corrupt: list[int] = []
        for places in blocks.batches(sorted(entries), _READ_BYTES):
            some = {place: entries[place] for place in places}
            read = partial(Dram.read, blocks=blocks, entries=some, sink=request.scatter, remaining=remaining)
            good, bad = self._dram.attempt(read, remaining) or ([], [])
            request.report(good, Status.OK, "dram")
            loaded += good
            corrupt += bad
        return loaded, corrupt

    def read_disk(
        self, request: Request, access: Access, places: Sequence[int], sink: Sink | None
    ) -> tuple[list[int], list[int]]:
        """Read `places` from the disk and promote them. Returns the loaded and the corrupt places.

        A load passes a `sink`, which copies the blocks into the engine, and they are reported. A prefetch passes None,
        and gets two empty lists.
        """
        remaining = clock_of(request)
        loaded: list[int] = []
        corrupt: list[int] = []

        def read(disk: Disk) -> None:
            entries = disk.find(access.blocks, sorted(set(places) - set(loaded)), remaining)
            for staged, whole in readahead.batches(disk, access.blocks, entries):
                if sink:
                    verdicts = sink(list(whole), staged.addresses(list(whole)), [each.crc for each in whole.values()])
                    bad = [place for place, verified in zip(whole, verdicts, strict=True) if not verified]
                    disk.schedule_removal([whole.pop(place) for place in bad])
                    corrupt.extend(bad)
                    loaded.extend(whole)
                    request.report(list(whole), Status.OK, "disk")
                elif access.overflowed or not remaining():
                    return
                if not request.transient:
                    self._writeback.promote(
                        access, whole, staged, within(min(BRIEF_SECONDS, remaining() / 10)) if sink else remaining
                    )

        if places:
            self._disk.attempt(read, remaining)
        return loaded, corrupt
