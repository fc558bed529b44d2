"""Computes the hit rates of sampled traffic: LRU's over all of it, plus what the default policy gains on a part.

Running the policy over every request for each capacity would take too long. The gain varies much less from one part
of the traffic to another than the hit rate does.
"""

from collections import OrderedDict
from collections.abc import Container, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from itertools import groupby, pairwise, repeat
from multiprocessing import get_context

import numpy as np
from numpy.typing import NDArray

from kvconnector.cli.estimate.traffic import BLOCKS, Traffic
from kvconnector.cli.replay import caches

_SIMULATED_REQUESTS = 3000
_UNITS_PER_REQUEST = 10  # longer requests are simulated in units of several blocks
_LEAST_REQUESTS_HELD = 64  # a cache that is scaled down to hold fewer behaves unlike the real one
_SMALL_GAIN, _LARGE_ROOM = 0.02, 0.1  # in hit rate over LRU's


class Reuse:
    """How much memory LRU needs for each hit of `traffic`, and which of its requests form a conversation."""

    def __init__(self, traffic: Traffic) -> None:
        self.conversations: list[int] = []
        """For each request, the number of the first request of its conversation."""
        last_user: dict[bytes, int] = {}
        held = np.zeros(len(traffic.requests))  # the bytes that each request was the last to use
        stretches, self._tokens = [], 0.0
        for number, (stream, request) in enumerate(traffic.requests):
            is_counted, size, first, user = number >= traffic.warm_up, stream.block_bytes, 0, number
            for before, alike in groupby(map(last_user.get, request.keys)):
                if before is None:
                    break
                end, user = first + len(list(alike)), before
                if is_counted and first < request.asked:
                    blocks = BLOCKS[min(end, request.asked)] - BLOCKS[first]
                    newer = held[user + 1 : number].sum() + BLOCKS[first] * size
                    stretches.append((newer, blocks, size, stream.block_tokens))
                held[user] -= (BLOCKS[end] - BLOCKS[first]) * size
                first = end
            continues = first > 1 and 2 * BLOCKS[first] > BLOCKS[len(traffic.requests[user][1].keys)]
            self.conversations.append(self.conversations[user] if continues else number)
            held[number] = BLOCKS[len(request.keys)] * size
            last_user.update(zip(request.keys, repeat(number)))
            self._tokens += is_counted * BLOCKS[request.asked] * stream.block_tokens
        self._stretches = np.array(stretches).reshape(-1, 4).T
        self.distinct_bytes = float(held.sum())

    def hit_rate(self, capacity: float) -> float:
        """Return the share of the prompts' tokens that LRU would hit with `capacity` bytes."""
        newer, blocks, size, tokens = self._stretches
        return float((np.clip((capacity - newer) // size, 0, blocks) * tokens).sum() / max(self._tokens, 1))


def hit_rates(traffic: Traffic, reuse: Reuse, capacities: Sequence[float], policy: str) -> list[float]:
    """Return the hit rate of `traffic` under `policy` with each of the rising `capacities`, in bytes."""
    rates, ceiling = np.array([reuse.hit_rate(size) for size in capacities]), reuse.hit_rate(reuse.distinct_bytes)

    def gains(places: Sequence[int], phase: float) -> list[float]:
        return _gains([(*_part(traffic, reuse, capacities[place], phase), policy) for place in places])

    filled = [place for place, size in enumerate(capacities) if size < reuse.distinct_bytes and policy != "lru"]
    gained = np.zeros(len(rates))
    gained[filled] = gains(filled, 0.5)
    if len(traffic.requests) > 2 * _SIMULATED_REQUESTS:
        # On a part of the traffic, bad luck at the start can make the policy follow LRU for long. So a gain that is
        # small, or well below the one at the next smaller capacity, is measured again on another part.
        expected = np.maximum(np.append(0, gained[:-1]) - _SMALL_GAIN, _SMALL_GAIN)
        again = [place for place in filled if gained[place] < expected[place] and ceiling - rates[place] > _LARGE_ROOM]
        gained[again] = np.maximum(gained[again], gains(again, 0.0))
    return [float(rate) for rate in np.clip(np.maximum.accumulate(rates + gained), 0, ceiling)]


def _sizes(traffic: Traffic) -> NDArray[np.float64]:
    return np.array([BLOCKS[len(request.keys)] * stream.block_bytes for stream, request in traffic.requests], float)


def _part(traffic: Traffic, reuse: Reuse, capacity: float, phase: float) -> tuple[Traffic, float]:
    """Return the latest requests of some of the conversations, and their share of `capacity`.

    Another `phase`, from 0 to 1, gives other conversations.
    """
    sizes, conversations = _sizes(traffic), np.array(reuse.conversations)
    share = min(1.0, max(_SIMULATED_REQUESTS / len(sizes), _LEAST_REQUESTS_HELD * sizes.mean() / capacity))
    # Taken at even steps in the order of their turns and bytes, the conversations have the mix that all of them have.
    order = np.lexsort((np.bincount(conversations, sizes), np.bincount(conversations)))
    is_taken = np.zeros(len(order), bool)
    is_taken[order] = np.diff(np.floor(np.arange(len(order) + 1) * share + phase)) > 0
    chosen = is_taken[conversations].nonzero()[0]
    if not share / 2 < len(chosen) / len(sizes) < 2 * share:  # a few conversations make up the traffic
        chosen = np.arange(len(sizes))
    kept = chosen[-_SIMULATED_REQUESTS * 9 // 8 :]
    is_later = traffic.warm_up or len(kept) < len(chosen)
    # The policy learns from fewer requests here than it does in the store, so its first ones do not count.
    warm_up = len(kept) // 3 if is_later else len(kept) // 7 if len(kept) < len(sizes) else 0
    return Traffic([traffic.requests[number] for number in kept], warm_up), capacity * sizes[chosen].sum() / sizes.sum()


def _gains(runs: Sequence[tuple[Traffic, float, str]]) -> list[float]:
    """Return the `_gain` of each run, with a process for each if they are long."""
    if len(runs) > 1 and len(runs[0][0].requests) > _SIMULATED_REQUESTS // 4:
        # Where no process can be made, or /dev/shm has no room for their locks, it only takes longer.
        with suppress(OSError, BrokenExecutor), ProcessPoolExecutor(len(runs), get_context("fork")) as pool:
            return list(pool.map(_gain, *zip(*runs, strict=True)))
    return [_gain(*run) for run in runs]


def _gain(traffic: Traffic, capacity: float, policy: str) -> float:
    """Return by how much `policy` beats LRU, both simulated on equal units that each stand for some blocks."""
    streams = {stream for stream, _ in traffic.requests}
    unit = max(min(stream.block_bytes for stream in streams), float(_sizes(traffic).mean()) / _UNITS_PER_REQUEST)
    tokens = round(np.mean([stream.block_tokens * unit / stream.block_bytes for stream in streams]))
    ends = {stream: [round(blocks * stream.block_bytes / unit) for blocks in BLOCKS] for stream in streams}
    units = max(1, round(capacity / unit))
    cache, lru = caches.make(policy, units, [], max(1, tokens)), OrderedDict[bytes, None]()
    gained = asked = 0
    for number, (stream, request) in enumerate(traffic.requests):
        spans = zip(request.keys, pairwise(ends[stream]), strict=False)
        if not (chain := [key + place.to_bytes(3, "little") for key, span in spans for place in range(*span)]):
            continue
        prompt = chain[: ends[stream][min(request.asked, len(request.keys))]]
        found = _leading(prompt, cache)
        if number >= traffic.warm_up:
            gained, asked = gained + found - _leading(prompt, lru), asked + len(prompt)
        cache.offer(chain, found)
        for key in reversed(chain):
            lru[key] = None
            lru.move_to_end(key)
        while len(lru) > units:
            lru.popitem(last=False)
    return gained / max(asked, 1)


def _leading(chain: Sequence[bytes], cache: Container[bytes]) -> int:
    return next((depth for depth, key in enumerate(chain) if key not in cache), len(chain))
