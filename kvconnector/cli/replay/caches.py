"""Simulates caches that hold keys and no bytes. They evict as the `local` backend does, or by a baseline policy."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from kvconnector.cli.replay.trace import Chain
from kvconnector.eviction import policy
from kvconnector.eviction.history import key_id
from kvconnector.eviction.policy import Now, Policy, Prompt, Ranking, Visit

LOCAL_POLICIES = ("default", "lru")
POLICIES = (*LOCAL_POLICIES, "fifo", "clairvoyant")


class Cache(Protocol):
    def __contains__(self, key: object, /) -> bool: ...

    def offer(self, chain: Chain, found: int) -> None:
        """Serve the next request, whose first `found` blocks were hits, and keep the blocks that the policy chooses."""


class RankedCache:
    """Simulates the DRAM tier with the policy `eviction`. All blocks have one size, and `capacity` counts them.

    `leases` counts, for each block, the queued requests that protect it from eviction.
    """

    def __init__(self, eviction: Policy, capacity: int, block_tokens: int) -> None:
        self.capacity = capacity
        self.leases: Counter[bytes] = Counter()
        self._policy, self._block_tokens = eviction, block_tokens
        self._blocks: dict[bytes, tuple[int, int, bytes]] = {}  # eviction rank, last access and key
        self._lowest: list[tuple[int, int, bytes]] = []  # a heap, with outdated entries
        self._now, self._tick = Now(), 0

    def __contains__(self, key: object, /) -> bool:
        return key in self._blocks

    def offer(self, chain: Chain, found: int) -> None:
        visit = Visit(chain, 0, self._block_tokens, 1, False, Prompt(key_id(chain[-1]), len(chain)), found, True)
        ranking = self._policy.rank(visit, self._now, self.capacity)
        if ranking.overtakes and self._blocks:
            ranking = ranking.above(max(self._blocks.values())[0])
        self._store(ranking)

    def add_lease(self, chain: Chain) -> None:
        """Prefetch a queued request's `chain`: add its blocks, and protect them until `release_lease`."""
        self.leases.update(chain)
        visit = Visit(chain, 0, self._block_tokens, 1, False, None, len(chain), is_load=True, is_prefetch=True)
        self._store(self._policy.rank_as_lru(visit, self._now))

    def release_lease(self, chain: Chain) -> None:
        for key in chain:
            self.leases[key] -= 1
            if not self.leases[key]:
                del self.leases[key]
                if key in self._blocks:
                    heapq.heappush(self._lowest, self._blocks[key])

    def _store(self, ranking: Ranking) -> None:
        self._now, self._tick = ranking.now, self._tick + 1
        keys, blocks = ranking.visit.keys, self._blocks
        ranks, lacking = ranking.ranks(np.arange(len(keys))).tolist(), []
        for place, (key, rank) in enumerate(zip(keys, ranks, strict=True)):
            if entry := blocks.get(key):
                blocks[key] = (max(rank, entry[0]) if place < ranking.shared else rank, self._tick, key)
            else:
                lacking.append(place)
        ceilings = ranking.ceilings(np.array(lacking, dtype=np.int64), 0, self.capacity).tolist()
        for place, ceiling in zip(lacking, ceilings, strict=True):
            if len(blocks) >= self.capacity:
                if (evicted := self._evict(ceiling)) is None:
                    break
                self._now = ranking.after_evicting(evicted)
            blocks[keys[place]] = (ranks[place], self._tick, keys[place])
        for key in keys:  # added to the heap last, so that a chain never evicts its own blocks
            if entry := blocks.get(key):
                heapq.heappush(self._lowest, entry)
        if len(self._lowest) > 4 * len(blocks):
            self._lowest = sorted(blocks.values())

    def _evict(self, ceiling: int) -> int | None:
        """Evict the lowest-ranked block that has no lease, and return its rank. None if that is above `ceiling`."""
        while self._lowest and (entry := self._lowest[0])[0] <= ceiling:
            key = heapq.heappop(self._lowest)[2]
            if self._blocks.get(key) is entry and key not in self.leases:
                del self._blocks[key]
                return entry[0]
        return None


class _Baseline:
    """Evicts the block with the lowest score, even if that block was only just offered."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks: dict[bytes, tuple[int, int, bytes]] = {}
        self._lowest: list[tuple[int, int, bytes]] = []  # a heap, with outdated entries

    def __contains__(self, key: object, /) -> bool:
        return key in self._blocks

    def _keep(self, scored: Iterable[tuple[int, int, bytes]]) -> None:
        for entry in scored:
            self._blocks[entry[2]] = entry
            heapq.heappush(self._lowest, entry)
        while len(self._blocks) > self._capacity:
            entry = heapq.heappop(self._lowest)
            if self._blocks.get(entry[2]) is entry:
                del self._blocks[entry[2]]
        if len(self._lowest) > 2 * len(self._blocks):
            self._lowest = sorted(self._blocks.values())


class Fifo(_Baseline):
    """Evicts blocks in the order in which they were stored, and the last block of a request first."""

    _served = 0

    def offer(self, chain: Chain, found: int) -> None:
        self._served += 1
        self._keep([(self._served, -depth, key) for depth, key in enumerate(chain) if key not in self])


class Clairvoyant(_Baseline):
    """Knows the trace, and evicts the block whose next use is farthest away."""

    def __init__(self, capacity: int, chains: Sequence[Chain]) -> None:
        super().__init__(capacity)
        self._next_uses: list[list[int]] = []  # last request first
        upcoming: dict[bytes, int] = {}
        for number in reversed(range(len(chains))):
            self._next_uses.append([upcoming.get(key, len(chains)) for key in chains[number]])
            upcoming.update(dict.fromkeys(chains[number], number))

    def offer(self, chain: Chain, found: int) -> None:
        uses = zip(self._next_uses.pop(), chain, strict=True)
        self._keep((-use, -depth, key) for depth, (use, key) in enumerate(uses))


def make(name: str, capacity: int, chains: Sequence[Chain], block_tokens: int) -> Cache:
    """Return an empty cache of `capacity` blocks with the policy `name`. Only `clairvoyant` reads `chains`."""
    if name == "clairvoyant":
        return Clairvoyant(capacity, chains)
    return Fifo(capacity) if name == "fifo" else RankedCache(policy.named(name), capacity, block_tokens)
