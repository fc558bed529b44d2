"""The embedded driver: a connector of its own, which keeps the staged records in the `local` store."""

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

_WHOLE_CHAIN = 1 << 24  # as a window: the store searches past holes, and a load still takes every block


class EmbeddedDriver(Driver):
    """Goes by keys, which tell apart all that tokens do. To the inner connector each record is a one-token block."""

    def __init__(self, core: Settings, own: AttentionStoreSettings) -> None:
        # The engine's lock guards none of this memory. A blank is unset, where None would let the environment in.
        settings = {**core.model_dump(), "backend": "local", "lock_file": " ", "metrics_address": " "}
        self._connector = kvc.connect(inner_model(own), _cache(1, False).layout, **settings)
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
        # The inner `close` writes out what waits for the disk, which may take longer than a backend's may.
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
        """Start at the chain's head even for a later slice, or the head would look older and be evicted first."""
        if chain not in self._prefixes:
            self._prefixes[chain] = kvc.Prefix.from_hashes(chain.keys, 1, first_block=chain.depth)
        return self._prefixes[chain].head(run.stop)


def inner_model(own: AttentionStoreSettings) -> kvc.ModelIdentity:
    """Return the model under which the `local` store keeps the records."""
    weights = json.dumps(["attentionstore", own.namespace, own.model_version])
    return kvc.ModelIdentity(weights, name=f"attentionstore {own.namespace} {own.model_version}")


def _cache(block_bytes: int, windowed: bool, buffer: Buffer | None = None) -> kvc.PagedCache:
    """Describe a buffer's records. Without one, only the layout may be used."""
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
