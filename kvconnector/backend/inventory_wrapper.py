"""Passes every call on to another inventory, inside a context."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import islice

from kvconnector.backend.erasure import Erasure
from kvconnector.backend.inventory import BlockCount, Health, Inventory
from kvconnector.backend.request import Status
from kvconnector.keys.scope import Scope

Around = Callable[[], AbstractContextManager[object]]


class InventoryWrapper(Inventory):
    """Enters `around()` for each call to `inner`, and for each batch that one yields."""

    def __init__(self, inner: Inventory, around: Around = nullcontext) -> None:
        super().__init__(inner.tier, inner.folder)
        self.can_remove, self._knows_salts = inner.can_remove, inner._knows_salts
        self._is_in_the_clear = inner._is_in_the_clear
        self._inner, self._around = inner, around

    def scopes(self, limit: int | None = None) -> list[Scope]:
        with self._around():
            return list(self._inner.scopes(limit))

    def holds(self, scope: Scope) -> bool:
        with self._around():
            return self._inner.holds(scope)

    def capacity(self) -> int | None:
        with self._around():
            return self._inner.capacity()

    def usage(self) -> Iterator[BlockCount]:
        return self._counts(self._inner.usage)

    def verify(self, drop: bool) -> Iterator[BlockCount]:
        return self._counts(lambda: self._inner.verify(drop))

    def verify_keys(self, scope: Scope, keys: Sequence[bytes]) -> list[Status]:
        with self._around():
            return list(self._inner.verify_keys(scope, keys))

    def has_successor(self, scope: Scope, depth: int, parent: bytes | None) -> bool:
        with self._around():
            return self._inner.has_successor(scope, depth, parent)

    def remove(self, is_chosen: Callable[[Scope], bool]) -> Iterator[BlockCount]:
        return self._counts(lambda: self._inner.remove(is_chosen))

    def expire(self) -> Iterator[BlockCount]:
        return self._counts(self._inner.expire)

    def health(self) -> Health | None:
        with self._around():
            return self._inner.health()

    @contextmanager
    def _erasing(self, erasure: Erasure) -> Iterator[None]:
        with self._around():
            (stack := ExitStack()).enter_context(self._inner._erasing(erasure))
        try:
            yield
        finally:
            with self._around():
                stack.close()

    def _erase(self, erasure: Erasure) -> Iterator[BlockCount]:
        return self._counts(lambda: self._inner._erase(erasure))

    def _scrub(self) -> None:
        with self._around():
            self._inner._scrub()

    def _has_erased(self, erasure: Erasure) -> bool:
        with self._around():
            return self._inner._has_erased(erasure)

    def _unpin(self, is_chosen: Callable[[Scope], bool]) -> int:
        with self._around():
            return self._inner._unpin(is_chosen)

    def _resize(self, size: int) -> None:
        with self._around():
            self._inner._resize(size)

    def _samples(self) -> dict[Scope, list[bytes]]:
        with self._around():
            return self._inner._samples()

    def _counts(self, ask: Callable[[], Iterable[BlockCount]]) -> Iterator[BlockCount]:
        with self._around():
            batches = iter(ask())
        while True:
            with self._around():
                if not (taken := list(islice(batches, 1))):
                    return
            yield taken[0]
