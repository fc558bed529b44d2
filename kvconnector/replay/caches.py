"""Caches that hold block names and no bytes, evicting as the embedded store would or as a yardstick does."""

import heapq
from collections import Counter
from collections.abc import Sequence

from kvconnector.local import policy
from kvconnector.local.history import short
from kvconnector.local.policy import Policy, Prompt, Ranking, Visit

Chain = Sequence[bytes]


class Ranked:
    """The DRAM tier's index, in blocks of one size. `pins` counts the queued requests that each block is spared for."""

    def __init__(self, ranker: Policy, capacity: int, block_tokens: int) -> None:
        self.capacity = capacity
        self.pins: Counter[bytes] = Counter()
        self._policy, self._block_tokens = ranker, block_tokens
        self._blocks: dict[bytes, tuple[int, int, bytes]] = {}  # rank, last use and key
        self._lowest: list[tuple[int, int, bytes]] = []  # a heap, with outdated entries
        self._clock = self._tick = 0

    def __contains__(self, key: bytes) -> bool:
        return key in self._blocks

    def offer(self, chain: Chain, found: int) -> None:
        """Serve a request, which `found` so many leading blocks, and store what there is room for."""
        visit = Visit(chain, 0, self._block_tokens, 1, False, Prompt(short(chain[-1]), len(chain)), found, True)
        ranking = self._policy.rank(visit, self._clock, self.capacity)
        self._clock = ranking.clock
        self._store(ranking, insist=False)

    def promote(self, chain: Chain) -> None:
        """Bring a queued request's blocks up from the disk."""
        visit = Visit(chain, 0, self._block_tokens, 1, False, None, len(chain), True)
        self._store(self._policy.hold(visit, self._clock), insist=True)

    def unpin(self, chain: Chain) -> None:
        for key in chain:
            self.pins[key] -= 1
            if not self.pins[key]:
                del self.pins[key]
                if key in self._blocks:
                    heapq.heappush(self._lowest, self._blocks[key])

    def _store(self, ranking: Ranking, *, insist: bool) -> None:
        self._tick += 1
        keys, blocks = ranking.visit.keys, self._blocks
        ranks, lacking = ranking.ranks(range(len(keys))), []
        for place, (key, rank) in enumerate(zip(keys, ranks, strict=True)):
            if entry := blocks.get(key):
                blocks[key] = (max(rank, entry[0]) if place < ranking.shared else rank, self._tick, key)
            else:
                lacking.append(place)
        ceilings = [policy.ANY_RANK] * len(lacking) if insist else ranking.ceilings(lacking, 0, self.capacity)
        for place, ceiling in zip(lacking, ceilings, strict=True):
            if len(blocks) >= self.capacity and not self._evict(ceiling):
                break
            blocks[keys[place]] = (ranks[place], self._tick, keys[place])
        for key in keys:  # only now, so that a chain never evicts itself
            if entry := blocks.get(key):
                heapq.heappush(self._lowest, entry)
        if len(self._lowest) > 4 * len(blocks):
            self._lowest = sorted(blocks.values())

    def _evict(self, ceiling: int) -> bool:
        while self._lowest and (entry := self._lowest[0])[0] <= ceiling:
            key = heapq.heappop(self._lowest)[2]
            if self._blocks.get(key) is entry and key not in self.pins:
                del self._blocks[key]
                return True
        return False
