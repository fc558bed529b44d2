"""Gives the suite a connector over a stand-in engine, for which the correct bytes of every block are known."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kvconnector as kvc
from kvconnector.backend import Backend, Scope
from kvconnector.backend.group_job import GroupJob
from kvconnector.memory.gate import Gate

BLOCK = 16
PATIENCE = 60.0
"""The timeout in seconds for calls that should succeed. It is long, so that a busy machine fails no test."""

SCRIBBLE = 0xEE
MODEL = kvc.ModelIdentity("conformance")


def prompt(blocks: int, name: int = 0, **options: Any) -> kvc.Prefix:
    """Return a prefix of `blocks` blocks. Different names share no block."""
    return kvc.Prefix.from_tokens([name, *range(1, blocks * BLOCK)], BLOCK, **options)


class Engine:
    """A paged KV cache in host memory, with two tensors and a shuffled block table."""

    def __init__(self, blocks: int = 32, piece_bytes: int = 4096, dtype: str = "uint8", **layout: Any) -> None:
        self.memory = np.zeros((2, blocks, piece_bytes), dtype=np.uint8)
        regions = [(piece.ctypes.data, piece_bytes, piece_bytes) for piece in self.memory]
        self.cache = kvc.PagedCache.from_addresses(
            regions, BLOCK, num_blocks=blocks, dtype=dtype, owner=self.memory, **layout
        )
        self.table: list[int] = np.random.default_rng(0).permutation(blocks).tolist()


class Client:
    """A connector and its engine. Each load checks the blocks that it reports, and that no other block was written."""

    def __init__(self, engine: Engine, **settings: Any) -> None:
        self.engine, self.model = engine, MODEL
        self.connector = kvc.connect(MODEL, engine.cache, **{"timeout": PATIENCE, **settings})

    @property
    def backend(self) -> Backend:
        backend = self.connector._session._tiers[0]._backend
        assert backend is not None, "the backend is not open"
        return backend

    @property
    def scope(self) -> Scope:
        return self.connector._model_scopes.scopes().full[0]

    def switch_model(self, model: kvc.ModelIdentity) -> None:
        self.model = model
        self.connector.switch_model(model)

    def compute(self, prefix: kvc.Prefix, table: list[int] | None = None) -> list[int]:
        """Fill the first blocks of `table`, by default the engine's whole one, and return it."""
        table = table or self.engine.table
        for place in range(len(prefix.keys)):
            self.engine.memory[:, table[place]] = self._kv(prefix, place)
        return table

    def scribble(self) -> None:
        self.engine.memory[:] = SCRIBBLE

    def lookup(self, prefix: kvc.Prefix, start: int = 0, limit: int | None = None) -> int:
        return self.connector.lookup(prefix, start=start, limit=limit)

    def save(self, prefix: kvc.Prefix, start: int = 0, holes: Iterable[int] = ()) -> kvc.Transfer:
        table: list[int | None] = list(self.compute(prefix))
        for place in holes:
            table[place] = None
        saved = self.connector.save(prefix, table, start)
        self._settle()
        self.scribble()
        return saved

    def load(self, prefix: kvc.Prefix, start: int = 0) -> kvc.Transfer:
        self.scribble()
        table, window = self.engine.table, self.engine.cache.layout.window
        loaded = self.connector.load(prefix, table, start)
        self._settle()
        end = start + loaded.blocks
        self.check(prefix, range(start if window is None else max(start, end + window // -BLOCK), end), table)
        others = self.engine.memory[:, table[:start] + table[len(prefix.keys) :]]
        assert (others == SCRIBBLE).all(), "a load wrote to blocks that it was not given"
        assert sum(loaded.by_tier.values()) == loaded.blocks, "a block was reported in more than one tier"
        return loaded

    def check(self, prefix: kvc.Prefix, places: Iterable[int], table: Sequence[int]) -> None:
        memory = self.engine.memory
        wrong = [place for place in places if not np.array_equal(memory[:, table[place]], self._kv(prefix, place))]
        assert not wrong, "blocks that were reported as loaded hold other bytes"

    def remove(self, prefix: kvc.Prefix, places: Sequence[int]) -> None:
        job = GroupJob(self.scope, prefix, len(prefix.keys), sum(1 << place for place in set(places)))
        self.connector._session._tiers[0].call("remove", [job], Gate(time.monotonic() + PATIENCE))

    def _settle(self) -> None:
        """Wait for the core's background writes, so that a fixture which damages or stops the store meets none."""
        for catalog in self.connector._session.catalogs.values():
            catalog.settle()

    def _kv(self, prefix: kvc.Prefix, place: int) -> NDArray[np.uint8]:
        scope = self.model.weights + self.engine.cache.layout.to_json()
        seed = hashlib.sha256(prefix.keys[place] + scope.encode()).digest()
        pieces, _, size = self.engine.memory.shape
        words = np.random.SFC64(int.from_bytes(seed[:8], "little")).random_raw(pieces * size // 8 + 1)
        return words.view(np.uint8)[: pieces * size].reshape(pieces, size)
