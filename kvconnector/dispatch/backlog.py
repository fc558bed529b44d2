"""The bounded list of chains that one tier is still to get from the tiers before it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass

from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.places import Places
from kvconnector.dispatch.adoption import Sampled
from kvconnector.dispatch.copies import size_of

MOST_BYTES = 8 << 30
_MOST_ENTRIES, _MOST_KEYS = 4096, 1 << 20
_REMEMBERED_SECONDS = 60.0

_Link = tuple[bytes, bytes, int, bytes]


@dataclass(eq=False)
class Entry:
    """The work that is left for one request's chain in one scope, to begin at the `time.monotonic` value `due`."""

    job: GroupJob
    sampled: Sampled | None
    unsent: Places
    unchecked: int  # the tier has yet to be asked whether it has the blocks before this place
    due: float
    is_urgent: bool = False
    is_taken: bool = False
    failures: int = 0


class Backlog:
    """Joins the saves of one request into one entry, and drops the oldest entries when it is full. Not thread-safe."""

    def __init__(self) -> None:
        self.bytes = self._keys = 0
        self._entries: dict[Entry, None] = {}
        self._ends: dict[_Link, tuple[float, Entry | None]] = {}  # where recent saves ended, with their open entries

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _continues(self, job: GroupJob) -> bool:
        """Say whether `job` adds to a recent save of the same request, which has seen to the chain's earlier blocks."""
        return job.start < job.length and self._ends.get(_link(job, job.start), (0.0, None))[0] > time.monotonic()

    def add(self, new: Entry) -> int:
        """Record a save, and return how many unsent bytes were dropped to make room."""
        job, entry = new.job, None
        if self._continues(job):
            entry, new.unchecked = self._ends.pop(_link(job, job.start))[1], 0
        if entry:
            self._keys += len(job.prefix.keys) - len(entry.job.prefix.keys)
            entry.job, entry.is_urgent = job, entry.is_urgent or new.is_urgent
            entry.due = entry.due if entry.failures else min(entry.due, new.due)
            self.set_unsent(entry, entry.unsent | new.unsent)
        elif new.unsent or new.unchecked:
            self._entries[entry := new] = None
            self._keys, self.bytes = self._keys + len(job.prefix.keys), self.bytes + size_of(job, new.unsent)
        self._ends[_link(job, job.length)] = time.monotonic() + _REMEMBERED_SECONDS, entry
        if len(self._ends) > 2 * _MOST_ENTRIES:
            del self._ends[next(iter(self._ends))]
        return self.trim()

    def set_unsent(self, entry: Entry, unsent: Places) -> None:
        if entry in self._entries:
            self.bytes += size_of(entry.job, unsent) - size_of(entry.job, entry.unsent)
            entry.unsent = unsent

    def trim(self) -> int:
        """Drop entries until the rest fit or one is left, and return their unsent bytes."""
        dropped = 0
        while len(self) > 1 and (self.bytes > MOST_BYTES or self._keys > _MOST_KEYS or len(self) > _MOST_ENTRIES):
            spare = (entry for entry in self if not (entry.is_urgent or entry.is_taken))
            dropped += self.remove(next(spare, None) or next(iter(self)))
        return dropped

    def remove(self, entry: Entry) -> int:
        """Remove `entry`, and return its unsent bytes. If it had work left, the request's next save checks again."""
        if entry not in self._entries:
            return 0
        del self._entries[entry]
        self._keys, self.bytes = self._keys - len(entry.job.prefix.keys), self.bytes - size_of(entry.job, entry.unsent)
        until, latest = self._ends.get(link := _link(entry.job, entry.job.length), (0.0, None))
        if latest is entry:
            self._ends[link] = 0.0 if entry.unsent or entry.unchecked else until, None
        return size_of(entry.job, entry.unsent)

    def clear(self) -> int:
        """Remove and forget everything, and return the unsent bytes."""
        dropped = sum(map(self.remove, list(self)))
        self._ends.clear()
        return dropped


def _link(job: GroupJob, end: int) -> _Link:
    prefix = job.prefix
    return job.scope.digest, prefix._prompt_key, prefix._first_block, prefix.keys[end * job.ratio - 1] if end else b""
