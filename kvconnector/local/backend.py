"""The `local` backend: serves each request from DRAM and disk together."""

import secrets
import time
from collections.abc import Iterator, Sequence
from functools import partial

from kvconnector.backend import Backend, Request, Status
from kvconnector.errors import ConfigError
from kvconnector.local import capacity, index, pins, readahead, staging
from kvconnector.local.blocks import Blocks, Clock, Entry, Sink, within
from kvconnector.local.disk import Disk
from kvconnector.local.dram import Dram, Written
from kvconnector.local.eviction import Evict
from kvconnector.local.folder import Folder
from kvconnector.local.handle import Handle
from kvconnector.local.uses import Use
from kvconnector.local.writeback import BRIEF, Writeback
from kvconnector.settings import Settings

_READ_BYTES = 256 << 20
_WRITE_BYTES = 128 << 20
_OPEN_SECONDS = 4.0
_CLEAR_SECONDS = 280.0
_TURN_SECONDS = 0.05  # between two looks at whether a prefetch's turn has come


class LocalBackend(Backend):
    """A fault in one tier is counted, and the other goes on serving."""

    can_remove = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.dram_size == 0 and settings.disk_size == 0:
            raise ConfigError("KVC_DRAM_SIZE and KVC_DISK_SIZE are both 0, which leaves the local backend no tier")
        dram = Folder(settings.dram_dir or capacity.default_dram_dir(), "dram", "KVC_DRAM_DIR")
        disk = Folder(settings.disk_dir or capacity.default_disk_dir(), "disk", "KVC_DISK_DIR")
        mark = 0 if settings.disk_size == 0 else disk.mark
        self._dram = Handle(Dram, dram, settings.dram_size, self.count_fault, disk=mark, eviction=settings.eviction)
        self._disk = Handle(Disk, disk, settings.disk_size, self.count_fault)
        self._dram.open(within(_OPEN_SECONDS))
        self._disk.open(within(_OPEN_SECONDS))
        self._raise_if_all_down()
        self._writeback = Writeback(self._dram, self._disk)

    def lookup(self, request: Request) -> None:
        for in_dram, on_disk in self._locate(request, Blocks.of(request)):
            request.report(list(in_dram), Status.OK, "dram")
            request.report(list(on_disk), Status.OK, "disk")

    def load(self, request: Request) -> None:
        use, damaged = Use.of(request), False
        # Damage does not end the load: only a block that was read can be found corrupt, and so be stored afresh.
        located = False
        for in_dram, on_disk in self._locate(request, use.blocks):
            if in_dram or on_disk:
                use.found, located = max([*in_dram, *on_disk]) + 1, True
            for batch in use.blocks.batches(sorted([*in_dram, *on_disk]), _READ_BYTES):
                entries = {place: in_dram[place] for place in batch if place in in_dram}
                good, bad = self._read_dram(request, use.blocks, entries)
                request.report(good, Status.OK, "dram")
                recovered, bad_on_disk = self._read_disk(request, use, sorted(set(batch) - set(good)), request.scatter)
                corrupt = {*bad, *bad_on_disk} - set(recovered)
                request.report(sorted(corrupt), Status.CORRUPT)
                if bad and not corrupt:
                    self.count_fault("corrupt", "a block in DRAM was damaged, and was read from the disk instead")
                damaged = damaged or bool(bad or corrupt)
        if damaged:
            self._writeback.settle(within(BRIEF, _clock(request)))
        if located and not request.transient:
            self._writeback.used(use)

    def save(self, request: Request) -> None:
        use, remaining = Use.of(request), _clock(request)
        blocks = use.blocks
        overflow = 0  # blocks that went straight to the disk
        for wanted in blocks.batches(request.wanted):
            known = self._dram.find(blocks, wanted, remaining)
            request.report(list(known), Status.OK, "dram")
            while use.found in known:
                use.found += 1
            waiting = [place for place in wanted if place not in known]
            while waiting and not overflow:
                batch = waiting[: max(1, _WRITE_BYTES // blocks.slot)]
                waiting = waiting[(written := self._write_dram(request, use, batch)) :]
                if written < len(batch):
                    break
            written = self._write_disk(request, blocks, waiting, overflow) if waiting else 0
            overflow += written
            if written < len(waiting):
                self._raise_if_all_down()
                request.report(waiting[written:], Status.FULL)
                break
        if not request.transient:
            self._writeback.used(use)

    def remove(self, request: Request) -> None:
        blocks, remaining = Blocks.of(request), _clock(request)

        def remove_from(store: Dram | Disk) -> None:
            store.condemn(list(store.find(blocks, request.wanted, remaining).values()))
            store.settle(remaining)

        self._dram.attempt(remove_from, remaining)
        if not request.transient:  # which is never dirty
            self._disk.attempt(lambda disk: disk.count_removal(remaining), remaining)
        self._disk.attempt(remove_from, remaining)
        request.report(request.wanted, Status.OK)

    def prefetch(self, request: Request) -> None:
        use, remaining = Use.of(request), _clock(request)
        pin = pins.Pin(secrets.randbits(62), use.name, pins.now() + int(1000 * remaining()))
        try:
            for places in use.blocks.batches(self._await_turn(request, use.blocks)):
                in_dram = self._dram.find(use.blocks, places, remaining)
                self._read_disk(request, use, [place for place in places if place not in in_dram], None)
                self._pin(pin, list(self._dram.find(use.blocks, places, remaining).values()), remaining)
        finally:
            request.on_withdrawal(lambda: self._unpin(pin))

    def time_limit(self, operation: str) -> float | None:
        return self.settings.prefetch_timeout if operation == "prefetch" else None

    def clear(self) -> bool:
        remaining = within(_CLEAR_SECONDS)

        def clear(store: Dram | Disk) -> bool:
            while remaining():  # in batches, so that running engines get their turn at the lock
                with store.database.writing(remaining) as session:
                    index.prune_scopes(session)
                    entries = index.in_namespace(session, self.settings.namespace)
                store.condemn(entries)
                store.settle(remaining)
                if not entries:
                    return True
            return False

        def clear_disk(disk: Disk) -> bool:
            disk.count_removal(remaining)
            return clear(disk)

        outcomes = [self._dram.attempt(clear, remaining), self._disk.attempt(clear_disk, remaining)]
        return outcomes.count(True) == self._dram.enabled + self._disk.enabled

    def drain(self, seconds: float) -> bool:
        return self._writeback.drain(seconds)

    def close(self) -> None:
        self._writeback.stop()
        self._dram.close()
        self._disk.close()

    def _locate(self, request: Request, blocks: Blocks) -> Iterator[tuple[dict[int, Entry], dict[int, Entry]]]:
        """Yield batches of the wanted blocks in DRAM and the others on disk, up to a gap where that ends a run."""
        remaining = _clock(request)
        for batch in blocks.batches(request.wanted):
            in_dram = self._dram.find(blocks, batch, remaining)
            on_disk = self._disk.find(blocks, [place for place in batch if place not in in_dram], remaining)
            self._raise_if_all_down()
            gap = next((place for place in batch if place not in in_dram and place not in on_disk), None)
            if gap is not None and not blocks.windowed:
                yield {at: in_dram[at] for at in in_dram if at < gap}, {at: on_disk[at] for at in on_disk if at < gap}
                return
            yield in_dram, on_disk

    def _await_turn(self, request: Request, blocks: Blocks) -> list[int]:
        """Wait until earlier prefetches leave room to pin this one's stored blocks, and return those to pin."""
        remaining = _clock(request)
        while self._dram.enabled and remaining():
            located = list(self._locate(request, blocks))
            held = [entry for in_dram, _ in located for entry in in_dram.values()]
            places = sorted(place for batch in located for tier in batch for place in tier)
            if not places:
                break
            ask = partial(Dram.pinnable, blocks=blocks, held=held, wanted=len(places), remaining=remaining)
            allowed, is_due = self._dram.attempt(ask, remaining) or (0, True)
            if is_due:
                return places[len(places) - allowed :] if blocks.windowed else places[:allowed]
            time.sleep(_TURN_SECONDS)
        return []

    def _pin(self, pin: pins.Pin, entries: list[Entry], remaining: Clock) -> None:
        if entries and remaining():
            self._dram.attempt(lambda dram: dram.pin(pin, entries, remaining), remaining)

    def _unpin(self, pin: pins.Pin) -> None:
        if dram := self._dram.opened:
            dram.unpin(pin)
            self._writeback.wake()

    def _read_dram(self, request: Request, blocks: Blocks, entries: dict[int, Entry]) -> tuple[list[int], list[int]]:
        remaining = _clock(request)
        if not entries:
            return [], []
        outcome = self._dram.attempt(lambda dram: dram.read(blocks, entries, request.scatter, remaining), remaining)
        return outcome or ([], [])

    def _read_disk(
        self, request: Request, use: Use, places: Sequence[int], sink: Sink | None
    ) -> tuple[list[int], list[int]]:
        """Promote blocks and, given a `sink`, load and report them. Returns the good places and the corrupt ones."""
        remaining = _clock(request)
        loaded: list[int] = []
        corrupt: list[int] = []

        def read(disk: Disk) -> None:
            entries = disk.find(use.blocks, sorted(set(places) - set(loaded)), remaining)
            for staged, whole in readahead.batches(disk, use.blocks, entries):
                if sink:
                    verdicts = sink(list(whole), staged.addresses(list(whole)), [each.crc for each in whole.values()])
                    bad = [place for place, verified in zip(whole, verdicts, strict=True) if not verified]
                    disk.condemn([whole.pop(place) for place in bad])
                    corrupt.extend(bad)
                    loaded.extend(whole)
                    request.report(list(whole), Status.OK, "disk")
                elif use.overflowed or not remaining():
                    return
                if not request.transient:
                    self._writeback.promote(use, whole, staged, within(BRIEF, remaining))

        if places:
            self._disk.attempt(read, remaining)
        return loaded, corrupt

    def _write_dram(self, request: Request, use: Use, places: Sequence[int]) -> int:
        """Store leading `places`, first writing to the disk any block in the way. Returns how many were stored."""
        remaining, done = _clock(request), 0
        dirty = self._disk.enabled and not request.transient

        def write(dram: Dram) -> Written:
            evict = Evict.NONE if request.transient else Evict.CLEAN if self._writeback.is_keeping_up() else Evict.ANY
            return dram.write(use, places[done:], request.gather, remaining, dirty=dirty, evict=evict)

        while done < len(places) and (written := self._dram.attempt(write, remaining)):
            request.report(written.places, Status.OK, "dram")
            done += len(written.places)
            if written.met_dirty:
                self._writeback.make_way(remaining)
            elif not written.places:
                break
        return done

    def _write_disk(self, request: Request, blocks: Blocks, places: Sequence[int], earlier: int) -> int:
        """Store leading `places` straight on the disk, but not so many that they evict the `earlier` ones."""
        remaining = _clock(request)

        def write(disk: Disk) -> int:
            done = 0
            for batch in blocks.batches(
                places[: max(0, disk.usable_bytes() // blocks.slot - earlier)], staging.BATCH_BYTES
            ):
                stored = disk.safe(blocks, batch, remaining)
                if waiting := [place for place in batch if place not in stored]:
                    with staging.staged(blocks, waiting) as staged:
                        crcs = dict(zip(waiting, request.gather(waiting, staged.addresses(waiting)), strict=True))
                        stored.update(disk.append(blocks, crcs, staged, remaining, evict=not request.transient))
                request.report(sorted(stored), Status.OK, "disk")
                if len(stored) < len(batch):
                    break
                done += len(batch)
            return done

        return self._disk.attempt(write, remaining) or 0

    def _raise_if_all_down(self) -> None:
        outages = [handle.outage for handle in (self._dram, self._disk) if handle.enabled]
        if all(outages):
            raise OSError("; ".join(filter(None, outages)) or "the store is closed")


def _clock(request: Request) -> Clock:
    return lambda: request.remaining
