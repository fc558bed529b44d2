"""The work of one call for one cache group on one shard: which blocks to move, and each block's result."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from kvconnector.backend.places import Places
from kvconnector.backend.result import Reason
from kvconnector.base import clock
from kvconnector.base.lazy import cached_property
from kvconnector.keys.prefix import Prefix
from kvconnector.keys.scope import Scope
from kvconnector.memory.cache import PagedCache
from kvconnector.memory.kernel import Int64s

if TYPE_CHECKING:
    from kvconnector.memory.gpu.device import Event


@dataclass(frozen=True)
class Hint:
    """What the jobs of one prefetch have in common."""

    first: Scope
    token_bytes: float  # what one token takes in all the groups that have no window
    given: float = field(default_factory=time.monotonic)
    withdrawn: Future[None] = field(default_factory=Future)


enclosing_save = ContextVar("enclosing_save", default=0)
"""When the save began that this thread is serving, for a backend that stores through a connector of its own."""


@dataclass(eq=False)
class Dates:
    """When a call began, and when each of its blocks was computed, by `clock.now`. Derived jobs share one."""

    began: int = field(default_factory=lambda: enclosing_save.get() or clock.now())
    is_loaded: bool = False  # the blocks come from a tier. Otherwise the engine has just computed them.
    _loaded: list[tuple[Any, Any]] = field(default_factory=list)

    def note_born(self, places: Any, times: Any) -> None:
        """Record when the blocks that were loaded at `places` were computed, for the tiers that get a copy."""
        self._loaded.append((places, times))

    def born(self, length: int) -> Int64s:
        """Return when each of a chain's first `length` blocks was computed."""
        born = np.full(length, clock.UNKNOWN if self.is_loaded else self.began)
        for places, times in tuple(self._loaded):
            born[places] = times
        return born


@dataclass(eq=False)
class GroupJob:
    """One call's work for one cache group on one shard.

    A place is an index into this group's own blocks, each of which spans `ratio` blocks of the prefix. The chain has
    `length` of them. `wanted`, and the values of `tiers` (successes) and `failures`, are sets of places.
    """

    scope: Scope
    prefix: Prefix
    length: int
    wanted: Places
    cache: PagedCache | None = None
    table: Int64s | None = None  # the block id at each place from `start` on
    ready: Event | None = None  # completes once the GPU has done the work that was queued before the call
    start: int = 0  # the caller skipped the places before this one
    hint: Hint | None = None
    awaited: bool = False  # another instance is waiting for this save
    is_exact: bool = False  # a lookup may not take a block to be stored because those around it are
    is_copy: bool = False  # part of a copy between tiers, which uses none of the engine's memory
    is_own: bool = False  # its blocks hold the core's own records, and no KV
    dates: Dates = field(default_factory=Dates)
    tiers: dict[str, Places] = field(default_factory=dict)
    failures: dict[Reason, Places] = field(default_factory=dict)  # in the order of occurrence, without misses

    def __post_init__(self) -> None:
        layout = self.scope.layout
        self.ratio = layout.block_size // self.prefix.block_size
        # The most blocks before a cut that the group needs, or None for all of them.
        self.window_blocks = None if layout.window is None else -(-layout.window // layout.block_size)

    @property
    def token_bytes(self) -> float:
        return self.scope.layout.block_bytes / self.scope.layout.block_size

    def first_needed(self, end: Any) -> Any:
        """Return the first place that a cut at place `end` needs, which may be negative. `end` may be an array."""
        layout = self.scope.layout
        if not (layout.chunked and layout.window):
            return end - min(self.window_blocks or self.length, self.length)
        position = self.prefix._first_block * self.prefix.block_size + end * layout.block_size
        return end + position % min(layout.window, 1 << 30) // -layout.block_size

    @cached_property
    def keys(self) -> Sequence[bytes]:
        """The stored key at each place."""
        return self.scope.stored_keys(self.prefix_keys)

    @cached_property
    def prefix_keys(self) -> Sequence[bytes]:
        """The prefix's own key at each place, which is the same on every shard."""
        return self.prefix.keys[self.ratio - 1 : self.length * self.ratio : self.ratio]

    def done(self) -> Places:
        """Return the places that some tier has found, loaded or stored."""
        done = 0
        for places in tuple(self.tiers.values()):
            done |= places
        return done

    def pending(self) -> Places:
        return self.wanted & ~self.done() if self.tiers else self.wanted

    def lacking(self) -> Places:
        """Return the pending places that are missing or corrupt in the tiers asked so far, as opposed to unanswered."""
        lacking = self.pending()
        for reason, places in tuple(self.failures.items()):
            if reason != "corrupt":
                lacking &= ~places
        return lacking

    def succeed(self, places: Places, tier: str) -> None:
        if places:
            self.tiers[tier] = self.tiers.get(tier, 0) | places

    def fail(self, places: Places, reason: Reason) -> None:
        if places and reason != "miss":
            self.failures[reason] = self.failures.get(reason, 0) | places

    def fault(self, place: int) -> Reason | None:
        """Return the first fault recorded for `place`. A fault in one tier is reported ahead of a miss in another."""
        return next((reason for reason, places in tuple(self.failures.items()) if places >> place & 1), None)

    def only(self, wanted: Places) -> GroupJob:
        """Return a job for the `wanted` places of the same chain, with no results recorded yet."""
        other = GroupJob(
            self.scope,
            self.prefix,
            self.length,
            wanted,
            self.cache,
            self.table,
            self.ready,
            self.start,
            dates=self.dates,
        )
        other.awaited, other.is_copy, other.is_own, other.keys = self.awaited, self.is_copy, self.is_own, self.keys
        return other

    def as_copy(self, wanted: Places, is_exact: bool = True) -> GroupJob:
        """Return a job for a copy between tiers of the same chain's `wanted` places. It has no memory yet."""
        other = GroupJob(self.scope, self.prefix, self.length, wanted, dates=Dates(self.dates.began, is_loaded=True))
        other.start, other.is_exact, other.is_copy = self.start, is_exact, True
        return other


def give_up(jobs: Sequence[GroupJob], reason: Reason) -> None:
    """Record `reason` as the failure of every block that is still pending."""
    for job in jobs:
        job.fail(job.pending(), reason)


def count_pending(jobs: Sequence[GroupJob]) -> int:
    return sum(map(int.bit_count, map(GroupJob.pending, jobs)))


def count_corrupt(jobs: Sequence[GroupJob]) -> int:
    return sum([job.failures.get("corrupt", 0).bit_count() for job in jobs if job.failures])


def count_unanswered(jobs: Sequence[GroupJob]) -> int:
    return sum([(job.pending() & ~job.lacking()).bit_count() for job in jobs if job.failures])
