"""Wraps a backend's `Inventory`, so that whatever it raises ends a command with one sentence and no traceback."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from kvconnector.backend import BlockCount, Inventory, Scope, dates, printable
from kvconnector.backend.inventory_wrapper import InventoryWrapper
from kvconnector.base.errors import BackendUnavailable
from kvconnector.dispatch import adoption, catalog

_CORE_MODELS = {(model, model.name) for model in (adoption.CLAIMS_MODEL, catalog.MODEL, dates.MODEL)}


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


class GuardedInventory(InventoryWrapper):
    """Passes each question on to `inventory`, which belongs to the backend called `backend`."""

    def __init__(self, backend: str, inventory: Inventory) -> None:
        super().__init__(inventory, partial(guarding, backend))

    def scopes(self, limit: int | None = None) -> list[Scope]:
        return [scope for scope in super().scopes(limit) if not _is_of_the_core(scope)]

    def _samples(self) -> dict[Scope, list[bytes]]:
        return {scope: files for scope, files in super()._samples().items() if not _is_of_the_core(scope)}

    def _counts(self, ask: Callable[[], Iterable[BlockCount]]) -> Iterator[BlockCount]:
        with self._around():
            for count in ask():
                if not isinstance(count, BlockCount):
                    raise TypeError(f"its inventory gave a {type(count).__name__} in place of a BlockCount")
                if count.bad_blocks or not _is_of_the_core(count.scope):
                    yield count


def _is_of_the_core(scope: Scope | None) -> bool:
    """Say whether a scope holds the core's claims, dates or catalog, which are not a model's blocks."""
    return scope is not None and (scope.model, scope.model.name) in _CORE_MODELS
