"""Computes an eviction rank for each block of a chain that is used. The lowest rank is evicted first.

An eviction rank is a time, counted in requests, with the block's depth in its low bits. For `lru` it is the time of the
last use. `default` adds a bonus: how much longer, or shorter, the block is worth its memory than LRU would keep it. The
`local` backend and `kvconnector replay` both run this module.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvconnector.eviction import marking
from kvconnector.eviction.history import History, Mark
from kvconnector.eviction.lifetimes import ReuseModel, is_shared
from kvconnector.eviction.shadow import Shadow
from kvconnector.eviction.visit import Prompt, Visit

__all__ = ["PREFETCH_SHARE", "Learned", "Lru", "Now", "Policy", "Prompt", "Ranking", "Visit", "named"]

_ANY_RANK = (1 << 63) - 1
PREFETCH_SHARE = 2  # leases may cover 1 / PREFETCH_SHARE of the capacity
_DEPTHS = 1 << 24
_GUARANTEED_SHARE = 8  # a save may take 1 / this of the capacity from blocks with a higher rank than its own
_HALF_LIFE = 3  # of a visit's part in `Mark.heat`, in units of `ReuseModel.turnover`
_SOONEST_FIT, _LATEST_FIT = 16, 256  # requests between two fits
_LONGEST_ADVANCE = 1 << 18  # more than any lifetime
_SURGE = 2  # the model is fitted again early if requests are this many times larger than it expects
_MOST_UNDER_WAY = 4096  # requests whose whole prompt has not been seen yet
_FIT_GROWTH = 16  # in between, the model is fitted again when the clock has grown by 1 / this
_CATCH_UP = 0.02  # the share of an evicted block's remaining lifetime by which all lifetimes are shortened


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
        return Now(self.clock, self.lead + int(share * ahead))


@dataclass(frozen=True)
class Ranking:
    """The eviction ranks of one visit's blocks. The stretch that ends before place `ends[n]` gets `bonuses[n]`."""

    visit: Visit
    now: Now
    ends: Sequence[int]
    bonuses: Sequence[int]
    shared: int = 0  # this many leading blocks are used by other requests too, so their ranks are never lowered
    marks: Sequence[Mark] = ()  # the marks that the visit added to the history or changed
    horizon: int = 0  # how long LRU would keep a block, so that a bonus plus this is a lifetime
    overtakes: bool = False  # the store must call `above` with its highest rank, and use the result

    def above(self, rank: int) -> Ranking:
        """Return this ranking at a time so late that a block without a bonus outlives one with this `rank`."""
        return replace(self, now=self.now.advanced_towards(rank + _DEPTHS, 1))

    def ranks(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the eviction rank of each of `places`.

        A block is useless without those before it, so among blocks with equal times the last of a chain is evicted
        first. A window or state group needs only the blocks just before the cut, so there the first is. A
        place past the visit's end belongs to its last stretch.
        """
        step, first = (1, self.visit.first) if self.visit.windowed else (-1, _DEPTHS - 1 - self.visit.first)
        bases = np.array([(sum(self.now) + bonus) * _DEPTHS + first for bonus in self.bonuses])
        ranks: NDArray[np.int64] = bases[np.array(self.ends[:-1]).searchsorted(places, "right")] + step * places
        return ranks

    def after_evicting(self, rank: int) -> Now:
        """Return the store's time after a block with this `rank` was evicted for this visit.

        If the block's lifetime had not ended, the lifetimes add up to more than fits, as happens when traffic changes.
        Time then advances faster, or blocks that are no longer used would stay for their whole lifetimes. A prefetch
        evicts regardless of rank, so its evictions do not advance the time.
        """
        if self.visit.is_prefetch:
            return self.now
        return self.now.advanced_towards(rank + self.horizon * _DEPTHS, _CATCH_UP)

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
            # The shards of one request have equal ranks, so each takes from another only blocks deeper than its own.
            ceilings[guaranteed:] = self.ranks(places[guaranteed:]) | (_DEPTHS - 1) * self.visit.windowed
        return ceilings


class Policy(Protocol):
    def rank(self, visit: Visit, now: Now, capacity: int) -> Ranking:
        """Rank `visit` at the time `now`, in a store of `capacity` bytes. The result has the time after the visit."""

    def rank_as_lru(self, visit: Visit, now: Now) -> Ranking:
        """Rank `visit` so that its chain is kept as long as LRU would keep it. The history is not changed."""

    def note(self, visit: Visit) -> None:
        """Take note of a visit that another shard has ranked, as this one may rank the request's next."""


class Lru:
    """Evicts the least recently used chain first."""

    def rank(self, visit: Visit, now: Now, capacity: int) -> Ranking:
        return self.rank_as_lru(visit, now.ticked())

    def rank_as_lru(self, visit: Visit, now: Now) -> Ranking:
        return Ranking(visit, now, [len(visit.keys)], [0])

    def note(self, visit: Visit) -> None:
        pass


class _FirstCall(NamedTuple):
    """What the first call of a request saw, with the meanings that `Visit` gives."""

    found: int
    is_load: bool
    served: range


class Learned:
    """Keeps each stretch of a chain for the lifetime that a `ReuseModel` of the history gives its kind.

    It does so only as far as that has hit more than LRU would have, and otherwise ranks as LRU does.
    """

    def __init__(self) -> None:
        self.history = History()
        self._model: ReuseModel | None = None
        self._fitted_at = self._checked_at = 0
        self._under_way: dict[tuple[bytes, int], _FirstCall] = {}  # by unfinished prompt

    def rank(self, visit: Visit, now: Now, capacity: int) -> Ranking:
        if visit.prompt is None or visit.first:
            return self.rank_as_lru(visit, now.ticked())
        call, begun = self._first_call(visit, visit.prompt)
        if len(visit.keys) < visit.prompt.blocks:
            # A load of the start of a prompt, or a chunk of its prefill, does not show yet which conversation the
            # request belongs to.
            return self.rank_as_lru(visit, now.ticked(not begun))
        shadow = Shadow(self.history, capacity, self._model.bytes_per_request if self._model else 0)
        known, trusted = self.history.along(visit.keys), shadow.trust()
        is_marked = call.found and known and known[max(known)].prompt == visit.prompt.id
        if is_marked and not call.is_load and not visit.is_load:
            marks, changed = marking.extend_last_mark(visit, known)
            self.history.put(changed)
        else:
            now = now.ticked(not begun)
            marks, changed = self._mark_new_request(visit, visit.prompt, call, known, now.clock, shadow)
            self.history.put(changed)
            self._fit_if_due(now.clock, capacity)
        trust, horizon = shadow.trust(), self._model.horizon if self._model else 0
        kinds = [mark.kind for mark in marks.values()]
        lifetimes = self._model.lifetimes(kinds, trust) if self._model else [0] * len(kinds)
        # A stretch lives at least as long as any later one.
        bonuses = [max(lifetime - horizon, -sum(now)) for lifetime in accumulate(reversed(lifetimes), max)][::-1]
        shared = max((depth for depth, mark in marks.items() if is_shared(mark.kind)), default=0)
        return Ranking(visit, now, list(marks), bonuses, shared, changed, horizon, overtakes=trusted > trust == 0)

    def rank_as_lru(self, visit: Visit, now: Now) -> Ranking:
        horizon = self._model.horizon if self._model else 0
        return Ranking(visit, now, [len(visit.keys)], [0], shared=len(visit.keys), horizon=horizon)

    def note(self, visit: Visit) -> None:
        if visit.prompt is not None and not visit.first:
            self._first_call(visit, visit.prompt)

    def _first_call(self, visit: Visit, prompt: Prompt) -> tuple[_FirstCall, bool]:
        """Return the request's first call, and whether it came before `visit`. It is kept until the prompt ends."""
        begun = self._under_way.pop(request := (visit.keys[0], prompt.id), None)
        served = range(visit.found) if visit.served is None else visit.served
        call = begun or _FirstCall(visit.found, visit.is_load, served)
        if len(visit.keys) < prompt.blocks:
            self._under_way[request] = call
            if len(self._under_way) > _MOST_UNDER_WAY:
                del self._under_way[next(iter(self._under_way))]
        return call, begun is not None

    def _fit_if_due(self, clock: int, capacity: int) -> None:
        is_due = clock - self._fitted_at > min(max(_SOONEST_FIT, self._fitted_at // _FIT_GROWTH), _LATEST_FIT)
        if self._model and not is_due and clock - self._checked_at >= _SOONEST_FIT:
            self._checked_at = clock
            is_due = self.history.bytes_per_request(clock) > _SURGE * self._model.bytes_per_request
        if is_due or (not self._model and clock >= _SOONEST_FIT):
            self._model = ReuseModel(self.history, clock, capacity)
            self._fitted_at = self._checked_at = clock

    def _mark_new_request(
        self, visit: Visit, prompt: Prompt, call: _FirstCall, known: dict[int, Mark], clock: int, shadow: Shadow
    ) -> tuple[dict[int, Mark], list[Mark]]:
        """Return the marks for a new request's chain by depth, and all the marks that it adds or changes."""
        history, serial, changed = self.history, self.history.next_serial, []
        branch = marking.find_branch(history, visit, known, call.found)
        lru = shadow.lru_hits(visit, known, branch)
        if branch:
            common, rest = marking.split(branch, visit, serial)
            known, serial, changed = known | {branch.least: common}, serial + 1, [rest]
        credit = shadow.credit_after(visit, call.served, lru, known[max(known)] if known else None)
        half_life = _HALF_LIFE * self._model.turnover if self._model else math.inf
        blank = Mark(serial, prompt=prompt.id, born=clock, credit=credit)
        marks = marking.new_marks(visit, known, call.found, blank, half_life)
        return marks, [*changed, *(mark._replace(returned=clock) for mark in known.values()), *marks.values()]


def named(name: str) -> Policy:
    """Return a new policy for a value of KVC_EVICTION."""
    return Lru() if name == "lru" else Learned()
