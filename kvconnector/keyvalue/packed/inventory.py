"""Counts, verifies and removes a store's packs for the commands."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

from kvconnector.backend import BlockCount, Health, Inventory, Scope, Status, checksum
from kvconnector.backend.erasure import Erasure
from kvconnector.base import clock
from kvconnector.base.buffers import Buffers
from kvconnector.base.lazy import cached_property
from kvconnector.base.parallel import for_each
from kvconnector.base.threads import ThreadPool
from kvconnector.keys.layout import MAX_BLOCK_BYTES
from kvconnector.keyvalue.caller import Caller
from kvconnector.keyvalue.packed import loading, packs
from kvconnector.keyvalue.packed.chain import Chain, Pack, Section
from kvconnector.keyvalue.packed.folder import Folder
from kvconnector.keyvalue.packed.packs import Damaged, Reader
from kvconnector.settings import Settings

if TYPE_CHECKING:
    from kvconnector.keyvalue.packed.backend import PackedBackend

_A = TypeVar("_A")
_T = TypeVar("_T")
_PAGE_NAMES = 1000
_HEADERS_IN_FLIGHT, _PACKS_IN_FLIGHT = 32, 4
_TRIED_FOR_A_DESCRIPTION = 4
_MOST_DESCRIBED = 1 << 20
_BUFFER_BYTES = 128 << 20


class PackInventory(Inventory):
    """Answers for the packs of one namespace. A block that merging has left in two packs is counted twice."""

    can_remove = _knows_salts = True

    def __init__(self, settings: Settings, open_backend: Callable[[], PackedBackend]) -> None:
        super().__init__(settings.backend)
        self._settings, self._open_backend, self._buffers = settings, open_backend, Buffers(_BUFFER_BYTES)

    def scopes(self, limit: int | None = None) -> Iterator[Scope]:
        return (scope for _, scope in itertools.islice(self._folders(), limit) if scope)

    def holds(self, scope: Scope) -> bool:
        return bool(next(self._pages(self._folder_of(scope), 1), None))

    def capacity(self) -> int | None:
        return health.capacity_bytes if (health := self.health()) else None

    def health(self) -> Health | None:
        return self._call(self._backend.health)

    def usage(self) -> Iterator[BlockCount]:
        for folder, scope in self._folders():
            for page in self._pages(folder):
                by_salt: dict[bytes | None, list[BlockCount]] = {}
                for count in self._count(folder, scope, page).values():
                    by_salt.setdefault(count._salt_digest, []).append(count)
                yield from (replace(_total(scope, some), _salt_digest=salt) for salt, some in by_salt.items())

    def remove(self, is_chosen: Callable[[Scope], bool]) -> Iterator[BlockCount]:
        for folder, scope in self._folders():
            # The commands choose None, for packs too damaged to name their scope, when they clear a whole namespace.
            for page in self._pages(folder) if is_chosen(cast(Scope, scope)) else ():
                yield self._delete(folder, scope, self._count(folder, scope, page))

    def expire(self) -> Iterator[BlockCount]:
        for folder, scope in self._folders():
            for page in self._pages(folder):
                yield _total(scope, self._map(partial(_expire, folder, scope), list(page), _PACKS_IN_FLIGHT))

    @contextmanager
    def _erasing(self, erasure: Erasure) -> Iterator[None]:
        scopes = list(filter(erasure.covers, self.scopes())) if erasure.is_model else []
        self._call(lambda: self._backend._announce(erasure, scopes))
        yield

    def _erase(self, erasure: Erasure) -> Iterator[BlockCount]:
        if erasure.salt_digest is None:
            yield from self.remove(erasure.covers)
            return
        for folder, scope in self._folders():
            for page in self._pages(folder) if erasure.covers(scope) else ():
                counts = self._count(folder, scope, page).items()
                # A pack with a damaged header could be anyone's, and is of no use to them.
                chosen = {key: count for key, count in counts if count._salt_digest in (erasure.salt_digest, None)}
                yield self._delete(folder, scope, chosen)

    def _scrub(self) -> None:
        self._call(lambda: self._backend.discard_drafts(self._settings.timeout))

    def verify(self, drop: bool) -> Iterator[BlockCount]:
        for folder, scope in self._folders():
            yield from (self._verify(folder, scope, page, drop) for page in self._pages(folder, 16 * _PACKS_IN_FLIGHT))

    def verify_keys(self, scope: Scope, keys: Sequence[bytes]) -> list[Status]:
        chain, statuses = Chain(self._folder_of(scope), keys), [Status.MISS] * len(keys)

        def read(pack: Pack, reader: Reader) -> None:
            verdicts = list(self._check(chain.folder, reader))
            for place, number in pack.numbers.items():
                statuses[place] = Status.OK if verdicts[number] else Status.CORRUPT

        def walk(section: Section) -> None:
            chain.walk(section, read)
            if section.ends_in_damage:
                statuses[section.reach] = Status.CORRUPT

        self._map(walk, chain.sections(range(len(keys))), _PACKS_IN_FLIGHT)
        return statuses

    @cached_property
    def _backend(self) -> PackedBackend:
        return self._open_backend()

    def _folder(self, name: str, block_bytes: int, scope: Scope | None = None) -> Folder:
        described = packs.compress(scope.description) if scope else b""
        seconds, oldest = self._settings.timeout, clock.oldest(self._settings.max_age)
        return Folder(self._backend, name, block_bytes, described, self._buffers, lambda: seconds, oldest)

    def _folder_of(self, scope: Scope) -> Folder:
        size = scope.layout.block_bytes
        return self._folder(packs.scope_folder(scope.namespace, scope.digest, size), size, scope)

    def _folders(self) -> Iterator[tuple[Folder, Scope | None]]:
        """Yield each folder that has packs, with its scope if one of them says what that is."""
        backend, root = self._backend, packs.namespace_folder(self._settings.namespace)
        for name in self._call(lambda: sorted(backend.list_folders(root, self._settings.timeout))):
            if (size := packs.block_bytes_of(name)) and size <= MAX_BLOCK_BYTES:
                folder = self._folder(name, size)
                if some := next(self._pages(folder, _TRIED_FOR_A_DESCRIPTION), None):
                    scope = next(filter(None, (self._scope_in(folder, key) for key in some)), None)
                    yield self._folder(name, size, scope), scope

    def _scope_in(self, folder: Folder, key: bytes) -> Scope | None:
        def read() -> Scope | None:
            with suppress(Damaged, FileNotFoundError, ValueError):
                with folder.open(key, 0) as reader:
                    offset = reader.header.size + len(reader.header.stored) * folder.block_bytes
                if 0 < (size := reader.header.described_bytes) <= _MOST_DESCRIBED:
                    with self._backend.open_object(folder.name + key.hex(), offset, size, folder.seconds()) as stream:
                        packs.fill(stream, memoryview(described := bytearray(size)))
                    return Scope.from_description(packs.decompress(bytes(described)))
            return None

        scope = self._call(read)
        return scope if scope and self._folder_of(scope).name == folder.name else None

    def _pages(self, folder: Folder, names: int = _PAGE_NAMES) -> Iterator[dict[bytes, int]]:
        """Yield the sizes of a folder's packs by their keys, up to `names` at a time."""
        listing = self._call(lambda: iter(self._backend.list_object_sizes(folder.name, folder.seconds())))
        while page := self._call(lambda: list(itertools.islice(listing, names))):
            if sizes := {key: size for name, size in page if (key := packs.key_of(name, folder.name))}:
                yield sizes

    def _count(self, folder: Folder, scope: Scope | None, sizes: dict[bytes, int]) -> dict[bytes, BlockCount]:
        def count(key: bytes) -> BlockCount:
            try:
                with folder.open(key, 0) as reader:
                    return BlockCount(
                        scope, len(reader.header.stored), sizes[key], _salt_digest=reader.header.salt_digest
                    )
            except Damaged:
                return BlockCount(scope, max(1, sizes[key] // folder.block_bytes), sizes[key])
            except FileNotFoundError:
                return BlockCount(scope, 0, 0)

        return dict(self._map(lambda key: (key, count(key)), list(sizes), _HEADERS_IN_FLIGHT))

    def _delete(self, folder: Folder, scope: Scope | None, counts: dict[bytes, BlockCount]) -> BlockCount:
        if names := [folder.name + key.hex() for key in counts]:
            self._call(lambda: self._backend.delete(names, self._settings.timeout))
        return _total(scope, list(counts.values()))

    def _verify(self, folder: Folder, scope: Scope | None, sizes: dict[bytes, int], drop: bool) -> BlockCount:
        def verify(key: bytes) -> BlockCount:
            try:
                with folder.open(key) as reader:
                    verdicts = list(self._check(folder, reader))
            except Damaged:
                verdicts = [False] * max(1, sizes[key] // folder.block_bytes)
            except FileNotFoundError:
                return BlockCount(scope, 0, 0)
            if drop and not all(verdicts):
                loading.repair(folder, key) if any(verdicts) else folder.delete(key)
            return BlockCount(scope, len(verdicts), sizes[key], verdicts.count(False))

        return _total(scope, self._map(verify, list(sizes), _PACKS_IN_FLIGHT))

    def _check(self, folder: Folder, reader: Reader) -> Iterator[bool]:
        """Read each stored block of a pack, and say whether it is intact."""
        header, block = reader.header, memoryview(bytearray(folder.block_bytes))
        for number, entry in enumerate(header.stored):
            yield bool(reader.read(number, block)) and checksum(header.keys[entry], block) == header.checksums[entry]

    def _call(self, function: Callable[[], _T]) -> _T:
        with closing(Caller(self._settings.timeout)) as caller:
            return caller.call(function)

    def _map(self, function: Callable[[_A], _T], items: Sequence[_A], threads: int) -> list[_T]:
        """Return the results for all `items`, in any order. Each call has its own time limit."""
        results: list[_T] = []
        with (
            closing(Caller(self._settings.timeout, threads)) as caller,
            closing(ThreadPool("inventory", threads, threads)) as pool,
        ):
            for_each(pool, items, lambda item: results.append(caller.call(lambda: function(item))), threads)
        return results


def _expire(folder: Folder, scope: Scope | None, key: bytes) -> BlockCount:
    """Delete a pack whose blocks have all expired, or whose header cannot say, and rewrite one where some have."""
    expired = 0
    with suppress(FileNotFoundError):
        try:
            with folder.open(key, 0) as reader:
                header = reader.header
            expired = sum(header.born[entry] < folder.oldest for entry in header.stored)
            if expired == len(header.stored):
                folder.delete(key)
            elif expired:
                folder.rewrite(key)
        except Damaged:
            folder.delete(key)
    return BlockCount(scope, expired, expired * folder.block_bytes)


def _total(scope: Scope | None, counts: Sequence[BlockCount]) -> BlockCount:
    return BlockCount(
        scope, *(sum(getattr(each, name) for each in counts) for name in ("blocks", "bytes", "bad_blocks"))
    )
