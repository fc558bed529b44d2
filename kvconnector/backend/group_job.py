"""The work of one call for one cache group on one shard: which blocks to move, and each block's result."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from kvconnector.backend.result import Reason
from kvconnector.base.lazy import cached_property
from kvconnector.keys.prefix import Prefix
from kvconnector.keys.scope import Scope
from kvconnector.memory.cache import PagedCache
from kvconnector.memory.kernel import Int64s, Mask

if TYPE_CHECKING:
    from kvconnector.memory.gpu.device import Event

HOLE = -1


@dataclass(frozen=True)
class Hint:
    """What the jobs of one prefetch have in common."""

    first: Scope
    token_bytes: float  # what one token takes in all the groups that have no window
    given: float = field(default_factory=time.monotonic)
    withdrawn: Future[None] = field(default_factory=Future)


@dataclass(eq=False)
class GroupJob:
    """One call's work for one cache group on one shard.

    A place is an index into this group's own blocks, each of which spans `ratio` blocks of the prefix. `wanted`, and
    the masks in `tiers` (successes) and `failures`, have one entry for each place.
    """

    scope: Scope
    prefix: Prefix
    wanted: Mask
    cache: PagedCache | None = None
    table: Int64s | None = None  # the block id at each place, or HOLE
    ready: Event | None = None  # completes once the GPU has done the work that was queued before the call
    start: int = 0  # the caller skipped the places before this one
    hint: Hint | None = None
    awaited: bool = False  # another instance is waiting for this save
    tiers: dict[str, Mask] = field(default_factory=dict)
    failures: dict[Reason, Mask] = field(default_factory=dict)  # in the order of occurrence, without misses

    @property
    def ratio(self) -> int:
        return self.scope.layout.block_size // self.prefix.block_size

    @property
    def token_bytes(self) -> float:
        return self.scope.layout.block_bytes / self.scope.layout.block_size

    @property
    def window_blocks(self) -> int | None:
        """How many blocks before a cut the group needs, or None for all of them."""
        layout = self.scope.layout
        return None if layout.window is None else -(-layout.window // layout.block_size)

    @cached_property
    def keys(self) -> Sequence[bytes]:
        """The stored key at each place."""
        return self.scope.stored_keys(self.prefix.keys[self.ratio - 1 : len(self.wanted) * self.ratio : self.ratio])

    def done(self) -> Mask:
        """Say which places some tier has found, loaded or stored."""
        done = np.zeros_like(self.wanted)
        for mask in list(self.tiers.values()):
            done |= mask
        return done

    def pending(self) -> Mask:
        return self.wanted & ~self.done()

    def lacking(self) -> Mask:
        """Say which pending places are missing or corrupt in the tiers asked so far, as opposed to unanswered."""
        lacking = self.pending()
        for reason, places in list(self.failures.items()):
            if reason != "corrupt":
                lacking &= ~places
        return lacking

    def succeed(self, places: list[int] | Int64s, tier: str) -> None:
        self.tiers.setdefault(tier, np.zeros_like(self.wanted))[places] = True

    def fail(self, places: list[int] | Int64s | Mask, reason: Reason) -> None:
        if reason != "miss":
            self.failures.setdefault(reason, np.zeros_like(self.wanted))[places] = True

    def fault(self, place: int) -> Reason | None:
        """Return the first fault recorded for `place`. A fault in one tier is reported ahead of a miss in another."""
        return next((reason for reason, places in list(self.failures.items()) if places[place]), None)

    def only(self, wanted: Mask) -> GroupJob:
        """Return a job for the `wanted` places of the same chain, with no results recorded yet."""
        other = GroupJob(self.scope, self.prefix, wanted, self.cache, self.table, self.ready, self.start)
        other.awaited = self.awaited
        if "keys" in self.__dict__:
            other.keys = self.keys
        return other
