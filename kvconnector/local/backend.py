"""Implements the backend contract on top of the DRAM tier and the disk tier."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import numpy as np

from kvconnector.backend import Backend, Inventory, Occupancy, Request, Scope, Status, encryption
from kvconnector.backend.inventory import Pinned
from kvconnector.base.errors import ConfigError
from kvconnector.base.threads import in_background
from kvconnector.local import occupancy, samples, staging
from kvconnector.local.access import Access, Verb
from kvconnector.local.blocks import Blocks, clock_of, scope_id, wanted_places, within
from kvconnector.local.capacity import Wish
from kvconnector.local.change_feed import JournalFeed
from kvconnector.local.claims import record
from kvconnector.local.clearing import erase_namespace
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram.allocation import Evict
from kvconnector.local.dram.store import Dram, Written
from kvconnector.local.entries import NO_ENTRIES, leading, without
from kvconnector.local.expiry import Expiry
from kvconnector.local.folder import Folder
from kvconnector.local.index import tables, upgrade
from kvconnector.local.other_users import visible_in
from kvconnector.local.pinning import Pinning
from kvconnector.local.prefetch import Prefetcher
from kvconnector.local.reader import Load, Reader
from kvconnector.local.recovery import RecoveringStore, raise_if_all_down
from kvconnector.local.writeback import BRIEF_SECONDS, Writeback
from kvconnector.memory.kernel import Int64s
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import logger, printable

_WRITE_BYTES = 256 << 20
_OPEN_SECONDS = 4.0
_HUNG_SECONDS = 5.0


class LocalBackend(Backend):
    """Serves each request from DRAM and disk. If one tier fails, the fault is counted and the other tier is used."""

    can_remove = lists_scopes = _keeps_dates = _encrypts = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        _enabled_tiers(settings)
        dram, disk = Folder.of(settings, "dram"), Folder.of(settings, "disk")
        self._keys = encryption.keys_of(settings)
        self._disk = RecoveringStore(Disk, disk, Wish.of(settings, "disk"), self.count_fault, keys=self._keys)
        self._disk_opening: Future[None] | None = None
        disk_id = self._open_disk(disk) if self._disk.enabled else 0
        if disk_id and self._keys:  # so that only a process with the same key writes these blocks back
            disk_id += 1 << 49 | int(self._keys[0].id, 16) << 17
        self._dram = RecoveringStore(
            Dram, dram, Wish.of(settings, "dram"), self.count_fault, disk=disk_id, eviction=settings.eviction
        )
        self._dram.open(within(_OPEN_SECONDS))
        raise_if_all_down(self._dram, self._disk)
        for cause in filter(None, (self._dram.given_up, self._disk.given_up)):
            logger.warning("%s", printable(cause))
        expiry = Expiry(settings, self._dram, self._disk)
        self._writeback = Writeback(self._dram, self._disk, expiry, stands=not self.lookup_only)
        self._reader = Reader(self._dram, self._disk, self._writeback)
        self._prefetcher = Prefetcher(self._dram, self._reader, self._writeback, settings)
        self._sampler = samples.Sampler(lambda: self._dram.folder, settings.eviction)

    def describe(self) -> str:
        encrypted = f", encrypted with key {self._keys[0].id}" if self._keys and self._disk.enabled else ""
        return f"{self._dram.describe()}, {self._disk.describe()}{encrypted}"

    def lookup(self, request: Request) -> None:
        blocks, wanted, remaining = Blocks.of(request, self.settings), request.wanted, clock_of(request)
        rest = wanted  # from the first place that DRAM lacks
        for first, end in self._dram.attempt(lambda dram: dram.stored(blocks, wanted, remaining), remaining) or ():
            if first == rest[0]:
                rest = rest[end - first :]
            elif not blocks.windowed:
                break
            request.report(range(first, end), Status.OK, "dram")

        def look_further() -> None:
            if not (blocks.windowed or self._disk.find(blocks, np.array(rest[:1]), remaining)):
                raise_if_all_down(self._dram, self._disk)
                return
            for in_dram, on_disk in self._reader.locate(blocks, np.array(rest), remaining):
                request.report(in_dram.places, Status.OK, "dram")
                request.report(on_disk.places, Status.OK, "disk")

        self._continue(request, look_further if rest else None)

    def load(self, request: Request) -> None:
        load, places = Load(request, Access.of(request, Verb.LOAD, self.settings)), wanted_places(request)
        blocks, remaining = load.access.blocks, clock_of(request)
        # The load continues after a corrupt block. Corruption is found only by reading, and a later save replaces only
        # the blocks that are known to be corrupt.
        for entries in self._reader.in_dram(blocks, places, remaining):
            self._reader.read_dram(load, entries)

        def load_the_rest() -> None:
            # A block that failed in DRAM counts as found, so that the blocks after it are not left out.
            self._reader.read_disk(load, rest[load.corrupt[rest]])
            for in_dram, on_disk in self._reader.locate(blocks, rest[~load.corrupt[rest]], remaining):
                self._reader.read_dram(load, in_dram)
                self._reader.read_disk(load, np.union1d(in_dram.places[~load.loaded[in_dram.places]], on_disk.places))
            self._end_load(load)

        if self._dram.enabled:
            self._sampler.note(request, is_load=True)
        rest = places[~load.loaded[places]]
        if not self._continue(request, load_the_rest if len(rest) else None):
            self._end_load(load)

    def save(self, request: Request) -> None:
        access, remaining = Access.of(request, Verb.SAVE, self.settings), clock_of(request)
        if request.awaited and not access.saves_output:
            access.hold_seconds = self.settings.prefetch_timeout
        blocks = access.blocks
        overflow = 0  # blocks that went straight to the disk
        for wanted in blocks.batches(wanted_places(request)):
            ask = partial(Dram.already_saved, access=access, places=wanted, remaining=remaining)
            if len(known := (self._dram.attempt(ask, remaining) or NO_ENTRIES).places):
                request.report(known, Status.OK, "dram")
                access.found += leading(np.arange(access.found, access.found + len(known)), known)
            waiting = without(wanted, known)
            while len(waiting) and not overflow:
                batch = waiting[: max(1, _WRITE_BYTES // blocks.slot)]
                waiting = waiting[(written := self._write_dram(request, access, batch)) :]
                if written < len(batch):
                    break
            uses_disk = len(waiting) and not self._avoids_disk(request)
            written = self._write_disk(request, blocks, waiting, overflow) if uses_disk else 0
            overflow += written
            if written < len(waiting):
                raise_if_all_down(self._dram, self._disk)
                request.report(waiting[written:], Status.FULL)
                break
        if access.hold_seconds and access.hold_id is None:
            self._dram.attempt(lambda dram: dram.hold(access, remaining), remaining)
        if not request.transient:
            self._writeback.note_access(access)
        if self._dram.enabled:
            self._sampler.note(request, is_load=False)

    def remove(self, request: Request) -> None:
        blocks, places, remaining = Blocks.of(request, self.settings), wanted_places(request), clock_of(request)

        def remove_from(store: Dram | Disk) -> int:
            removed = 0
            for _ in range(2 * max(1, len(self._keys))):  # the disk can hold a second copy, under each key
                store.to_remove.add(serials := store.find(blocks, places, remaining).serials)
                store.commit_deferred(remaining)
                removed += len(serials)
            return removed

        in_dram = self._dram.attempt(remove_from, remaining)
        # A transient block is never written back, so it has no copy to cancel, and is in one tier only.
        if not request.transient:
            self._disk.attempt(lambda disk: disk.count_removal(remaining), remaining)
        if not request.transient or (in_dram != len(places) and not self._avoids_disk(request)):
            self._disk.attempt(remove_from, remaining)
        request.report(request.wanted, Status.OK)

    def prefetch(self, request: Request) -> None:
        self._prefetcher.prefetch(request)

    def time_limit(self, operation: str) -> float | None:
        return self.settings.prefetch_timeout if operation == "prefetch" else None

    def clear(self) -> bool:
        return erase_namespace(self._enabled(), self.settings, self.count_fault)

    def drain(self, seconds: float) -> bool:
        return self._writeback.drain(seconds)

    def close(self) -> None:
        self._writeback.stop()
        self._sampler.close()
        self._dram.close()
        self._disk.close()

    @classmethod
    def open_inventories(cls, settings: Settings, open_backend: Callable[[], Backend]) -> list[Inventory]:
        tiers = _enabled_tiers(settings)
        return [each for tier in tiers for each in visible_in(Folder.of(settings, tier), settings)]

    @classmethod
    def occupancy_readers(cls, settings: Settings) -> dict[str, Callable[[], list[Occupancy]]]:
        return {tier: partial(occupancy.read, Folder.of(settings, tier)) for tier in _enabled_tiers(settings)}

    def record_claims(self, claims: Mapping[str, str], scopes: Sequence[Scope], seconds: float) -> bool:
        remaining = within(seconds)

        def holds_any(store: Dram | Disk) -> bool:
            with store.database.reading(remaining) as txn:
                return any(tables.holds(txn, scope_id(scope.digest)) for scope in scopes)

        tiers = self._enabled()
        if None in (seen := [tier.attempt(holds_any, remaining) for tier in tiers]):
            return False  # the failed tier may hold a claim by another digest
        # The claim is recorded even in an empty store, because an engine of an older release may be about to fill it.
        return record([tier.folder for tier in tiers], claims) and any(seen)

    def _pin(self, chains: Sequence[Request], is_pinned: bool) -> list[Pinned]:
        wanted = [(Access.of(request, Verb.PREFETCH, self.settings), wanted_places(request)) for request in chains]
        return Pinning(self._dram, self._disk, self._reader, self._writeback).run(
            wanted, is_pinned, clock_of(chains[0])
        )

    def _change_feeds(self) -> list[JournalFeed]:
        return [JournalFeed(tier) for tier in self._enabled()]

    def _enabled(self) -> list[RecoveringStore[Any]]:
        return [tier for tier in (self._dram, self._disk) if tier.enabled]

    def _preallocate(self, size: int) -> bool | str:
        remaining = within(_OPEN_SECONDS)
        progress = self._dram.attempt(lambda dram: dram.preallocate(size, remaining), remaining)
        raise_if_all_down(self._dram)
        return progress or False

    def _open_disk(self, folder: Folder) -> int:
        """Open the disk tier, and return its folder's id. If the disk hangs, it is left to open in the background."""
        resolved = [folder]

        def resolve_and_open() -> None:
            resolved.append(folder.resolved())
            self._disk.open(within(_OPEN_SECONDS))

        opening = self._disk_opening = in_background("open-disk", resolve_and_open)
        while not wait([opening], _HUNG_SECONDS).done:
            if not upgrade.is_advancing():
                self.count_fault("timeout", f"{folder.label} does not answer")
                return resolved[-1].id
        opening.result()
        return resolved[-1].id if self._disk.enabled else 0

    def _avoids_disk(self, request: Request) -> bool:
        """Keep warm-up, which goes to the disk when DRAM is full, from failing on a disk that has not answered yet."""
        return request.transient and self._dram.enabled and bool(self._disk_opening and not self._disk_opening.done())

    def _continue(self, request: Request, rest: Callable[[], None] | None) -> bool:
        """Leave the `rest` of a request, which needs the disk, to the disk's threads. Says whether it did."""
        if rest and self._disk.enabled and request._may_read("disk"):
            request.continue_in("disk", rest)
            return True
        raise_if_all_down(self._dram, self._disk)
        return False

    def _end_load(self, load: Load) -> None:
        if load.corrupt.any():
            load.request.report(lost := (load.corrupt & ~load.loaded).nonzero()[0], Status.CORRUPT)
            if not len(lost):
                self.count_fault("corrupt", "a block in DRAM was damaged, and was read from the disk instead")
            self._writeback.commit_deferred(within(BRIEF_SECONDS, clock_of(load.request)))
        if not load.request.transient:
            self._prefetcher.note_load(load.access)
            if load.located:
                self._writeback.note_access(load.access)

    def _write_dram(self, request: Request, access: Access, places: Int64s) -> int:
        """Store as many leading `places` in DRAM as possible, and return how many.

        If the blocks that must be evicted are not on the disk yet, they are written there first.
        """
        remaining, done, born = clock_of(request), 0, request._born(places)
        dirty = self._disk.enabled and not request.transient

        def write(dram: Dram) -> Written:
            evict = Evict.NONE if request.transient else Evict.CLEAN if self._writeback.is_keeping_up() else Evict.ANY
            return dram.write(access, places[done:], born[done:], request.gather, remaining, dirty=dirty, evict=evict)

        while done < len(places) and (written := self._dram.attempt(write, remaining)):
            request.report(places[done : done + written.blocks], Status.OK, "dram")
            done += written.blocks
            if written.blocked_by_dirty and done < len(places) and remaining():
                self._writeback.flush_next_victims(remaining)
            elif not written.blocks:
                break
        return done

    def _write_disk(self, request: Request, blocks: Blocks, places: Int64s, earlier: int) -> int:
        """Store leading `places` directly on the disk, and return how many.

        `earlier` is the number of blocks that this save has put there already. It stops before it would evict those.
        """
        remaining = clock_of(request)

        def write(disk: Disk) -> int:
            done = 0
            room = disk.room_for(blocks, remaining)
            for batch in blocks.batches(places[: max(0, room - earlier)], staging.BATCH_BYTES):
                stored = disk.far_from_eviction(blocks, batch, remaining)
                if len(waiting := without(batch, stored)):
                    with staging.staged(blocks, waiting) as staged:
                        crcs = np.array(request.gather(waiting, staged.addresses(waiting)), dtype=np.int64)
                        born, evict = request._born(waiting), not request.transient
                        added = disk.append(blocks, waiting, crcs, born, staged, remaining, evict=evict)
                    stored = np.union1d(stored, added)
                request.report(stored, Status.OK, "disk")
                if len(stored) < len(batch):
                    break
                done += len(batch)
            return done

        return self._disk.attempt(write, remaining) or 0


def _enabled_tiers(settings: Settings) -> list[str]:
    """Return the tiers that are on, DRAM first. Raises `ConfigError` if neither is."""
    if not (enabled := [tier for tier in ("dram", "disk") if Wish.of(settings, tier).size != 0]):
        raise ConfigError(
            "KVC_DRAM_SIZE and KVC_DISK_SIZE are both 0, which leaves the local backend no tier: raise one"
        )
    return enabled
