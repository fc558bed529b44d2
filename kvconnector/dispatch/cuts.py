"""Works out the cut: the longest prefix at which every cache group on every shard can resume.

A group without a window needs all blocks before the cut. A group with a window needs only the last few, which
for a chunked window are those of the chunk that the cut lies in.
"""

import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kvconnector.backend import places
from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.places import Places
from kvconnector.backend.result import Reason, Run, Transfer
from kvconnector.keys.layout import Layout
from kvconnector.keys.prefix import Prefix


def alignment(layouts: Iterable[Layout], prefix: Prefix) -> int:
    """Return the distance between possible cuts, in blocks of `prefix`. A cut must end a block in every group."""
    if not isinstance(prefix, Prefix):
        raise ValueError(f"prefix must be a Prefix, such as from Prefix.from_tokens, not {type(prefix).__name__}")
    span = 1
    for layout in layouts:
        if layout.block_size % prefix.block_size or prefix._first_block * prefix.block_size % layout.block_size:
            raise ValueError(
                f"the prefix's blocks of {prefix.block_size} tokens do not add up to "
                f"the cache's blocks of {layout.block_size}"
            )
        span = math.lcm(span, layout.block_size)
    return span // prefix.block_size


class Unasked:
    """The pending places of `jobs` for which a backend has not been asked yet.

    With `stops_early`, those past the first block that a job without a window has turned out to lack are held back.
    """

    def __init__(self, jobs: Sequence[GroupJob], stops_early: bool) -> None:
        self._places, self._stops_early = {job: job.pending() for job in jobs}, stops_early
        self._end = sys.maxsize

    def take(self) -> Iterator[tuple[GroupJob, Places]]:
        """Yield each job with the places to ask for. Its results must be recorded before the next is taken."""
        for job in self._places:
            if due := self._take(job):
                yield job, due
                self._end = min(self._end, self._gap(job))

    def take_rest(self, asked: GroupJob) -> list[tuple[GroupJob, Places]]:
        """Return at once all that `take` would yield after `asked`, whose results have been recorded."""
        self._end = min(self._end, self._gap(asked))
        return [(job, due) for job in self._places if (due := self._take(job))]

    def _take(self, job: GroupJob) -> Places:
        due = self._end and self._places[job] & places.between(0, min(self._end // job.ratio, job.length))
        self._places[job] ^= due
        return due

    def any_left(self) -> bool:
        """Say whether later results have moved the first gap, so that there is more to `take`."""
        self._end = min(map(self._gap, self._places))
        return any(rest and places.first(rest) < self._end // job.ratio for job, rest in self._places.items())

    def _gap(self, job: GroupJob) -> int:
        lacking = self._stops_early and job.window_blocks is None and job.pending() & ~self._places[job]
        return places.first(lacking) * job.ratio if lacking else sys.maxsize


def restorable(jobs: Sequence[GroupJob], start: int, end: int, step: int) -> int:
    """Return the last cut up to `end` at which every job has the blocks it needs, given the blocks before `start`."""
    for job in jobs:
        if job.window_blocks is None and end > start:
            end = min(end, start + places.first(~job.done() >> start // job.ratio) * job.ratio)
    windowed = [job for job in jobs if job.window_blocks]
    if not windowed:
        return start + (end - start) // step * step
    cuts = np.arange(start + step, end + 1, step, dtype=np.int32)
    for job in windowed:
        missing_before = np.cumsum(np.append(False, ~places.as_mask(job.done(), job.length)), dtype=np.int32)
        ends = cuts // job.ratio
        begins = np.maximum(start // job.ratio, job.first_needed(ends))
        cuts = cuts[missing_before[ends] == missing_before[begins]]
    return int(cuts[-1]) if len(cuts) else start


def needed_at(job: GroupJob, cut: int) -> Places:
    """Return the wanted places that an engine needs in order to resume at `cut`."""
    end = cut // job.ratio
    return job.wanted & places.between(max(0, job.first_needed(end)), end)


def stored(jobs: Sequence[GroupJob], start: int, end: int, step: int) -> int:
    """Return where the leading run of saved blocks ends. A block that a window group has dropped does not end it."""
    for job in jobs:
        if pending := job.pending():
            end = min(end, places.first(pending) * job.ratio)
    return max(start, end // step * step)


def first_failure(jobs: Sequence[GroupJob], cut: int, otherwise: Reason) -> Reason:
    """Return why a call stopped at `cut`: the reason of the first block after it that failed."""
    failures = []
    for job in jobs:
        if pending := job.pending() & -1 << cut // job.ratio:
            place = places.first(pending)
            reason = (job.failures and job.fault(place)) or otherwise
            failures.append(((place + 1) * job.ratio, reason == "miss", reason))
    return min(failures)[2] if failures else otherwise


def transfer(jobs: Sequence[GroupJob], start: int, cut: int, reason: Reason | None) -> Transfer:
    """Return the `Transfer` for blocks `start` to `cut`. Each counts in the tiers of the first group that moved it."""
    edges = {start, cut}  # the blocks at which some tier begins or ends
    for job in jobs:
        for held in job.tiers.values():
            edges.update(min(max(start, place * job.ratio), cut) for place in places.listed(held ^ held << 1))
    runs: list[Run] = []
    ordered = sorted(jobs, key=lambda job: job.window_blocks is not None)
    for end, first in itertools.pairwise(sorted(edges, reverse=True)):
        for job in ordered:
            if tiers := tuple(name for name, held in job.tiers.items() if held >> first // job.ratio & 1):
                break
        # Blocks that no group needs were skipped thanks to the ones after them.
        runs.append((tiers or (runs[-1][0] if runs else ()), end - first))
    return Transfer._of(reversed(runs), jobs[0].prefix.block_size, reason)
