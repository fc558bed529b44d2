"""Copies blocks from some tiers to another through memory of the core's own, so that no engine block is needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from kvconnector.backend import places
from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.places import Places
from kvconnector.base.buffers import address_of
from kvconnector.dispatch.adoption import Sampled
from kvconnector.dispatch.guarded_backend import GuardedBackend, Operation, Step
from kvconnector.dispatch.tiers import Tiers
from kvconnector.memory.cache import PagedCache

SLICE_BYTES = 256 << 20
"""The most that is copied at a time, unless one block is larger."""

_T = TypeVar("_T")


class Running(Protocol[_T]):
    future: Future[_T]

    def result(self) -> _T: ...

    def end_by(self, when: float) -> bool: ...


Start = Callable[[Operation[Any], float], Running[Any]]
"""Starts an operation in the background, with so many seconds for each of its steps."""


def first_slice(job: GroupJob, wanted: Places, most_bytes: int = SLICE_BYTES) -> Places:
    """Return the `wanted` places to copy first.

    Slices end at depths that are multiples of a power of two, so that they split none of a backend's larger objects.
    """
    length = 1 << max(1, most_bytes // job.scope.layout.block_bytes).bit_length() - 1
    first = places.first(wanted)
    end = first + length - (first + job.prefix._first_block // job.ratio) % length
    return wanted & places.between(first, min(end, job.length))


def size_of(job: GroupJob, wanted: Places) -> int:
    return wanted.bit_count() * job.scope.layout.block_bytes


@dataclass(frozen=True)
class Route:
    """The way from the `sources`, which are tried in order, to the `target`."""

    tiers: Tiers
    sources: Sequence[GuardedBackend]
    target: GuardedBackend

    def lacking(self, job: GroupJob, end: int, sampled: Sampled | None) -> Operation[Places | None]:
        """Return the places before `end` that a source has and the target may not, or None if that did not answer."""
        # In a slow store each block of a chain of hashes is an object, and asking for all would cost too much.
        there = job.as_copy(places.between(0, end), is_exact=not job.prefix._is_hashed)
        yield from self.tiers.read(self.target, "lookup", [there], sampled)
        if there.pending() & ~there.lacking():
            return None
        here = job.as_copy(there.pending())
        for source in self.sources:
            yield from self.tiers.read(source, "lookup", [here], sampled)
        return _usable(here)

    def copy(self, job: GroupJob, wanted: Places, sampled: Sampled | None, buffer: memoryview) -> Operation[GroupJob]:
        """Copy `wanted` through `buffer`. Returns the job that saved them, which wants only what the sources gave."""
        layout, listed, read = job.scope.layout, places.listed(wanted), job.as_copy(wanted)
        regions = np.array([[address_of(buffer), layout.block_bytes, layout.block_bytes]], dtype=np.int64)
        read.cache, read.start = PagedCache(layout, len(listed), regions, buffer), listed[0]
        read.table = np.zeros(listed[-1] + 1 - read.start, dtype=np.int64)
        read.table[np.array(listed) - read.start] = np.arange(len(listed))
        for source in self.sources:
            yield from self.tiers.read(source, "load", [read], sampled)
        written = read.only(_usable(read))
        yield from self.tiers.take(Step(self.target, "save", [written]))
        return written


def _usable(job: GroupJob) -> Places:
    """Return the places that were found, less those after a gap unless the cache group has a window."""
    if job.window_blocks is None and (pending := job.pending()):
        return job.done() & places.between(0, places.first(pending))
    return job.done()
