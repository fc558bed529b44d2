"""Defines the base class of storage backends."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from kvconnector.backend.change_feed import ChangeFeed
from kvconnector.backend.erasure import Erasure
from kvconnector.backend.inventory import Inventory, Pinned
from kvconnector.backend.request import Request
from kvconnector.keys.scope import Scope
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import Warnings
from kvconnector.telemetry.occupancy import Occupancy

_B = TypeVar("_B", bound="Backend")


class Backend(ABC):
    """A store of blocks, named by an entry point in the group `kvconnector.backends`.

    Only `lookup`, `load` and `save` are required. They may block, are called from several threads at once, and answer
    through `request.report`. The core enforces the timeout, so they only have to return once `request.remaining` is 0.
    An exception never reaches the engine: it is counted, and the blocks are recomputed. A `ConnectionError` is retried.
    """

    can_remove = False
    """Whether `remove` works. Without it, every warm-up reuses one fixed block, which stays in the store."""

    lists_scopes = False
    """Whether the backend keeps each `request.description`, and returns them from `Inventory.scopes`.

    Otherwise the core keeps a catalog of the scopes in the store, as a few small blocks.
    """

    write_behind = False
    """Whether a save may end once an earlier backend in KVC_BACKEND has its blocks.

    The core then copies them here from that backend, in the background. Set this for a store that is slow or far away.
    """

    lookup_only = False
    """Set by the core before `__init__` when `connect` got layouts alone. Warm-up still saves and loads a block."""

    _is_packed = False  # each round trip takes long and has a price, so lookups ask for little, and for shards at once

    _keeps_dates = False  # it applies KVC_MAX_AGE itself. For any other, the core stores a date beside each block.
    _encrypts = False  # it applies KVC_ENCRYPTION_KEY_FILE itself. Any other is given only encrypted blocks.

    def __init__(self, settings: Settings) -> None:
        """Open the store. Raise `ConfigError` for a wrong setting, and `BackendUnavailable` if it cannot be reached."""
        self.settings = settings

    def describe(self) -> str:
        """Return a few words for the start-up line, such as the store's address and size. This must not block."""
        return ""

    def count_fault(self, kind: str, message: str) -> None:
        """Count and log a fault that did not fail a call. `kind` is a metric label, so use a few fixed words."""
        self._on_fault(kind, message)

    _on_fault: Callable[[str, str], None] = Warnings().warn  # the core replaces it with one that also counts

    @abstractmethod
    def lookup(self, request: Request) -> None:
        """Report which of the wanted blocks are stored, without moving any data."""

    @abstractmethod
    def load(self, request: Request) -> None:
        """Pass the wanted blocks to `request.scatter`. Make sure that the next save replaces a corrupt one."""

    @abstractmethod
    def save(self, request: Request) -> None:
        """Store what `request.gather` gives, with its checksums. Report a block once any client could read it."""

    def remove(self, request: Request) -> None:  # noqa: B027
        """Delete the wanted blocks. Called only where `can_remove` is set."""

    def prefetch(self, request: Request) -> None:  # noqa: B027
        """Get ready to load the wanted blocks. `request.remaining` drops to 0 when the prefetch is withdrawn."""

    def clear(self) -> bool:
        """Delete every block in `settings.namespace` and no other, or return False if the store cannot."""
        return False

    def time_limit(self, operation: str) -> float | None:
        """Return the timeout of a `lookup`, `load`, `save` or `prefetch` in seconds, or None to use KVC_TIMEOUT."""
        return None

    def record_claims(self, claims: Mapping[str, str], scopes: Sequence[Scope], seconds: float) -> bool | None:
        """Store each claim's value under its name, unless the name has one. Return None to leave this to the core.

        A claim says which checkpoint may read the blocks that are stored under a sampled digest, in `scopes`. Return
        True if every name now has the given value. False is always safe, and saves lookups where `scopes` are empty.
        The core keeps claims as blocks, which can be evicted, so override this if the store has a safer place.
        """
        return None

    @classmethod
    def open_inventories(cls: type[_B], settings: Settings, open_backend: Callable[[], _B]) -> Sequence[Inventory]:
        """Return an `Inventory` for each tier of the store, fastest first, for the commands to query.

        The commands set `settings.backend` to this backend's name alone. Call `open_backend` when an open backend is
        needed: the core warms it up, and closes it afterwards. It raises `BackendUnavailable` if the store is down.
        """
        return ()

    def _announce(self, erasure: Erasure, scopes: Sequence[Scope]) -> None:  # noqa: B027
        """Tell the other clients of a shared store to take back their saves in flight. The erasure itself follows.

        `scopes` are those that it covers, if it is of one model.
        """

    def _pin(self, chains: Sequence[Request], is_pinned: bool) -> list[Pinned]:
        """Pin or unpin one prompt, which has a chain in each scope, and return the result for each tier."""
        raise NotImplementedError("it cannot pin blocks")

    def _change_feeds(self) -> Sequence[ChangeFeed]:
        """Return a new feed for each tier that can tell what any process adds to it and removes from it."""
        return ()

    def _preallocate(self, size: int) -> bool | str:
        """Take one step toward holding `size` bytes of this machine's memory, for `kvconnector node-agent`.

        Returns True to be called again at once, or the reason if there is no room. Raises `OSError` if it is down.
        """
        return False

    @classmethod
    def occupancy_readers(cls, settings: Settings) -> Mapping[str, Callable[[], Sequence[Occupancy]]]:
        """Return a function for each tier, by name, that says how full it is. This method itself must not block.

        The metrics and `kvconnector stats --watch` call those every few seconds, also where the backend is not open. So
        they must be cheap and change nothing. One returns an empty list while there is no store, and may raise or hang.
        """
        return {}

    def drain(self, seconds: float) -> bool:
        """Spend up to about `seconds` on background work before `close`, and return True to be called again."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release everything. A call that timed out may still be running."""
