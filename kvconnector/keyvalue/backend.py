"""Implements lookups, loads and saves in terms of a store's exists, get and put."""

import functools
import mmap
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

from kvconnector.backend import Backend, Inventory, Scope
from kvconnector.backend.erasure import Erasure
from kvconnector.backend.request import Request, Status
from kvconnector.base.threads import ThreadPool
from kvconnector.keyvalue import objects
from kvconnector.keyvalue.inventory import KeyValueInventory
from kvconnector.keyvalue.leases import Leases
from kvconnector.keyvalue.notices import ValueNotices
from kvconnector.keyvalue.pipeline import meanwhile, run_concurrently
from kvconnector.keyvalue.recall import Recall
from kvconnector.keyvalue.staging import Batch, Batches, Move, Staging
from kvconnector.settings import Settings

_LOAD_BUFFERS, _LOAD_BATCH = 8, 32 << 20
_SAVE_BUFFERS, _SAVE_BATCH = 4, 16 << 20
_FIRST_PROBE, _LARGEST_PROBE = 32, 1024
_MAX_REMEMBERED = 4096
_TRANSFER_THREADS = 64  # they start only as they are needed
_LAST_RENEWAL = 1.0  # seconds
_KEPT_INTACT = 4  # quarantined buffers that keep their pages, because a put that runs late would otherwise store zeros
_MAP_NORESERVE = 0x4000  # without it, quarantined mappings count as committed memory, and can make a fork fail

_B = TypeVar("_B", bound="KeyValueBackend")

# Never unmapped: a client that kept only the address would crash, or write into whatever was mapped there next.
_quarantined: list[mmap.mmap] = []


class _Use:
    """What one request has met so far."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.end = 0  # one past the last place that succeeded
        self.met_damage = False

    def report(self, places: Sequence[int]) -> None:
        """Report success for `places`, which are in ascending order."""
        if places:
            self.request.report(places, Status.OK)
            self.end = max(self.end, places[-1] + 1)

    def reads_past(self, batch: Batch) -> bool:
        """After damage a load goes on past a miss, or each save would repair just one block of the chain."""
        return Status.MISS not in batch.statuses or self.request.layout.window is not None or self.met_damage


class KeyValueBackend(Backend):
    """A backend over a store of named values. Write `exists`, `get`, `put` and, if the store can, `delete`.

    Each gets a batch of distinct `names` and the `seconds` left, may be called from several threads at once, and raises
    when the store fails. `get` and `put` may be generators, and the statuses that they yield before raising count.
    """

    gets_in_flight = 1
    """How many `get` calls one load may have running, so that their round trips overlap."""
    puts_in_flight = 1
    """How many `put` calls one save may have running."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "can_remove" not in vars(cls) and cls.delete is not KeyValueBackend.delete:
            cls.can_remove = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.name_prefix = objects.name_prefix(settings.namespace)
        """The prefix of this namespace's names, and of no others. Names hold only a-z, 0-9 and hyphens."""
        self.__loading = Staging(_LOAD_BUFFERS, _LOAD_BATCH, self.allocate, self.quarantine)
        self.__saving = Staging(_SAVE_BUFFERS, _SAVE_BATCH, self.allocate, self.quarantine)
        self.__undeleted: deque[str] = deque(maxlen=_MAX_REMEMBERED)  # damaged, and the store failed to delete them
        self.__transfers = ThreadPool("transfer", _TRANSFER_THREADS, _TRANSFER_THREADS)
        has_leases = type(self).renew_leases is not KeyValueBackend.renew_leases
        self.__leases = Leases(self.__renew, settings.timeout) if has_leases else None
        can_clear = type(self).clear is not Backend.clear and self.can_remove
        self.__recall = Recall(ValueNotices(self, self.__saving)) if can_clear else None

    @abstractmethod
    def exists(self, names: Sequence[str], seconds: float) -> Iterable[bool]:
        """Say which names have a value."""

    @abstractmethod
    def get(self, names: Sequence[str], buffers: Sequence[memoryview], seconds: float) -> Iterable[Status]:
        """Fill each buffer with its name's value, and return OK, MISS, or CORRUPT for a value of another size."""

    @abstractmethod
    def put(self, names: Sequence[str], buffers: Sequence[memoryview], seconds: float) -> Iterable[Status]:
        """Store each buffer under its name, and return OK for it once any client can read it, or FULL.

        An existing value must be overwritten, unless the backend has `delete`.
        """

    def delete(self, names: Sequence[str], seconds: float) -> None:
        """Remove those of `names` that exist. Without this, every save writes all its blocks, damaged or not."""
        raise NotImplementedError

    def list_object_sizes(self, prefix: str, seconds: float) -> Iterable[tuple[str, int]]:
        """Yield the name and the size in bytes of each value whose name begins with `prefix`, once and in any order.

        This is optional, and lets `kvconnector stats` and `verify` cover the store. `seconds` is the timeout for each
        request to the store. Values may come and go meanwhile. To refuse, raise `NotImplementedError` with the reason.
        """
        raise NotImplementedError

    def renew_leases(self, groups: Sequence[Sequence[str]], seconds: float) -> None:
        """Mark the names in `groups` as used, one group after another. A name without a value is no error.

        This is optional, for a store that evicts what was used least recently. It is called in the background after
        chains were used, with their tails in the first groups and their heads in the last. Its errors are ignored.
        """
        raise NotImplementedError

    def allocate(self, size: int) -> mmap.mmap:
        """Return `size` bytes of new staging memory, from which the buffers of `get` and `put` are cut.

        Override it to share the memory with another process or to register it. It is each buffer's `obj`.
        """
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)

    def quarantine(self, memory: mmap.mmap) -> None:
        """Dispose of staging memory that is no longer used, but that a failed call may still read or write."""
        _quarantined.append(memory)
        for recent in _quarantined[-64:-_KEPT_INTACT]:  # repeatedly, as a late write brings pages back
            with suppress(OSError):  # locked pages cannot be released
                recent.madvise(mmap.MADV_DONTNEED)

    def lookup(self, request: Request) -> None:
        # In some stores `exists` protects an object from eviction, so few names beyond the first miss are asked for.
        first, step = 0, _FIRST_PROBE
        with self.__using(request) as used:
            while places := request.wanted[first : first + step]:
                used.report(found := self.__stored(request, places))
                if len(found) < len(places) and request.layout.window is None:
                    return
                first, step = first + step, min(2 * step, _LARGEST_PROBE)

    def load(self, request: Request) -> None:
        size, in_flight = request.layout.block_bytes, self.gets_in_flight
        with (
            self.__using(request) as used,
            self.__loading.batches(size, request.wanted, request.remaining, in_flight) as batches,
        ):
            if in_flight > 1 and batches.count > 1:
                self.__load_concurrently(used, batches)
            else:
                self.__load_in_turn(used, batches)

    def save(self, request: Request) -> None:
        with self.__using(request) as used:
            places = self.__lacking(used) if self.can_remove else request.wanted
            if not places:
                return
            take_back = functools.partial(self.__delete_keys, request.keys, places)
            with self.__recall.saving(request, take_back) if self.__recall else nullcontext():
                if self.puts_in_flight > 1:
                    places = self.__save_concurrently(used, places)
                if places:
                    self.__save_in_turn(used, places)

    def remove(self, request: Request) -> None:
        for places in _slices(request.wanted):
            self.delete(self.__names(request, places), request._seconds())
            request.report(places, Status.OK)

    @classmethod
    def open_inventories(cls: type[_B], settings: Settings, open_backend: Callable[[], _B]) -> Sequence[Inventory]:
        can_list = cls.list_object_sizes is not KeyValueBackend.list_object_sizes
        return [KeyValueInventory(settings, open_backend, can_list)]

    def _announce(self, erasure: Erasure, scopes: Sequence[Scope]) -> None:
        if self.__recall:
            self.__recall.announce(erasure, scopes)

    def drain(self, seconds: float) -> bool:
        if self.__recall:
            self.__recall.flush()
        if self.__leases:
            self.__leases.flush(min(seconds, _LAST_RENEWAL))
        return False

    def close(self) -> None:
        if self.__recall:
            self.__recall.close()
        if self.__leases:
            self.__leases.close()
        self.__transfers.close()
        self.__loading.close()
        self.__saving.close()

    @contextmanager
    def __using(self, request: Request) -> Iterator[_Use]:
        used = _Use(request)
        try:
            yield used
        finally:
            if self.__leases and used.end and request.layout.window is None:
                self.__leases.record_use(request.keys[: used.end], request.parent)

    def __delete_keys(self, keys: Sequence[bytes], places: Sequence[int]) -> None:
        for some in _slices(places):
            self.delete([self.name_prefix + keys[place].hex() for place in some], self.settings.timeout)

    def __renew(self, groups: Sequence[Sequence[bytes]], seconds: float) -> None:
        self.renew_leases([[self.name_prefix + key.hex() for key in group] for group in groups], seconds)

    def __load_in_turn(self, used: _Use, batches: Batches) -> None:
        request, unpack = used.request, functools.partial(self.__unpack, used)
        arrived: Batch | None = None
        try:
            for batch in batches:
                previous, arrived = arrived, batch
                with meanwhile(unpack, previous):
                    self.__move(self.get, request, batch)
                if Status.MISS in batch.statuses and request.layout.window is None:
                    arrived = None
                    unpack(batch)
                    if not used.reads_past(batch):
                        return
        finally:
            if arrived:
                unpack(arrived)

    def __load_concurrently(self, used: _Use, batches: Batches) -> None:
        def finish(batch: Batch) -> bool:
            self.__unpack(used, batch)
            return used.reads_past(batch)

        get = functools.partial(self.__move, self.get, used.request)
        run_concurrently(self.__transfers, batches, lambda _: None, get, finish)

    def __save_in_turn(self, used: _Use, places: Sequence[int]) -> None:
        request, pack = used.request, functools.partial(_pack, used.request)
        with self.__saving.batches(request.layout.block_bytes, places, request.remaining) as batches:
            if batch := next(batches.remaining, None):
                pack(batch)
            while batch:
                with meanwhile(pack, following := next(batches.remaining, None)):
                    try:
                        self.__move(self.put, request, batch)
                    finally:
                        used.report(batch.having(Status.OK))
                        request.report(batch.having(Status.FULL), Status.FULL)
                if Status.FULL in batch.statuses and request.layout.window is None:
                    return
                batch = following

    def __save_concurrently(self, used: _Use, places: Sequence[int]) -> Sequence[int]:
        """Save with several batches in flight, and return the places that are left to save one batch at a time.

        Where the store fills up, a later block may have taken the room that an earlier one needed. It gives that back.
        """
        request = used.request
        refused: list[int] = []
        overtakers: list[int] = []
        left = set(places)

        def finish(batch: Batch) -> bool:
            if request.layout.window is None:
                refused.extend(batch.having(Status.FULL))
            else:
                request.report(batch.having(Status.FULL), Status.FULL)
            stored = batch.having(Status.OK)
            if refused and self.can_remove:
                overtakers.extend(place for place in stored if place > refused[0])
                stored = [place for place in stored if place < refused[0]]
            used.report(stored)
            left.difference_update(stored)
            return not refused

        size, put = request.layout.block_bytes, functools.partial(self.__move, self.put, request)
        with self.__saving.batches(size, places, request.remaining, self.puts_in_flight) as batches:
            if batches.count == 1:
                return places
            run_concurrently(self.__transfers, batches, functools.partial(_pack, request), put, finish)
        if not overtakers:
            request.report(refused, Status.FULL)
            return []
        # Another writer may have stored the refused blocks since, and have reported the later ones as stored.
        found = {place for some in _slices(refused) for place in self.__stored(request, some)}
        gap = min(set(refused) - found, default=max(overtakers))
        for some in _slices([place for place in overtakers if place > gap]):
            self.delete(self.__names(request, some), request._seconds())
        return sorted(left)

    def __names(self, request: Request, places: Sequence[int]) -> list[str]:
        keys = request.keys
        return [self.name_prefix + keys[place].hex() for place in places]

    def __stored(self, request: Request, places: Sequence[int]) -> list[int]:
        answers = list(self.exists(self.__names(request, places), request._seconds()))
        if len(answers) != len(places):
            raise ValueError(f"`exists` gave {len(answers)} answers for {len(places)} names")
        return [place for place, found in zip(places, answers, strict=True) if found]

    def __lacking(self, used: _Use) -> list[int]:
        """Report the blocks that need no writing, and return the others."""
        request, lacking = used.request, []
        for places in _slices(request.wanted):
            if self.__undeleted and (names := set(self.__undeleted.copy()).intersection(self.__names(request, places))):
                self.delete(sorted(names), request._seconds())
                for name in names:
                    with suppress(ValueError):  # another save was quicker
                        self.__undeleted.remove(name)
            used.report(found := self.__stored(request, places))
            lacking += sorted(set(places).difference(found))
        return lacking

    def __move(self, method: Move, request: Request, batch: Batch) -> None:
        batch.transfer(method, self.__names(request, batch.places), request._seconds())

    def __unpack(self, used: _Use, batch: Batch) -> None:
        """Copy a batch to the engine, verifying it, and delete its damaged objects so that any save replaces them."""
        request, places, addresses, checksums = used.request, [], [], []
        for at, status in enumerate(batch.statuses):
            if status is Status.OK and (checksum := objects.checksum_of(batch.values[at])) is not None:
                places.append(batch.places[at])
                addresses.append(batch.addresses[at])
                checksums.append(checksum)
        verdicts = request.scatter(places, addresses, checksums) if places else []
        good = [place for place, intact in zip(places, verdicts, strict=True) if intact]
        bad = sorted(set(batch.having(Status.OK) + batch.having(Status.CORRUPT)).difference(good))
        used.report(good)
        request.report(bad, Status.CORRUPT)
        used.met_damage |= bool(bad)
        if bad and self.can_remove:
            names = self.__names(request, bad)
            try:
                self.delete(names, request._seconds())
            except Exception as error:  # noqa: BLE001 - the store's client; the load itself can go on
                self.__undeleted.extend(set(names).difference(self.__undeleted.copy()))
                self.count_fault(
                    "delete", f"a damaged block could not be deleted: {error}; run `kvconnector verify --drop`"
                )


def _pack(request: Request, batch: Batch) -> None:
    for value, checksum in zip(batch.values, request.gather(batch.places, batch.addresses), strict=True):
        objects.seal(value, checksum)


def _slices(places: Sequence[int]) -> Iterator[Sequence[int]]:
    return (places[first : first + _LARGEST_PROBE] for first in range(0, len(places), _LARGEST_PROBE))
