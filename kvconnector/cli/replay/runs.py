"""Serves a trace from a cache, in file order, and counts the hits."""

from collections import deque
from collections.abc import Callable, Container, Sequence

from kvconnector.cli.replay.caches import Cache, RankedCache
from kvconnector.cli.replay.trace import Chain
from kvconnector.eviction import policy

Advance = Callable[[float], None]
"""Is told of each request that has been served."""


def leading(chain: Chain, *tiers: Container[bytes]) -> int:
    """Count the blocks before the first that no tier holds."""
    return next((depth for depth, key in enumerate(chain) if not any(key in tier for tier in tiers)), len(chain))


def hit_rate(chains: Sequence[Chain], cache: Cache, advance: Advance) -> float:
    hits = 0
    for chain in chains:
        found = leading(chain, cache)
        cache.offer(chain, found)
        hits += found
        advance(1)
    return hits / sum(map(len, chains))


def distinct_blocks(chains: Sequence[Chain]) -> int:
    return len({key for chain in chains for key in chain})


def with_queue(
    chains: Sequence[Chain], name: str, capacity: int, block_tokens: int, disk_blocks: int, queue: int, advance: Advance
) -> dict[str, float]:
    """Serve from DRAM over a disk, without and then with the next `queue` requests prefetched."""
    (hits, share), (_, prefetched) = (
        _with_disk(chains, RankedCache(policy.named(name), capacity, block_tokens), disk_blocks, in_view, advance)
        for in_view in (0, queue)
    )
    return {"hit_rate_with_disk": hits, "dram_share": share, "dram_share_with_prefetch": prefetched}


def _with_disk(
    chains: Sequence[Chain], dram: RankedCache, disk_blocks: int, queue: int, advance: Advance
) -> tuple[float, float]:
    """Return the hit rate, and the share of the hits that DRAM served. The disk evicts as LRU does."""
    disk = RankedCache(policy.Lru(), disk_blocks, 1)
    leased: deque[Chain] = deque()  # for each request whose prefetch has had its turn, from the next to be served
    hits = from_dram = 0
    for number, chain in enumerate(chains):
        for waiting in chains[number + len(leased) : number + queue]:
            budget = dram.capacity // policy.PREFETCH_SHARE
            stored = waiting[: min(leading(waiting, dram, disk), budget)]
            if len(dram.leases) + sum(key not in dram.leases for key in stored) > budget:
                break
            leased.append(stored)
            if stored:
                dram.add_lease(stored)
        found = leading(chain, dram, disk)
        hits, from_dram = hits + found, from_dram + sum(key in dram for key in chain[:found])
        if leased:
            dram.release_lease(leased.popleft())
        dram.offer(chain, found)
        disk.offer(chain, found)
        advance(1)
    return hits / sum(map(len, chains)), from_dram / max(hits, 1)
