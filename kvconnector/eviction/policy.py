"""Computes an eviction rank for each block of a chain that is used. The lowest rank is evicted first.

An eviction rank is a time, counted in requests, with the block's depth in its low bits. For `lru` it is the time of the
last use. For `default` it is the time at which the block stops being worth its memory. The `local` backend and
`kvconnector replay` both run this module.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvconnector.eviction.history import History, Mark, key_id
from kvconnector.eviction.lifetimes import ReuseModel, Traits, is_shared

_ANY_RANK = (1 << 63) - 1
PREFETCH_SHARE = 2  # leases may cover 1 / PREFETCH_SHARE of the capacity
_DEPTHS = 1 << 24
_GUARANTEED_SHARE = 8  # a save may take 1 / this of the capacity from blocks with a higher rank than its own
_HALF_LIFE = 3  # of a visit's part in `Mark.heat`, in units of `ReuseModel.turnover`
_SOONEST_FIT, _LATEST_FIT = 16, 256  # requests between two fits
_LONGEST_ADVANCE = 1 << 18  # more than any lifetime
_SURGE = 2  # the model is fitted again early if requests are this many times larger than it expects
_MOST_UNDER_WAY = 4096  # requests whose whole prompt has not been seen yet
_MOST_FORKS = 16  # the most branch points that are marked on one chain


class Now(NamedTuple):
    """A store's eviction time. `clock` counts requests, and new ranks are based on `clock + lead`.

    `lead` grows when blocks are evicted before their lifetimes end, which makes all the stored ranks expire sooner.
    """

    clock: int = 0
    lead: int = 0

    def ticked(self, requests: int = 1) -> Now:
        return Now(self.clock + requests, self.lead)

    def advanced_towards(self, rank: int, share: float) -> Now:
        """Return the time after increasing `lead` by `share` of the distance to `rank`, if that is in the future."""
        ahead = min(max(0, rank // _DEPTHS - self.clock - self.lead), _LONGEST_ADVANCE)
        return Now(self.clock, self.lead + math.ceil(share * ahead))


class Prompt(NamedTuple):
    """Identifies the calls of one engine request, and gives the number of full blocks in its prompt."""

    id: int
    blocks: int


@dataclass(frozen=True)
class Visit:
    """Describes one load's, save's or prefetch's use of a chain to the policy."""

    keys: Sequence[bytes]
    first: int  # how many blocks come before `keys[0]`
    block_tokens: int
    block_bytes: int
    windowed: bool
    prompt: Prompt | None  # None for a prompt shorter than a block
    found: int  # how many leading blocks were already stored
    is_load: bool
    is_prefetch: bool = False
    is_awaited: bool = False  # a decode instance is waiting for this save


@dataclass(frozen=True)
class Ranking:
    """The eviction ranks of one visit's blocks. The stretch that ends before place `ends[n]` gets `lifetimes[n]`."""

    visit: Visit
    now: Now
    ends: Sequence[int]
    lifetimes: Sequence[int]
    shared: int = 0  # this many leading blocks are used by other requests too, so their ranks are never lowered
    marks: Sequence[Mark] = ()  # the marks that the visit added to the history or changed

    def ranks(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the eviction rank of each of `places`.

        A block is useless without those before it, so among blocks with equal times the last of a chain is evicted
        first. A window or state group needs only the blocks just before the cut, so there the first is. A
        place past the visit's end belongs to its last stretch.
        """
        step, first = (1, self.visit.first) if self.visit.windowed else (-1, _DEPTHS - 1 - self.visit.first)
        bases = np.array([(sum(self.now) + lifetime) * _DEPTHS + first for lifetime in self.lifetimes])
        ranks: NDArray[np.int64] = bases[np.array(self.ends[:-1]).searchsorted(places, "right")] + step * places
        return ranks

    def after_evicting(self, rank: int) -> Now:
        """Return the store's time after a block with this `rank` was evicted for this visit.

        If the block's lifetime had not ended, the lifetimes add up to more than fits, as happens when traffic changes.
        Time then advances faster, or blocks that are no longer used would stay for their whole lifetimes. A prefetch
        evicts regardless of rank, so its evictions do not advance the time.
        """
        return self.now if self.visit.is_prefetch else self.now.advanced_towards(rank, 0.5)

    def ceilings(self, places: NDArray[np.int64], written: int, capacity: int) -> NDArray[np.int64]:
        """Return, for each of `places`, the highest eviction rank that may be evicted to store it.

        `written` is how many blocks the call has already stored. Until it has an eighth of `capacity`, it may evict any
        block; after that, only blocks that expire no later than its own. So one large save that is unlikely to be
        reused does not evict the chains that are likely to be. A prefetch and an awaited save may always evict any
        block, because theirs are about to be loaded.
        """
        ceilings = np.full(len(places), _ANY_RANK)
        guaranteed = max(0, -(-capacity // (_GUARANTEED_SHARE * self.visit.block_bytes)) - written)
        if guaranteed < len(places) and not (self.visit.is_prefetch or self.visit.is_awaited):
            ceilings[guaranteed:] = self.ranks(places[guaranteed:]) | _DEPTHS - 1
        return ceilings


class Policy(Protocol):
    def rank(self, visit: Visit, now: Now, capacity: int) -> Ranking:
        """Rank `visit` at the time `now`, in a store of `capacity` bytes. The result has the time after the visit."""

    def rank_as_lru(self, visit: Visit, now: Now) -> Ranking:
        """Rank `visit` so that its chain is kept as long as LRU would keep it. The history is not changed."""


class Lru:
    """Evicts the least recently used chain first."""

    def rank(self, visit: Visit, now: Now, capacity: int) -> Ranking:
        return self.rank_as_lru(visit, now.ticked())

    def rank_as_lru(self, visit: Visit, now: Now) -> Ranking:
        return Ranking(visit, now, [len(visit.keys)], [0])


class Learned:
    """Keeps each stretch of a chain for the lifetime that a `ReuseModel` of the history gives its kind."""

    def __init__(self) -> None:
        self.history = History()
        self._model: ReuseModel | None = None
        self._until_fit = 0
        # For each unfinished prompt: the blocks that its first call found, and whether that was a load.
        self._under_way: dict[tuple[bytes, int], tuple[int, bool]] = {}

    def rank(self, visit: Visit, now: Now, capacity: int) -> Ranking:
        if visit.prompt is None or visit.first:
            return self.rank_as_lru(visit, now.ticked())
        request = (visit.keys[0], visit.prompt.id)
        begun = self._under_way.pop(request, None)
        found, loaded = begun or (visit.found, visit.is_load)
        if len(visit.keys) < visit.prompt.blocks:
            # A load of the start of a prompt, or a chunk of its prefill, does not show yet which conversation the
            # request belongs to.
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
        # A stretch lives at least as long as any later one.
        lifetimes = list(accumulate(reversed(lifetimes), max))[::-1]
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
        """Return the marks for a new request's chain, by depth.

        Stretches end at the chain's end, where it branches off the stored chains, and at each power of two.
        """
        length, deepest = len(visit.keys), max(known, default=0)
        # A conversation's next turn continues from the end of its previous one.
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
    """Extend a request's last mark over the blocks generated since. Returns all its marks, and the changed one."""
    marks, length = dict(known), len(visit.keys)
    depth, last = marks.popitem()
    grown = last._replace(key=key_id(visit.keys[-1]), size=last.size + (length - depth) * visit.block_bytes)
    return marks | {length: grown}, [grown] if length > depth else []
