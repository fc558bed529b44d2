"""Times the bookkeeping at a real host's shape: 8 shards and prompts of 32,768 tokens, in DRAM and on disk.

Blocks are 4 KiB, so that bytes hardly count. The baseline is a Python loop that takes one SHA-256 for each of a
prompt's blocks, which scales with the machine as the bookkeeping does.
"""

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import kvconnector as kvc
from kvconnector.cli.bench.rig import MODEL, InvalidMeasurement, require_complete, scratch
from kvconnector.cli.bench.shapes import BLOCK_SIZE
from kvconnector.cli.bench.timing import Figure, cost

_SHAPE = "8 shards, 32k tokens"
_SHARDS, _BLOCKS, _BLOCK_BYTES = 8, 2048, 4096
_GENERATED = 40  # blocks, one for each engine step
_STEP_SECONDS = 0.02
_SETTLE_SECONDS = 1.5  # longer than the store's background work waits
_FEW, _MANY = 30_000, 300_000
_TABLE = list(range(_BLOCKS + _GENERATED))


class _Timings:
    """The wall time of calls, and the CPU time of all this process's threads, with the work that calls leave behind."""

    def __init__(self) -> None:
        self.seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._waited = 0.0

    @contextmanager
    def of(self, name: str, settle: float = 0.0, calls: int = 1) -> Iterator[None]:
        cpu, wall, self._waited = time.process_time(), time.perf_counter(), 0.0
        yield
        self.seconds[name, "wall"].append((time.perf_counter() - wall - self._waited) / calls)
        time.sleep(settle)
        self.seconds[name, "CPU"].append((time.process_time() - cpu) / calls)

    def idle(self, seconds: float) -> None:
        """Sleep without counting it as wall time."""
        began = time.perf_counter()
        time.sleep(seconds)
        self._waited += time.perf_counter() - began


def memory_needed(rounds: int) -> int:
    return max(2 * _MANY, (rounds + 1) * _SHARDS * _BLOCKS) * _BLOCK_BYTES


def measure(rounds: int, threads: int) -> Iterator[Figure]:
    """Yield each call's CPU and wall time in units of the baseline, and how the cost of filling a store grows."""
    timings, unit = _Timings(), _unit()
    room = 2 * rounds * _SHARDS * _BLOCKS * _BLOCK_BYTES
    with scratch(dram_size=room, disk_size=2 * room, threads=threads) as settings:
        _time_a_rank(timings, settings, rounds)
        _time_the_scheduler(timings, settings, rounds)
    unit = min(unit, _unit())
    for (name, clock), seconds in timings.seconds.items():
        yield cost(_SHAPE, f"{name}, {clock}", seconds, f"{_BLOCKS:,} SHA-256s", [unit] * len(seconds))
    few, many = zip(*((_fill(_FEW, threads), _fill(_MANY, threads)) for _ in range(min(rounds, 3))), strict=True)
    # A virtual machine supplies a little memory far faster than a lot. That is system time, which user CPU leaves out.
    for at, clock in enumerate(("CPU", "user CPU")):
        what, limits = f"fill and close {_MANY:,} blocks, {clock}", [run[at] for run in few]
        yield cost("4 KiB blocks", what, [run[at] for run in many], f"that with {_FEW:,}", limits)


def _time_a_rank(timings: _Timings, settings: dict[str, Any], rounds: int) -> None:
    with kvc.connect(MODEL, _cache(0), **settings) as rank:
        for prompt in map(_prompt, range(rounds)):
            with timings.of("save", _SETTLE_SECONDS):
                require_complete(rank.save(prompt, _TABLE))
        for other in (rank.with_cache(_cache(shard)) for shard in range(1, _SHARDS)):
            for prompt in map(_prompt, range(rounds)):
                require_complete(other.save(prompt, _TABLE))
    with kvc.connect(MODEL, _cache(0), **settings) as rank:
        for prompt in map(_prompt, range(rounds)):
            with timings.of("load", _SETTLE_SECONDS):
                require_complete(rank.load(prompt, _TABLE))
        for name, length in (("one block after 32k tokens", _BLOCKS), ("one block after 64 tokens", 4)):
            for number in range(min(rounds, 3)):
                number += 0 if length == _BLOCKS else rounds
                require_complete(rank.save(_prompt(number, length), _TABLE))
                grown = [_prompt(number, length, generated + 1) for generated in range(_GENERATED)]
                time.sleep(_SETTLE_SECONDS)
                with timings.of(name, _SETTLE_SECONDS, _GENERATED):
                    for start, longer in enumerate(grown, length):
                        require_complete(rank.save(longer, _TABLE, start))
                        timings.idle(_STEP_SECONDS)


def _time_the_scheduler(timings: _Timings, settings: dict[str, Any], rounds: int) -> None:
    with kvc.connect(MODEL, [_cache(shard).layout for shard in range(_SHARDS)], **settings) as scheduler:
        for name, first, expected in (("lookup that hits", 0, _BLOCKS), ("lookup that misses", 2 * rounds, 0)):
            for prompt in map(_prompt, range(first, first + rounds)):
                with timings.of(name):
                    if scheduler.lookup(prompt) != expected:
                        raise InvalidMeasurement("a lookup did not find what was stored")
        for prompt in map(_prompt, range(min(rounds, 3))):
            with timings.of("prefetch of what is in DRAM", _SETTLE_SECONDS):
                queued = scheduler.prefetch(prompt)
                timings.idle(_SETTLE_SECONDS)
                queued.withdraw()


def _fill(blocks: int, threads: int) -> tuple[float, float]:
    """Return the CPU and the user CPU seconds to save `blocks` blocks to a new store, and to write them to its disk."""
    length, size = 2000, blocks * _BLOCK_BYTES
    prompts = [_prompt(number, length) for number in range(blocks // length)]
    with scratch(backend="local", dram_size=size, disk_size=2 * size, threads=threads) as settings:
        with kvc.connect(MODEL, _cache(0), **settings) as rank:
            began, user = time.process_time(), os.times().user
            for prompt in prompts:
                require_complete(rank.save(prompt, _TABLE))
        return time.process_time() - began, os.times().user - user


def _unit() -> float:
    timings, texts = _Timings(), [bytes(96)] * _BLOCKS
    for _ in range(30):
        with timings.of("unit"):
            [hashlib.sha256(text).digest() for text in texts]
    return min(timings.seconds["unit", "CPU"])


def _cache(shard: int) -> kvc.PagedCache:
    memory = np.random.default_rng(shard).integers(256, size=(len(_TABLE), _BLOCK_BYTES), dtype=np.uint8)
    regions = [(memory.ctypes.data, _BLOCK_BYTES, _BLOCK_BYTES)]
    return kvc.PagedCache.from_addresses(
        regions, BLOCK_SIZE, num_blocks=len(_TABLE), dtype="uint8", shard=str(shard), owner=memory
    )


def _prompt(number: int, blocks: int = _BLOCKS, generated: int = 0) -> kvc.Prefix:
    tokens = np.arange((blocks + generated) * BLOCK_SIZE) + (number << 24)
    return kvc.Prefix.from_tokens(tokens, BLOCK_SIZE, prompt_length=blocks * BLOCK_SIZE)
