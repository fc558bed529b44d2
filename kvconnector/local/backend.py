"""Implements the backend contract on top of the DRAM tier and the disk tier."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from kvconnector.backend import Backend, Request, Scope, Status
from kvconnector.base.errors import ConfigError
from kvconnector.local import staging
from kvconnector.local.blocks import Blocks, clock_of, scope_id, within
from kvconnector.local.claims import record
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram.allocation import Evict
from kvconnector.local.dram.ranking import Access, Verb
from kvconnector.local.dram.store import Dram, Written
from kvconnector.local.folder import Folder
from kvconnector.local.index import tables
from kvconnector.local.inventory import TierInventory
from kvconnector.local.prefetch import Prefetcher
from kvconnector.local.reader import Reader
from kvconnector.local.recovery import RecoveringStore, raise_if_all_down
from kvconnector.local.writeback import BRIEF_SECONDS, Writeback
from kvconnector.settings import Settings

_WRITE_BYTES = 128 << 20
_OPEN_SECONDS = 4.0
_CLEAR_SECONDS = 280.0


class LocalBackend(Backend):
    """Serves each request from DRAM and disk. If one tier fails, the fault is counted and the other tier is used."""

    can_remove = lists_scopes = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        _tier_sizes(settings)
        dram, disk = Folder.of(settings, "dram"), Folder.of(settings, "disk")
        disk_id = 0 if settings.disk_size == 0 else disk.id
        self._dram = RecoveringStore(
            Dram, dram, settings.dram_size, self.count_fault, disk=disk_id, eviction=settings.eviction
        )
        self._disk = RecoveringStore(Disk, disk, settings.disk_size, self.count_fault)
        self._dram.open(within(_OPEN_SECONDS))
        self._disk.open(within(_OPEN_SECONDS))
        raise_if_all_down(self._dram, self._disk)
        self._writeback = Writeback(self._dram, self._disk)
        self._reader = Reader(self._dram, self._disk, self._writeback)
        self._prefetcher = Prefetcher(self._dram, self._reader, self._writeback)

    def lookup(self, request: Request) -> None:
        for in_dram, on_disk in self._reader.locate(request, Blocks.of(request)):
            request.report(list(in_dram), Status.OK, "dram")
            request.report(list(on_disk), Status.OK, "disk")

    def load(self, request: Request) -> None:
        access, damaged, located = Access.of(request, Verb.LOAD), False, False
        # The load continues after a corrupt block. Corruption is found only by reading, and a later save replaces only
        # the blocks that are known to be corrupt.
        for in_dram, on_disk in self._reader.locate(request, access.blocks):
            if in_dram or on_disk:
                access.found, located = max([*in_dram, *on_disk]) + 1, True
            good, bad = self._reader.read_dram(request, access.blocks, in_dram)
            rest = sorted({*in_dram, *on_disk} - set(good))
            recovered, bad_on_disk = self._reader.read_disk(request, access, rest, request.scatter)
            corrupt = {*bad, *bad_on_disk} - set(recovered)
            request.report(sorted(corrupt), Status.CORRUPT)
            if bad and not corrupt:
                self.count_fault("corrupt", "a block in DRAM was damaged, and was read from the disk instead")
            damaged = damaged or bool(bad or corrupt)
        if damaged:
            self._writeback.commit_deferred(within(BRIEF_SECONDS, clock_of(request)))
        self._prefetcher.note_load(access)
        if located and not request.transient:
            self._writeback.note_access(access)

    def save(self, request: Request) -> None:
        access, remaining = Access.of(request, Verb.SAVE), clock_of(request)
        blocks = access.blocks
        overflow = 0  # blocks that went straight to the disk
        for wanted in blocks.batches(request.wanted):
            known = self._dram.find(blocks, wanted, remaining)
            request.report(list(known), Status.OK, "dram")
            while access.found in known:
                access.found += 1
            waiting = [place for place in wanted if place not in known]
            while waiting and not overflow:
                batch = waiting[: max(1, _WRITE_BYTES // blocks.slot)]
                waiting = waiting[(written := self._write_dram(request, access, batch)) :]
                if written < len(batch):
                    break
            written = self._write_disk(request, blocks, waiting, overflow) if waiting else 0
            overflow += written
            if written < len(waiting):
                raise_if_all_down(self._dram, self._disk)
                request.report(waiting[written:], Status.FULL)
                break
        if not request.transient:
            self._writeback.note_access(access)

    def remove(self, request: Request) -> None:
        blocks, remaining = Blocks.of(request), clock_of(request)

        def remove_from(store: Dram | Disk) -> None:
            store.schedule_removal(list(store.find(blocks, request.wanted, remaining).values()))
            store.commit_deferred(remaining)

        self._dram.attempt(remove_from, remaining)
        if not request.transient:  # a transient block is never written back, so there is no copy to cancel
            self._disk.attempt(lambda disk: disk.count_removal(remaining), remaining)
        self._disk.attempt(remove_from, remaining)
        request.report(request.wanted, Status.OK)

    def prefetch(self, request: Request) -> None:
        self._prefetcher.prefetch(request)

    def time_limit(self, operation: str) -> float | None:
        return self.settings.prefetch_timeout if operation == "prefetch" else None

    def clear(self) -> bool:
        remaining = within(_CLEAR_SECONDS)

        def clear(store: Dram | Disk) -> bool:
            while remaining():  # in batches, so that running engines can take the write lock in between
                with store.database.writing(remaining) as txn:
                    tables.prune_scopes(txn)
                    entries = tables.in_namespace(txn, self.settings.namespace)
                store.schedule_removal(entries)
                store.commit_deferred(remaining)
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

    @classmethod
    def open_inventories(cls, settings: Settings, open_backend: Callable[[], Backend]) -> list[TierInventory]:
        return [TierInventory(Folder.of(settings, tier), size) for tier, size in _tier_sizes(settings).items()]

    def record_claims(self, claims: Mapping[str, str], scopes: Sequence[Scope], seconds: float) -> bool:
        remaining = within(seconds)

        def look(store: Dram | Disk) -> tuple[Path, bool]:
            with store.database.reading(remaining) as txn:
                return store.store.parent, any(tables.holds(txn, scope_id(scope.digest)) for scope in scopes)

        seen = [found for found in (self._dram.attempt(look, remaining), self._disk.attempt(look, remaining)) if found]
        if len(seen) < self._dram.enabled + self._disk.enabled:
            return False  # the failed tier may hold a claim by another digest
        # The claim is recorded even in an empty store, because an engine of an older release may be about to fill it.
        return record([folder for folder, _ in seen], claims) and any(holds for _, holds in seen)

    def _write_dram(self, request: Request, access: Access, places: Sequence[int]) -> int:
        """Store as many leading `places` in DRAM as possible, and return how many.

        If the blocks that must be evicted are not on the disk yet, they are written there first.
        """
        remaining, done = clock_of(request), 0
        dirty = self._disk.enabled and not request.transient

        def write(dram: Dram) -> Written:
            evict = Evict.NONE if request.transient else Evict.CLEAN if self._writeback.is_keeping_up() else Evict.ANY
            return dram.write(access, places[done:], request.gather, remaining, dirty=dirty, evict=evict)

        while done < len(places) and (written := self._dram.attempt(write, remaining)):
            request.report(written.places, Status.OK, "dram")
            done += len(written.places)
            if written.blocked_by_dirty and remaining():
                self._writeback.flush_next_victims(remaining)
            elif not written.places:
                break
        return done

    def _write_disk(self, request: Request, blocks: Blocks, places: Sequence[int], earlier: int) -> int:
        """Store leading `places` directly on the disk, and return how many.

        `earlier` is the number of blocks that this save has put there already. It stops before it would evict those.
        """
        remaining = clock_of(request)

        def write(disk: Disk) -> int:
            done = 0
            for batch in blocks.batches(
                places[: max(0, disk.usable_bytes() // blocks.slot - earlier)], staging.BATCH_BYTES
            ):
                stored = disk.far_from_eviction(blocks, batch, remaining)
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


def _tier_sizes(settings: Settings) -> dict[str, int | None]:
    """Return the configured size of each tier that is on, DRAM first. Raises `ConfigError` if neither is."""
    sizes = {"dram": settings.dram_size, "disk": settings.disk_size}
    if not (enabled := {tier: size for tier, size in sizes.items() if size != 0}):
        raise ConfigError(
            "KVC_DRAM_SIZE and KVC_DISK_SIZE are both 0, which leaves the local backend no tier: raise one"
        )
    return enabled
