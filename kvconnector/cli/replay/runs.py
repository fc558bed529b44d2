"""Serves a trace from a cache, in file order, and counts the hits."""

from collections import deque
from collections.abc import Callable, Container, Sequence

from kvconnector.cli.replay.caches import Cache, RankedCache
from kvconnector.cli.replay.trace import Chain
from kvconnector.eviction import policy

Advance = Callable[[float], None]
"""A progress callback, called with 1 after each request."""


def leading(chain: Chain, *tiers: Container[bytes]) -> int:
    """Return how many leading blocks of `chain` are in at least one of `tiers`."""
    return next((depth for depth, key in enumerate(chain) if not any(key in tier for tier in tiers)), len(chain))


def hit_rate(chains: Sequence[Chain], cache: Cache, advance: Advance) -> float:
    """Serve `chains` from `cache` in order, and return the share of their blocks that were hits."""
    hits = 0
    for chain in chains:
        found = leading(chain, cache)
        cache.offer(chain, found)
        hits += found
        advance(1)
    return hits / sum(map(len, chains))


def with_queue(
    chains: Sequence[Chain], name: str, capacity: int, block_tokens: int, disk_blocks: int, queue: int, advance: Advance
) -> dict[str, float]:
    """Serve `chains` from DRAM and a disk twice: without prefetch, and with the next `queue` requests prefetched.

    DRAM has `capacity` blocks and the policy `name`. Returns the hit rate, and DRAM's share of the hits in each run.
    """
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
    leased: deque[Chain] = deque()  # the leased blocks of each prefetched request, the next to be served first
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
