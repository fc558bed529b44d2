"""Shows the commands an encrypted tier as the engines see it, given the same keys.

The scopes of those keys appear as plain ones. Any other scope keeps its key's id, so that it is a near miss.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from kvconnector.backend import BlockCount, Inventory, Scope, Status
from kvconnector.backend.encryption import Key, scope_under
from kvconnector.backend.erasure import Erasure
from kvconnector.backend.inventory_wrapper import InventoryWrapper
from kvconnector.keys.layout import NO_KEY


def as_seen(scope: Scope, keys: Sequence[Key]) -> Scope:
    """Return what the commands call a scope that is stored outside DRAM."""
    if not keys:
        return scope
    key_id = scope.layout._key_id
    return scope_under(scope, None if key_id in [key.id for key in keys] else key_id or NO_KEY)


def with_keys(inventory: Inventory, keys: Sequence[Key]) -> Inventory:
    return _Decrypted(inventory, keys) if keys and not inventory._is_in_the_clear else inventory


class _Decrypted(InventoryWrapper):
    def __init__(self, inner: Inventory, keys: Sequence[Key]) -> None:
        super().__init__(inner)
        self._keys = keys

    def scopes(self, limit: int | None = None) -> list[Scope]:
        return list(dict.fromkeys(as_seen(scope, self._keys) for scope in super().scopes(limit)))

    def holds(self, scope: Scope) -> bool:
        return any(self._inner.holds(scope_under(scope, key.id)) for key in self._keys)

    def verify_keys(self, scope: Scope, keys: Sequence[bytes]) -> list[Status]:
        answers = [self._inner.verify_keys(scope_under(scope, key.id), key.names(keys)[:]) for key in self._keys]
        return [min(each, key=(Status.OK, Status.CORRUPT, Status.MISS).index) for each in zip(*answers, strict=True)]

    def has_successor(self, scope: Scope, depth: int, parent: bytes | None) -> bool:
        ask = self._inner.has_successor
        return any(ask(scope_under(scope, key.id), depth, parent and key.name(parent)) for key in self._keys)

    def remove(self, is_chosen: Callable[[Scope], bool]) -> Iterator[BlockCount]:
        return super().remove(self._translated(is_chosen))

    def _erasing(self, erasure: Erasure) -> AbstractContextManager[None]:  # type: ignore[override]
        return super()._erasing(self._stored(erasure))

    def _erase(self, erasure: Erasure) -> Iterator[BlockCount]:
        return super()._erase(self._stored(erasure))

    def _unpin(self, is_chosen: Callable[[Scope], bool]) -> int:
        return super()._unpin(self._translated(is_chosen))

    def _stored(self, erasure: Erasure) -> Erasure:
        return replace(erasure, is_model=erasure.is_model and self._translated(erasure.is_model))

    def _translated(self, is_chosen: Callable[[Scope], bool]) -> Callable[[Scope], bool]:
        return lambda scope: is_chosen(scope and as_seen(scope, self._keys))

    def _counts(self, ask: Callable[[], Iterable[BlockCount]]) -> Iterator[BlockCount]:
        return (replace(count, scope=count.scope and as_seen(count.scope, self._keys)) for count in ask())
