"""The eviction policies: each ranks the blocks of a chain when it is used, and the lowest rank is evicted first.

A rank is a time, counted in requests: for `lru` that of the last use, and for `default` that at which the block stops
being worth its memory. The store and `kvconnector replay` both run this module.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

from kvconnector.eviction.history import History, Mark, key_id
from kvconnector.eviction.lifetimes import ReuseModel, Traits, is_shared

_ANY_RANK = (1 << 63) - 1
PREFETCH_SHARE = 2  # queued requests may keep 1 / PREFETCH_SHARE of the capacity from eviction
_DEPTHS = 1 << 24
_GUARANTEED_SHARE = 8  # a save may take this fraction of the capacity from blocks that outrank it
_HALF_LIFE = 3  # of a visit, in turnovers of the store
_SOONEST_FIT, _LATEST_FIT = 16, 256  # requests between two fits
_LONGEST_ADVANCE = 1 << 18  # more than any lifetime
_SURGE = 2  # requests this much larger than expected call for a new fit
_MOST_UNDER_WAY = 4096
_MOST_FORKS = 16  # marked on one chain


class Now(NamedTuple):
    """A store's time. Ranks are `lead` ahead of the `clock`, which counts requests."""

    clock: int = 0
    lead: int = 0

    def ticked(self, requests: int = 1) -> Now:
        return Now(self.clock + requests, self.lead)

    def advanced_towards(self, rank: int, share: float) -> Now:
        """Move a share of the way to the time of `rank`, if that is still to come."""
        ahead = min(max(0, rank // _DEPTHS - self.clock - self.lead), _LONGEST_ADVANCE)
        return Now(self.clock, self.lead + math.ceil(share * ahead))


class Prompt(NamedTuple):
    """Tells the calls of one request from those of another."""

    id: int
    blocks: int


@dataclass(frozen=True)
class Visit:
    """One load's or save's use of a chain."""

    keys: Sequence[bytes]
    first: int  # how many blocks come before `keys[0]`
    block_tokens: int
    block_bytes: int
    windowed: bool
    prompt: Prompt | None  # None for a prompt shorter than a block
    found: int  # leading blocks that were stored already
    is_load: bool
    is_prefetch: bool = False


@dataclass(frozen=True)
class Ranking:
    """The ranks of one visit's blocks. The stretch that ends before place `ends[n]` gets `lifetimes[n]`."""

    visit: Visit
    now: Now
    ends: Sequence[int]
    lifetimes: Sequence[int]
    shared: int = 0  # so many leading blocks are wanted by others too, and keep their ranks where those are higher
    marks: Sequence[Mark] = ()  # what the visit changed in the history

    def ranks(self, places: Sequence[int]) -> list[int]:
        """A block is useless without those before it, so of equal times a chain's tail goes first.

        A window or a state needs only the blocks before the cut, so there the head does.
        """
        step, first = (1, self.visit.first) if self.visit.windowed else (-1, _DEPTHS - 1 - self.visit.first)
        bases, ends = [(sum(self.now) + lifetime) * _DEPTHS + first for lifetime in self.lifetimes], self.ends
        return [bases[bisect_right(ends, place)] + step * place for place in places]

    def after_evicting(self, rank: int) -> Now:
        """Return the store's time once a block has had to go for this visit.

        One that goes early shows that more was promised than fits, as when traffic has changed. Time then runs
        faster, or blocks that are no longer used would keep their places for their whole lifetimes.
        """
        return self.now if self.visit.is_prefetch else self.now.advanced_towards(rank, 0.5)

    def ceilings(self, places: Sequence[int], written: int, capacity: int) -> list[int]:
        """Return the highest rank that each block may evict, when its call has `written` blocks already.

        So one large save of a chain that is unlikely to come back does not flush those that are.
        """
        if self.visit.is_prefetch:
            return [_ANY_RANK] * len(places)
        guaranteed = max(0, -(-capacity // (_GUARANTEED_SHARE * self.visit.block_bytes)) - written)
        return [_ANY_RANK] * min(guaranteed, len(places)) + [
            rank | _DEPTHS - 1 for rank in self.ranks(places[guaranteed:])
        ]


class Policy(Protocol):
    def rank(self, visit: Visit, now: Now, capacity: int) -> Ranking:
        """Rank a visit to a store of `capacity` bytes. The result has the time after it."""

    def rank_as_lru(self, visit: Visit, now: Now) -> Ranking:
        """Keep a chain for as long as LRU would, learning nothing from the visit."""


class Lru:
    """Least recently used."""

    def rank(self, visit: Visit, now: Now, capacity: int) -> Ranking:
        return self.rank_as_lru(visit, now.ticked())

    def rank_as_lru(self, visit: Visit, now: Now) -> Ranking:
        return Ranking(visit, now, [len(visit.keys)], [0])


class Learned:
    """Keeps each stretch of a chain for as long as the history says that its kind is worth it."""

    def __init__(self) -> None:
        self.history = History()
        self._model: ReuseModel | None = None
        self._until_fit = 0
        self._under_way: dict[tuple[bytes, int], tuple[int, bool]] = {}  # what a request found, and if it loaded

    def rank(self, visit: Visit, now: Now, capacity: int) -> Ranking:
        if visit.prompt is None or visit.first:
            return self.rank_as_lru(visit, now.ticked())
        request = (visit.keys[0], visit.prompt.id)
        begun = self._under_way.pop(request, None)
        found, loaded = begun or (visit.found, visit.is_load)
        if len(visit.keys) < visit.prompt.blocks:
            # A load of a prompt's head or a chunk of its prefill does not show yet which conversation this is.
            self._under_way[request] = found, loaded
            if len(self._under_way) > _MOST_UNDER_WAY:
                del self._under_way[next(iter(self._under_way))]
            return self.rank_as_lru(visit, now.ticked(not begun))
        known = self.history.along(visit.keys)
        is_new = loaded or visit.is_load or not (found and known and known[max(known)].prompt == visit.prompt.id)
        if not is_new:
            marks, changed = _extend_last_mark(visit, known)
        else:
            now = now.ticked(not begun)
            marks = self._mark_new_request(visit, visit.prompt, known, found, now.clock)
            changed = [*(mark._replace(returned=now.clock) for mark in known.values()), *marks.values()]
        self.history.put(changed)
        if is_new:
            self._fit_if_due(now.clock, capacity)
        lifetimes = [self._model.lifetime(mark.kind) if self._model else 0 for mark in marks.values()]
        lifetimes = list(accumulate(reversed(lifetimes), max))[::-1]  # no block is of use without those before it
        shared = max((depth for depth, mark in marks.items() if is_shared(mark.kind)), default=0)
        return Ranking(visit, now, list(marks), lifetimes, shared, changed)

    def rank_as_lru(self, visit: Visit, now: Now) -> Ranking:
        horizon = self._model.horizon if self._model else 0
        return Ranking(visit, now, [len(visit.keys)], [horizon], shared=len(visit.keys))

    def _fit_if_due(self, clock: int, capacity: int) -> None:
        self._until_fit -= 1
        if (
            self._model
            and self._until_fit % _SOONEST_FIT == 0
            and self.history.bytes_per_request(clock) > _SURGE * self._model.bytes_per_request
        ):
            self._until_fit = -1
        if self._until_fit < 0 and clock >= _SOONEST_FIT:
            self._model = ReuseModel(self.history, clock, capacity)
            self._until_fit = min(max(_SOONEST_FIT, clock // 8), _LATEST_FIT)

    def _mark_new_request(
        self, visit: Visit, prompt: Prompt, known: dict[int, Mark], found: int, clock: int
    ) -> dict[int, Mark]:
        """Mark a new request's chain: at its end, where it leaves the stored ones, and at each power of two."""
        length, deepest = len(visit.keys), max(known, default=0)
        # A conversation's next turn goes on from the end of its last.
        last = known[deepest] if known and known[deepest].turns and found <= deepest else None
        turns, added = last.turns if last else 0, max(0, length - max(deepest, found))
        forks = [depth for depth, mark in known.items() if is_shared(mark.kind)][-_MOST_FORKS:]
        forks += [min(found, length)] * (found > deepest)
        half_life = _HALF_LIFE * self._model.turnover if self._model else math.inf
        marks, start = {}, 0
        for serial, depth in enumerate(
            sorted({length, *forks, *(1 << bit for bit in range(length.bit_length()))}), self.history.next_serial
        ):
            here = known.get(depth)
            visits = turns if last and depth == deepest else here.visits if here else int(depth <= found)
            shared = visits > turns
            before = here if shared else last
            heat = 1000 + (int(before.heat * 0.5 ** (max(0, clock - before.born) / half_life)) if before else 0)
            traits = Traits(
                shared=shared,
                visits=min(8, (visits if shared else turns).bit_length()),
                heat=math.ceil(2 * math.log2(heat / 1000) - 0.1),
                added=0 if shared else (added * visit.block_tokens >> 7).bit_length(),
                length=((depth if shared else length) * visit.block_tokens >> 7).bit_length(),
            )
            key, size = key_id(visit.keys[depth - 1]), (depth - start) * visit.block_bytes
            turn = turns + 1 if depth == length and not shared else 0
            marks[depth], start = (
                Mark(serial, key, prompt.id, clock, 0, size, traits.kind, visits + 1, turn, heat),
                depth,
            )
        return marks


def named(name: str) -> Policy:
    """Return a new policy for a value of KVC_EVICTION."""
    return Lru() if name == "lru" else Learned()


def _extend_last_mark(visit: Visit, known: dict[int, Mark]) -> tuple[dict[int, Mark], list[Mark]]:
    """Move a request's last mark to the end of what it has generated since. Returns all, and the one that changed."""
    marks, length = dict(known), len(visit.keys)
    depth, last = marks.popitem()
    grown = last._replace(key=key_id(visit.keys[-1]), size=last.size + (length - depth) * visit.block_bytes)
    return marks | {length: grown}, [grown] if length > depth else []
