"""Counts hits on the prompts of a trace. Generated blocks are stored and take room, but are never asked for."""

from kvconnector.cli.replay import runs
from kvconnector.cli.replay.caches import Cache
from kvconnector.cli.replay.trace import Trace


def hit_rate(trace: Trace, cache: Cache, advance: runs.Advance) -> float:
    """Serve `trace` from `cache` in order, and return the share of its prompts' blocks that were hits."""
    hits = 0
    for chain, asked in zip(trace.chains, trace.prompt_blocks, strict=True):
        found = min(runs.leading(chain, cache), asked)
        cache.offer(chain, found)
        hits += found
        advance(1)
    return hits / sum(trace.prompt_blocks)


def ceiling(trace: Trace) -> float:
    """Return the hit rate of unlimited memory."""
    hits = named = 0
    for chain, asked in zip(trace.chains, trace.prompt_blocks, strict=True):
        # Blocks are numbered as they first appear, so a chain's new blocks are its last, and have the next numbers.
        new = max(0, int.from_bytes(chain[-1], "little") + 1 - named)
        hits, named = hits + min(asked, len(chain) - new), named + new
    return hits / sum(trace.prompt_blocks)


def rescaled(trace: Trace, rate: float) -> float:
    """Turn a share of all blocks into one of the prompts' blocks, as if no generated block had been a hit."""
    blocks, asked = sum(map(len, trace.chains)), sum(trace.prompt_blocks)
    return rate if blocks == asked else min(rate * blocks / asked, ceiling(trace))
