"""The optional part of the backend contract: what the commands may ask about a store's contents."""

import builtins
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from kvconnector.backend.erasure import Erasure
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
    _: KW_ONLY
    _salt_digest: builtins.bytes | None = field(
        default=None, repr=False, compare=False
    )  # None where the store cannot tell
    _pinned_bytes: int = field(default=0, repr=False, compare=False)


@dataclass(frozen=True)
class Pinned:
    """How many blocks of a prompt one tier has pinned or unpinned, or the reason why it has refused."""

    tier: str
    blocks: int
    refusal: str | None = None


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

    _knows_salts = False  # `_erase` can remove the blocks of one salt
    _is_in_the_clear = False  # the tier is in DRAM, which is not encrypted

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

    def expire(self) -> Iterable[BlockCount]:
        """Delete the blocks of `settings.namespace` that are older than `settings.max_age`, a batch at a time."""
        raise NotImplementedError("it cannot find its expired blocks, which stay until it evicts them")

    def health(self) -> Health | None:
        """Check the tier for `kvconnector doctor`. Raise `ConfigError` or `OSError` if an engine could not use it."""
        return None

    def _erasing(self, erasure: Erasure) -> AbstractContextManager[object]:
        """Keep the tier from taking any block of `erasure`, now or later from a call that began before this ends."""
        return nullcontext()

    def _erase(self, erasure: Erasure) -> Iterable[BlockCount]:
        """Do what `remove` does, for an erasure that may be of one salt."""
        return self.remove(erasure.covers)

    def _scrub(self) -> None:
        """Destroy what the tier's files still hold of any removed or evicted block."""

    def _has_erased(self, erasure: Erasure) -> bool:
        """Say whether `erasure` was begun here lately, so that it is no mistake to find none of its blocks."""
        return False

    def _unpin(self, is_chosen: Callable[[Scope], bool]) -> int:
        """Unpin every block of the chosen scopes, and return how many there were."""
        return 0

    def _resize(self, size: int) -> None:
        """Set the tier's capacity. Raises `ValueError` if that cannot be done."""
        raise NotImplementedError("it cannot be resized")

    def _samples(self) -> dict[Scope, list[bytes]]:
        """Return the records of `kvconnector.recording.sample` by scope and file. Only `local` keeps any."""
        return {}
