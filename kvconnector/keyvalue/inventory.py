"""Counts and verifies the objects of a key-value store for the commands."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from kvconnector.backend import BlockCount, Inventory, Scope, Status, dates, own_blocks
from kvconnector.base import clock
from kvconnector.base.lazy import cached_property
from kvconnector.keys.layout import MAX_BLOCK_BYTES
from kvconnector.keyvalue import objects
from kvconnector.keyvalue.caller import Caller
from kvconnector.keyvalue.staging import Staging
from kvconnector.settings import Settings

if TYPE_CHECKING:
    from kvconnector.keyvalue.backend import KeyValueBackend

_PAGE_NAMES = 1024
_BATCH_BYTES = 32 << 20
_DATE_SIZE = own_blocks.DATE_BYTES + objects.TRAILER_BYTES
_OWN_SIZES = {
    _DATE_SIZE,
    *(size + objects.TRAILER_BYTES for size in (own_blocks.CLAIM_BYTES, own_blocks.CATALOG_BYTES)),
}


class KeyValueInventory(Inventory):
    """Answers for the objects of one namespace. A name does not say its scope, so no count has one.

    The core's claims, dates and catalog are not counted as blocks, unless `verify` finds one of them damaged.
    """

    def __init__(self, settings: Settings, open_backend: Callable[[], KeyValueBackend], can_list: bool) -> None:
        super().__init__(settings.backend)
        self._settings, self._open_backend, self._can_list = settings, open_backend, can_list

    def usage(self) -> Iterator[BlockCount]:
        with closing(Caller(self._settings.timeout)) as caller:
            for page in self._pages(caller):
                sizes = [size for size in page.values() if size not in _OWN_SIZES]
                yield BlockCount(None, len(sizes), sum(sizes))

    def verify(self, drop: bool) -> Iterator[BlockCount]:
        with closing(Caller(self._settings.timeout)) as caller:
            for page in self._pages(caller):
                for size, alike in itertools.groupby(sorted(page, key=page.__getitem__), page.__getitem__):
                    yield self._verify_alike(caller, list(alike), size, drop)

    def verify_keys(self, scope: Scope, keys: Sequence[bytes]) -> list[Status]:
        is_ours = scope.namespace == self._settings.namespace
        prefix = self._backend.name_prefix if is_ours else objects.name_prefix(scope.namespace)
        with closing(Caller(self._settings.timeout)) as caller:
            return self._check(caller, [prefix + key.hex() for key in keys], scope.layout.block_bytes, Status.CORRUPT)

    def expire(self) -> Iterator[BlockCount]:
        """Delete each block whose date is old or missing, and each old date."""
        if not (self._can_list and self._backend.can_remove):
            yield from super().expire()
        backend, oldest = self._backend, clock.oldest(self._settings.max_age)
        with closing(Caller(self._settings.timeout)) as caller:
            for page in self._pages(caller):
                dated_by = {name: name for name, size in page.items() if size == _DATE_SIZE}
                if blocks := [name for name, size in page.items() if size not in _OWN_SIZES]:
                    job, _ = dates.job(self._settings.namespace, [objects.key_of(name) for name in blocks])
                    dated_by |= zip(blocks, (backend.name_prefix + key.hex() for key in job.keys), strict=True)
                born = self._read_dates(caller, list(set(dated_by.values())))
                if old := [name for name, date in dated_by.items() if born.get(date, clock.UNKNOWN) < oldest]:
                    caller.call(lambda: backend.delete(old, caller.seconds))
                    sizes = [page[name] for name in old if page[name] != _DATE_SIZE]
                    yield BlockCount(None, len(sizes), sum(sizes))

    def _read_dates(self, caller: Caller, names: Sequence[str]) -> dict[str, int]:
        return {
            name: int(np.frombuffer(value, dates.DATE, 1)["born"][0])
            for name, value, status in self._read(caller, names, own_blocks.DATE_BYTES)
            if status is Status.OK and objects.is_intact(name, value)
        }

    @cached_property
    def _backend(self) -> KeyValueBackend:
        return self._open_backend()

    @cached_property
    def _staging(self) -> Staging:
        return Staging(2, _BATCH_BYTES, self._backend.allocate, self._backend.quarantine)

    def _pages(self, caller: Caller) -> Iterator[dict[str, int]]:
        """Yield the sizes of the namespace's objects by name, a bounded number at a time."""
        if not self._can_list:
            raise NotImplementedError("it cannot list its blocks, so they cannot be counted or verified")
        backend = self._backend
        listing = caller.call(lambda: iter(backend.list_object_sizes(backend.name_prefix, caller.seconds)))
        while page := caller.call(lambda: dict(itertools.islice(listing, _PAGE_NAMES))):
            yield {name: size for name, size in page.items() if objects.is_block_name(name, backend.name_prefix)}

    def _verify_alike(self, caller: Caller, names: list[str], size: int, drop: bool) -> BlockCount:
        """Check objects of one size. One that was evicted or rewritten after it was listed is left out."""
        if 0 < (block_bytes := size - objects.TRAILER_BYTES) <= MAX_BLOCK_BYTES:
            statuses = self._check(caller, names, block_bytes, other_size=Status.MISS)
        else:
            statuses = [Status.CORRUPT] * len(names)
        bad = [name for name, status in zip(names, statuses, strict=True) if status is Status.CORRUPT]
        if drop and bad:
            if not self._backend.can_remove:
                raise OSError(f"{self.tier} has damaged blocks and cannot delete them: the next save overwrites each")
            caller.call(lambda: self._backend.delete(bad, caller.seconds))
        blocks = len(bad) + (0 if size in _OWN_SIZES else statuses.count(Status.OK))
        return BlockCount(None, blocks, blocks * size, len(bad))

    def _check(self, caller: Caller, names: Sequence[str], block_bytes: int, other_size: Status) -> list[Status]:
        """Read each object, and return OK, MISS or CORRUPT for it. One that has another size gets `other_size`."""
        return [_verdict(*each, other_size) for each in self._read(caller, names, block_bytes)]

    def _read(self, caller: Caller, names: Sequence[str], size: int) -> Iterator[tuple[str, memoryview, Status]]:
        """Yield each object for a block of `size` bytes with its status. A value is valid only until the next."""
        backend = self._backend
        with self._staging.batches(size, range(len(names)), caller.seconds) as batches:
            for batch in batches:
                some = [names[place] for place in batch.places]
                caller.call(lambda: batch.transfer(backend.get, some, caller.seconds))  # noqa: B023 - called at once
                yield from zip(some, batch.values, batch.statuses, strict=True)


def _verdict(name: str, value: memoryview, status: Status, other_size: Status) -> Status:
    if status is Status.CORRUPT:
        return other_size
    return Status.CORRUPT if status is Status.OK and not objects.is_intact(name, value) else status
