"""Implements lookups, loads and saves on a slow store, in terms of reading and writing large objects."""

import functools
import io
import itertools
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TypeVar

from kvconnector.backend import Backend, Health, Inventory, Request, Scope, Status
from kvconnector.backend.erasure import Erasure
from kvconnector.base import clock
from kvconnector.base.buffers import Buffers
from kvconnector.base.parallel import for_each
from kvconnector.base.threads import ThreadPool
from kvconnector.keyvalue.packed import loading, packs, saving, search
from kvconnector.keyvalue.packed.chain import Chain, Section
from kvconnector.keyvalue.packed.folder import Folder
from kvconnector.keyvalue.packed.inventory import PackInventory
from kvconnector.keyvalue.packed.notices import ObjectNotices
from kvconnector.keyvalue.packed.packs import Damaged
from kvconnector.keyvalue.packed.renewal import Renewal
from kvconnector.keyvalue.recall import Recall
from kvconnector.settings import Settings

_LOADING_BYTES, _SAVING_BYTES = 256 << 20, 192 << 20
_HEADERS_IN_FLIGHT = 32
_THREADS = 64  # for each kind of work; they start only as they are needed
_MOST_GAPS = 256
_LAST_RENEWAL = 1.0  # seconds
_NAMES_TO_DELETE = 1000

_B = TypeVar("_B", bound="PackedBackend")
_compressed = functools.lru_cache(maxsize=64)(packs.compress)


class PackedBackend(Backend):
    """A backend over a slow store of named objects, which keeps runs of blocks in objects of about 16 to 32 MiB.

    A name is a path of two folders and a file, made of a-z, 0-9 and hyphens. A folder's name ends in a slash. Every
    method gets the `seconds` that a request to the store may take, may be called from many threads at once, and raises
    when the store fails.
    """

    can_remove = lists_scopes = write_behind = _is_packed = _keeps_dates = True

    gets_in_flight = 16
    """How many objects one load may be reading at a time."""
    puts_in_flight = 8
    """How many objects one save may be writing at a time."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.__loading, self.__saving = Buffers(_LOADING_BYTES), Buffers(_SAVING_BYTES)
        self.__pools = {kind: ThreadPool(kind, _THREADS, _THREADS) for kind in ("headers", "get", "put")}
        self.__gaps: deque[bytes] = deque(maxlen=_MOST_GAPS)  # the first keys of sections that loads found lacking
        has_leases = type(self).renew_leases is not PackedBackend.renew_leases
        self.__renewal = Renewal(self.renew_leases, settings.timeout) if has_leases else None
        self.__recall = Recall(ObjectNotices(self))

    @abstractmethod
    def open_object(self, name: str, offset: int, size: int, seconds: float) -> io.RawIOBase:
        """Return a stream of the object's bytes from `offset` on, of which at most `size` are read with `readinto`.

        The object may be shorter, or empty. Raise `FileNotFoundError`, here or from the stream, if it is not there.
        """

    @abstractmethod
    def write_object(self, name: str, data: memoryview, seconds: float, *, replace: bool) -> None:
        """Store `data` so that a reader sees all of it or none, and return once any client can read it.

        Unless `replace` is set, raise `FileExistsError` if the name is taken. Raise an `OSError` with `errno.ENOSPC` if
        there is no room, or `errno.EFBIG` if only a smaller object could ever fit. `data` is used again after this has
        returned, but not after it has raised.
        """

    @abstractmethod
    def delete(self, names: Sequence[str], seconds: float) -> None:
        """Remove those of `names` that exist."""

    @abstractmethod
    def list_folders(self, folder: str, seconds: float) -> Iterable[str]:
        """Yield the whole name of each folder directly in `folder`, which may not exist. Lookups never call this."""

    @abstractmethod
    def list_object_sizes(self, folder: str, seconds: float) -> Iterable[tuple[str, int]]:
        """Yield the whole name and the size of each object in `folder`, without first listing them all."""

    def renew_leases(self, groups: Sequence[Sequence[str]], seconds: float) -> None:
        """Mark the objects in `groups` as used, one group after another. A name without an object is no error.

        This is optional, for a store that evicts what was used least recently. It is called in the background after
        chains were used, with their tails in the first groups and their heads in the last. Its errors are ignored.
        """
        raise NotImplementedError

    def discard_drafts(self, seconds: float) -> None:
        """Delete the data of unfinished writes, if the store keeps any. A `clear` calls this.

        A `write_object` that is still running should then raise `FileNotFoundError`, and is tried again.
        """

    def health(self) -> Health | None:
        """Return the store's room for `kvconnector doctor` and `stats`, or None if that is unknown."""
        return None

    def lookup(self, request: Request) -> None:
        with self.__using(request, renews=request._job.is_exact) as (chain, sections):
            if request.layout.window is not None or request._job.is_exact:
                self.__look_at_each(request, chain, sections)
                return
            gaps = set(self.__gaps.copy())
            doubted = [number for number, each in enumerate(sections) if gaps and chain.keys[each.start] in gaps]
            walk = functools.partial(self.__walk, chain, request)
            for count in search.complete_sections(sections, walk, last_first=request._follows, doubted=doubted):
                request.report(request.wanted[: sum(len(section.wanted) for section in sections[:count])], Status.OK)

    def load(self, request: Request) -> None:
        def load(section: Section) -> bool:
            if loading.load(request, chain, section, self.__loading) or request.layout.window is not None:
                return True
            self.__gaps.append(chain.keys[section.start])
            return False

        with self.__using(request) as (chain, sections):
            for_each(self.__pools["get"], sections, load, self.gets_in_flight)

    def save(self, request: Request) -> None:
        with self.__using(request) as (chain, sections):
            walk, stored = functools.partial(self.__walk, chain, request), len(sections)
            if request.layout.window is None:
                *_, stored = search.complete_sections(sections, walk)
            # The sections after the first gap are written unseen. The store refuses one that is there after all.
            walk([section for section in sections[:stored] if not section.is_walked])
            # A lookup takes a chain whose last section is there to be whole, so that section is written last.
            last = len(sections) - (request.layout.window is None and sections[-1].end == len(chain.keys))
            save = functools.partial(saving.save, request, chain)
            lacking = [section for section in sections if not section.is_complete()]
            take_back = functools.partial(self.__delete_sections, chain.folder.name, chain.keys, lacking)
            with self.__recall.saving(request, take_back) if lacking else nullcontext():
                for_each(self.__pools["put"], sections[:last], save, self.puts_in_flight)
                if sections[last:] and all(section.is_complete() for section in sections[:last]):
                    save(sections[last])

    def remove(self, request: Request) -> None:
        chain, unwanted = self.__chain(request), {request.keys[place] for place in request.wanted}

        def remove_from(key: bytes) -> None:
            with suppress(FileNotFoundError):
                try:
                    chain.folder.delete(key) if request.transient else chain.folder.rewrite(key, drop=unwanted)
                except Damaged:
                    chain.folder.delete(key)

        # Every pack that could hold them is tried: one that no walk reaches now may be reached after an eviction.
        starts = [key for each in chain.sections(request.wanted) for key in chain.keys[each.start : each.end]]
        for_each(self.__pools["put"], starts, remove_from, _HEADERS_IN_FLIGHT)
        request.report(request.wanted, Status.OK)

    def clear(self) -> bool:
        self.discard_drafts(seconds := self.settings.timeout)
        for folder in list(self.list_folders(packs.namespace_folder(self.settings.namespace), seconds)):
            listing = iter(self.list_object_sizes(folder, seconds))
            while names := [name for name, _ in itertools.islice(listing, _NAMES_TO_DELETE)]:
                self.delete(names, seconds)
        return True

    def record_claims(self, claims: Mapping[str, str], scopes: Sequence[Scope], seconds: float) -> bool:
        """Adopt nothing. No release that sampled weights by default could write packs, and asking costs a request."""
        return False

    @classmethod
    def open_inventories(cls: type[_B], settings: Settings, open_backend: Callable[[], _B]) -> Sequence[Inventory]:
        return [PackInventory(settings, open_backend)]

    def _announce(self, erasure: Erasure, scopes: Sequence[Scope]) -> None:
        self.__recall.announce(erasure, scopes)

    def drain(self, seconds: float) -> bool:
        self.__recall.flush()
        if self.__renewal:
            self.__renewal.leases.flush(min(seconds, _LAST_RENEWAL))
        return False

    def close(self) -> None:
        self.__recall.close()
        if self.__renewal:
            self.__renewal.leases.close()
        for pool in self.__pools.values():
            pool.close()
        self.__loading.close()
        self.__saving.close()

    def __chain(self, request: Request) -> Chain:
        size = request.layout.block_bytes
        name = packs.scope_folder(request.namespace, request.scope, size)
        oldest = clock.oldest(self.settings.max_age)
        folder = Folder(self, name, size, _compressed(request.description), self.__saving, request._seconds, oldest)
        return Chain(folder, request.keys, request.first_block, request.whole_chain)

    def __delete_sections(self, folder: str, keys: Sequence[bytes], sections: Sequence[Section]) -> None:
        """Delete the packs that a save found or wrote, and any whose write failed and may still have arrived."""
        for section in sections:
            starts = [*(pack.start for pack in section.packs), *[section.reach] * (section.reach < section.end)]
            self.delete([folder + keys[start].hex() for start in starts], self.settings.timeout)

    @contextmanager
    def __using(self, request: Request, renews: bool = True) -> Iterator[tuple[Chain, list[Section]]]:
        chain = self.__chain(request)
        sections = chain.sections(request.wanted)
        try:
            yield chain, sections
        finally:
            if self.__renewal and renews and not request.transient:
                self.__renewal.record_use(chain, sections, request.parent)

    def __walk(self, chain: Chain, request: Request, sections: Sequence[Section]) -> None:
        for_each(self.__pools["headers"], sections, functools.partial(_find, chain, request), _HEADERS_IN_FLIGHT)

    def __look_at_each(self, request: Request, chain: Chain, sections: Sequence[Section]) -> None:
        def look(section: Section) -> bool:
            _find(chain, request, section)
            return request.layout.window is not None or section.is_complete()

        if request.layout.window is not None:  # its last blocks are those that a hit most often needs
            for_each(self.__pools["headers"], sections[::-1], look, _HEADERS_IN_FLIGHT)
        elif look(sections[0]):
            for_each(self.__pools["headers"], sections[1:], look, _HEADERS_IN_FLIGHT)


def _find(chain: Chain, request: Request, section: Section) -> None:
    """Report each pack's blocks as it is found, so that a walk which runs out of time still counts for them."""
    wanted = set(section.wanted)
    chain.walk(section, lambda pack, _: request.report([at for at in pack.stored if at in wanted], Status.OK), False)
