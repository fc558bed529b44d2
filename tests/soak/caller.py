"""One thread of a worker: random calls, with every loaded byte compared with what its key must hold."""

import functools
import hashlib
import random
import time

import numpy as np

import kvconnector as kvc
from tests.soak.ledger import TIERS, due_in
from tests.support import BLOCK, Engine

TIMEOUT = 1.0
LONGEST = 160  # blocks in a chain
_POISON = 0xEE
_MODELS = [kvc.ModelIdentity("weights"), kvc.ModelIdentity("tuned weights")]
_SHAPES = [
    {"pieces": 4, "piece_bytes": 1000},
    {"pieces": 3, "piece_bytes": 3000},
    {"pieces": 2, "piece_bytes": 2048, "window": 24 * BLOCK},
]


@functools.cache
def _prefix(trunk, branch):
    """Branches share the first half of their trunk. All models, shapes and namespaces use the same tokens."""
    tokens = np.arange(LONGEST * BLOCK) + (trunk << 24)
    tokens[len(tokens) // 2 :] += branch << 16
    return kvc.Prefix.from_tokens(tokens, BLOCK)


class Stock:
    """The right bytes for each key of one namespace, model and shape, worked out without the store's help."""

    def __init__(self, namespace, model, shape):
        self.model, self.engine = model, Engine(blocks=LONGEST, **shape)
        self._name = repr((namespace, model.weights, shape)).encode()
        pieces, _, size = self.engine.memory.shape
        self._odd = np.random.default_rng(0).integers(1 << 63, size=(pieces, 1, size // 8), dtype=np.uint64) | 1
        self.engine.memory[:] = _POISON

    def right(self, keys):
        digests = b"".join(hashlib.sha256(self._name + key).digest()[:8] for key in keys)
        return (self._odd * np.frombuffer(digests, np.uint64)[:, None]).view(np.uint8)


class Caller:
    """Its memory is poisoned between calls: a late load spoils the poison, and a late save stores it."""

    def __init__(self, seed, namespace, rows, number, complain):
        self._random, self._rows, self._row, self._complain = random.Random(seed), rows, rows[number], complain
        self._stocks = [Stock(namespace, model, shape) for shape in _SHAPES for model in _MODELS]

    def request(self, shared):
        """Serve a request as an engine would, and a few more with the same prefix."""
        pick = self._random
        (stock,) = pick.choices(self._stocks, (24, 1, 1, 1, 2, 1))
        connector = shared.with_cache(stock.engine.cache, stock.model)
        prefix = _prefix(min(int(pick.paretovariate(2.5)), 12), pick.randrange(2)).head(
            max(pick.choices(range(1, LONGEST + 1), k=2))
        )
        for turn in range(pick.randint(1, 6)):
            self._turn(connector, stock, prefix, saves=turn == 0)

    def _turn(self, connector, stock, prefix, saves):
        pick, memory = self._random, stock.engine.memory
        count, ids = len(prefix.keys), np.array(pick.sample(range(LONGEST), LONGEST))
        if memory.min() != _POISON or memory.max() != _POISON:
            self._complain("late write: the engine's memory changed after a call had returned")
        hint = self._timed(0, connector.prefetch, prefix) if pick.random() < 0.1 else None
        if pick.random() < 0.15:
            seconds = self._seconds()
            self._timed(seconds, connector.lookup, prefix, timeout=seconds)
        start = pick.randrange(count) if pick.random() < 0.1 else 0
        loaded = self._move(connector.load, connector.load_async, prefix, ids, start)
        end = start + loaded.blocks
        window = stock.engine.cache.layout.window
        first = max(start, end - window // BLOCK) if window else start
        self._compare(stock, prefix.keys[first:end], ids[first:end], loaded.head(end - first))
        if sum(loaded.by_tier.values()) != loaded.blocks or end > count or (end < count) != bool(loaded.reason):
            self._complain(f"wrong count: {loaded} for blocks {start} to {count}")
        memory[:] = _POISON
        if hint and pick.random() < 0.7:
            self._timed(0, hint.withdraw)
        if end < count and saves:
            memory[:, ids[:count]] = stock.right(prefix.keys)
            saved = self._move(connector.save, connector.save_async, prefix, ids, 0 if start else end)
            memory[:] = _POISON
            self._row["saved"] += saved.blocks
        if loaded.reason == "unavailable":
            time.sleep(0.02)  # an open breaker answers at once, and this thread would spin

    def _compare(self, stock, keys, ids, loaded):
        if not keys:
            return
        if wrong := np.count_nonzero(stock.engine.memory[:, ids] != stock.right(keys)):
            self._complain(f"wrong bytes: {wrong} in {loaded} of {stock.engine.cache.layout}")
        for tier in TIERS:
            self._row[tier] += loaded.by_tier.get(tier, 0)

    def _seconds(self):
        """Now and then a deadline falls in the middle of the work."""
        return self._random.uniform(0.0002, 0.005) if self._random.random() < 0.05 else TIMEOUT

    def _move(self, blocking, background, *arguments):
        seconds = self._seconds()
        if self._random.random() < 0.5:
            return self._timed(seconds, blocking, *arguments, timeout=seconds)
        return self._timed(seconds, lambda: background(*arguments, timeout=seconds).result())

    def _timed(self, seconds, call, *arguments, **options):
        with due_in(seconds, self._rows, self._row):
            return call(*arguments, **options)
