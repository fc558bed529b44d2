"""Implements the embedded driver, which keeps records in the `local` backend through a connector of its own."""

import json
import threading
import weakref
from collections.abc import Iterator, Sequence

import kvconnector as kvc
from kvconnector.backend import Status
from kvconnector.settings import Settings
from kvconnector_attentionstore import staging
from kvconnector_attentionstore.chain import Chain
from kvconnector_attentionstore.driver import Driver, Moved
from kvconnector_attentionstore.settings import AttentionStoreSettings
from kvconnector_attentionstore.staging import Buffer

_WHOLE_CHAIN = 1 << 24  # a window so long that a load takes every block, while lookups still go past holes


class EmbeddedDriver(Driver):
    """Stores each record as a one-token block of the inner connector, under the key of the engine's block."""

    def __init__(self, core: Settings, own: AttentionStoreSettings) -> None:
        # The engine's lock does not cover staging. A blank value unsets a setting, while None would read the variable.
        settings = {**core.model_dump(), "backend": "local", "lock_file": " ", "metrics_address": " "}
        settings["encryption_key_file"] = " "  # the records are encrypted already
        # Under the real model, `connect` would take the stored records for near misses of this placeholder layout.
        self._connector = kvc.connect(kvc.ModelIdentity("placeholder"), _cache(1, False).layout, **settings)
        self._connector.switch_model(inner_model(own))
        self._prefixes: weakref.WeakKeyDictionary[Chain, kvc.Prefix] = weakref.WeakKeyDictionary()
        self._closing: threading.Thread | None = None

    def match(self, chain: Chain, run: range, timeout: float) -> Iterator[Sequence[int]]:
        connector = self._connector.with_cache(_cache(chain.block_bytes, chain.windowed).layout)
        prefix = self._prefix(chain, run)
        if chain.windowed:
            stored = connector.stored(prefix, timeout=timeout)
            yield [place for place in run if stored[place]]
        else:
            yield run[: connector.lookup(prefix, start=run.start, timeout=timeout)]

    def read(self, chain: Chain, run: range, buffer: Buffer, timeout: float) -> Moved:
        connector = self._connector.with_cache(_cache(chain.block_bytes, chain.windowed, buffer))
        return _moved(connector.load(self._prefix(chain, run), _table(run), run.start, timeout=timeout))

    def write(self, chain: Chain, run: range, buffer: Buffer, timeout: float) -> Moved:
        connector = self._connector.with_cache(_cache(chain.block_bytes, chain.windowed, buffer))
        return _moved(connector.save(self._prefix(chain, run), _table(run), run.start, timeout=timeout))

    def clear(self) -> bool:
        return self._connector.clear()

    def drain(self, seconds: float) -> bool:
        # The inner `close` finishes writing to disk, which can take longer than the core allows a backend's `close`.
        if self._closing is None:
            closing = threading.Thread(target=self.close, name="kvconnector-drain", daemon=True)
            try:
                closing.start()
            except RuntimeError:  # the interpreter is exiting
                return False
            self._closing = closing
        self._closing.join(seconds)
        return self._closing.is_alive()

    def close(self) -> None:
        self._connector.close()

    def _prefix(self, chain: Chain, run: range) -> kvc.Prefix:
        """Return the chain from its first block. Otherwise earlier slices would look older and be evicted first."""
        if chain not in self._prefixes:
            self._prefixes[chain] = kvc.Prefix.from_hashes(chain.keys, 1, first_block=chain.depth)
        return self._prefixes[chain].head(run.stop)


def inner_model(own: AttentionStoreSettings) -> kvc.ModelIdentity:
    """Return the model under which the `local` store keeps the records."""
    weights = json.dumps(["attentionstore", own.namespace, own.model_version])
    return kvc.ModelIdentity(weights, name=f"attentionstore {own.namespace} {own.model_version}")


def _cache(block_bytes: int, windowed: bool, buffer: Buffer | None = None) -> kvc.PagedCache:
    """Describe a buffer's records as a KV cache. Without `buffer`, only the result's layout may be used."""
    size = staging.record_bytes(block_bytes)
    return kvc.PagedCache.from_addresses(
        [(buffer.address if buffer else 1, size, size)],
        1,
        num_blocks=staging.capacity(block_bytes),
        dtype="uint8",
        window=_WHOLE_CHAIN if windowed else None,
        owner=buffer,
    )


def _table(run: range) -> range:
    return range(-run.start, len(run))  # the ids before `start` are never read


def _moved(transfer: kvc.Transfer) -> Moved:
    if transfer.reason == "timeout":
        return Moved(transfer.blocks, TimeoutError("the embedded store gave no answer in time"))
    if transfer.reason == "unavailable":
        return Moved(transfer.blocks, OSError("the embedded store is unavailable"))
    return Moved(transfer.blocks, Status(transfer.reason or "ok"))
