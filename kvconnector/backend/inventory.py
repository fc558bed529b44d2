"""The optional part of the backend contract: what the commands may ask about a store's contents."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvconnector.backend.request import Status
from kvconnector.keys.scope import Scope


@dataclass(frozen=True)
class BlockCount:
    """A number of stored blocks, the bytes that they take, and how many of them failed their checksum.

    `scope` is None for blocks of `settings.namespace` whose scope the store does not record.
    """

    scope: Scope | None
    blocks: int
    bytes: int
    bad_blocks: int = 0


@dataclass(frozen=True)
class Health:
    """A tier's room as `kvconnector doctor` shows it. None stands for unlimited or unknown.

    `capacity_bytes` is what an engine would get with the present settings. Each warning names its remedy.
    """

    used_bytes: int
    capacity_bytes: int | None = None
    free_bytes: int | None = None
    warnings: Sequence[str] = ()


class Inventory:
    """Answers the commands' questions about one tier of a store. `Backend.open_inventories` returns these.

    Override the methods that the store can answer. The others raise `NotImplementedError`, whose message the command
    shows as the reason. After a `ConnectionError` or a `TimeoutError` the command also goes on without this backend.
    Any other error ends the command. Every method must be safe beside running engines.
    """

    can_remove = False
    """Whether `remove` works. Without it, `kvconnector clear` calls `Backend.clear`, and refuses `--model`."""

    def __init__(self, tier: str, folder: Path | None = None) -> None:
        self.tier = tier
        """The name under which the commands show this tier, usually the one given to `Request.report`."""
        self.folder = folder
        """Where the tier keeps its files, if it is on this machine."""

    def scopes(self, limit: int | None = None) -> Iterable[Scope]:
        """Return the scopes that have blocks here, or any `limit` of them. Used where `Backend.lists_scopes` is set."""
        raise NotImplementedError("it cannot list its identities")

    def holds(self, scope: Scope) -> bool:
        """Say whether `scope` has any block here."""
        return scope in self.scopes()

    def capacity(self) -> int | None:
        """Return the bytes that the tier may hold at present, or None if that is unknown."""
        return None

    def usage(self) -> Iterable[BlockCount]:
        """Count the stored blocks. Several counts of one scope are added up."""
        raise NotImplementedError("it cannot list its blocks")

    def verify(self, drop: bool) -> Iterable[BlockCount]:
        """Compare every block with its `checksum`, and yield a count for each batch. `drop` deletes the bad blocks."""
        raise NotImplementedError("it cannot list its blocks")

    def verify_keys(self, scope: Scope, keys: Sequence[bytes]) -> Sequence[Status]:
        """Return OK, MISS or CORRUPT for each key. Without this, `kvconnector explain` calls `Backend.lookup`."""
        raise NotImplementedError("it cannot check single blocks")

    def has_successor(self, scope: Scope, depth: int, parent: bytes | None) -> bool:
        """Say whether any stored block follows the key `parent`, and has `depth` blocks before it in its chain.

        `kvconnector explain` uses this to tell a prompt that departs from a stored one from a prompt that is new.
        """
        return False

    def remove(self, is_chosen: Callable[[Scope], bool]) -> Iterable[BlockCount]:
        """Delete the blocks of the chosen scopes, and yield a count for each batch."""
        raise NotImplementedError("it cannot remove one model's blocks")

    def health(self) -> Health | None:
        """Check the tier for `kvconnector doctor`. Raise `ConfigError` or `OSError` if an engine could not use it."""
        return None

    def _samples(self) -> dict[Scope, list[bytes]]:
        """Return the records of `kvconnector.recording.sample` by scope and file. Only `local` keeps any."""
        return {}
