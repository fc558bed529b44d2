"""Defines the values that the DRAM tier and the disk tier exchange: blocks, ways to copy them, and deadlines."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from kvconnector.backend import Request
from kvconnector.base import clock
from kvconnector.base.pages import whole_pages
from kvconnector.local.entries import Entries, Span, spans
from kvconnector.local.tenant import NOBODY, Tenant
from kvconnector.memory.kernel import Int64s, Mask
from kvconnector.settings import Settings

BATCH_BLOCKS = 2048  # the most blocks in one batch
SECTION_BLOCKS = 64  # part of the stored format
NEEDS_KEY = 1
"""This bit of a block's time marks, in DRAM, that a process with an encryption key stored it.

It is a miss for a process without one, which would otherwise copy it to the disk or a shared tier unencrypted.
"""
_Sliced = TypeVar("_Sliced", Int64s, Entries)

Source = Callable[[Any, Any], Sequence[int] | Int64s]
"""Takes places and addresses, copies each block to its address and returns the checksums, like `Request.gather`."""

Sink = Callable[[Any, Any, Any], Sequence[bool] | Mask]
"""Takes places, addresses and checksums, copies each block in and says which matched, like `Request.scatter`."""

Clock = Callable[[], float]
"""Returns the seconds until a call's deadline, or 0. Arguments of this type are named `remaining`."""


def within(seconds: float, outer: Clock | None = None) -> Clock:
    """Return a clock that reaches 0 after `seconds`, or when the clock `outer` does if that is sooner."""
    deadline = time.monotonic() + seconds
    return lambda: max(0.0, min(deadline - time.monotonic(), outer() if outer else seconds))


def clock_of(request: Request) -> Clock:
    return lambda: request.remaining


def scope_id(digest: bytes) -> int:
    """Return the integer that identifies the scope with this `digest` in an index."""
    return int.from_bytes(digest[:8], "little", signed=True)


def batch_length(block_bytes: int, most_bytes: int) -> int:
    """Return how many blocks of `block_bytes` go in a batch of `most_bytes`: from 1 to `BATCH_BLOCKS`."""
    return max(1, min(most_bytes // whole_pages(block_bytes), BATCH_BLOCKS))


def wanted_places(request: Request) -> Int64s:
    wanted = request.wanted
    return np.arange(wanted.start, wanted.stop) if isinstance(wanted, range) else np.array(wanted, dtype=np.int64)


@dataclass(frozen=True)
class Blocks:
    """Describes some blocks of one scope, usually a chain. A place is an index into `keys` and `depths`.

    `size` is the bytes of one block. `windowed` says that the cache group has a sliding window or a state. `parent_of`
    returns the key before a place, and a block's depth is the number of blocks before it in its chain.

    The index finds a block from the first key of its section, and `section_of` returns the span of a place's
    section. A chain that is always given whole has sections of `SECTION_BLOCKS`. In any other chain each block
    is a section, because a later request may begin with it.
    """

    scope: int
    description: str
    size: int
    windowed: bool
    keys: Sequence[bytes] = field(repr=False)
    parent_of: Callable[[int], bytes | None] = field(repr=False)
    depths: Sequence[int] = field(repr=False)
    section_of: Callable[[int], Span] = field(repr=False)
    tenant: Tenant = NOBODY
    began: int = field(default_factory=clock.now)  # an erasure that ended after this covers them
    lacks_key: bool = False  # a request of a process without KVC_ENCRYPTION_KEY_FILE

    @classmethod
    def of(cls, request: Request, settings: Settings) -> Blocks:
        keys, first, parent, layout = request.keys, request.first_block, request.parent, request.layout
        length = SECTION_BLOCKS if request.whole_chain else 1
        return cls(
            scope=scope_id(request.scope),
            description=request.description,
            size=layout.block_bytes,
            windowed=layout.window is not None,
            keys=keys,
            parent_of=lambda place: keys[place - 1] if place else parent,
            depths=range(first, first + len(keys)),
            section_of=lambda place: (start := place - place % length, start + length),
            tenant=Tenant.of(settings, request._salt_digest),
            began=request._began,
            lacks_key=settings.encryption_key_file is None,
        )

    @property
    def slot(self) -> int:
        """The bytes that one block takes in a file: its size, rounded up to whole pages."""
        return whole_pages(self.size)

    def unexpired(self, entries: Entries) -> Entries:
        return entries[entries.born >= self.tenant.oldest()] if self.tenant.max_age else entries

    def usable_in_dram(self, entries: Entries) -> Entries:
        entries = self.unexpired(entries)
        return entries[~hidden] if self.lacks_key and (hidden := entries.born & NEEDS_KEY > 0).any() else entries

    def keys_at(self, places: Int64s) -> list[bytes]:
        return [key for first, end in spans(places) for key in self.keys[first:end]]

    def batches(self, places: _Sliced, most_bytes: int = 1 << 60) -> list[_Sliced]:
        """Split places or entries into batches of at most `most_bytes`. A larger block gets its own batch."""
        count = batch_length(self.size, most_bytes)
        return [places[first : first + count] for first in range(0, len(places), count)]
