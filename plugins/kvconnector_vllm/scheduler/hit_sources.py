"""Names the tiers of a hit as vLLM's own metrics do."""

from collections import Counter
from collections.abc import Mapping

from vllm.v1.metrics.cache_hit_source import CacheHitSource

# vLLM has no name for a remote store, and its own connectors to such stores leave the source unspecified too.
_SOURCES = {"dram": CacheHitSource.HOST, "disk": CacheHitSource.DISK}


def hit_sources(by_tier: Mapping[str, int], tokens: int) -> dict[CacheHitSource, int]:
    """Split the `tokens` that vLLM took of an offered hit, which had the tokens in `by_tier`."""
    sources: Counter[CacheHitSource] = Counter()
    for tier, offered in by_tier.items():
        sources[_SOURCES.get(tier, CacheHitSource.EXTERNAL_UNSPECIFIED)] += min(offered, tokens - sources.total())
    sources[CacheHitSource.EXTERNAL_UNSPECIFIED] += tokens - sources.total()
    return dict(+sources)
