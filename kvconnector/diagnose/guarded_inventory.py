"""Wraps a backend's `Inventory`, so that whatever it raises ends a command with one sentence and no traceback."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from kvconnector.backend import BlockCount, Health, Inventory, Scope, Status, printable
from kvconnector.base.errors import BackendUnavailable
from kvconnector.dispatch import adoption, catalog

_CORE_MODELS = {(model, model.name) for model in (adoption.CLAIMS_MODEL, catalog.MODEL)}


@contextmanager
def guarding(backend: str) -> Iterator[None]:
    """Turn a connection error into `BackendUnavailable`, and an error outside the contract into a named `OSError`."""
    try:
        yield
    except BackendUnavailable:
        raise
    except (ConnectionError, TimeoutError) as error:
        raise BackendUnavailable(f"it cannot be reached ({printable(error) or type(error).__name__})") from error
    except (MemoryError, NotImplementedError, OSError, ValueError):
        raise
    except Exception as error:  # the backend boundary
        raise OSError(f"the {backend} backend failed with {type(error).__name__}: {printable(error)}") from error


class GuardedInventory(Inventory):
    """Passes each question on to `inventory`, which belongs to the backend called `backend`."""

    def __init__(self, backend: str, inventory: Inventory) -> None:
        super().__init__(inventory.tier, inventory.folder)
        self.can_remove = inventory.can_remove
        self._backend, self._inventory = backend, inventory

    def scopes(self, limit: int | None = None) -> list[Scope]:
        with guarding(self._backend):
            return [scope for scope in self._inventory.scopes(limit) if not _is_of_the_core(scope)]

    def holds(self, scope: Scope) -> bool:
        with guarding(self._backend):
            return self._inventory.holds(scope)

    def capacity(self) -> int | None:
        with guarding(self._backend):
            return self._inventory.capacity()

    def usage(self) -> Iterator[BlockCount]:
        return self._counts(self._inventory.usage)

    def verify(self, drop: bool) -> Iterator[BlockCount]:
        return self._counts(lambda: self._inventory.verify(drop))

    def verify_keys(self, scope: Scope, keys: Sequence[bytes]) -> list[Status]:
        with guarding(self._backend):
            return list(self._inventory.verify_keys(scope, keys))

    def has_successor(self, scope: Scope, depth: int, parent: bytes | None) -> bool:
        with guarding(self._backend):
            return self._inventory.has_successor(scope, depth, parent)

    def remove(self, is_chosen: Callable[[Scope], bool]) -> Iterator[BlockCount]:
        return self._counts(lambda: self._inventory.remove(is_chosen))

    def health(self) -> Health | None:
        with guarding(self._backend):
            return self._inventory.health()

    def _samples(self) -> dict[Scope, list[bytes]]:
        with guarding(self._backend):
            return {scope: files for scope, files in self._inventory._samples().items() if not _is_of_the_core(scope)}

    def _counts(self, ask: Callable[[], Iterable[BlockCount]]) -> Iterator[BlockCount]:
        with guarding(self._backend):
            for count in ask():
                if not isinstance(count, BlockCount):
                    raise TypeError(f"its inventory gave a {type(count).__name__} in place of a BlockCount")
                if count.bad_blocks or not _is_of_the_core(count.scope):
                    yield count


def _is_of_the_core(scope: Scope | None) -> bool:
    """Say whether a scope holds the core's claims or its catalog, which are not a model's blocks."""
    return scope is not None and (scope.model, scope.model.name) in _CORE_MODELS
